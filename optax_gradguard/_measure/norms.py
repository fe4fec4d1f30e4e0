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

from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._jax.devices import (
    AxisName,
    Shards,
    after_all,
    all_rows,
    on_one_cpu,
    on_one_device,
    settled,
    with_auto_axes,
)
from optax_gradguard._jax.fences import unfolded, unshared
from optax_gradguard._measure.groups import group_leaves

_CHUNK = 512

Reduce = Callable[[jax.Array, tuple[int, ...]], Any]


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
        batch = _Batch(values, layers, dtype, axis_name)
        if ord == 2:
            return _euclidean(batch)
        if ord in (0, 1):
            return batch.sum(lambda x: _magnitude(x) if ord else jnp.sign(_magnitude(x)))
        return _scaled_by_extreme(batch, ord)

    values = [*map(settled, values)]
    # A root has no derivative at zero, which would spoil a gradient taken through the optimizer.
    return after_all(with_auto_axes(measure, values), lax.stop_gradient(values), count)


class _Batch:
    """Reduces every row of many leaves to one packed vector."""

    def __init__(
        self,
        values: Sequence[jax.Array],
        layers: Sequence[int | None],
        dtype: np.dtype,
        axis_name: AxisName | None,
    ) -> None:
        self.dtype = dtype
        self.shards = Shards(values, [1 if n is None else n for n in layers], axis_name)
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
        order = np.argsort(np.concatenate([group.rows for group in self.groups]))
        packed = jnp.concatenate([all_rows(jnp.atleast_1d(x).astype(self.dtype)) for x in results])
        return packed if (np.diff(order) == 1).all() else packed[order]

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


def _sum_squares(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sum(_square(widen(unshared(x))), axes)


def _growth(dtype: Any) -> float:
    """A divisor for the elements that keeps their sum of squares finite whenever their norm is."""
    return 2.0 ** (66 if jnp.finfo(dtype).bits <= 32 else 514)


def _shrunk_squares(x: jax.Array) -> jax.Array:
    x = widen(x)
    # XLA would otherwise square the scale first, which underflows to zero.
    return _square(x * unfolded(jnp.asarray(1 / _growth(x.dtype), x.dtype)))


def _sum_pair(first: jax.Array, second: jax.Array, axes: Sequence[int]) -> Sequence[jax.Array]:
    """Two sums as one reduction, which XLA fuses with the making of both inputs."""
    zero = np.zeros((), first.dtype)
    return lax.reduce((first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)


def sum_in_place(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum for which XLA's CPU backend reserves no copy of `x`."""
    kept = x.shape[: x.ndim - len(axes)]
    size = math.prod(x.shape[len(kept) :])
    # The pairs are added one by one, so short chunks keep the rounding small.
    padding = [(0, 0)] * len(kept) + [(0, -size % _CHUNK)]
    chunks = jnp.pad(x.reshape(*kept, size), padding).reshape(*kept, -(-size // _CHUNK), _CHUNK)
    first, second = _sum_pair(chunks, chunks, [len(kept) + 1])
    return jnp.sum(first / 2 + second / 2, -1)


def _both_sums(batch: _Batch) -> Sequence[jax.Array]:
    """The sums of the plain and of the shrunk squares, on this device."""

    def apart() -> Sequence[jax.Array]:
        return batch.reduce(
            lambda x, axes: [_sum_squares(x, axes), jnp.sum(_shrunk_squares(x), axes)]
        )

    def paired() -> Sequence[jax.Array]:
        return batch.reduce(
            lambda x, axes: [*_sum_pair(_square(widen(x)), _shrunk_squares(x), axes)]
        )

    # One reduction of pairs is fastest on a GPU. It is not used across devices, where XLA would
    # gather the shards, nor on a CPU, which rounds it badly. The choice waits for the compiler,
    # as a machine with a GPU may still run a step on its CPU.
    return lax.platform_dependent(cpu=apart, default=paired) if on_one_device() else apart()


def _euclidean(batch: _Batch) -> jax.Array:
    """The 2-norm. Squares overflow long before a norm does, so there is a second, scaled sum."""
    growth = np.zeros(batch.shards.width, batch.dtype)
    for group in batch.groups:
        growth[group.rows] = _growth(group.leaves[0].dtype)

    if on_one_cpu():
        # On one CPU a second pass over the gradient is slow and a branch costs nothing, so the
        # scaled sum is taken only on a step where the plain one overflows.
        plain = batch.shards.sum(batch.reduce(_sum_squares))
        shrunk = lax.cond(
            jnp.isfinite(plain).all(),
            lambda: plain,
            lambda: batch.shards.sum(
                batch.reduce(lambda x, axes: sum_in_place(_shrunk_squares(x), axes))
            ),
        )
    else:
        # A branch would stall an accelerator and need collectives of its own.
        plain, shrunk = batch.shards.sum(jnp.stack(_both_sums(batch)))
    return jnp.where(jnp.isfinite(plain), jnp.sqrt(plain), jnp.sqrt(shrunk) * growth)


def _scaled_by_extreme(batch: _Batch, ord: float) -> jax.Array:
    """Any other order, in units of the element that weighs most, so that powers stay in range."""
    sign = math.copysign(1, ord)

    def extreme_of(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return jnp.max(sign * _magnitude(x), axes, initial=-jnp.inf if x.size else 0)

    extreme = jnp.abs(batch.shards.max(batch.reduce(extreme_of)))
    if not math.isinf(ord):
        usable = jnp.isfinite(extreme) & (extreme > 0)
        powers = batch.sum(lambda x: x**ord, jnp.where(usable, extreme, 1))
        extreme = jnp.where(usable, extreme * powers ** (1 / ord), extreme)
    # Not every backend's maximum passes a NaN on, and a negative order would hide an Inf.
    bad = batch.sum(lambda x: jnp.where(jnp.isfinite(x), 0, _magnitude(x)))
    return jnp.where(bad == 0, extreme, bad)
