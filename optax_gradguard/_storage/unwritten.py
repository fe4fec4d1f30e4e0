"""What a writer has already written of one source, and so what is new in a history."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard import _limits as limits
from optax_gradguard._run.model.columns import Series
from optax_gradguard._run.model.history import (
    History,
    added_rows,
    given_events,
    given_scalars,
    measured,
    tally,
)
from optax_gradguard._run.model.totals import Key, Totals, faults_in

# A step further back than this, and than the ring, is written again, which a reader takes for one.
_REMEMBERED_STEPS = 10_000
# If each of a writer's first steps comes twice, up to this many, two optimizers share a name.
_MOST_DOUBLED_STEPS = 3


class NewStep(NamedTuple):
    """What is new about one step of a history."""

    step: int
    index: int  # type: ignore[assignment]
    has_norms: bool
    """Whether the norms are new. If not, the entry only adds to what the step has."""
    rows: Mapping[str, np.ndarray]
    """Its part of `added_rows`."""
    scalars: Mapping[str, float]
    events: Mapping[str, float]
    reached: int | None = None
    """On the first new step of a write that may have gone back: the last step of that write."""
    totals: Totals | None = None
    """On the last step of a write, if the steps that were written do not add up to them."""


class News(NamedTuple):
    """What is new in a history."""

    entries: list[NewStep]
    replaces_from: int | None
    """The first step of earlier writes that no longer holds, if the run went back."""


@dataclasses.dataclass(slots=True)
class _Written:
    """Hashes of what has been written for one step."""

    measurement: int | None
    extras: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)

    def keep_new(self, group: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that have not been written, and counts them as written."""
        hashes = {(group, name): _hash(value) for name, value in values.items()}
        new = {key[1]: values[key[1]] for key, h in hashes.items() if self.extras.get(key) != h}
        self.extras |= hashes
        return new


class WrittenSoFar:
    """How far a writer has come with one source."""

    def __init__(self) -> None:
        self.newest: int | None = None
        """The last step that had norms."""
        self.paths: tuple[str, ...] | None = None
        self._written: dict[int, _Written] = {}
        self._counts: Counter[Key] | None = None
        """The totals that a reader would work out from what was written."""
        self._scalar_names: set[str] = set()
        self._doubled: set[int] | None = set()

    def forget(self) -> None:
        """After a write that failed, the next one repeats all that it is given."""
        self.newest, self._written, self._counts = None, {}, None

    def take(self, history: History) -> News:
        """Returns what is new, and counts it as written."""
        steps = history.steps.tolist()
        tables, given = added_rows(history), given_scalars(history)
        limits.STEP_NUMBER.check(max(map(abs, steps), default=0))
        limits.SCALAR_NAMES.check(len(self._scalar_names) + len(given.keys() - self._scalar_names))
        self._scalar_names.update(given)
        hashes = _measurements(history, indices_with_norms(history))
        fresh, replaces_from = self._fresh(history, steps, hashes)
        scalars, events = _by_index(given), _by_index(given_events(history))
        entries = []
        for index, step in enumerate(steps):
            if index in fresh:
                self._written[step] = _Written(hashes[index])
            elif index not in scalars and not tables:
                continue
            written = self._written.setdefault(step, _Written(None))
            rows = {k: x[index] for k, x in tables.items() if not np.isnan(x[index]).all()}
            rows = written.keep_new("rows", rows)
            values = written.keep_new("scalars", scalars.get(index, {}))
            if index in fresh or rows or values:
                entries.append(
                    NewStep(step, index, index in fresh, rows, values, events.get(index, {}))
                )
        if fresh:
            self._add_totals(history, entries)
        while len(self._written) > max(_REMEMBERED_STEPS, len(history)):
            del self._written[next(iter(self._written))]
        return News(entries, replaces_from)

    def _fresh(
        self, history: History, steps: list[int], hashes: dict[int, int]
    ) -> tuple[set[int], int | None]:
        """The indices whose norms are to be written, and the step at which the run went back."""
        if not hashes:
            return set(), None
        last = max(hashes)
        known = {i: x.measurement for i in hashes if (x := self._written.get(steps[i])) is not None}
        unlike = [i for i in hashes if known.get(i) != hashes[i]]
        back = next((steps[i] for i in unlike if known.get(i) is not None), None)
        if self.newest is not None and steps[last] < self.newest:
            back = steps[unlike[0]] if unlike else steps[last] + 1
        elif not unlike and (totals := _totals_at(history, steps[last])):
            # Another state has come to the same step with the same norms, but other counts.
            is_other = self._counts is not None and faults_in(self._counts) != faults_in(
                totals.counts
            )
            back = steps[last] if is_other else None
        self._refuse_twins(steps[last], back is not None)
        if not unlike and back is None:
            return set(), None
        first = unlike[0] if unlike else last
        if self.newest is not None and steps[first] <= self.newest:
            # Whatever follows is new too, even if it looks the same.
            self._written = {s: x for s, x in self._written.items() if s < steps[first]}
        return {i for i in hashes if i >= first}, back

    def _add_totals(self, history: History, entries: list[NewStep]) -> None:
        places = [i for i, entry in enumerate(entries) if entry.has_norms]
        first, last = entries[places[0]], entries[places[-1]]
        if self.newest is None or first.step <= self.newest:
            entries[places[0]] = first._replace(reached=last.step)
        expected = None
        is_next = self.newest == first.step - 1 == last.step - len(places)
        if is_next and self._counts is not None and self.paths == history.paths:
            expected = self._counts + tally(history, [entries[i].index for i in places])
        self._counts, self.newest, self.paths = expected, last.step, history.paths
        if (totals := _totals_at(history, last.step)) and totals.counts != expected:
            if expected is not None:
                entries[places[0]] = first._replace(reached=last.step)
            entries[places[-1]] = entries[places[-1]]._replace(totals=totals)
            self._counts = totals.counts

    def _refuse_twins(self, step: int, went_back: bool) -> None:
        if self._doubled is None or not self.newest:
            return
        if step == self.newest and went_back:
            self._doubled.add(step)
        elif step < self.newest or (step > self.newest and self.newest not in self._doubled):
            self._doubled = None
        if len(self._doubled or ()) >= _MOST_DOUBLED_STEPS:
            raise ValueError(
                "Every step so far came twice, with other norms, as from two optimizers. Write "
                "them together, under names: `writer.write({'actor': a_state, 'critic': c_state})`."
            )


def indices_with_norms(history: History) -> list[int]:
    """All steps but those with only `added_rows`, which must not displace a step's norms."""
    tables = added_rows(history).values()
    if not tables or history.bounds is not None:
        return list(range(len(history)))
    has_none = np.all([np.isnan(x).all(axis=1) for x in tables], axis=0)
    return np.flatnonzero(measured(history) | has_none).tolist()


def _totals_at(history: History, step: int) -> Totals | None:
    totals = history._totals
    return totals if totals and totals.step == step and totals.paths == history.paths else None


def _measurements(history: History, indices: list[int]) -> dict[int, int]:
    layout = hash(history.paths)
    parts = [history.norms, history.global_norm, history.skipped]
    values = np.column_stack(parts).astype(np.float64)
    return {i: hash((layout, values[i].tobytes())) for i in indices}


def _by_index(series: Mapping[str, Series]) -> dict[int, dict[str, float]]:
    found: dict[int, dict[str, float]] = {}
    for name, (indices, values) in series.items():
        for i, value in zip(indices.tolist(), values.tolist(), strict=True):
            found.setdefault(i, {})[name] = value
    return found


def _hash(values: Any) -> int:
    return hash(np.asarray(values, np.float64).tobytes())
