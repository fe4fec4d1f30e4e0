"""Calling the host from a compiled step, once for a whole batch and only when needed."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.custom_batching
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import on_one_device, varying_axes
from optax_gradguard._jax.offloading import on_device

Index = tuple[int, ...]
# JAX 0.12 deprecates the class, and older releases lack the function.
_sharding_of_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


def has_cpu() -> bool:
    """Whether JAX has a CPU backend, where it puts the arrays of every callback."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def require_host() -> None:
    """Raises now, while tracing, if a call of the host would raise in the middle of the run."""
    if not has_cpu():
        raise RuntimeError(
            "A compiled step can call the host only if JAX has its CPU backend. Add it to "
            "JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        )


def warn_and_go_on(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns, and never raises, even where warnings are errors: that would end the step."""
    try:
        warnings.warn(message, category, stacklevel=2)
    except Exception:
        with contextlib.suppress(OSError, ValueError):  # The full disk may hold stderr too.
            print(message, file=sys.stderr)


def call_host_when(
    is_due: jax.Array | None, function: Callable[[Index, Any], None], arrays: Any, inputs: Any
) -> jax.Array:
    """Calls `function(device, arrays)` with NumPy arrays, if `is_due` is true or None.

    Under `vmap` there is one call if any member is due, and the arrays have the batch axes in
    front. Inside `shard_map` or `pmap`, `device` is the index along the axes where the arrays may
    differ. Of the devices that have equal arrays one calls, and of several processes the first
    gets a call. `inputs` are arrays of the step, whose types tell which devices it runs on.

    Returns:
        True, once the call is over. Pass it to `after`, or the call may be optimised away.
    """
    require_host()
    has_result, caller = _can_return(), _device_of_first_process([arrays, inputs])
    first_heard: dict[Index, Index] = {}

    def on_host(indices: list[list[Any]], arrays: Any) -> Any:
        device, replica = (tuple(int(np.ravel(i)[0]) for i in index) for index in indices)
        # A trace cannot tell which replicas are in which process, so there all of them call.
        if first_heard.setdefault(device, replica) == replica:
            function(device, jax.tree.map(np.array, arrays))
        return np.True_

    # Plain `vmap` would turn the branch into a select, and call once for each member at each step.
    @jax.custom_batching.custom_vmap
    def call(is_due: jax.Array | None, *operands: Any) -> jax.Array:
        send = functools.partial(_send, on_host, has_result, *operands, caller=caller)
        return send() if is_due is None else _when(is_due, send, has_result)

    @call.def_vmap
    def call_batched(size: int, is_batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        def spread(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        return call(*jax.tree.map(spread, list(operands), list(is_batched))), False

    with jax.named_scope(scopes.HOST):
        device, replica = _place_in_mesh(arrays)
        is_due = _in_first(replica, is_due) if jax.process_count() == 1 else is_due
        # JAX 0.7 drops a `custom_vmap` whose result is unused, whatever effects it has.
        return call(is_due, [device, replica], lax.stop_gradient(arrays))


def _device_of_first_process(arrays: Any) -> Any:
    """The device to call from, if the program spans all processes.

    Left alone, JAX takes the first device of the mesh, in whichever process that is.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if jax.process_count() == 1 or mesh.manual_axes:
        return None
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    sizes = {mesh.size, *(x.sharding.mesh.size for x in types)}
    return jax.local_devices(process_index=0)[0] if jax.device_count() in sizes else None


def _can_return() -> bool:
    # A callback that declares an effect sends every call of the jitted step through JAX's slow
    # dispatch, due or not. One that returns a value does not, but across devices that value would
    # need a collective at each step.
    return on_one_device() and not jax.sharding.get_abstract_mesh().manual_axes


def _send(
    on_host: Callable[..., Any], has_result: bool, *operands: Any, caller: Any = None
) -> jax.Array:
    operands, answer = on_device(operands), jax.ShapeDtypeStruct((), bool)
    if has_result:
        return jax.pure_callback(on_host, answer, *operands)
    if caller is None:
        jax.debug.callback(on_host, *operands)
    else:
        sharding = _sharding_of_device(caller)
        jax.experimental.io_callback(on_host, answer, *operands, sharding=sharding)
    return jnp.array(True)


def _when(is_due: jax.Array, send: Callable[[], jax.Array], has_result: bool) -> jax.Array:
    done = lax.cond(is_due.any(), send, lambda: jnp.array(True))
    return done if has_result else jnp.array(True)


def _place_in_mesh(arrays: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    """This device's index along the manual axes where the arrays may differ, and along the rest."""
    device, replica = [], []
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        index = lax.axis_index(axis)
        is_tracked = axis in varying_axes(index)
        differs = any(axis in varying_axes(x) for x in jax.tree.leaves(arrays))
        (replica if is_tracked and not differs else device).append(index)
    return device, replica


def _in_first(replica: list[jax.Array], is_due: Any) -> Any:
    """Leaves only the first replica due."""
    for index in replica:
        is_due = index == 0 if is_due is None else is_due & (index == 0)
    return is_due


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
    require_host()
    mesh = jax.sharding.get_abstract_mesh()
    if 0 < len(mesh.manual_axes) < len(mesh.axis_names):
        raise RuntimeError(
            "JAX cannot ask the host inside a `shard_map` that leaves some axes to the compiler. "
            "Put `capture` around the mapped function, or make all of its axes manual."
        )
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
        device, replica = _place_in_mesh([summary, arrays])
        operands = [jnp.array(device, jnp.int32), summary, *lax.stop_gradient(arrays)]
        done = offer([()] * len(operands))(_in_first(replica, is_due), *operands)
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
    waits = [array.block_until_ready for array in jax.live_arrays()]
    # The results of a step may have been dropped. A device runs a new program after it anyway.
    waits += [_call_nothing, jax.effects_barrier] if has_cpu() else []
    for wait in waits:
        with contextlib.suppress(Exception):  # A step that failed is its caller's to hear of.
            wait()


@jax.jit
def _call_nothing() -> None:
    jax.debug.callback(lambda: None)
