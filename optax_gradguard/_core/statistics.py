"""The one routine for the statistics of a gradient's elements, and the state that keeps them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.binning import bin_array, no_bins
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

    def measure(x: jax.Array) -> list[jax.Array]:
        fields = [*_magnitudes(x, threshold), *(bin_array(x, bins) if bins else ())]
        return [f.astype(dtype) if jnp.issubdtype(f.dtype, jnp.floating) else f for f in fields]

    parts = _Batch(lax.stop_gradient(values), layers, dtype, None).parts
    results = []
    for arrays, has_row_axis, _ in parts:
        x = jnp.stack(arrays) if len(arrays) > 1 else arrays[0]
        fields = jax.vmap(measure)(x) if has_row_axis else [field[None] for field in measure(x)]
        results.append([replicate(field) for field in fields])
    order = np.argsort(np.concatenate([rows for _, _, rows in parts]))
    packed = [jnp.concatenate(pieces)[order] for pieces in zip(*results, strict=True)]
    return Statistics(*packed, *(() if bins else no_bins(len(order), 0, dtype)))


def _magnitudes(x: jax.Array, threshold: jax.Array) -> list[jax.Array]:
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
    return [mean, peak, small.astype(x.dtype), size]
