"""The bookkeeping of rewinds and gaps. Its one entry is `branches_of`.

`rewinds` splits the records where the run went back, `gaps` counts what happened at the steps that
nobody recorded, and `repeats` marks the faults that a run left behind only to have them again.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from optax_gradguard._run.branching.gaps import find_gaps
from optax_gradguard._run.branching.repeats import mark_repeats
from optax_gradguard._run.branching.rewinds import Stamp, Visit, latest_line, split_into_lines
from optax_gradguard._run.model.history import History
from optax_gradguard._run.model.sources import Branch
from optax_gradguard._run.model.totals import Key, Totals

__all__ = ["Stamp", "Visit", "branches_of"]


class Journal(Protocol):
    """The records of one source, numbered in the order in which they were written."""

    stamps: list[Stamp]

    def count(self, records: Sequence[int]) -> Counter[Key]:
        """Counts the marks and events of some records that have norms."""
        ...

    def histories(self, lines: Sequence[Sequence[Visit]]) -> list[History]:
        """A history for each line, with a step for each of its visits."""
        ...


def branches_of(recorded: History | Journal, *, as_one_line: bool = False) -> tuple[Branch, ...]:
    """The branches that a run left, in order, and then the one that survives.

    Args:
        recorded: The records of a log, or one reading of a state, which cannot have gone back.
        as_one_line: Whether the last branch gets the latest record of every step, and the others
            none, as format 1 of the log was read.
    """
    if isinstance(recorded, History):
        totals = recorded._totals
        gaps = find_gaps(recorded, [totals] if totals else [], Totals())
        return (Branch(recorded, tuple(gaps), totals),)
    stamps = recorded.stamps
    lines = latest_line(stamps) if as_one_line else split_into_lines(stamps, recorded.count)
    branches = []
    for line, history in zip(lines, recorded.histories([x.visits for x in lines]), strict=True):
        readings = [visit.totals for visit in line.visits if visit.totals is not None]
        gaps = tuple(find_gaps(history, readings, line.start))
        branches.append(Branch(history, gaps, readings[-1] if readings else None, line.turn))
    return mark_repeats(branches)
