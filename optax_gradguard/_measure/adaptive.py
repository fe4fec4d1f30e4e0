"""Bounds that each row learns from its own past.

The rule follows the logarithm of the norm, so it is the same at every scale. It is written for an
upper bound; a lower bound is the same rule on the negated logarithm.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_gradguard._core.checks import check_count, check_number

_LEVEL_RATE = 0.1
_SPREAD_RATE = 0.02
_DEVIATIONS = 1.75
_LARGEST_STEP = 2.0
_DISTRUST = 2.0
_FIRST_SPREAD = 0.85
_LEAST_SPREAD = 0.2
_MOST_SPREAD = 1.0
_PATIENCE_ON_THE_SAFE_SIDE = 5
_RUN_RATE = 0.3


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """A learned bound, made by `adaptive`. Not callable, so nothing takes it for a schedule."""

    factor: float
    patience: int


def adaptive(*, factor: float = 4.0, patience: int = 25) -> Adaptive:
    """A bound that each leaf learns from its own past norms, for `max_norm` or `min_norm`.

    A leaf has no bound before its first finite, non-zero norm. Zeros, NaNs and spikes do not
    move the bound far, so one fault cannot hide the next. On a step where a leaf is far out of
    bounds, its bound is drawn in to its usual range, so that a clipped spike does no harm.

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
    seen: jax.Array
    """Observations since the level was last set."""
    run: jax.Array
    """Observations in a row far above the level (positive) or far below it (negative)."""
    run_level: jax.Array
    """The recent log norm within that run."""


def _reach(baseline: Baseline, factor: jax.Array) -> jax.Array:
    return _DEVIATIONS * baseline.spread + jnp.log(factor)


@jax.jit
def log_bound(baseline: Baseline, log_norm: jax.Array, factor: jax.Array) -> jax.Array:
    """The logarithm of each row's bound at this step; infinite where nothing has been learned."""
    limit = baseline.level + _reach(baseline, factor)
    # A spike clipped to the limit would still swell Adam's moments. So the further a norm is past
    # the limit, the nearer its bound comes to the usual range. That changes no verdict.
    excess = jnp.where(jnp.isfinite(log_norm), jnp.maximum(log_norm - limit, 0), 0)
    bound = jnp.maximum(limit - _DISTRUST * excess, baseline.level + baseline.spread)
    return jnp.where(baseline.seen > 0, bound, jnp.inf)


@jax.jit
def learn(old: Baseline, log_norm: jax.Array, factor: jax.Array, patience: jax.Array) -> Baseline:
    """Takes in one observation for each row. Those that are not finite are left out."""
    offset = log_norm - old.level
    side = jnp.where(jnp.abs(offset) > _reach(old, factor), jnp.sign(offset), 0)
    run = jnp.where(side * old.run > 0, old.run + side, side)
    in_run = jnp.abs(run) > 1
    run_level = jnp.where(in_run, old.run_level + _RUN_RATE * (log_norm - old.run_level), log_norm)

    # A spike counts as no more than a large ordinary step, and a run of them does not count.
    offset = jnp.clip(offset, -_LARGEST_STEP * old.spread, _LARGEST_STEP * old.spread)
    level = old.level + jnp.maximum(_LEVEL_RATE, 1 / (old.seen + 1)) * offset
    # Easy batches give tiny norms, which say nothing of how large a healthy one gets.
    variance = 2 * jnp.maximum(offset, 0) ** 2
    spread = jnp.sqrt((1 - _SPREAD_RATE) * old.spread**2 + _SPREAD_RATE * variance)
    spread = jnp.clip(spread, _LEAST_SPREAD, _MOST_SPREAD)
    followed = Baseline(level, spread, old.seen + 1, run, run_level)
    held = old._replace(run=run, run_level=run_level)

    # A lasting shift becomes the new normal, so that it cannot lock a run out.
    shifted = (run >= patience) | (-run >= jnp.minimum(patience, _PATIENCE_ON_THE_SAFE_SIDE))
    restarted = (run_level, _FIRST_SPREAD, 1.0, 0.0, run_level)

    new = _choose(shifted | (old.seen == 0), restarted, _choose(in_run, held, followed))
    return _choose(jnp.isfinite(log_norm), new, old)


def _choose(condition: jax.Array, yes: tuple, no: tuple) -> Baseline:
    return Baseline(*(jnp.where(condition, a, b) for a, b in zip(yes, no, strict=True)))
