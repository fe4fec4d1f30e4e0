"""What depends on where a step runs: the backend, and the shards of `shard_map`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AxisName = Hashable | tuple[Hashable, ...]

_MOST_ROWS_SUMMED = 256


def on_one_device() -> bool:
    """Whether no array can be sharded. Automatic sharding is not visible while tracing."""
    return jax.device_count() == 1


def on_one_cpu() -> bool:
    """Whether a branch is free: no accelerator waits for it, and no collective is inside."""
    return on_one_device() and jax.default_backend() == "cpu"


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The mesh axes along which `x` differs between devices, inside `shard_map`."""
    aval: Any = jax.typeof(x)
    if hasattr(aval, "manual_axis_type"):
        return getattr(aval.manual_axis_type, "varying", frozenset())
    return getattr(aval, "vma", frozenset())


def is_on_explicit_axes(x: Any) -> bool:
    """Whether the type of an array names an axis of a mesh."""
    sharding: Any = jax.typeof(x).sharding
    return has_reduction_mark(x) or any(sharding.spec)


def has_reduction_mark(x: Any) -> bool:
    """Whether an array's `PartitionSpec` has `reduced` or `unreduced` axes."""
    spec = getattr(getattr(jax.typeof(x), "sharding", None), "spec", None)
    return bool(getattr(spec, "reduced", None) or getattr(spec, "unreduced", None))


def on_any_device(flag: Any, like: jax.Array) -> jax.Array:
    """Inside `shard_map`, whether a flag is set on any of the devices that agree on `like`."""
    flag = jnp.asarray(flag)
    axes = tuple(sorted(varying_axes(flag) - varying_axes(like), key=str))
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag


def with_auto_axes(function: Callable[..., Any], values: Sequence[jax.Array]) -> Any:
    """Lets the compiler shard a function of `values`, whose results every device then holds.

    Explicit mesh axes would need a sharding spelled out for every small intermediate result.
    """
    explicit: list[Any] = [jax.typeof(x).sharding for x in values if is_on_explicit_axes(x)]
    if not explicit:
        return function
    whole = jax.sharding.NamedSharding(explicit[0].mesh, jax.sharding.PartitionSpec())
    automatic = jax.sharding.auto_axes(function, out_sharding=whole)
    return lambda *args: automatic(*jax.tree.map(settled, args))


def settled(x: Any) -> Any:
    """An array without the marks `reduced` and `unreduced`. Partial sums are added up."""
    if not has_reduction_mark(x):
        return x
    sharding: Any = jax.typeof(x).sharding
    spec = jax.sharding.PartitionSpec(*getattr(sharding.spec, "partitions", sharding.spec))
    return jax.sharding.reshard(x, jax.sharding.NamedSharding(sharding.mesh, spec))


def all_rows(results: jax.Array) -> jax.Array:
    """Gives every device the results of a stacked leaf, whose layers may lie on different ones."""
    if on_one_device() or not 1 < len(results) <= _MOST_ROWS_SUMMED:
        return results
    # As a sum, this joins the other all-reduces. A gather would be one collective for each leaf.
    own_row = np.eye(len(results), dtype=bool)[(..., *[None] * (results.ndim - 1))]
    return jnp.where(own_row, results[:, None], 0).sum(0, dtype=results.dtype)


def after_all(
    function: Callable[[Sequence[jax.Array]], Any],
    values: Sequence[jax.Array],
    count: jax.Array | None,
) -> Any:
    """Returns `function(values)`, begun only when all of the values are there.

    XLA merges all-reduces in program order, until one depends on another. Were each leaf measured
    right after the all-reduce that makes its gradient, neither kind could be merged.
    """
    if count is None or on_one_device() or any(map(varying_axes, values)):
        return function(values)
    if jax.default_backend() != "cpu":
        return function(lax.optimization_barrier(values))
    # The CPU backend drops barriers before it merges, but keeps a branch that it cannot foresee.
    # A count is never negative, so the branch is always taken.
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, values))
    return lax.cond(count >= 0, function, lambda _: zeros, values)


class Shards:
    """Joins the devices' partial results for all rows in one collective."""

    def __init__(
        self, values: Sequence[jax.Array], counts: Sequence[int], axis_name: AxisName | None
    ) -> None:
        self.width = sum(counts)
        self.split: dict[Hashable, np.ndarray] = {}
        if axis_name is None:
            return
        for axis in axis_name if isinstance(axis_name, tuple) else (axis_name,):
            _require_tracked(axis)
            split = np.repeat([axis in varying_axes(x) for x in values], counts)
            if split.any():
                self.split[axis] = split

    def sum(self, partials: jax.Array) -> jax.Array:
        """Adds up the shards of each row. The last axis counts rows."""
        for axis, split in self.split.items():
            # A row that every device holds whole must count once.
            counted = split | (lax.axis_index(axis) == 0)
            partials = jnp.where(jnp.broadcast_to(counted, partials.shape), partials, 0)
        return lax.psum(partials, tuple(self.split)) if self.split else partials

    def max(self, partials: jax.Array) -> jax.Array:
        """Takes the largest over the shards of each row."""
        return lax.pmax(partials, tuple(self.split)) if self.split else partials


def _require_tracked(axis: Hashable) -> None:
    try:
        index = lax.axis_index(axis)
    except NameError:
        raise ValueError(
            f"`axis_name` holds {axis!r}, but no enclosing `shard_map` has that axis. "
            "Under `jit`, sharded or not, leave `axis_name` out."
        ) from None
    if axis not in varying_axes(index):
        raise ValueError(
            f"`axis_name` holds {axis!r}, along which JAX does not track which leaves are shards. "
            "Use `shard_map` with check_vma=True. Under `pmap` or `vmap`, average the gradients "
            "with `lax.pmean` and leave `axis_name` out."
        )
