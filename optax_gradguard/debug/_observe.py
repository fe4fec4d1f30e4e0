"""`observe_nonfinite`: a probe that calls the host only when an array holds a NaN or an Inf."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_gradguard._jax.devices import is_on_explicit_axes

_MAX_BLOCK = 128
"""A count of this many flags fits a byte."""


def observe_nonfinite(
    values: jax.Array, *, callback: Callable[[Any, Any], Any], max_indices: int
) -> jax.Array:
    """Returns `values` unchanged, and reports the elements that are not finite, if there are any.

    It works under `jit`, `grad`, `scan` and `vmap`. Under `vmap` each bad member is reported on
    its own, and a clean one is not reported. Finite values cost one read and no call to the host.

    Args:
        values: the array to watch.
        callback: called through `jax.debug.callback` as `callback(count, indices)`, with the
            number of bad elements and the first `max_indices` of their row-major flat indices,
            padded with -1. Call `jax.effects_barrier()` to wait for it.
        max_indices: the length of `indices`. It is static, and may be 0.

    Returns:
        `values`.

    Raises:
        TypeError: if `values` is not a JAX array, `callback` is not callable, or `max_indices` is
            not an integer.
        ValueError: if `max_indices` is negative.

    Examples:
        >>> seen = []
        >>> def note(count, indices):
        ...     seen.append((int(count), indices.tolist()))
        >>> x = jnp.array([[1.0, jnp.nan], [jnp.inf, 4.0]])
        >>> x = gg.observe_nonfinite(x, callback=note, max_indices=3)
        >>> jax.effects_barrier()
        >>> seen
        [(2, [1, 2, -1])]
    """
    if not isinstance(values, jax.Array):
        raise TypeError(
            f"`values` must be a JAX array, got {type(values).__name__}. Convert it with "
            "jnp.asarray, or observe each leaf of a pytree with jax.tree.map."
        )
    if not callable(callback):
        raise TypeError(
            f"`callback` must be a function of (count, indices), got {type(callback).__name__}."
        )
    if isinstance(max_indices, bool) or not isinstance(max_indices, int | np.integer):
        raise TypeError(
            f"`max_indices` must be an integer, got {type(max_indices).__name__}. It sets a "
            "shape, so under jit it must be static."
        )
    if max_indices < 0:
        raise ValueError(f"`max_indices` must be 0 or more, got {max_indices}.")
    if not (values.size and jnp.issubdtype(values.dtype, jnp.inexact)):
        return values
    watched = lax.stop_gradient(values)
    # Outside jit a new watcher is compiled at each call, so clean values go around it.
    is_traced = isinstance(finite := _surely_finite(watched), jax.core.Tracer)
    if is_traced or not finite:
        _watcher(callback, operator.index(max_indices), values.ndim)(watched)
    return values


def _watcher(callback: Callable[[Any, Any], Any], max_indices: int, ndim: int) -> Any:
    """Watches an array of rank `ndim`, with any batch axes in front."""

    def report(counts: Any, indices: Any) -> None:
        for member in np.ndindex(counts.shape):
            if counts[member]:
                callback(counts[member], indices[member])

    def locate(values: jax.Array) -> None:
        bad = _replicated(~jnp.isfinite(values)).reshape(*values.shape[: values.ndim - ndim], -1)
        find = functools.partial(_count_and_locate, max_indices)
        for _ in range(bad.ndim - 1):
            find = jax.vmap(find)
        counts, indices = find(bad)
        lax.cond(counts.any(), lambda: jax.debug.callback(report, counts, indices), lambda: None)

    # Under a plain vmap a cond runs both branches, which would call the host at every step.
    @jax.custom_batching.custom_vmap
    def watch(values: jax.Array) -> jax.Array:
        lax.cond(_surely_finite(values), lambda _: None, locate, values)
        return jnp.array(False)

    @watch.def_vmap
    def watch_batch(size: int, batched: Any, values: jax.Array) -> tuple[jax.Array, bool]:
        return watch(values), False

    def watch_and_keep(values: jax.Array) -> None:
        # JAX 0.7 overlooks effects inside a custom_vmap, and drops it unless an effect reads it.
        lax.cond(watch(values), lambda: jax.debug.callback(lambda: None), lambda: None)

    return watch_and_keep


def _surely_finite(values: jax.Array) -> jax.Array:
    """False if an element is bad, or if the sum overflows. XLA sums faster than it takes `all`."""
    return jnp.isfinite(values.sum(dtype=jnp.float32 if values.dtype.itemsize < 4 else None))


def _replicated(array: jax.Array) -> jax.Array:
    """Explicit sharding refuses to flatten an array."""
    if not is_on_explicit_axes(array):
        return array
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def _count_and_locate(size: int, flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Counts the true flags, and finds the first `size` of them as `jnp.flatnonzero` would.

    That takes 12 bytes for each flag, which XLA would set aside on clean steps too. So this counts
    by blocks, and looks into one block for each index.
    """
    width = min(max(len(flags) // (16 * size + 1), 1), _MAX_BLOCK)
    blocks = jnp.pad(flags, (0, -len(flags) % width)).reshape(-1, width)
    counts = lax.reduce(blocks.astype(jnp.uint8), np.uint8(0), lambda a, b: a + b, (1,)).astype(int)
    ends, ranks = counts.cumsum(), jnp.arange(size)
    block = jnp.searchsorted(ends, ranks, side="right").astype(int)
    wanted = ranks - (ends - counts)[block]
    offset = (blocks[block].cumsum(1) <= wanted[:, None]).sum(1)
    return ends[-1], jnp.where(ranks < ends[-1], block * width + offset, -1)
