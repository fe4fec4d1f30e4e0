"""What statistics and histograms share: several reductions in one read."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import is_on_explicit_axes, on_one_cpu

_CHUNK = 128
_SHRINK = 2.0**-40


def as_real(x: jax.Array) -> jax.Array:
    """The elements as float32 or float64. Complex numbers give their magnitudes."""
    if jnp.iscomplexobj(x):
        return jnp.abs(x)
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def may_flatten(x: jax.Array) -> bool:
    """Whether `x` is whole on one CPU, where reshaping it is free and loops over it pay."""
    return on_one_cpu() and not is_on_explicit_axes(x)


def sums_and_maxima(
    summed: Sequence[jax.Array], maximized: Sequence[jax.Array] = ()
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Reduces arrays of one shape to scalars. There must be at least two, for XLA to fuse them."""
    terms, split = [*summed, *maximized], len(summed)
    if terms[0].size and may_flatten(terms[0]):
        terms = _by_chunk(terms, split)
    sums = [jnp.sum(x, dtype=x.dtype) for x in terms[:split]]
    return sums, [jnp.max(x, initial=_lowest(x.dtype)) for x in terms[split:]]


def mean_terms(x: jax.Array) -> list[jax.Array]:
    """What to sum for `safe_mean`. A sum overflows long before a mean does, so there are two."""
    return [x, x * _SHRINK]


def safe_mean(total: jax.Array, shrunk_total: jax.Array, size: jax.Array) -> jax.Array:
    """The mean, from the sums of `mean_terms`; or 0 for no elements."""
    size = jnp.maximum(size, 1).astype(total.dtype)
    return jnp.where(jnp.isfinite(total), total / size, shrunk_total / (size * _SHRINK))


def _lowest(dtype: Any) -> Any:
    return -np.inf if jnp.issubdtype(dtype, jnp.floating) else np.iinfo(dtype).min


def _by_chunk(terms: Sequence[jax.Array], split: int) -> list[jax.Array]:
    """Reduces short runs of elements, all terms at once.

    XLA's CPU backend stores the whole input of a plain reduction, but fuses that of a variadic
    one. It adds one element after another there, so short runs keep the rounding small.
    """
    size = terms[0].size
    length = min(size, _CHUNK)
    starts = [np.array(0 if i < split else _lowest(x.dtype), x.dtype) for i, x in enumerate(terms)]
    chunks = [
        lax.pad(x.ravel(), start, [(0, -size % length, 0)]).reshape(
            math.ceil(size / length), length
        )
        for x, start in zip(terms, starts, strict=True)
    ]

    def combine(left: Any, right: Any) -> list[jax.Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [a + b if i < split else lax.max(a, b) for i, (a, b) in pairs]

    return lax.reduce(chunks, starts, combine, [1])
