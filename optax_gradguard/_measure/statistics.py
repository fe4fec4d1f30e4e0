"""The one routine for the statistics of a gradient's elements."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import all_rows, on_one_device, with_auto_axes
from optax_gradguard._jax.reductions import sums_and_maxima
from optax_gradguard._measure.binning import bin_arrays, no_bins
from optax_gradguard._measure.groups import group_leaves
from optax_gradguard._measure.means import as_real, mean_terms, safe_mean


class Statistics(NamedTuple):
    """The fields of `StatsState` that have an entry for each row."""

    mean_abs: jax.Array
    max_abs: jax.Array
    vanishing_counts: jax.Array
    sizes: jax.Array
    bin_counts: jax.Array
    bin_edges: jax.Array
    bin_summary: jax.Array


def no_statistics(width: int, bins: int, dtype: np.dtype) -> Statistics:
    """All zeros. Each field has its own: a shared buffer cannot be donated."""
    vectors = [jnp.zeros(width, dtype) for _ in range(4)]
    return Statistics._make([*vectors, *no_bins(width, bins, dtype)])


@functools.partial(jax.jit, static_argnames=("layers", "bins", "dtype"))
def row_statistics(
    values: Sequence[jax.Array],
    threshold: jax.Array,
    *,
    layers: tuple[int | None, ...],
    bins: int,
    dtype: np.dtype,
) -> Statistics:
    """Measures every row of some leaves, given as the `value` and `layers` of each `Leaf`."""
    if not any(n != 0 for n in layers):
        return no_statistics(1, bins, dtype)
    return with_auto_axes(functools.partial(_measure, layers, bins, dtype), values)(
        values, threshold
    )


def _measure(
    layers: tuple[int | None, ...], bins: int, dtype: np.dtype, values: Any, threshold: jax.Array
) -> Statistics:
    groups = group_leaves(lax.stop_gradient(values), layers)
    arrays, (_, by_row, rows) = [group.array() for group in groups], zip(*groups, strict=True)
    order = np.argsort(np.concatenate(rows))

    def pack(results: Sequence[jax.Array], dtype: Any = dtype) -> jax.Array:
        """Joins the results of all arrays into a matrix, with the rows in flatten order."""
        return jnp.concatenate([all_rows(jnp.atleast_2d(x)).astype(dtype) for x in results])[order]

    measure = functools.partial(_magnitudes, threshold=threshold)
    magnitudes = pack(
        [(jax.vmap(measure) if r else measure)(x) for x, r in zip(arrays, by_row, strict=True)]
    )
    sizes = np.concatenate(
        [np.full(len(r), x.size / max(len(r), 1)) for x, r in zip(arrays, rows, strict=True)]
    )
    total, shrunk_total, small, peak = magnitudes.T
    sizes = jnp.asarray(sizes[order], dtype)
    found = jnp.minimum(safe_mean(total, shrunk_total, sizes), peak), peak, small, sizes
    if not bins:
        return Statistics(*found, *no_bins(len(order), 0, dtype))
    counts, edges, summaries = zip(*bin_arrays(arrays, by_row, bins), strict=True)
    return Statistics(*found, pack(counts, jnp.int32), pack(edges), pack(summaries))


def _magnitudes(x: jax.Array, threshold: jax.Array) -> jax.Array:
    """One row's two sums of magnitudes, its count under the threshold, and its largest."""
    x = jnp.abs(as_real(x))
    # Across devices, a count in floats shares the all-reduce of the sums.
    counter = jnp.int32 if on_one_device() and x.size <= np.iinfo(np.int32).max else x.dtype
    # Magnitudes order as their bits do, NaN above all; not every float maximum passes a NaN on.
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    (total, shrunk_total, small), (top_bits,) = sums_and_maxima(
        [*mean_terms(x), (x < threshold.astype(x.dtype)).astype(counter)], [bits]
    )
    peak = lax.bitcast_convert_type(jnp.maximum(top_bits, 0), x.dtype)
    return jnp.stack([total, shrunk_total, small.astype(x.dtype), peak])
