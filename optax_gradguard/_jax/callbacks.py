"""Calling the host from a compiled step, once for a whole batch and only when needed."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import on_one_device, varying_axes

HOST_SCOPE = "gradguard_host"
"""The named scope of all that serves a call of the host, so that a replay can leave it out."""


def call_host_when(
    is_due: jax.Array | None, function: Callable[[tuple[int, ...], Any], None], arrays: Any
) -> jax.Array:
    """Calls `function(device, arrays)` with NumPy arrays, if `is_due` is true or None.

    Under `vmap` there is one call if any member is due, and the arrays have the batch axes in
    front. Inside `shard_map` or `pmap`, `device` is the index along the axes where the arrays may
    differ. Along the other axes only the first device calls.

    Returns:
        True, once the call is over. Pass it to `after`, or the call may be optimised away.
    """
    with jax.named_scope(HOST_SCOPE):
        return _call_host_when(is_due, function, arrays)


def _call_host_when(
    is_due: jax.Array | None, function: Callable[[tuple[int, ...], Any], None], arrays: Any
) -> jax.Array:
    device, axes = [], jax.sharding.get_abstract_mesh().manual_axes
    for axis in axes:
        index = lax.axis_index(axis)
        is_tracked = axis in varying_axes(index)
        if is_tracked and not any(axis in varying_axes(x) for x in jax.tree.leaves(arrays)):
            is_due = index == 0 if is_due is None else is_due & (index == 0)
        else:
            device.append(index)
    # A callback that declares an effect sends every call of the jitted step through JAX's slow
    # dispatch, due or not. One that returns a value does not, but across devices that value would
    # need a collective at each step.
    has_result = on_one_device() and not axes

    def on_host(device: list[Any], arrays: Any) -> Any:
        function(tuple(int(np.ravel(i)[0]) for i in device), jax.tree.map(np.array, arrays))
        return np.True_

    def send(*operands: Any) -> jax.Array:
        if has_result:
            return jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), *operands)
        jax.debug.callback(on_host, *operands)
        return jnp.array(True)

    # Plain `vmap` would turn the branch into a select, and call once for each member at each step.
    @jax.custom_batching.custom_vmap
    def call(is_due: jax.Array | None, *operands: Any) -> jax.Array:
        if is_due is None:
            return send(*operands)
        done = lax.cond(is_due.any(), lambda: send(*operands), lambda: jnp.array(True))
        return done if has_result else jnp.array(True)

    @call.def_vmap
    def call_batched(size: int, is_batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        def spread(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        return call(*jax.tree.map(spread, list(operands), list(is_batched))), False

    # JAX 0.7 drops a `custom_vmap` whose result is unused, whatever effects it has.
    return call(is_due, device, lax.stop_gradient(arrays))


def after(done: jax.Array, tree: Any) -> Any:
    """The same tree, whose smallest array now waits for a call of the host."""
    leaves, structure = jax.tree.flatten(tree)
    numeric = [
        i
        for i, x in enumerate(leaves)
        if isinstance(x, jax.Array) and x.size and jnp.issubdtype(x.dtype, jnp.number)
    ]
    if numeric:
        i = min(numeric, key=lambda i: leaves[i].size)
        leaves[i] = lax.select(done, leaves[i], jnp.zeros_like(leaves[i]))
    return jax.tree.unflatten(structure, leaves)


def wait_for_calls() -> None:
    """Waits for the steps that are still running, and so for their calls of the host."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # A step that failed is its caller's to hear of.
            array.block_until_ready()
    # The results of a step may have been dropped. A device runs this after it all the same.
    jax.jit(lambda: jax.debug.callback(lambda: None))()
    jax.effects_barrier()
