"""From the end of a trail to the answer that the user gets."""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np

from optax_gradguard._jax.replay.source import Frame
from optax_gradguard.debug._calls.arguments import Arguments
from optax_gradguard.debug._origins import hints
from optax_gradguard.debug._origins.description import Description
from optax_gradguard.debug._origins.elements import NAN
from optax_gradguard.debug._origins.origin import NanOrigin
from optax_gradguard.debug._origins.search import Birth, NotReproduced
from optax_gradguard.debug._printing import place_fields


def locate_or_say_why(
    locate: Callable[[bool], NanOrigin | None], unknown: NanOrigin
) -> NanOrigin | None:
    """Searches for a fault that is known to be there: one operation at a time, then compiled.

    Args:
        locate: searches, in compiled code if it is given True.
        unknown: the answer if neither finds it, but for the hint.
    """
    try:
        with contextlib.suppress(NotReproduced):
            return locate(False)
        origin = locate(True)
    except NotReproduced:
        return dataclasses.replace(unknown, hint=hints.NOT_REPRODUCED)
    except Exception as error:  # The fault is there all the same, and the user must hear of it.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        return dataclasses.replace(unknown, hint=f"{hints.NOT_SEARCHED} {reason}")
    return origin and dataclasses.replace(origin, hint=f"{hints.ONLY_WITH_JIT} {origin.hint}")


def report(
    birth: Birth,
    operation: Description | None,
    arguments: Arguments,
    caller: Frame,
    loss_is_finite: bool,
) -> NanOrigin:
    """The origin, but for what it affects."""
    stack = operation.stack if operation else ()
    origin = NanOrigin(phase="forward", hint="", **place_fields(stack, caller))
    if operation:
        fields = ("primitive", "index", "operands", "value", "dtype", "iterations")
        values = {name: getattr(operation, name) for name in fields}
        phase = "backward" if operation.backward else "update" if operation.in_update else "forward"
        origin = dataclasses.replace(
            origin, **values, phase=phase, _of_derivative=operation.of_derivative
        )
    if birth.given is None:
        assert operation is not None
        hint = hints.for_operation(
            operation, birth.from_constant_inf, loss_is_finite, birth.trail[-1].replay.fused
        )
        return dataclasses.replace(origin, hint=hint)

    replay, slot, index = birth.given
    array = np.asarray(replay.program.constants.get(slot))
    if slot not in replay.program.constants and not arguments.is_mask(slot):
        array, argument = np.asarray(arguments.arrays[slot]), arguments.names[slot]
        hint = hints.BAD_STATE if arguments.is_state(slot) else hints.BAD_INPUT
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
