"""The one norm routine."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.rows import Leaf, Rows, row_counts
from optax_gradguard._jax.devices import (
    AxisName,
    Shards,
    after_all,
    all_rows,
    settled,
    with_auto_axes,
)
from optax_gradguard._jax.fences import unfolded
from optax_gradguard._jax.reductions import Reduce, sums_with_fallback
from optax_gradguard._measure.groups import group_leaves, in_row_order


def check_ord(ord: Any, *, any_order: bool = False) -> float:
    """Returns the order as a float. Only `any_order` admits those that are not true norms."""
    if (isinstance(ord, str) and ord == "fro") or (ord is None and any_order):
        return 2.0
    order = float(ord) if isinstance(ord, numbers.Real) and not isinstance(ord, bool) else math.nan
    if math.isnan(order) or (order < 1 and not any_order):
        orders = "a real number" if any_order else "a real number of at least 1"
        raise ValueError(f"`ord` must be {orders}, inf or 'fro'; got {ord!r}.")
    return order


def row_norms(
    rows: Rows, ord: float, axis_name: AxisName | None = (), count: jax.Array | None = None
) -> jax.Array:
    """Measures every row, as one packed vector. It is NaN or Inf where the row holds one.

    With the `count` of updates so far, a sharded step needs fewer collectives: see `after_all`.
    `axis_name` is that of `Shards`. By default each device measures what it holds.
    """
    if not rows.paths:
        return jnp.zeros(rows.width, rows.dtype)
    return _row_norms(rows.values, rows.layers, ord, rows.dtype, axis_name, count)


def row_peaks(
    rows: Rows, wanted: Callable[[Leaf], bool], axis_name: AxisName | None, count: jax.Array
) -> jax.Array:
    """The largest magnitude in each row of the wanted leaves. The others get 0, unread."""
    values = [
        leaf.value if wanted(leaf) else np.zeros((leaf.layers or 0, 0), np.float32)
        for leaf in rows.leaves
    ]
    return _row_norms(values, rows.layers, math.inf, rows.dtype, axis_name, count)


@functools.partial(jax.jit, static_argnums=1)
def combine_norms(norms: jax.Array, ord: float) -> jax.Array:
    """The norm of several rows as one vector, given the norm of each."""
    peak = jnp.max(norms)
    # Dividing by the largest keeps the powers in range.
    unit = jnp.where(jnp.isfinite(peak) & (peak > 0), peak, 1)
    total = peak if math.isinf(ord) else unit * jnp.sum((norms / unit) ** ord) ** (1 / ord)
    # The sum is NaN if any norm is. A literal NaN here would trip `jax_debug_nans` at every step.
    return jnp.where(jnp.isnan(norms).any(), jnp.sum(norms), total)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _row_norms(
    values: Sequence[jax.Array],
    layers: tuple[int | None, ...],
    ord: float,
    dtype: np.dtype,
    axis_name: AxisName | None,
    count: jax.Array | None,
) -> jax.Array:
    def measure(values: Sequence[jax.Array]) -> jax.Array:
        reducer = _RowReducer(values, layers, dtype, axis_name)
        if ord == 2:
            return _euclidean(reducer)
        if ord in (0, 1):
            return reducer.sum(lambda x: _magnitude(x) if ord else jnp.sign(_magnitude(x)))
        return _scaled_by_extreme(reducer, ord)

    values = [*map(settled, values)]
    # A root has no derivative at zero, which would spoil a gradient taken through the optimizer.
    return after_all(with_auto_axes(measure, values), lax.stop_gradient(values), count)


class _RowReducer:
    """Reduces every row of many leaves to one packed vector."""

    def __init__(
        self,
        values: Sequence[jax.Array],
        layers: Sequence[int | None],
        dtype: np.dtype,
        axis_name: AxisName | None,
    ) -> None:
        self.dtype = dtype
        self.shards = Shards(values, row_counts(layers), axis_name)
        self.groups = group_leaves(values, layers)

    def reduce(self, function: Reduce, units: jax.Array | None = None) -> Any:
        """Applies `function(array, axes)` to this device's rows, each divided by its unit.

        Each of its results, one or several, becomes a packed vector.
        """
        results = []
        for group in self.groups:
            x = group.array()
            axes = tuple(range(group.by_row, x.ndim))
            if units is not None:
                x = _magnitude(x)
                unit = lax.expand_dims(units[group.rows if group.by_row else group.rows[0]], axes)
                x = x / unit.astype(x.dtype)
            results.append(function(x, axes))
        return jax.tree.map(self._pack, *results)

    def _pack(self, *results: jax.Array) -> jax.Array:
        parts = [all_rows(jnp.atleast_1d(x).astype(self.dtype)) for x in results]
        return in_row_order(self.groups, parts)

    def sum(
        self, function: Callable[[jax.Array], jax.Array], units: jax.Array | None = None
    ) -> jax.Array:
        """Sums `function(element)` over each row, on all devices."""
        return self.shards.sum(self.reduce(lambda x, axes: jnp.sum(function(x), axes), units))


def widen(x: jax.Array) -> jax.Array:
    """Half precision as float32, in which small factors and squares do not underflow."""
    return x.astype(jnp.float32) if jnp.finfo(x.dtype).bits < 32 else x


def _magnitude(x: jax.Array) -> jax.Array:
    return jnp.abs(widen(x))


def _square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def _growth(dtype: Any) -> float:
    """A divisor for the elements that keeps their sum of squares finite whenever their norm is."""
    return 2.0 ** (66 if jnp.finfo(dtype).bits <= 32 else 514)


def _shrunk_squares(x: jax.Array) -> jax.Array:
    x = widen(x)
    # XLA would otherwise square the scale first, which underflows to zero.
    return _square(x * unfolded(jnp.asarray(1 / _growth(x.dtype), x.dtype)))


def _euclidean(reducer: _RowReducer) -> jax.Array:
    """The 2-norm. Squares overflow long before a norm does, so there is a second, scaled sum."""
    growth = np.zeros(reducer.shards.width, reducer.dtype)
    for group in reducer.groups:
        growth[group.rows] = _growth(group.leaves[0].dtype)
    plain, shrunk = sums_with_fallback(
        lambda x: _square(widen(x)), _shrunk_squares, reducer.reduce, reducer.shards.sum
    )
    return jnp.where(jnp.isfinite(plain), jnp.sqrt(plain), jnp.sqrt(shrunk) * growth)


def _scaled_by_extreme(reducer: _RowReducer, ord: float) -> jax.Array:
    """Any other order, in units of the element that weighs most, so that powers stay in range."""
    sign = math.copysign(1, ord)

    def extreme_of(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return jnp.max(sign * _magnitude(x), axes, initial=-jnp.inf if x.size else 0)

    extreme = jnp.abs(reducer.shards.max(reducer.reduce(extreme_of)))
    if not math.isinf(ord):
        usable = jnp.isfinite(extreme) & (extreme > 0)
        powers = reducer.sum(lambda x: x**ord, jnp.where(usable, extreme, 1))
        extreme = jnp.where(usable, extreme * powers ** (1 / ord), extreme)
    # Not every backend's maximum passes a NaN on, and a negative order would hide an Inf.
    bad = reducer.sum(lambda x: jnp.where(jnp.isfinite(x), 0, _magnitude(x)))
    return jnp.where(bad == 0, extreme, bad)
