"""The factor on the user's rate, learned from the load of the steps that `inner` asks for.

Nothing is done while the load is within a band that holds tuned runs. Past it, the factor brings
the load to 1, and stays there when the load falls again, so that a schedule still decays. Steps
whose loss falls exactly as they predict are safe whatever their load, and earn the rate back.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_gradguard._core.stabilize_state import LossScale, RateMemory
from optax_gradguard._measure.movement import Movement, quotient
from optax_gradguard._transforms.stabilize.load import FIRST_STEPS, age, measure_load

# The top of the band. Tuned runs of deep models reach 2.5, and those of shallow ones over 4.
_DEEP_BAND, _SHALLOW_BAND = 3.0, 5.0
# A run is let go at this share of the band, so that one near its edge is not cut on and off.
_RELEASE = 0.7
# The factor falls on the mean of about 5 steps, and is held only by a load that lasts for about 20.
_RECENT_RATE, _LASTING_RATE = 0.2, 0.05
# One step counts as at most this many times the mean, so that a bad batch leaves no mark.
_MOST_COUNTED = 4.0
# One step may have this many times the load that the mean may.
_ONE_STEP = 2.0
# A step this many times the run's largest is a jump of the rate, for which there is no band. It is
# cut to the largest, which then grows by the second number at each step, as in a new warm-up.
_JUMP, _CATCHING_UP = 3.0, 0.05
# A model that has settled needs smaller steps than a fresh one, by up to this factor.
_MOST_SETTLED = 3.0
# With no loss only the matrices are measured, so a run that is too fast is cut this much more.
_WITHOUT_LOSS = 2.0
# A noisy loss meets one prediction to within this share by chance, but hardly four in a row.
_TOLERANCE, _CONVINCING = 0.15, 4
# Each further true prediction doubles the load allowed, and a false one takes a third off again.
_EARNED, _LOST = math.log(2), math.log(1.5)
# What a rollback divides the factor by. Much less, and a run needs several to be saved.
_AFTER_ROLLBACK = 5.0
# Loads are kept under this, so that their means and inverses stay finite.
_MOST_LOAD = 1e12
# Keeps the derivative of a root finite at zero.
_TINY = 1e-30


class Pace(NamedTuple):
    """How much of one step is taken."""

    factor: jax.Array
    share: jax.Array
    """The factor, or less if this one step is far too large."""


def fresh_rate() -> RateMemory:
    """Nothing learned."""

    def zeros(count: int) -> list[jax.Array]:
        return [jnp.zeros((), jnp.float32) for _ in range(count)]

    steps, seen, true_predictions = (jnp.zeros((), jnp.int32) for _ in range(3))
    scale, is_lowered = LossScale(seen, *zeros(5)), jnp.zeros((), bool)
    return RateMemory._make([steps, scale, *zeros(3), true_predictions, *zeros(4), is_lowered])


def set_pace(
    old: RateMemory, moved: Movement, trust: jax.Array, sides: jax.Array, loss: jax.Array | None
) -> tuple[RateMemory, Pace]:
    """Takes in one step that moves the params. The arguments are those of `measure_load`."""
    memory = old if loss is None else _check_prediction(old, loss)
    memory = memory._replace(steps=jnp.minimum(old.steps, 2**30) + 1)
    memory, (load, depth, is_setback) = measure_load(memory, moved, trust, sides, loss)
    load, headroom = jnp.minimum(load, _MOST_LOAD), jnp.exp(memory.headroom)
    is_early = memory.steps <= FIRST_STEPS

    memory, jump = _follow_size(memory, moved, sides)
    has_jumped = jump > _JUMP

    # At first a mean has nothing to resist a spike with, so it gives way once one is over.
    recent = jnp.minimum(old.recent_load, jnp.where(is_early, _MOST_COUNTED * load, _MOST_LOAD))
    counted = jnp.where(recent > 0, jnp.minimum(load, _MOST_COUNTED * jnp.maximum(recent, 1)), load)
    recent += jnp.maximum(1 / memory.steps.astype(jnp.float32), _RECENT_RATE) * (counted - recent)
    lasting = old.lasting_load + _LASTING_RATE * (counted / headroom - old.lasting_load)
    lasting = jnp.where(is_setback, old.lasting_load, lasting)
    lasting = jnp.where(is_early, recent / headroom, lasting)

    band = _SHALLOW_BAND + depth * (_DEEP_BAND - _SHALLOW_BAND)
    band = jnp.where(has_jumped, 1, band)
    settled = jnp.minimum(age(memory.steps), _MOST_SETTLED) * (_WITHOUT_LOSS if loss is None else 1)
    held = jnp.where(memory.held_load > 1, memory.held_load, 0)
    is_high = (held > 0) | (recent / headroom > band * jnp.where(old.is_lowered, _RELEASE, 1))
    lasts = is_high & ~is_early & ((held > 0) | (lasting > jnp.maximum(_RELEASE * band, 1)))
    held = jnp.where(lasts, jnp.maximum(held, settled * lasting), held)
    factor = 1 / jnp.where(is_high, jnp.maximum(held, settled * recent / headroom), 1)

    cut_to = _ONE_STEP * headroom / settled
    is_over = factor * load > jnp.where(is_high, cut_to, _ONE_STEP * band * headroom)
    share = jnp.where(is_over, cut_to / jnp.where(is_over, load, 1), factor)
    share = jnp.minimum(share, 1 / jnp.where(has_jumped, jump, 1))
    memory = memory._replace(
        recent_load=recent, lasting_load=lasting, held_load=held, is_lowered=is_high
    )
    return memory, Pace(factor, share)


def _follow_size(
    memory: RateMemory, moved: Movement, sides: jax.Array
) -> tuple[RateMemory, jax.Array]:
    """Also returns how many times the run's largest step this one is, or 1 in the first steps."""
    norms, steps = moved.update_norms, memory.steps.astype(jnp.float32)
    elements = jnp.sum(jnp.where(norms > 0, sides.prod(0), 0))
    size = jnp.sqrt(quotient(jnp.sum(norms**2), elements) + _TINY)
    # It fades slowly enough for the restart of a cyclic schedule to be no jump.
    largest = memory.largest_step * (1 - 0.5 / steps)
    is_new = (steps <= FIRST_STEPS) | (largest == 0)
    largest = jnp.where(is_new, jnp.maximum(largest, size), largest)
    followed = jnp.clip(size, largest, (1 + _CATCHING_UP + 2 / steps) * largest)
    return memory._replace(largest_step=followed), size / largest


def _check_prediction(memory: RateMemory, loss: jax.Array) -> RateMemory:
    """Compares the fall of the loss with what the step before predicted."""
    error = jnp.abs(memory.scale.latest - loss - memory.predicted_fall)
    came_true = error < _TOLERANCE * memory.predicted_fall
    count = jnp.where(came_true, jnp.minimum(memory.true_predictions + 1, _CONVINCING), 0)
    earned = jnp.where((count == _CONVINCING) & memory.is_lowered, _EARNED, 0)
    return memory._replace(
        true_predictions=count,
        headroom=jnp.maximum(memory.headroom + jnp.where(came_true, earned, -_LOST), 0),
        held_load=memory.held_load * jnp.exp(-earned),
    )


def after_rollback(memory: RateMemory) -> RateMemory:
    """Lowers the factor, and forgets the steps that were undone."""
    forgotten = "predicted_fall", "true_predictions", "headroom", "recent_load", "lasting_load"
    return memory._replace(
        scale=memory.scale._replace(level=jnp.copy(memory.scale.best)),
        held_load=jnp.minimum(_AFTER_ROLLBACK * jnp.maximum(memory.held_load, 1), _MOST_LOAD),
        **{name: jnp.zeros_like(getattr(memory, name)) for name in forgotten},
    )
