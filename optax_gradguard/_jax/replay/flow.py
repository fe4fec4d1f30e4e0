"""Which inputs of a program have a way to which outputs, through its loops and branches too.

Nothing is run.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from optax_gradguard._jax.primitives import touches_ref
from optax_gradguard._jax.replay.program import Op, Program


def outputs_reached(
    program: Program,
    inputs: Sequence[bool],
    is_source: Callable[[Any], bool],
    passes: Callable[[Op, Program], bool],
) -> list[bool]:
    """For each output, whether one of some inputs or constants has a way into it.

    Args:
        program: what they go through.
        inputs: for each input, whether it is one of them.
        is_source: the same, given the value of a constant.
        passes: whether the way leads through an operation that is no loop or branch.
    """

    def within(body: Program, inputs: Sequence[bool]) -> list[bool]:
        return outputs_reached(body, inputs, is_source, passes)

    slots = {slot for slot, is_reached in enumerate(inputs) if is_reached}
    slots |= {slot for slot, value in program.constants.items() if is_source(value)}
    for op in program.ops:
        given = [slot in slots for slot in op.inputs]
        if op.loop:
            consts, carry, slices = op.loop.split(given)
            before, found = None, []
            while carry != before:
                before, found = carry, within(op.bodies[0], [*consts, *carry, *slices])
                carry = [a or b for a, b in zip(carry, found, strict=False)]
            found[: len(carry)] = carry
        elif op.bodies:
            found = map(any, zip(*(within(x, op.passed(given)) for x in op.bodies), strict=True))
        else:
            found = [any(given) and passes(op, program)] * len(op.outputs)
        slots.update(itertools.compress(op.outputs, found))
    return [slot in slots for slot in program.outputs]


def leading_to(program: Program, outputs: Collection[int]) -> tuple[list[Op], set[int]]:
    """The operations and slots that the outputs at some positions are computed from."""
    needed, ops = {program.outputs[position] for position in outputs}, []
    for op in reversed(program.ops):
        if touches_ref(op.eqn) or not needed.isdisjoint(op.outputs):
            needed.update(_slots_read(op, needed))
            ops.append(op)
    return ops[::-1], needed


def outputs_needed(op: Op, needed: set[int]) -> set[int]:
    """The outputs of a body that matter: the needed results, and the carry that they read."""
    outputs = {position for position, slot in enumerate(op.outputs) if slot in needed}
    if op.loop:
        return op.loop.with_carry(outputs, lambda x: leading_to(op.bodies[0], x)[1])
    return outputs


def _slots_read(op: Op, needed: set[int]) -> Collection[int]:
    """The operands that the needed results of an operation are computed from."""
    if not op.bodies or (op.loop and op.loop.test):
        return op.inputs
    outputs, passed = outputs_needed(op, needed), op.passed(op.inputs)
    inner = {slot for body in op.bodies for slot in leading_to(body, outputs)[1]}
    read = {slot for i, slot in enumerate(passed) if i in inner}
    if op.loop:
        return read | {slot for i, slot in enumerate(op.loop.split(passed)[1]) if i in outputs}
    return read | {op.inputs[0]}
