"""The faults of an abandoned branch that a later one has too, as after a resume on the same data.

Accelerators do not repeat a run to the bit. So two faults are one if they are the same verdicts of
the same leaves at the same step, whatever the norms.
"""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from optax_gradguard._run.model.history import History, marks_of, nonfinite_scalars, tally
from optax_gradguard._run.model.sources import Branch
from optax_gradguard._run.model.totals import SKIPS, Key
from optax_gradguard._signals import Shape, declared


def mark_repeats(branches: Sequence[Branch]) -> tuple[Branch, ...]:
    """Marks those steps and gaps of each branch but the last."""
    *abandoned, survivor = branches
    if not abandoned:
        return (survivor,)
    later: set[Hashable] = set(_faulty_steps(survivor.history).values())
    marked = [survivor]
    for branch in reversed(abandoned):
        faults, history = _faulty_steps(branch.history), branch.history
        steps = [
            i for i, fault in faults.items() if fault in later or _is_in_gap(history, i, survivor)
        ]
        keys = [(gap.first, gap.last, frozenset(gap.counts.items())) for gap in branch.gaps]
        gaps = tuple(
            gap._replace(
                is_repeated=key in later
                or _has_all(survivor, gap.first, gap.last, gap.counts, gap.firsts)
            )
            for gap, key in zip(branch.gaps, keys, strict=True)
        )
        later.update(faults.values(), keys)
        marked.append(dataclasses.replace(branch, gaps=gaps, repeated_steps=tuple(steps)))
    return tuple(reversed(marked))


def _fault_marks() -> list[str]:
    updates = [signal.name for signal in declared(Shape.ROW_MARKS) if signal.look == "fault"]
    return ["exploding", "nonfinite", *updates]


def _faulty_steps(history: History) -> dict[int, Hashable]:
    """By index, what tells a step's fault from others: its leaves, or else its bad scalars."""
    found: dict[int, tuple[Hashable, ...]] = {}
    for mark in _fault_marks():
        marks = marks_of(history, mark)
        for i in np.flatnonzero(marks.any(axis=1)).tolist():
            found[i] = (*found.get(i, ()), mark, np.packbits(marks[i]).tobytes())
    scalars: dict[int, set[str]] = {i: set() for i in np.flatnonzero(history.skipped).tolist()}
    for name, indices in nonfinite_scalars(history).items():
        for i in indices.tolist():
            scalars.setdefault(i, set()).add(name)
    faults = {i: frozenset(names) for i, names in scalars.items()} | found
    return {i: (int(history.steps[i]), bool(history.skipped[i]), x) for i, x in faults.items()}


def _is_in_gap(history: History, index: int, survivor: Branch) -> bool:
    """Whether the surviving line counted a step's fault where it recorded nothing."""
    step = int(history.steps[index])
    if not _gaps_between(survivor, step, step):
        return False
    return _has_all(survivor, step, step, tally(history, [index]), {})


def _gaps_between(branch: Branch, first: int, last: int) -> range:
    start = bisect.bisect_left(branch.gaps, first, key=lambda gap: gap.last)
    return range(start, bisect.bisect_right(branch.gaps, last, key=lambda gap: gap.first))


def _has_all(
    survivor: Branch, first: int, last: int, counts: Counter[Key], firsts: Mapping[Key, int]
) -> bool:
    """Whether the surviving line has some faults, or may have them, from one step to another."""
    span = slice(*np.searchsorted(survivor.history.steps, [first, last + 1]))
    found = tally(survivor.history, span)
    for gap in (survivor.gaps[i] for i in _gaps_between(survivor, first, last)):
        found.update(gap.counts)
        for key, step in gap.firsts.items():
            # A first NaN has its step, and none came before it.
            if step != firsts.get(key, step) or step > last:
                return False
            found[key] -= step < first
    marks = _fault_marks()
    faults = [key for key in counts if key[0] in marks or key == SKIPS]
    return all(counts[key] <= found[key] for key in faults or counts)
