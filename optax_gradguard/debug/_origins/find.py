"""`find_nan_origin`: from a loss or a gradient that is not finite to the line at fault."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_gradguard._jax.jaxprs import evaluate
from optax_gradguard.debug._origins import hints
from optax_gradguard.debug._origins.call import Call
from optax_gradguard.debug._origins.elements import NAN, Index, first, mark
from optax_gradguard.debug._origins.operation import Operation, describe, describe_in_gradient
from optax_gradguard.debug._origins.origin import NanOrigin
from optax_gradguard.debug._origins.printing import source_line
from optax_gradguard.debug._origins.program import Program
from optax_gradguard.debug._origins.replay import Replay
from optax_gradguard.debug._origins.search import Birth, Element, NotReproduced, find_birth
from optax_gradguard.debug._origins.shards import outside_mesh, unshard
from optax_gradguard.debug._origins.sites import label_sites
from optax_gradguard.debug._origins.source import Frame


def find_nan_origin(
    loss_fn: Callable[..., Any], params: Any, *args: Any, has_aux: bool = False, wrt: Any = None
) -> NanOrigin | None:
    """Finds the line at which a loss or its gradient stops being finite.

    Replays `loss_fn(params, *args)` and its gradient with respect to `params`, and follows one bad
    element of the result back to its birth. NaNs that reach neither the loss nor a gradient are
    never blamed. If a NaN was made from an Inf, the origin is what made the Inf, unless that is a
    constant, such as an attention mask.

    Args:
        loss_fn: returns a scalar, and can be traced by `jax.jit`. It is run several times.
        params: any pytree, Equinox module or Flax model. Its floating-point arrays are
            differentiated.
        *args: the other arguments of `loss_fn`, with the batch and the random key of the step that
            failed. What is not an array is passed as it is.
        has_aux: whether `loss_fn` returns `(loss, aux)`. The `aux` is ignored.
        wrt: for an nnx model, the filter of the variables to differentiate. None means `nnx.Param`.

    Returns:
        `None` if the loss and the gradient are finite, and otherwise a `NanOrigin` to print.

    Raises:
        TypeError: if `loss_fn` is not callable, its result does not agree with `has_aux`, or this
            is called under `jit`. Errors from `loss_fn` itself pass through unchanged.
        ValueError: if `params` holds nothing to differentiate.

    Examples:
        >>> def loss_fn(params):
        ...     return jnp.linalg.norm(params["velocity"])
        >>> origin = gg.find_nan_origin(loss_fn, {"velocity": jnp.zeros(3)})
        >>> origin.phase, origin.primitive, origin.operands, origin.affected
        ('backward', 'sqrt', (0.0,), ("['velocity']",))
        >>> gg.find_nan_origin(loss_fn, {"velocity": jnp.ones(3)}) is None
        True
    """
    frame = sys._getframe(1)
    caller = Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        call = Call(loss_fn, (params, *args), has_aux, wrt=wrt)
        bad_loss, affected = _run_compiled(call)
        try:
            with outside_mesh():
                return _locate(call, bad_loss, affected, caller)
        except NotReproduced:
            if not (bad_loss or affected):
                return None
            phase = "forward" if bad_loss else "backward"
            return NanOrigin(phase=phase, affected=affected, hint=hints.NOT_REPRODUCED)


def _run_compiled(call: Call) -> tuple[bool, tuple[str, ...]]:
    """Whether the loss is bad, and which gradients are, when run as in a training step."""
    trained = tuple(range(len(call.paths)))
    try:
        loss, grads = jax.jit(jax.value_and_grad(call.loss, trained))(*call.arrays)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            "find_nan_origin traces `loss_fn` as jax.jit does. Bind any array that must stay "
            "concrete beforehand, with functools.partial."
        )
        raise
    affected = (path for path, g in zip(call.paths, grads, strict=True) if mark(g) is not None)
    return mark(loss) is not None, tuple(affected)


def _locate(call: Call, bad_loss: bool, affected: tuple[str, ...], caller: Frame) -> NanOrigin:
    unlabelled = call.trace(call.loss, *call.arrays)
    loss = _replay(label_sites(unlabelled, keep_lines=True)[0], call.arrays)
    in_loss = _worst_output(loss) if bad_loss or not affected else None
    if in_loss:
        birth = find_birth(in_loss, call.is_mask)
        operation = birth.result and describe(birth.result)
    elif bad_loss:
        raise NotReproduced
    else:
        jaxpr, sites = label_sites(unlabelled, keep_lines=False)
        dtype = jaxpr.out_avals[0].dtype
        try:
            start = _worst_output(_replay_gradient(lambda *xs: evaluate(jaxpr, xs), call, dtype))
        except Exception:
            # A custom rule that closes over traced values cannot be run once their trace is over.
            # The compiled run has shown that the loss itself can be differentiated.
            start = _worst_output(_replay_gradient(lambda *x: [call.loss(*x)], call, dtype))
            loss, sites = _replay(unlabelled, call.arrays), []
        if not start:
            raise NotReproduced
        birth = find_birth(start, call.is_mask)
        operation = birth.result and describe_in_gradient(birth.result, loss, sites)
    origin = _report(birth, operation, call, caller, affected, loss_is_finite=not in_loss)
    if bad_loss or affected:
        return origin
    return dataclasses.replace(origin, hint=f"{origin.hint} {hints.ONLY_WITHOUT_JIT}")


def _replay_gradient(loss: Callable[..., Any], call: Call, dtype: Any) -> Replay:
    count = len(call.paths)

    def gradient(arrays: Sequence[Any], cotangent: Any) -> Any:
        _, pullback = jax.vjp(lambda *trained: loss(*trained, *arrays[count:]), *arrays[:count])
        return pullback([cotangent])

    one = np.ones((), dtype)
    jaxpr = call.trace(gradient, call.arrays, one)
    return _replay(jaxpr, [*call.arrays, one], cotangents=[False] * len(call.arrays) + [True])


def _replay(jaxpr: Any, inputs: Sequence[Any], cotangents: Sequence[bool] = ()) -> Replay:
    jaxpr, inputs = unshard(jaxpr, inputs)
    return Replay(Program(jaxpr, cotangents=cotangents), inputs)


def _worst_output(replay: Replay) -> Element | None:
    """A bad element of an output: a NaN rather than an Inf, and the oldest of those."""
    elements = []
    for slot in replay.program.outputs:
        if (marks := replay.trail.marks.get(slot)) is not None:
            index: Index | None = first(marks == NAN if (marks == NAN).any() else marks)
            elements += [] if index is None else [Element(replay, slot, index)]
    return min(elements, key=lambda e: (e.mark != NAN, replay.trail.age[e.slot]), default=None)


def _report(
    birth: Birth,
    operation: Operation | None,
    call: Call,
    caller: Frame,
    affected: tuple[str, ...],
    loss_is_finite: bool,
) -> NanOrigin:
    # Where `loss_fn` is itself a library function, the user's only line is the call to us.
    frames = (operation and operation.frames) or (caller,)
    origin = NanOrigin(
        phase="backward" if operation and operation.backward else "forward",
        file=frames[-1].file,
        line=frames[-1].line,
        source=source_line(frames[-1].file, frames[-1].line).strip(),
        frames=frames,
        affected=affected,
        hint="",
    )
    if operation:
        fields = ("primitive", "index", "operands", "value", "dtype", "iterations")
        values = {name: getattr(operation, name) for name in fields}
        origin = dataclasses.replace(origin, **values, _of_derivative=operation.of_derivative)
    if birth.given is None:
        assert operation is not None
        hint = hints.for_operation(operation, birth.from_constant_inf, loss_is_finite)
        return dataclasses.replace(origin, hint=hint)

    replay, slot, index = birth.given
    array = np.asarray(replay.program.constants.get(slot))
    if slot not in replay.program.constants and not call.is_mask(slot):
        array, argument = np.asarray(call.arrays[slot]), call.names[slot]
        hint = hints.BAD_PARAMETER if slot < len(call.paths) else hints.BAD_DATA
    elif birth.given.mark == NAN and array.size > 1:
        argument, hint = None, hints.BAD_CAPTURED_ARRAY
    else:
        return dataclasses.replace(origin, hint=hints.for_constant(operation, birth.given.mark))
    value = array[index].item()
    return dataclasses.replace(
        origin,
        phase="input",
        argument=argument,
        index=index,
        operands=(value,),
        value=value,
        dtype=array.dtype.name,
        hint=hint,
    )
