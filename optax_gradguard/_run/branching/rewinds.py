"""From a source's records, in the order of writing, to the branches that its run took."""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optax_gradguard._run.branching.gaps import follows_from
from optax_gradguard._run.model.sources import Turn
from optax_gradguard._run.model.totals import SKIPS, Key, Totals, faults_in, is_dated

Count = Callable[[Sequence[int]], Counter[Key]]
"""Counts the marks and events of some records, given by their numbers."""

# The counts so far are kept once in this many steps. Fewer take more memory, and more take longer.
_STEPS_BETWEEN_SUMS = 256


class Stamp(NamedTuple):
    """What places one record in time."""

    step: int
    measurement: int | None
    """A hash of its norms, or None if it only adds scalars or statistics to its step."""
    totals: Totals | None = None
    reached: int | None = None
    """On the first record of a write that may have gone back: the last step of that write."""


@dataclasses.dataclass(slots=True)
class Visit:
    """One passing of one step, and the numbers of the records that describe it."""

    step: int
    records: list[int]
    measurement: int | None = None
    measured_by: int | None = None
    totals: Totals | None = None


@dataclasses.dataclass
class Line:
    """The visits of one branch."""

    visits: list[Visit]
    start: Totals = dataclasses.field(default_factory=Totals)
    """What its totals hold that belongs to the line that it branched from."""
    turn: Turn | None = None


def split_into_lines(stamps: Sequence[Stamp], count: Count) -> list[Line]:
    """The lines that were abandoned, in order, and then the one that survives."""
    timeline = _Timeline(count)
    previous = None
    for number, stamp in enumerate(stamps):
        if stamp.measurement is not None:
            if stamp.reached is None and previous is not None and stamp.step <= previous:
                stamp = stamp._replace(reached=_end_of_run(stamps, number))
            previous = stamp.step
        timeline.add(number, stamp)
    return [*timeline.abandoned, Line(timeline.visits)]


def latest_line(stamps: Sequence[Stamp]) -> list[Line]:
    """One line of the last visit of every step, whichever branch it was on, after empty ones."""
    visits: dict[int, Visit] = {}
    for number, (step, measurement, *_) in enumerate(stamps):
        known = visits.get(step)
        if known is None or (
            measurement is not None and known.measurement not in (None, measurement)
        ):
            known = visits[step] = Visit(step, [])
        known.records.append(number)
        known.measurement = known.measurement if measurement is None else measurement
    turns = [line.turn for line in split_into_lines(stamps, lambda _: Counter())[:-1]]
    return [*(Line([], turn=turn) for turn in turns), Line([visits[s] for s in sorted(visits)])]


def _end_of_run(stamps: Sequence[Stamp], start: int) -> int:
    """Where consecutive steps end. In a log that does not say so, a write is taken to end there."""
    step = stamps[start].step
    for number in range(start + 1, len(stamps)):
        if stamps[number].measurement is not None:
            if stamps[number].step != step + 1:
                break
            step += 1
    return step


class _Timeline:
    """The surviving line so far, and what was cut from it."""

    def __init__(self, count: Count) -> None:
        self.visits: list[Visit] = []
        self.abandoned: list[Line] = []
        self._count = count
        self._previous = -1
        self._run_start = 0
        """The first of the consecutive steps that came last, which are surely of one line."""
        self._cutting: Line | None = None
        """The line that is being abandoned, while the same write may show more to belong to it."""
        self._reached: int | None = None
        self._sums: list[tuple[Totals, Counter[Key]]] = [(Totals(), Counter())]
        """What `_known_before` gives at even distances, as far as the line has stayed the same."""

    def add(self, number: int, stamp: Stamp) -> None:
        step, measurement, totals, reached = stamp
        if measurement is not None:
            if reached is not None or step != self._previous + 1:
                self._run_start, self._cutting, self._reached = step, None, reached
            self._previous = step
            if reached is not None and reached < self._tip():
                # A state at step 1 has begun again, even if that step went as it did before.
                self._cut(reached if reached <= 1 else reached + 1, len(self.visits), reached)
            known = self._find(step)
            if known is not None and self._is_another(known, stamp):
                self._cut(step, len(self.visits), step)
        position = self._position(step)
        if position == len(self.visits) or self.visits[position].step != step:
            self.visits.insert(position, Visit(step, []))
        visit = self.visits[position]
        visit.records.append(number)
        if measurement is not None:
            visit.measurement, visit.measured_by = measurement, number
        self._changed_from(position)
        if totals is not None:
            self._check(totals)
            visit.totals = totals
            self._changed_from(self._position(step))
            self._run_start, self._cutting = step + 1, None

    def _is_another(self, visit: Visit, stamp: Stamp) -> bool:
        """Whether a record is of another passing of the step that a visit describes."""
        if visit.measurement != stamp.measurement:
            return visit.measurement is not None
        if stamp.totals is None:
            return False
        known = self._counted_before(self._position(visit.step) + 1)
        has_more = visit.totals is not None and faults_in(stamp.totals.counts - visit.totals.counts)
        return bool(has_more) or not follows_from(stamp.totals, known, Counter())

    def _position(self, step: int) -> int:
        if not self.visits or self.visits[-1].step < step:
            return len(self.visits)
        return bisect.bisect_left(self.visits, step, key=lambda visit: visit.step)

    def _find(self, step: int) -> Visit | None:
        i = self._position(step)
        return self.visits[i] if i < len(self.visits) and self.visits[i].step == step else None

    def _tip(self) -> int:
        return next((v.step for v in reversed(self.visits) if v.measurement is not None), -1)

    def _cut(self, step: int, end: int, came_to: int) -> None:
        """Abandons the visits from a step on, up to a position."""
        start = self._position(step)
        cut = self.visits[start:end]
        del self.visits[start:end]
        self._changed_from(start)
        if (line := self._cutting) is None:
            line = self._cutting = Line([], turn=Turn(cut[-1].step, came_to, False))
            self.abandoned.append(line)
        assert line.turn is not None
        line.visits[:0] = cut
        # Steps that only this write has told of may be of the new line alone.
        known = start
        while known and self._is_just_added(self.visits[known - 1]):
            known -= 1
        line.start = self._counted_before(known)
        came_to = min(came_to, line.turn.came_to)
        nothing_left = not any(visit.step > 0 for visit in self.visits[max(start - 1, 0) : start])
        is_restart = True if came_to <= 1 else None if nothing_left else False
        line.turn = Turn(line.turn.left_at, came_to, is_restart)

    def _is_just_added(self, visit: Visit) -> bool:
        return (
            visit.step >= self._run_start and len(visit.records) == 1 and self._reached is not None
        )

    def _changed_from(self, position: int) -> None:
        del self._sums[position // _STEPS_BETWEEN_SUMS + 1 :]

    def _known_before(self, end: int) -> tuple[Totals, Counter[Key]]:
        """The latest totals before a position, and what was recorded from them up to it."""
        last = end // _STEPS_BETWEEN_SUMS
        for block in range(len(self._sums), last + 1):
            self._sums.append(self._sum_from(block - 1, block * _STEPS_BETWEEN_SUMS))
        return self._sum_from(last, end)

    def _sum_from(self, block: int, end: int) -> tuple[Totals, Counter[Key]]:
        visits = self.visits[block * _STEPS_BETWEEN_SUMS : end]
        for i in reversed(range(len(visits))):
            if (totals := visits[i].totals) is not None:
                return totals, self._recorded(visits[i + 1 :])
        totals, since = self._sums[block]
        return totals, since + self._recorded(visits)

    def _recorded(self, visits: Sequence[Visit]) -> Counter[Key]:
        return self._count([v.measured_by for v in visits if v.measured_by is not None])

    def _counted_before(self, end: int) -> Totals:
        totals, since = self._known_before(end)
        return dataclasses.replace(totals, counts=totals.counts + since)

    def _check(self, totals: Totals) -> None:
        """Totals that cannot follow from the line so far show that the run went back."""
        end = self._position(self._run_start)
        run = self.visits[end : self._position(totals.step + 1)]
        recorded = self._recorded(run)
        # A state that is made anew at the same step, as after a change of leaves, has not gone
        # back. With no gap, it shows by having counted nothing but what has just been recorded.
        is_adjacent = end > 0 and self.visits[end - 1].step == self._run_start - 1
        is_fresh = is_adjacent and self._cutting is None and not totals.counts - recorded
        is_new = all(len(visit.records) == 1 for visit in run[:-1])
        if is_new and not is_fresh and self._known_before(end)[0].paths in ((), totals.paths):

            def is_too_far(position: int) -> bool:
                if not follows_from(totals, self._counted_before(position), recorded):
                    return True
                # No step of this line can have had a NaN before the first that it counted.
                earlier, _ = self._known_before(position)
                later = {key: step for key, step in totals.firsts.items() if step > earlier.step}
                before = {
                    step: self._known_before(min(self._position(step), position))[1]
                    for step in set(later.values())
                }
                return any(before[step][key] for key, step in later.items())

            if is_too_far(end) and not is_too_far(0):
                fork = bisect.bisect_left(range(end + 1), True, key=is_too_far) - 1
                self._cut(self.visits[fork].step, end, self._run_start)
        if self._cutting is not None:
            start = self._cutting.start
            counts = start.counts + self._shared(self._cutting, totals)
            self._cutting.start = dataclasses.replace(start, counts=counts)

    def _shared(self, line: Line, totals: Totals) -> Counter[Key]:
        """The most of an abandoned line's unrecorded faults that the new line can have too."""
        first = next((i for i, v in enumerate(line.visits) if v.totals is not None), None)
        if first is None or (old := line.visits[first].totals) is None or line.turn is None:
            return Counter()
        fork = min(line.visits[0].step, line.turn.came_to + (line.turn.came_to > 1))
        position = self._position(fork)
        old_counts = old.counts - line.start.counts - self._recorded(line.visits[: first + 1])
        after_fork = self._recorded(self.visits[position : self._position(totals.step + 1)])
        shared = old_counts & (totals.counts - line.start.counts - after_fork)
        apart = 0
        for key in list(shared):
            shared[key] = min(shared[key], max(fork - 1 - line.start.step, 0))
        for key in old_counts:
            # Two lines whose first NaN in a leaf differs have none of that leaf's NaNs in common.
            if is_dated(key[0]) and old.firsts.get(key) != totals.firsts.get(key):
                shared[key] = 0
                apart = max(apart, old_counts[key] if key[0] == "nonfinite" else 0)
        shared[SKIPS] = min(shared[SKIPS], max(old_counts[SKIPS] - apart, 0))
        return +shared
