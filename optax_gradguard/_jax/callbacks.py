"""Calling the host from a compiled step, once for a whole batch and only when needed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import on_one_device, varying_axes

Index = tuple[int, ...]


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
    with jax.named_scope(scopes.HOST):
        return _call_host_when(is_due, function, arrays)


def _call_host_when(
    is_due: jax.Array | None, function: Callable[[tuple[int, ...], Any], None], arrays: Any
) -> jax.Array:
    is_due, device = _once_for_equal_devices(is_due, arrays)
    has_result = _can_return()

    def on_host(device: list[Any], arrays: Any) -> Any:
        function(tuple(int(np.ravel(i)[0]) for i in device), jax.tree.map(np.array, arrays))
        return np.True_

    # Plain `vmap` would turn the branch into a select, and call once for each member at each step.
    @jax.custom_batching.custom_vmap
    def call(is_due: jax.Array | None, *operands: Any) -> jax.Array:
        send = functools.partial(_send, on_host, has_result, *operands)
        return send() if is_due is None else _when(is_due, send, has_result)

    @call.def_vmap
    def call_batched(size: int, is_batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        def spread(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        return call(*jax.tree.map(spread, list(operands), list(is_batched))), False

    # JAX 0.7 drops a `custom_vmap` whose result is unused, whatever effects it has.
    return call(is_due, device, lax.stop_gradient(arrays))


def _can_return() -> bool:
    # A callback that declares an effect sends every call of the jitted step through JAX's slow
    # dispatch, due or not. One that returns a value does not, but across devices that value would
    # need a collective at each step.
    return on_one_device() and not jax.sharding.get_abstract_mesh().manual_axes


def _send(on_host: Callable[..., Any], has_result: bool, *operands: Any) -> jax.Array:
    if has_result:
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), *operands)
    jax.debug.callback(on_host, *operands)
    return jnp.array(True)


def _when(is_due: jax.Array, send: Callable[[], jax.Array], has_result: bool) -> jax.Array:
    done = lax.cond(is_due.any(), send, lambda: jnp.array(True))
    return done if has_result else jnp.array(True)


def _once_for_equal_devices(is_due: Any, arrays: Any) -> tuple[Any, list[jax.Array]]:
    """Leaves one device due along the axes where the arrays agree, and indexes the other axes."""
    device = []
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        index = lax.axis_index(axis)
        is_tracked = axis in varying_axes(index)
        if is_tracked and not any(axis in varying_axes(x) for x in jax.tree.leaves(arrays)):
            is_due = index == 0 if is_due is None else is_due & (index == 0)
        else:
            device.append(index)
    return is_due, device


def offer_to_host(
    is_due: jax.Array,
    summary: jax.Array,
    arrays: list[Any],
    wants: Callable[[Index, Index, np.ndarray], bool],
    take: Callable[[Index, Index, np.ndarray, list[np.ndarray]], None],
    *,
    will_wait: bool,
) -> jax.Array | None:
    """If `is_due`, asks the host `wants(member, device, summary)`, and only then sends the arrays.

    They go to `take(member, device, summary, arrays)`. Under `vmap`, both are called for each
    member that is due, with its index and its own arrays. `device` is as for `call_host_when`.

    Returns:
        None if the call is sure to be made. Otherwise True, once the call is over: pass that to
        `after_everywhere`. This is faster, and happens only if the caller says that it `will_wait`.
    """
    has_result = will_wait and _can_return()

    def offer(axes: list[tuple[bool, ...]]) -> Callable[..., jax.Array]:
        """`axes` tells, for each operand, which of the enclosing `vmap`s it has an axis for."""

        def members(due: Any, operands: Any) -> Iterator[tuple[Index, list[np.ndarray]]]:
            operands = [*map(np.asarray, operands)]
            for member in map(tuple, np.argwhere(np.asarray(due)).tolist()):
                picks = (tuple(itertools.compress(member, has)) for has in axes)
                yield member, [x[pick] for x, pick in zip(operands, picks, strict=False)]

        def ask(due: Any, *operands: Any) -> np.ndarray:
            wanted = np.zeros(np.shape(due), bool)
            for member, (device, summary) in members(due, operands):
                wanted[member] = wants(member, tuple(device.tolist()), summary)
            return wanted

        def on_host(wanted: Any, *operands: Any) -> Any:
            for member, (device, summary, *arrays) in members(wanted, operands):
                take(member, tuple(device.tolist()), summary, arrays)
            return np.True_

        @jax.custom_batching.custom_vmap
        def call(due: jax.Array, *operands: Any) -> jax.Array:
            def send(wanted: jax.Array) -> jax.Array:
                # XLA gathers shards here. A constraint that said so would spread to every step.
                return _send(on_host, has_result, wanted, *operands)

            def when_due() -> jax.Array:
                answer = jax.ShapeDtypeStruct(due.shape, bool)
                wanted = due & jax.pure_callback(ask, answer, due, *operands[:2])
                return _when(wanted, functools.partial(send, wanted), has_result)

            return _when(due, when_due, has_result)

        @call.def_vmap
        def call_batched(size: int, is_batched: Any, due: Any, *operands: Any) -> Any:
            due = due if is_batched[0] else jnp.broadcast_to(due, (size, *due.shape))
            deeper = [(new, *old) for new, old in zip(is_batched[1:], axes, strict=True)]
            return offer(deeper)(due, *operands), False

        return call

    with jax.named_scope(scopes.HOST):
        is_due, device = _once_for_equal_devices(is_due, [summary, arrays])
        operands = [jnp.array(device, jnp.int32), summary, *lax.stop_gradient(arrays)]
        done = offer([()] * len(operands))(is_due, *operands)
        if has_result:
            return done
        # JAX 0.7 drops a `custom_vmap` whose result is unused. It keeps this branch, which is
        # never taken, for its effect.
        lax.cond(done, lambda: None, lambda: jax.debug.callback(lambda: None))
        return None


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


@jax.jit
def after_everywhere(done: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
    """The same arrays, each of which waits for a call of the host, whichever of them is used."""
    return [lax.select(done, x, jnp.zeros_like(x)) for x in arrays]


def wait_for_calls() -> None:
    """Waits for the steps that are still running, and so for their calls of the host."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # A step that failed is its caller's to hear of.
            array.block_until_ready()
    # The results of a step may have been dropped. A device runs this after it all the same.
    jax.jit(lambda: jax.debug.callback(lambda: None))()
    jax.effects_barrier()
