"""The limit on each row's update, as a share of the size of its weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.checks import check_number, concrete_number
from optax_gradguard._core.patterns import alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import LimitMemory
from optax_gradguard._measure.adaptive import adaptive
from optax_gradguard._measure.bounds import Limit, Side, limit_at

MaxRatio = Limit | Mapping[Any, Limit]

# Smaller weights count as this large, or a leaf that starts at zero could never leave it.
_LEAST_RMS = 0.1
# Nothing tells how large such a leaf should be. It counts as large as a square matrix of as many
# elements usually starts, which for a small leaf is more.
_STARTS_AT_ZERO = 0.01

# A row whose gradient keeps asking it to grow, or to shrink, has far to go. Its limit is raised.
_PULL_RATE = 0.1
_PULL_FROM = 0.3
_PULL_TO = 0.7
_MOST_RAISED = 30.0

# A row that is far over its limit no longer follows the schedule of the rate. It would never
# settle, and its weights would grow without end. So the longer that lasts, the shorter its steps.
_FAR_OVER = 4
_STRAIN_STEPS = 300
_MOST_STRAIN = 30_000
_RELIEF = 0.95

_RECENT_RATE = 0.1
_TIGHTENING = 0.1
_LOOSEST_TIGHTENED = 0.01
_LEAST_SHARE_OF_LOOSEST = 0.01
_CALM_STEPS = 500
_EASING = 2 ** (1 / 200)


class RatioBound(Side):
    """`max_ratio`, checked. It is matched to the rows as the guard's bounds are."""

    def __post_init__(self) -> None:
        entries: dict[str, Any] = {self.name: self.bound}
        if isinstance(self.bound, Mapping):
            for pattern in self.bound:
                alternatives(pattern, f"each key of {self.name}")
            entries = {f"{self.name}[{key!r}]": value for key, value in self.bound.items()}
        for name, value in entries.items():
            if value is None or (callable(value) and value is not adaptive):
                continue
            number = None if getattr(value, "shape", ()) else concrete_number(value)
            if number is not None and not number > 0:
                raise ValueError(
                    f"`{name}` must be positive, or None for no limit; got {number:g}. "
                    "To freeze a leaf, use optax.selective_transform."
                )
            expected = "None, a number, a schedule, or a dict from pattern to one of those"
            check_number(value, name, expected=expected)

    @property
    def name(self) -> str:
        return "max_ratio"

    def at(self, rows: Rows, count: jax.Array) -> jax.Array:
        """Each row's `max_ratio` after `count` updates, or Inf for none."""
        ratios = jnp.full(rows.width, jnp.inf, jnp.float32)
        for marks, bound in self.assign(rows):
            ratios = jnp.where(marks, jnp.maximum(limit_at(bound, count, jnp.float32), 0), ratios)
        return ratios


def fresh_limit(width: int) -> LimitMemory:
    """Nothing learned, and nothing tightened."""
    vectors = [jnp.zeros(width, jnp.float32) for _ in LimitMemory._fields[:-1]]
    return LimitMemory._make([*vectors, jnp.zeros((), jnp.int32)])


def set_least_sizes(memory: LimitMemory, norms: jax.Array, elements: np.ndarray) -> LimitMemory:
    """At the first step, chooses the norm that each row counts as having if its own is smaller."""
    root = np.sqrt(np.maximum(elements, 1))
    from_zero = norms.astype(jnp.float32) < _STARTS_AT_ZERO * root
    least = jnp.maximum(_LEAST_RMS * root, jnp.where(from_zero, np.sqrt(root), 0))
    return memory._replace(least_sizes=jnp.where(memory.least_sizes > 0, memory.least_sizes, least))


def follow_pull(memory: LimitMemory, outward: jax.Array, counts: jax.Array) -> LimitMemory:
    """Takes in the cosine between each row's weights and its negated gradient, where it counts."""
    pull = memory.pull + _PULL_RATE * (outward.astype(jnp.float32) - memory.pull)
    return memory._replace(pull=jnp.where(counts, pull, memory.pull))


def in_force(memory: LimitMemory, max_ratios: jax.Array) -> jax.Array:
    """Each row's limit: raised if the row has far to go, and lowered after a rollback."""
    far = jnp.clip((jnp.abs(memory.pull) - _PULL_FROM) / (_PULL_TO - _PULL_FROM), 0, 1)
    raised = max_ratios * _MOST_RAISED**far
    return jnp.where(memory.tightened > 0, jnp.minimum(raised, memory.tightened), raised)


def hold_back(
    memory: LimitMemory, asked: jax.Array, limits: jax.Array, counts: jax.Array
) -> tuple[LimitMemory, jax.Array]:
    """Returns how far each row may move, given the step that it `asked` for."""
    over = asked > limits
    strain = jnp.where(over, memory.strain, _RELIEF * memory.strain)
    strain = jnp.where(asked > _FAR_OVER * limits, jnp.minimum(strain + 1, _MOST_STRAIN), strain)
    allowed = jnp.where(over, limits / jnp.sqrt(1 + memory.strain / _STRAIN_STEPS), limits)
    return memory._replace(strain=jnp.where(counts & (asked > 0), strain, memory.strain)), allowed


def follow_steps(memory: LimitMemory, ratios: jax.Array, calm: jax.Array) -> LimitMemory:
    """Takes in the size of each row's step, and eases a tightened limit after a long calm."""
    ratios = ratios.astype(jnp.float32)
    recent = memory.recent + _RECENT_RATE * (ratios - memory.recent)
    recent = jnp.where(memory.recent > 0, recent, ratios)
    eased = jnp.where(memory.tightened < 1, memory.tightened * _EASING, 0)
    return memory._replace(
        recent=jnp.where((ratios > 0) & jnp.isfinite(ratios), recent, memory.recent),
        tightened=jnp.where(calm & (memory.calm_needed == 0), eased, memory.tightened),
        calm_needed=jnp.maximum(memory.calm_needed - calm.astype(jnp.int32), 0),
    )


def tighten(memory: LimitMemory, rollbacks: jax.Array) -> LimitMemory:
    """Sets the limit below the steps that led to a rollback, for longer after each one."""
    below = jnp.minimum(_TIGHTENING * memory.recent, _LOOSEST_TIGHTENED)
    # A row that happened to stand still must not be frozen for it.
    below = jnp.maximum(below, _LEAST_SHARE_OF_LOOSEST * jnp.max(below, -1, keepdims=True))
    return memory._replace(
        pull=jnp.zeros_like(memory.pull),
        strain=jnp.zeros_like(memory.strain),
        recent=jnp.zeros_like(memory.recent),
        tightened=jnp.where(below > 0, below, memory.tightened),
        calm_needed=_CALM_STEPS * jnp.minimum(rollbacks, 1000),
    )
