"""Calling the host from a compiled step, once for a whole batch and only when needed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import varying_axes


def call_host_when(
    is_due: jax.Array | None, function: Callable[[tuple[int, ...], Any], None], arrays: Any
) -> None:
    """Calls `function(device, arrays)` with NumPy arrays, if `is_due` is true or None.

    Under `vmap` there is one call if any member is due, and the arrays have the batch axes in
    front. Inside `shard_map` or `pmap`, `device` is the index along the axes where the arrays may
    differ. Along the other axes only the first device calls.
    """
    device = []
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        index = lax.axis_index(axis)
        is_tracked = axis in varying_axes(index)
        if is_tracked and not any(axis in varying_axes(x) for x in jax.tree.leaves(arrays)):
            is_due = index == 0 if is_due is None else is_due & (index == 0)
        else:
            device.append(index)

    def on_host(device: list[Any], arrays: Any) -> None:
        function(tuple(int(np.ravel(i)[0]) for i in device), jax.tree.map(np.array, arrays))

    # Plain `vmap` would turn the branch into a select, and call once for each member at each step.
    @jax.custom_batching.custom_vmap
    def call(is_due: jax.Array | None, *operands: Any) -> tuple[()]:
        def send() -> None:
            jax.debug.callback(on_host, *operands)

        send() if is_due is None else lax.cond(is_due.any(), send, lambda: None)
        return ()

    @call.def_vmap
    def call_batched(size: int, is_batched: Any, *operands: Any) -> tuple[tuple[()], tuple[()]]:
        def spread(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        return call(*jax.tree.map(spread, list(operands), list(is_batched))), ()

    call(is_due, device, lax.stop_gradient(arrays))
