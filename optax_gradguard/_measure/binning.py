"""The arithmetic of a histogram: its edges, counts and moments."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.counting import count_in_bins
from optax_gradguard._jax.reductions import sums_and_maxima
from optax_gradguard._measure.means import as_real, mean_terms, safe_mean


class Binned(NamedTuple):
    """A histogram in three arrays, none of them empty even with no bins."""

    counts: jax.Array
    """The count of each bin, then that of the non-finite values."""
    edges: jax.Array
    summary: jax.Array
    """The minimum, maximum, sum, sum of squares, mean and deviation of the finite values."""


def no_bins(rows: int, bins: int, dtype: np.dtype) -> Binned:
    """All zeros, in the shapes of a histogram for each row."""
    return Binned(
        jnp.zeros((rows, bins + 1), jnp.int32),
        jnp.zeros((rows, bins + 1), dtype),
        jnp.zeros((rows, 6), dtype),
    )


class Survey(NamedTuple):
    """What a first read of an array tells about its finite elements."""

    size: jax.Array
    edges: jax.Array
    summary: jax.Array
    """The first five entries of `Binned.summary`."""


def bin_arrays(arrays: Sequence[jax.Array], by_row: Sequence[bool], bins: int) -> list[Binned]:
    """Counts the finite elements of each array in equal bins, from its least to its greatest.

    An array marked in `by_row` gets a histogram for each index of its first axis.
    """
    survey = functools.partial(_survey, bins=bins)
    surveys = [(jax.vmap(survey) if r else survey)(x) for x, r in zip(arrays, by_row, strict=True)]
    # The barrier gives the counting the very edges that are returned, not a second rounding.
    # Around all arrays, it also lets XLA merge their all-reduces on each side of it.
    surveys = lax.optimization_barrier(surveys)
    return [
        (jax.vmap(_fill) if r else _fill)(x, found)
        for x, r, found in zip(arrays, by_row, surveys, strict=True)
    ]


@functools.partial(jax.jit, static_argnames="bins")
def _survey(x: jax.Array, bins: int) -> Survey:
    if x.size > np.iinfo(np.int32).max:
        raise ValueError(
            f"A histogram counts up to 2**31 - 1 elements, but an array has shape {x.shape}. "
            "Split it: for scanned layers, with `stacked=`."
        )
    x = as_real(x)
    finite = jnp.isfinite(x)
    kept = jnp.where(finite, x, 0)
    (size, total, shrunk_total, squares), (high, negated_low) = sums_and_maxima(
        [finite.astype(jnp.int32), *mean_terms(kept), kept * kept],
        [jnp.where(finite, x, -jnp.inf), jnp.where(finite, -x, -jnp.inf)],
    )
    low, high = jnp.where(size > 0, -negated_low, 0), jnp.where(size > 0, high, 0)
    mean = jnp.clip(safe_mean(total, shrunk_total, size), low, high)
    return Survey(size, _edges(low, high, size, bins), jnp.stack([low, high, total, squares, mean]))


@jax.jit
def _fill(x: jax.Array, survey: Survey) -> Binned:
    size, edges, summary = survey
    low, high, _, _, mean = summary
    scale = _scale(low, high)
    counts = count_in_bins(x, as_real, edges, scale, size)
    deviation = _deviation(as_real(x), mean, jnp.maximum(-low, high), size, scale)
    return Binned(jnp.append(counts, x.size - size), edges, jnp.append(summary, deviation))


def _scale(low: jax.Array, high: jax.Array) -> jax.Array:
    """The difference of two finite values can overflow, so huge ones are handled scaled down."""
    is_huge = jnp.maximum(-low, high) > jnp.finfo(low.dtype).max / 16
    return jnp.where(is_huge, 1 / 16, jnp.ones_like(low))


def _edges(least: jax.Array, greatest: jax.Array, size: jax.Array, bins: int) -> jax.Array:
    info, scale = jnp.finfo(least.dtype), _scale(least, greatest)
    # As in NumPy, a constant gets a range of 1 around it, and no values get the range 0 to 1.
    middle = jnp.where(size > 0, least, 0.5)
    low = jnp.where(least == greatest, middle - 0.5, least) * scale
    high = jnp.where(least == greatest, middle + 0.5, greatest) * scale
    # Bins finer than the floats themselves would have equal edges.
    narrowest = bins * jnp.maximum(2 * info.eps * jnp.maximum(-low, high), 4 * info.tiny)
    margin = jnp.maximum(narrowest - (high - low), 0) / 2
    limit = info.max * scale
    low = jnp.clip(low - margin, -limit, limit - narrowest)
    high = jnp.clip(high + margin, narrowest - limit, limit)
    inner = (low + jnp.arange(1, bins, dtype=low.dtype) * ((high - low) / bins)) / scale
    first, last = jnp.minimum(low / scale, least), jnp.maximum(high / scale, greatest)
    return jnp.concatenate([first[None], inner, last[None]])


def _deviation(
    x: jax.Array, mean: jax.Array, peak: jax.Array, size: jax.Array, scale: jax.Array
) -> jax.Array:
    """The standard deviation, from offsets to the mean: the sum of squares would cancel."""
    # In units of the largest element, no square that matters leaves the range of the type.
    unit = jnp.maximum(peak * scale, jnp.finfo(x.dtype).tiny)
    offsets = jnp.where(jnp.isfinite(x), (x * scale - mean * scale) / unit, 0)
    sums, _ = sums_and_maxima([offsets, offsets * offsets])
    first, second = (total / jnp.maximum(size, 1).astype(x.dtype) for total in sums)
    return jnp.sqrt(jnp.maximum(second - first * first, 0)) * unit / scale
