"""Bounds that each row learns from its own past.

The rule follows the logarithm of the norm, so it is the same at every scale. It is written for an
upper bound; a lower bound is the same rule on the negated logarithm.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_gradguard._core.checks import check_count, check_number
from optax_gradguard._measure.recurrence import Recurrence, remember

# The level rests on about the last ten steps, which is quick enough to follow a warm-up.
_LEVEL_RATE = 0.1
# A deviation needs more steps than a mean does, about fifty, or the bound would jitter.
_SPREAD_RATE = 0.02
# The usual range ends this many deviations above the level, which covers 96% of normal noise.
# `factor` is the headroom beyond that.
_DEVIATIONS = 1.75
# A step counts as at most this many deviations, so that one spike cannot hide the next.
_LARGEST_STEP = 2.0
# The bound falls by this much for each unit that a norm is past the limit. With the default
# headroom, a norm of a little over twice the limit is then clipped all the way to the usual range.
_FALL_PER_EXCESS = 2.0
# One observation says little, so a new level starts wide: the default limit is 18 times that norm.
_FIRST_SPREAD = 0.85
# After a stretch of nearly equal norms, as in full-batch training, an ordinary change still passes.
_LEAST_SPREAD = 0.2
# However noisy a row is, the default limit is at most 23 times its level.
_MOST_SPREAD = 1.0
# A bound that is too wide misses spikes, so a fall is believed sooner than a rise. Fewer steps
# would take a few easy batches in a row for a fall.
_PATIENCE_ON_THE_SAFE_SIDE = 5
# A row's first norms pass with no bound to judge them. Up to this many can later prove to be a
# spike. With more, the end of a real, quick descent would be taken for one.
_FIRST_NORMS = 3
# They were a spike only if the norm then drops by this factor at once. A healthy start may fall as
# far, but by degrees, and Adam soon gets over a smaller spike.
_FALL_AFTER_SPIKE = math.log(60)
# The norm must then stay down for this many steps, which a few easy batches seldom do.
_STEPS_DOWN = 4
# It must also have come to rest. One that still falls by this factor in a step is converging.
_STILL_FALLING = math.log(5)
# From here on the level moves at `_LEVEL_RATE`, so the count can stop and leave its bits free.
_MOST_SEEN = 10
# A gradient that is zero by mathematics, as that of a bias before a softmax or a normalisation,
# comes out as rounding noise. That stays within this many roundings of the largest row's norm.
_ROUNDINGS = 100


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """A learned bound, made by `adaptive`. Not callable, so nothing takes it for a schedule."""

    factor: float
    patience: int


def adaptive(*, factor: float = 4.0, patience: int = 25) -> Adaptive:
    """A bound that each leaf learns from its own past norms, for `max_norm` or `min_norm`.

    Zeros, NaNs and spikes do not move the bound far, so one fault cannot hide the next. On a step
    where a leaf is far out of bounds, its bound is drawn in to its usual range, so that a clipped
    spike does no harm. A leaf has no bound before its first finite, non-zero norm. If later steps
    show that to have been a spike, a guard gives the leaf fresh moments.

    A higher level that keeps coming back, on more than one step in 40, is no longer exploding. A
    guard still scales it to the usual size of the whole gradient. A leaf that only holds rounding
    noise is never exploding.

    Args:
        factor: The headroom over the leaf's usual range. At least 1.
        patience: After this many steps in a row out of bounds, the new level is taken as normal.

    Examples:
        >>> tx = gg.guard_anomalous_norms(optax.adam(1e-3), max_norm=gg.adaptive(factor=10))
    """
    check_number(factor, "factor", least=1)
    return Adaptive(factor, check_count(patience, "patience", least=1))


class Baseline(NamedTuple):
    """What each row has learned, as float32 vectors. All zeros mean nothing yet."""

    level: jax.Array
    """The exponential mean of the log norm."""
    spread: jax.Array
    """Its deviation, taken from the steps above the level alone."""
    counts: jax.Array
    """The whole part counts the observations behind the level. For the rest see `recurrence`."""
    run: jax.Array
    """Observations in a row far above the level (positive) or far below it (negative)."""
    recurring_level: jax.Array
    """A higher level that may keep coming back. It means nothing while `counts` is whole."""

    @property
    def seen(self) -> jax.Array:
        return jnp.floor(self.counts)

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence.from_fraction(self.recurring_level, self.counts - self.seen)

    @property
    def usual(self) -> jax.Array:
        """The norm to which a far spike is clipped; 0 where nothing has been learned."""
        return jnp.where(self.seen > 0, jnp.exp(self.level + self.spread), 0)

    @property
    def is_in_doubt(self) -> jax.Array:
        """Whether the level rests on a row's first norms, and the latest were far below it."""
        # The first of the low norms has been counted too.
        return (self.run < 0) & (self.seen <= _FIRST_NORMS + 1)


class Hindsight(NamedTuple):
    """What each row's past says of one step, besides its bound."""

    began_with_spike: jax.Array
    """Whether this step shows that the row's first norms were a spike."""
    recurs: jax.Array
    """Whether the row is far above its level, and has a higher one that keeps coming back."""


def _reach(baseline: Baseline, factor: jax.Array) -> jax.Array:
    return _DEVIATIONS * baseline.spread + jnp.log(factor)


@jax.jit
def log_bound(baseline: Baseline, log_norm: jax.Array, factor: jax.Array) -> jax.Array:
    """The logarithm of each row's bound at this step; infinite where nothing has been learned."""
    recurring = jnp.where(baseline.recurrence.is_learned, baseline.recurring_level, -jnp.inf)
    level = jnp.maximum(baseline.level, recurring)
    limit = level + _reach(baseline, factor)
    # A spike clipped to the limit would still swell Adam's moments. So the further a norm is past
    # the limit, the nearer its bound comes to the usual range. That changes no verdict.
    excess = jnp.where(jnp.isfinite(log_norm), jnp.maximum(log_norm - limit, 0), 0)
    bound = jnp.maximum(limit - _FALL_PER_EXCESS * excess, level + baseline.spread)
    return jnp.where(baseline.seen > 0, bound, jnp.inf)


@jax.jit
def above_noise(bounds: jax.Array, baseline: Baseline, norms: jax.Array) -> jax.Array:
    """Raises the upper bounds of the rows that hold rounding noise, as a rule and at this step."""
    share = _ROUNDINGS * float(jnp.finfo(norms.dtype).eps)
    usual = jnp.where(baseline.seen > 0, jnp.exp(baseline.level.astype(norms.dtype)), 0)
    largest_usual = jnp.max(usual)
    # Noise grows with the gradient, in a spike too. Only a row that is noise as a rule is excused
    # by that, or a huge spike in one row would hide a large one in another.
    noise = share * jnp.maximum(largest_usual, jnp.max(jnp.where(jnp.isfinite(norms), norms, 0)))
    is_noise = (usual < share * largest_usual) & (norms <= noise)
    return jnp.where(is_noise, jnp.maximum(bounds, noise), bounds)


@jax.jit
def learn(
    old: Baseline, log_norm: jax.Array, previous: jax.Array, factor: jax.Array, patience: jax.Array
) -> tuple[Baseline, Hindsight]:
    """Takes in one observation for each row, after `previous`. Those not finite are left out."""
    is_usable = jnp.isfinite(log_norm)
    log_norm = jnp.where(is_usable, log_norm, 0)
    offset, reach = log_norm - old.level, _reach(old, factor)
    side = jnp.where((jnp.abs(offset) > reach) & (old.seen > 0), jnp.sign(offset), 0)
    run = jnp.where(side * old.run > 0, old.run + side, side)
    recurrence = remember(old.recurrence, log_norm, side > 0, old.level, reach)

    at_rest = ~jnp.isfinite(previous) | (log_norm > previous - _STILL_FALLING)
    was_spike = is_usable & old.is_in_doubt & (run <= -_STEPS_DOWN) & at_rest
    # A level that is past doubt counts as resting on this many observations.
    trusted = _FIRST_NORMS + 2.0
    seen = jnp.where((side < 0) & (offset > -_FALL_AFTER_SPIKE), trusted, 0)
    seen = jnp.maximum(seen, old.seen + 1)

    # A spike counts as no more than a large ordinary step, and a run of them does not count.
    offset = jnp.clip(offset, -_LARGEST_STEP * old.spread, _LARGEST_STEP * old.spread)
    level = old.level + jnp.maximum(_LEVEL_RATE, 1 / (old.seen + 1)) * offset
    # Easy batches give tiny norms, which say nothing of how large a healthy one gets. So only the
    # half of the steps that is above the level counts, and it counts twice.
    variance = 2 * jnp.maximum(offset, 0) ** 2
    spread = jnp.sqrt((1 - _SPREAD_RATE) * old.spread**2 + _SPREAD_RATE * variance)
    followed = level, jnp.clip(spread, _LEAST_SPREAD, _MOST_SPREAD), seen, run
    held = old.level, old.spread, old.seen, run

    # A lasting shift becomes the new normal, so that it cannot lock a run out.
    shifted = (run >= patience) | (-run >= jnp.minimum(patience, _PATIENCE_ON_THE_SAFE_SIDE))
    restarted = log_norm, _FIRST_SPREAD, jnp.where(old.seen == 0, 1.0, trusted), 0.0

    level, spread, seen, run = _choose(
        shifted | was_spike | (old.seen == 0), restarted, _choose(jnp.abs(run) > 1, held, followed)
    )
    counts = jnp.minimum(seen, _MOST_SEEN) + recurrence.as_fraction()
    new = Baseline(*_choose(is_usable, (level, spread, counts, run, recurrence.level), old))
    return new, Hindsight(was_spike, is_usable & (side > 0) & old.recurrence.is_learned)


def _choose(condition: jax.Array, yes: Sequence[Any], no: Sequence[Any]) -> list[jax.Array]:
    return [jnp.where(condition, a, b) for a, b in zip(yes, no, strict=True)]
