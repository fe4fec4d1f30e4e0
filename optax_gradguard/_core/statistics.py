"""The one routine for the statistics of a gradient's elements, and the state that keeps them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.binning import bin_arrays, no_bins
from optax_gradguard._core.devices import replicate
from optax_gradguard._core.norms import _Batch
from optax_gradguard._core.reductions import as_real, mean_terms, safe_mean, sums_and_maxima


class StatsState(NamedTuple):
    """State of `track_grad_stats`. Read it with `read_stats`.

    The first axis of the arrays that are not scalars counts leaves, in flatten order.

    Attributes:
        steps_seen: Updates so far.
        measured_at: The update at which the statistics were taken, or 0 before the first.
        threshold_used: The threshold at that update.
        mean_abs: Each leaf's mean absolute value. NaN or Inf if the leaf holds one.
        max_abs: Its largest absolute value, likewise.
        vanishing_counts: How many of its elements are under the threshold.
        sizes: How many elements it has. Both are floats, as a leaf may outgrow int32.
        bin_counts: Private: its histogram's counts.
        bin_edges: Private: the edges. There is just one if no histograms are kept.
        bin_summary: Private: the extremes and moments.
        manifest: Private: the paths and the format version.
    """

    steps_seen: jax.Array
    measured_at: jax.Array
    threshold_used: jax.Array
    mean_abs: jax.Array
    max_abs: jax.Array
    vanishing_counts: jax.Array
    sizes: jax.Array
    bin_counts: jax.Array
    bin_edges: jax.Array
    bin_summary: jax.Array
    manifest: jax.Array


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
    return Statistics(*(jnp.zeros(width, dtype) for _ in range(4)), *no_bins(width, bins, dtype))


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
    parts = _Batch(lax.stop_gradient(values), layers, dtype, None).parts
    groups, by_row, rows = zip(*parts, strict=True)
    arrays = [jnp.stack(group) if len(group) > 1 else group[0] for group in groups]
    order = np.argsort(np.concatenate(rows))

    def pack(results: Sequence[jax.Array], dtype: Any = dtype) -> jax.Array:
        """Joins the results of all arrays into a matrix, with the rows in flatten order."""
        return jnp.concatenate([replicate(jnp.atleast_2d(x)).astype(dtype) for x in results])[order]

    measure = functools.partial(_magnitudes, threshold=threshold)
    magnitudes = pack(
        [(jax.vmap(measure) if r else measure)(x) for x, r in zip(arrays, by_row, strict=True)]
    )
    if not bins:
        return Statistics(*magnitudes.T, *no_bins(len(order), 0, dtype))
    counts, edges, summaries = zip(*bin_arrays(arrays, by_row, bins), strict=True)
    return Statistics(*magnitudes.T, pack(counts, jnp.int32), pack(edges), pack(summaries))


def _magnitudes(x: jax.Array, threshold: jax.Array) -> jax.Array:
    """One row's mean and largest magnitude, its count under the threshold, and its size."""
    x = jnp.abs(as_real(x))
    counter = jnp.int32 if x.size <= np.iinfo(np.int32).max else x.dtype
    # Magnitudes order as their bits do, NaN above all; not every float maximum passes a NaN on.
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    (total, shrunk_total, small), (top_bits,) = sums_and_maxima(
        [*mean_terms(x), (x < threshold.astype(x.dtype)).astype(counter)], [bits]
    )
    peak = lax.bitcast_convert_type(jnp.maximum(top_bits, 0), x.dtype)
    size = jnp.asarray(float(x.size), x.dtype)
    mean = jnp.minimum(safe_mean(total, shrunk_total, size), peak)
    return jnp.stack([mean, peak, small.astype(x.dtype), size])
