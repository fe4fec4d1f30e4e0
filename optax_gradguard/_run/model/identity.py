"""Which source a history belongs to."""

from typing import NamedTuple


class Identity(NamedTuple):
    """What a history says about where it is from."""

    name: str | None
    """None for the report or history of a run's main state, whose place is not known."""
    member: tuple[int, ...]
    signal: str | None
    """None in a log of format 1, which says nothing of its source."""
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

    def number(self, identity: Identity, paths: tuple[str, ...]) -> int:
        key = identity.name, identity.member, identity.signal
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = self._join(identity, paths)
        self._paths[number] = paths
        return number

    def _join(self, new: Identity, paths: tuple[str, ...]) -> int:
        for number, known in enumerate(self.identities):
            if _are_one(known, new, self._paths[number] == paths):
                name = known.name if new.name is None else new.name
                self.identities[number] = new._replace(name=name, signal=new.signal or known.signal)
                return number
        self.identities.append(new)
        self._paths.append(paths)
        return len(self.identities) - 1


def _are_one(known: Identity, new: Identity, same_paths: bool) -> bool:
    if known.member != new.member or not (known.name is None or new.name is None):
        return False
    if known.signal is None or new.signal is None:
        return same_paths or known.name == new.name
    return same_paths and known.signal == new.signal and known.is_main and new.is_main
