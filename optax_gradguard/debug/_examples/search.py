"""Finds the examples behind a batch's gradient by halving, with few gradients.

Each round finds a pool of calm examples, and then takes out those that stand far above it, with the
pool in the place of all that is not being tested. At the end each suspect is put back alone.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from optax_gradguard.debug._examples.batch import Arrays, Examples

Group = Sequence[int]

# One ordinary example seldom makes a gradient this much larger. The manual promises the number.
_SPIKE = 10.0
# Several examples picked for their size can reach `_SPIKE` by chance, so together they need more.
_JOINT_SPIKE = 30.0
# Half a batch has up to 1.4 times the gradient of the whole, so a spike is this far above a pool.
_ABOVE_POOL = 6.5
# It is this far above the pool even if the model gets a few of the pool's examples wrong.
_ABOVE_MISTAKES = 4.0
# A ratio this large needs no second look.
_BEYOND_CHANCE = 300.0
# The gradient of fewer examples is too noisy to stand for the usual one. Small batches get less.
_SMALLEST_POOL = 8
# Each costs two gradients. These leave under 1% of the batch, which is seldom still spoiled.
_MOST_HALVINGS = 7
# Each costs a gradient. If so many all fail, the fault is hardly in the examples.
_MOST_TRIED_ALONE = 64


def least_spike(others: int) -> float:
    """How many times larger an example must make the gradient. Among few, 10 comes up by chance."""
    return max(_SPIKE, _BEYOND_CHANCE / others)


class NothingCalm(Exception):
    """No part of the batch that was tried has a finite loss and gradient."""


class Search:
    """A search of one batch.

    Args:
        batch: the examples.
        measure: gives the norm of a batch's gradient, or `inf` if that or the loss is not finite.
    """

    def __init__(self, batch: Examples, measure: Callable[[Arrays], float]) -> None:
        self._batch, self._measure = batch, measure
        self._known: dict[tuple[tuple[int, ...], tuple[int, ...]], float] = {}
        self._noise: list[float] = []
        """From the last halvings, what the gradient would be if no examples agreed."""

    def norm(self, kept: Group, fillers: Group | None = None) -> float:
        """The norm with only some examples in their places. By default they fill the rest too."""
        fillers = () if len(kept) == self._batch.size else kept if fillers is None else fillers
        key = tuple(sorted(kept)), tuple(fillers)
        if key not in self._known:
            self._known[key] = self._measure(self._batch.only(kept, fillers))
        return self._known[key]

    def run(self) -> dict[int, float]:
        """The bad examples, each with its ratio."""
        rest = list(range(self._batch.size))
        suspects: dict[int, float] = {}
        while len(rest) > 1:
            total, pool = self.norm(rest), self._calm_pool(rest)
            if total <= _ABOVE_POOL * self.norm(pool):
                break
            calm = self._with_mistakes(pool, total)
            if total <= _ABOVE_MISTAKES * calm or self._is_calm_by_chance(pool, total):
                break
            found = self._peel(rest, pool, calm)
            left = _without(rest, found)
            # What most examples do is no outlier.
            if math.isfinite(total) and len(found) > len(left):
                break
            # Nor is a gradient that is spread over many examples, none of which adds much.
            is_spread = math.isfinite(total) and total < 2 * self.norm(left)
            if is_spread and all(self.norm([i], pool) < 2 * calm for i in found):
                break
            suspects |= dict.fromkeys(found, calm)
            rest, self._noise = left, []
        return self._judge(suspects, rest)

    def by_own_values(self) -> dict[int, float]:
        """The examples whose own NaN or Inf spoils the batch. This repeats no example."""
        suspects = [*filter(self._batch.holds_nonfinite, range(self._batch.size))]

        def is_finite(mended: Group) -> bool:
            return math.isfinite(self._measure(self._batch.mended(mended)))

        # What every example holds is a fault of none in particular.
        if not 0 < len(suspects) < self._batch.size or not is_finite(suspects):
            return {}
        return {i: math.inf for i in suspects if not is_finite(_without(suspects, [i]))}

    def _calm_pool(self, rest: Group) -> Group:
        """Goes into the calmer half again and again, until the bad examples are left behind."""
        total, group, best, self._noise = self.norm(rest), rest, None, []
        smallest = min(max(len(rest) // 32, 2), _SMALLEST_POOL)
        for _ in range(_MOST_HALVINGS):
            halves = _halves(group)
            self._noise += [self.norm(x) * math.sqrt(len(x) / self._batch.size) for x in halves]
            group = min(halves, key=self.norm)
            best = group if best is None or self.norm(group) < self.norm(best) else best
            is_done = len(group) < 2 * smallest or total > _ABOVE_POOL * self.norm(best)
            if len(group) == 1 or (is_done and math.isfinite(self.norm(best))):
                break
        assert best is not None
        if math.isfinite(self.norm(best)):
            return best
        # Spread over the batch, with an odd stride so that no even pattern hides the good ones.
        for example in rest[:: -(len(rest) // _MOST_TRIED_ALONE | 1)]:
            if math.isfinite(self.norm([example])):
                return [example]
        raise NothingCalm

    def _is_calm_by_chance(self, pool: Group, total: float) -> bool:
        """Whether the pool is far below a norm only because its two halves cancel."""
        if total > _BEYOND_CHANCE * self.norm(pool) or len(pool) == 1:
            return False
        halves = filter(math.isfinite, map(self.norm, _halves(pool)))
        return total <= _ABOVE_POOL * max(halves, default=0) / math.sqrt(2)

    def _with_mistakes(self, pool: Group, total: float) -> float:
        """The norm of the pool if the model gets a few of its examples wrong.

        Late in training, one such example can hold nearly all of a healthy batch's gradient.
        """
        norm = self._measure(self._batch.mismatched(pool, seed=0))
        if total <= _BEYOND_CHANCE * norm and norm > 2 * self.norm(pool):
            # A mismatch can make a spike of its own, which must not hide a real one.
            norm = min(norm, self._measure(self._batch.mismatched(pool, seed=1)))
        return max(norm if math.isfinite(norm) else 0, self.norm(pool))

    def _peel(self, rest: Group, pool: Group, calm: float) -> list[int]:
        """The examples that raise the norm far above `calm`. There is at least one."""
        total, group = self.norm(rest), _without(rest, pool)
        # Only the largest are looked for now, as their search is the shortest.
        bar = max(2 * calm, math.sqrt(total * calm) if calm else 0, total / (4 * len(group)))

        def is_high(part: Group) -> bool:
            return self.norm(part, pool) >= bar

        found, pending = [], []
        while True:
            while len(group) > 1:
                first, second = _halves(group)
                group, untested = (first, [second]) if is_high(first) else (second, [])
                pending += untested
            found.append(group[0])
            # One gradient clears all that is left, if there was a single bad example.
            if len(found) == 1 and self.norm(_without(rest, found)) < bar:
                return found
            is_joint = len(found) == 1 and total >= _JOINT_SPIKE * calm
            if is_joint and bar > 2 * calm and not is_high(found):
                # None reaches the bar alone, so there are many mild ones.
                bar, group, found, pending = 2 * calm, _without(rest, pool), [], []
                continue
            while pending and not is_high(pending[-1]):
                pending.pop()
            if not pending:
                return found
            group = pending.pop()

    def _judge(self, suspects: dict[int, float], rest: Group) -> dict[int, float]:
        """Puts each suspect back among the calm examples, and keeps those that make a spike."""
        if not suspects:
            return {}
        without = self.norm(rest)
        # The gradients of a few parameters can cancel by chance, and leave a tiny norm.
        noise = [*filter(math.isfinite, self._noise)] or [0]
        usual = max(without, *noise[:2], statistics.median(noise))
        spike = least_spike(len(rest))
        norms = {i: self.norm([*rest, i], rest) for i in suspects}
        bars = {i: max(spike * usual, _ABOVE_MISTAKES * calm) for i, calm in suspects.items()}
        bad = [i for i in suspects if norms[i] >= bars[i] and norms[i]]
        # Many examples can make a spike together, of which none makes one alone.
        milder = [i for i in suspects if i not in bad and norms[i] > 1.5 * usual]
        if 1 < len(milder) <= self._batch.size / 4:
            calm = max(usual, *(suspects[i] for i in milder))
            if self.norm([*rest, *milder], rest) >= max(spike, _JOINT_SPIKE) * calm:
                bad += milder
        ratios = {i: norms[i] / without if without else math.inf for i in bad}
        return dict(sorted(ratios.items(), key=lambda item: (-item[1], -norms[item[0]], item[0])))


def _halves(group: Group) -> tuple[Group, Group]:
    middle = len(group) // 2
    return group[:middle], group[middle:]


def _without(group: Group, others: Group) -> list[int]:
    return sorted(set(group) - set(others))
