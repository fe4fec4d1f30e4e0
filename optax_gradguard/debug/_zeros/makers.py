"""Walks back from an array of zeros to what made them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import CUSTOM_RULES
from optax_gradguard._jax.replay.program import Op
from optax_gradguard._jax.replay.source import library_functions
from optax_gradguard.debug._zeros.slopes import rule_name
from optax_gradguard.debug._zeros.tape import Tape

# Each array on the way is read on the host, and zeros from further back explain little.
_MOST_VISITED = 300


class Zeros(NamedTuple):
    """An input of the loss that is all zeros, or an operation that made zeros of other numbers."""

    tape: Tape
    slot: int

    @property
    def op(self) -> Op | None:
        return self.tape.program.producers.get(self.slot)


def is_zero(value: Any) -> bool:
    is_number = has_norm(value) or getattr(getattr(value, "dtype", None), "kind", "V") in "biu"
    return is_number and not np.asarray(value).any()


def relu_input(tape: Tape, op: Op) -> Any:
    """What a ReLU was applied to, or `None` if the operation is something else."""
    if op.name in CUSTOM_RULES:
        return tape.operands(op)[-1] if rule_name(op) == "relu" else None
    if op.name != "max" or "clip" in library_functions(op.path):
        return None
    for x, slot in zip(tape.operands(op), reversed(op.inputs), strict=True):
        if slot in tape.program.constants and is_zero(tape.values[slot]):
            return x
    return None


def makers_of(tape: Tape, slots: Sequence[int]) -> Iterator[Zeros]:
    """What made those of some slots that are all zeros, nearest first."""
    pending = [Zeros(tape, slot) for slot in slots if is_zero(tape.values[slot])]
    seen = set(pending)
    while pending and len(seen) < _MOST_VISITED:
        zeros = pending.pop(0)
        parents = [x for x in _parents(zeros) if is_zero(x.tape.values[x.slot])]
        # A constant among the operands, as the 0 of a ReLU or of padding, explains nothing.
        parents = [x for x in parents if not _is_constant(x)]
        if not parents:
            yield zeros
        pending += [parent for parent in parents if parent not in seen]
        seen.update(parents)


def _is_constant(zeros: Zeros) -> bool:
    op = zeros.op
    if op is not None and op.name in ("broadcast_in_dim", "convert_element_type"):
        return _is_constant(Zeros(zeros.tape, op.inputs[0]))
    return zeros.slot in zeros.tape.program.constants


def _parents(zeros: Zeros) -> list[Zeros]:
    tape, slot = zeros
    if (op := zeros.op) is None:
        return _outside(zeros) if slot < tape.program.num_inputs else []
    if not op.bodies:
        return [Zeros(tape, operand) for operand in op.inputs if _is_value(tape, op, operand)]
    step = tape.steps(op).length - 1 if op.loop else 0
    return _output(tape, op, step, op.outputs.index(slot)) if step >= 0 else []


def _is_value(tape: Tape, op: Op, slot: int) -> bool:
    """An index or a predicate of 0 makes no zeros. A mask that is cast to a float does."""
    return len(op.inputs) == 1 or has_norm(tape.values[slot])


def _output(tape: Tape, op: Op, step: int, position: int) -> list[Zeros]:
    inner = tape.enter(op, step)
    return [Zeros(inner, inner.program.outputs[position])]


def _outside(zeros: Zeros) -> list[Zeros]:
    if zeros.tape.caller is None:
        return []
    outer, op, step = zeros.tape.caller
    if op.loop and step and 0 <= zeros.slot - op.loop.num_consts < op.loop.num_carry:
        return _output(outer, op, step - 1, zeros.slot - op.loop.num_consts)
    return [Zeros(outer, zeros.tape.caller.slot_of(zeros.slot))]
