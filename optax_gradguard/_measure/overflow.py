"""Finite gradients that are too large to square.

Adam and its kin keep a mean of squares. One Inf there stays for ever, and the leaf never moves
again. So such a row is exploding, whatever its bound.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._jax.devices import AxisName
from optax_gradguard._measure.norms import row_peaks

# A type is narrow if a healthy leaf's norm can pass the root of its largest number, as float16's
# 256. There the elements are looked at, and elsewhere the norm, which costs no second read.
_NARROW = 1e6
# Clipped to just under the limit of a wide type, a gradient would still swamp Adam's moments for
# tens of thousands of steps. With no better bound, it gets the one that most recipes clip to.
_FALLBACK_BOUND = 1.0
# Some optimizers square a difference of two gradients, which may be twice as large as either.
_MARGIN = 0.5


class Overflow(NamedTuple):
    """What too large a square does to the upper bounds of one step."""

    upper: jax.Array
    """The bounds, lowered below the norm of each row that has such a square."""
    is_huge: jax.Array
    """The rows whose norm can be no level of a healthy run, so that nothing should learn it."""


def bound_overflow(
    rows: Rows, norms: jax.Array, upper: jax.Array, axis_name: AxisName | None, count: jax.Array
) -> Overflow:
    """Lowers the bound of each row whose square overflows its type."""
    limits = np.full(rows.width, np.inf)
    for dtype in {jnp.result_type(leaf.value) for leaf in rows.leaves}:
        is_of_type = rows.where(lambda leaf, dtype=dtype: jnp.result_type(leaf.value) == dtype)
        limits[is_of_type] = math.sqrt(float(jnp.finfo(dtype).max))
    narrow = limits < _NARROW
    limits = jnp.asarray(limits, norms.dtype)

    is_huge = jnp.isfinite(norms) & (norms > limits) & ~narrow
    upper = jnp.where(is_huge & (upper > limits), _FALLBACK_BOUND, upper)
    if narrow.any():

        def is_narrow(leaf: Leaf) -> bool:
            return bool(leaf.layers != 0 and narrow[leaf.first_row])

        peaks = row_peaks(rows, is_narrow, axis_name, count).astype(norms.dtype)
        too_large = jnp.isfinite(norms) & (peaks > limits)
        safe = norms * _MARGIN * limits / jnp.where(too_large, peaks, 1)
        upper = jnp.where(too_large, jnp.minimum(upper, safe), upper)
    return Overflow(upper, is_huge)
