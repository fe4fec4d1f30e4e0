"""Which source a history belongs to."""

import collections
from typing import NamedTuple

from optax_gradguard import _limits as limits


class Identity(NamedTuple):
    """What a history says about where it is from."""

    name: str | None
    """None for the report or history of a run's main state, whose place is not known."""
    member: tuple[int, ...]
    subject: str | None
    """What its norms are of. None in a log of format 1, which says nothing of its source."""
    is_main: bool
    """Whether it is of the state that `read_report` reads."""


class Roster:
    """Numbers the sources of a run.

    A source with no name is the same as a named main state that has its leaves. So reports,
    statistics and whole states can go into one log, and an old log can go on with names.
    """

    def __init__(self) -> None:
        self.identities: list[Identity] = []
        self._paths: list[tuple[str, ...]] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._by_member: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        self._nameless: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)

    def number(self, identity: Identity, paths: tuple[str, ...]) -> int:
        key = identity.name, identity.member, identity.subject
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = self._join(identity, paths)
        self._paths[number] = paths
        return number

    def _join(self, new: Identity, paths: tuple[str, ...]) -> int:
        for number in (self._by_member if new.name is None else self._nameless)[new.member]:
            known = self.identities[number]
            if _are_one(known, new, self._paths[number] == paths):
                name = known.name if new.name is None else new.name
                self.identities[number] = new._replace(
                    name=name, subject=new.subject or known.subject
                )
                return number
        number = len(self.identities)
        limits.SOURCES.check(number + 1)
        self.identities.append(new)
        self._paths.append(paths)
        self._by_member[new.member].append(number)
        if new.name is None:
            self._nameless[new.member].append(number)
        return number


def _are_one(known: Identity, new: Identity, same_paths: bool) -> bool:
    if known.name is not None and new.name is not None:
        return False
    if known.subject is None or new.subject is None:
        return same_paths or known.name == new.name
    return same_paths and known.subject == new.subject and known.is_main and new.is_main
