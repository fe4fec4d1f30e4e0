"""From the update that `inner` asked for to the one that the params get."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._core.stabilize_state import SnapshotMemory
from optax_gradguard._jax.fences import fence_factors
from optax_gradguard._measure.movement import bounded
from optax_gradguard._measure.norms import widen
from optax_gradguard._transforms.stabilize.rollback import Course


def final_updates(
    asked: Rows,
    factors: jax.Array,
    weights: list[jax.Array],
    rollback: SnapshotMemory | None,
    course: Course,
) -> Any:
    """Scales each row by its factor and zeroes what is not finite, or leads to a snapshot."""
    starts = tuple(leaf.first_row for leaf in asked.leaves)
    factors, traced_starts, steers = fence_factors(factors, starts, course.steers)
    snapshots = [dict(flatten_with_keys(x)) for x in rollback.snapshots] if rollback else []
    current = {leaf.keys: x for leaf, x in zip(asked.leaves, weights, strict=True)}

    def finish(leaf: Leaf) -> jax.Array:
        update = _scale(leaf.value, leaf.take(factors, traced_starts.get(leaf.first_row)))
        if not snapshots:
            return update
        first, second = (snapshot[leaf.keys] for snapshot in snapshots)
        return _lead(steers, course.slot, first, second, current[leaf.keys], update)

    return asked.map(finish)


@jax.jit
def _scale(update: jax.Array, factor: jax.Array) -> jax.Array:
    safe = bounded(update)
    scaled = (safe * factor.astype(safe.dtype)).astype(update.dtype)
    return jnp.where((factor == 1) & jnp.isfinite(update), update, scaled)


@jax.jit
def _lead(
    steers: jax.Array,
    slot: jax.Array,
    first: jax.Array,
    second: jax.Array,
    weights: jax.Array,
    update: jax.Array,
) -> jax.Array:
    target = widen(jnp.where(slot == 0, first, second))
    way = (target - weights.astype(target.dtype)).astype(update.dtype)
    return jnp.where(steers, jnp.where(jnp.isfinite(way), way, jnp.zeros_like(way)), update)
