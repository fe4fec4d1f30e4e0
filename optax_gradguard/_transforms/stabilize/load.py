"""A step's load: its size, in units of the step that suits most models.

It is the larger of two measures. The change of the loss that the step predicts shows a fine-tune's
rate, and how far it moves what the matrices compute shows that of a model from scratch. The
constants put the tuned runs of `make bench-rescue` near 1.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import LossScale, RateMemory
from optax_gradguard._measure.movement import Movement, quotient

FIRST_STEPS = 12
"""Until then nothing is taken for lasting: a fresh optimizer's first steps are its largest."""

# A step may predict this share of the loss, and more as the run shows that it makes progress.
_SHARE_OF_LOSS, _SHARE_OF_PROGRESS = 0.06, 0.2
# A change within this much of the batches' noise is small, even for a loss that is near zero.
_SHALLOW_NOISE, _DEEP_NOISE = 1.0, 0.5
# A loss that is zero or negative at first, as a policy gradient's is, has no size, and steps of
# many times its noise are healthy. Tuned ones reach 16 times, and ruinous ones several hundred.
_SIZELESS_NOISE = 30.0
# A first loss this many times the next ones was a bad start, and is no measure of the run.
_BAD_START = 10
# The level of the loss rests on about five steps, so that it shows a setback soon.
_LEVEL_RATE = 0.2
# Few examples feel a change to a leaf of which a batch uses less than this share.
_SPARSE = 0.25

# How far a step may move the output of a matrix. Changes add up through a deep model, and can ruin
# it for good, so it is allowed less. Between these counts of matrices, the two are blended.
_SHALLOW_GAIN, _DEEP_GAIN = 0.14, 0.026
_SHALLOW_COUNT, _DEEP_COUNT = 3, 9
# A step that hardly moves the matrices only swings across a sharp valley, as plain SGD does, and
# leaves no mark. So in a deep model the predicted change counts for at most this many such moves.
_MOST_OVER_GAIN = 6.0
# A narrower matrix counts for a part of one, and one under the second width counts as a vector.
_FULL_WIDTH, _LEAST_WIDTH = 64, 4
# A matrix that shrinks its input by more than this is measured as if it did not, or a start from
# small weights or zeros could never be left.
_LEAST_WEIGHT_GAIN = 0.5
# The cosine of Adam's first step with its gradient. That of SGD is 1, but its step is no sharper.
_SHARPEST = 0.7
# The peak cosine fades as this power of the steps: slowly, as it tells the kind of optimizer.
_FADING = 0.1
# A model bears larger steps after a warm-up, so from here the allowance grows with the run's age.
_YOUNG_STEPS = 50


class Load(NamedTuple):
    """What is measured of one step."""

    size: jax.Array
    depth: jax.Array
    """From 0 for a model of a few matrices, to 1 for one of many."""
    is_setback: jax.Array
    """Whether the loss is far above its best, where steep gradients make any step look large."""


def matrix_sides(rows: Rows) -> np.ndarray:
    """The short and the long side of each row, with its axes split into the squarest matrix."""
    sides = np.ones((2, rows.width), np.float32)
    for leaf in rows.leaves:
        shape = leaf.shape[leaf.layers is not None :]
        size = max(math.prod(shape), 1)
        lefts = itertools.accumulate(shape, lambda a, b: max(a * b, 1), initial=1)
        short = max(min(left, size // left) for left in lefts)
        count = 1 if leaf.layers is None else leaf.layers
        sides[:, leaf.first_row : leaf.first_row + count] = [[short], [size // short]]
    return sides


def age(steps: jax.Array) -> jax.Array:
    """1 for a young run, and then the root of how many times as old it is."""
    return jnp.sqrt(jnp.maximum(steps.astype(jnp.float32) / _YOUNG_STEPS, 1))


def measure_load(
    memory: RateMemory, moved: Movement, trust: jax.Array, sides: jax.Array, loss: jax.Array | None
) -> tuple[RateMemory, Load]:
    """Measures the step that `inner` asks for.

    Args:
        memory: With this step counted.
        moved: In float32.
        trust: For each row, the share of its gradient that is no spike.
        sides: As from `matrix_sides`.
        loss: The loss before the step, if it is known.
    """
    short, long = sides
    density = jnp.minimum(moved.active / (_SPARSE * short * long), 1)

    is_matrix = (short >= _LEAST_WIDTH) & (moved.update_norms > 0)
    weights = jnp.where(is_matrix, jnp.minimum(short / _FULL_WIDTH, 1), 0)
    count = weights.sum()
    cosine = quotient(jnp.sum(weights * jnp.abs(moved.cosines)), count)
    faded = memory.peak_cosine * (1 - _FADING / memory.steps.astype(jnp.float32))
    memory = memory._replace(peak_cosine=jnp.maximum(faded, cosine))
    # An update that follows its gradient has that gradient's few directions, and acts with most of
    # its norm. One that is spread over all directions, as Muon's is, acts with little of it.
    sharpness = jnp.minimum(memory.peak_cosine, _SHARPEST) ** 2 / _SHARPEST
    own_gains = jnp.fmax(moved.weight_norms / jnp.sqrt(long), _LEAST_WEIGHT_GAIN)
    gains = density * quotient(moved.update_norms * jnp.sqrt(short / long), own_gains)
    depth = jnp.clip((count - _SHALLOW_COUNT) / (_DEEP_COUNT - _SHALLOW_COUNT), 0, 1)
    allowed = _SHALLOW_GAIN * (_DEEP_GAIN / _SHALLOW_GAIN) ** depth * age(memory.steps)
    size = sharpness * quotient(jnp.sum(weights * gains), count) / allowed
    if loss is None:
        return memory, Load(size, depth, jnp.zeros((), bool))

    scale = _follow_loss(memory.scale, loss)
    unit = _SHARE_OF_LOSS * jnp.maximum(scale.start, scale.level)
    unit += _SHARE_OF_PROGRESS * (scale.start - scale.best)
    noises = _SHALLOW_NOISE + depth * (_DEEP_NOISE - _SHALLOW_NOISE)
    unit = jnp.maximum(unit, jnp.where(scale.start > 0, noises, _SIZELESS_NOISE) * scale.noise)
    predicted = quotient(jnp.sum(density * trust * jnp.abs(moved.slopes)), unit)
    excess = jnp.maximum(quotient(predicted, _MOST_OVER_GAIN * size), 1)
    size = jnp.maximum(size, predicted / excess**depth)
    is_setback = (unit > 0) & (scale.level - scale.best > 3 * unit)
    return memory._replace(scale=scale), Load(size, depth, is_setback)


def _follow_loss(old: LossScale, loss: jax.Array) -> LossScale:
    seen = jnp.minimum(old.seen + 1, FIRST_STEPS + 1)
    count, is_first, is_early = seen.astype(jnp.float32), seen == 1, seen <= FIRST_STEPS
    noise = old.noise + (jnp.abs(loss - old.latest) - old.noise) / jnp.maximum(count - 1, 1)
    new = LossScale(
        seen=seen,
        start=jnp.where(is_first | (is_early & (loss < 0) & (old.start > 0)), loss, old.start),
        latest=loss,
        level=old.level + jnp.maximum(1 / count, _LEVEL_RATE) * (loss - old.level),
        best=old.best,
        noise=jnp.where(is_early & ~is_first, noise, old.noise),
    )
    new = new._replace(best=jnp.where(is_first, loss, jnp.minimum(old.best, new.level)))
    was_bad = (seen == 2) & (loss > 0) & (old.start > _BAD_START * loss)
    again = LossScale(old.seen, loss, loss, loss, loss, old.noise)
    return jax.tree.map(lambda a, b: jnp.where(was_bad, a, b), again, new)
