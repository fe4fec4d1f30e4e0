"""The counts of a histogram, in the form that the backend runs without storing much."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.reductions import may_flatten

# The indices of so many elements stay in a CPU's cache.
_BLOCK = 32_768


def count_in_bins(
    x: jax.Array,
    as_real: Callable[[jax.Array], jax.Array],
    edges: jax.Array,
    scale: jax.Array,
    size: jax.Array,
) -> jax.Array:
    """How many finite elements each bin holds.

    Args:
        x: the array.
        as_real: gives any part of it in the type of the edges.
        edges: evenly spaced, from the least of those elements to the greatest or beyond.
        scale: a factor that keeps the difference of any two of them finite.
        size: how many there are.
    """
    if may_flatten(x):
        return _count_in_blocks(x, lambda block: _count_by_index(as_real(block), edges, scale))
    if jax.default_backend() == "cpu":
        # A CPU would store every comparison with every edge.
        return _count_by_index(as_real(x), edges, scale)
    return _count_by_comparing(as_real(x), edges, size)


def _count_by_index(x: jax.Array, edges: jax.Array, scale: jax.Array) -> jax.Array:
    """Works out each element's bin."""
    bins = len(edges) - 1
    low = edges[0] * scale
    density = bins / (edges[-1] * scale - low)
    guess = jnp.clip(((x * scale - low) * density).astype(jnp.int32), 0, bins - 1)
    # Unsigned indices spare the code that wraps negative ones around.
    index = guess.astype(jnp.uint32)
    below, above = (edges.at[i].get(mode="promise_in_bounds") for i in (index, index + 1))
    # Rounding can put the guess one bin off.
    index += (x >= above).astype(jnp.uint32) - (x < below).astype(jnp.uint32)
    index = jnp.where(jnp.isfinite(x), jnp.minimum(index, bins - 1), bins)
    return jnp.zeros(bins + 1, jnp.int32).at[index].add(1, mode="promise_in_bounds")[:-1]


def _count_in_blocks(x: jax.Array, count: Callable[[jax.Array], jax.Array]) -> jax.Array:
    flat = x.ravel()
    whole = x.size - x.size % _BLOCK
    counts = count(flat[whole:])
    if whole:
        starts = np.arange(0, whole, _BLOCK, dtype=np.int32)
        blocks = lax.map(lambda start: count(lax.dynamic_slice(flat, [start], [_BLOCK])), starts)
        counts += blocks.sum(0, dtype=jnp.int32)
    return counts


def _count_by_comparing(x: jax.Array, edges: jax.Array, size: jax.Array) -> jax.Array:
    """Compares each element with each edge: a plain sum, which shards and needs no atomics."""
    axes = tuple(range(x.ndim))
    x = lax.expand_dims(jnp.where(jnp.isfinite(x), x, jnp.inf), [x.ndim])
    below = jnp.sum(x < lax.expand_dims(edges[:-1], axes), axes, jnp.int32)
    return jnp.diff(jnp.append(below, size))
