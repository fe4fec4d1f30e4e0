"""Runs a program one operation at a time, and remembers where the bad elements were."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard.debug._origins.elements import mark, regions, shape_of
from optax_gradguard.debug._origins.loops import Stepper
from optax_gradguard.debug._origins.program import Op, Program

_KEEP_FLAGS = frozenset({"or", "reduce_or", "broadcast_in_dim", "reshape", "squeeze", "transpose"})


class Entry(NamedTuple):
    """How a replay was reached: through a branch, or through one step of a loop."""

    replay: "Replay"
    op: Op
    step: int = 0


class Trail(NamedTuple):
    """What a run leaves behind, by slot: a byte for each element of a bad array, and few values."""

    marks: dict[int, np.ndarray]
    age: dict[int, int]
    """For each slot with marks, how early its oldest bad ancestor was computed."""
    kept: dict[int, Any]
    """The values that it takes to trace a bad element through an operation."""


class Replay:
    """A program with its inputs. It is run in full only if its trail is asked for."""

    def __init__(self, program: Program, inputs: Sequence[Any], entry: Entry | None = None) -> None:
        self.program, self.inputs, self.entry = program, inputs, entry
        self.route: tuple[tuple[Op, int], ...] = ()
        """The loops and branches around this run, outermost first, each with its step."""
        self._steppers: dict[Op, Stepper] = {}
        if entry:
            self.route = (*entry.replay.route, (entry.op, entry.step))
            self._steppers = entry.replay._steppers
        self._kept: dict[int, Any] = {}

    @functools.cached_property
    def trail(self) -> Trail:
        trail = Trail({}, {}, self._kept)
        for slot, value in (self.program.constants | dict(enumerate(self.inputs))).items():
            if (marks := mark(value)) is not None:
                trail.marks[slot], trail.age[slot] = marks, 0
        self.program.evaluate(self.inputs, functools.partial(_run_and_mark, trail))
        return trail

    def operands(self, op: Op) -> list[Any]:
        """The values that went into an operation, computed again if they were not kept."""
        if any(slot not in self._kept for slot in op.inputs):
            operands = self.program.evaluate(self.inputs, outputs=op.inputs)
            self._kept.update(zip(op.inputs, operands, strict=True))
        return [self._kept[slot] for slot in op.inputs]

    def stepper(self, op: Op) -> Stepper:
        assert op.loop is not None
        if op not in self._steppers:
            self._steppers[op] = Stepper(op.loop)
        return self._steppers[op]

    def enter(self, op: Op, step: int = 0) -> "Replay":
        """Replays one step of a loop, or the branch that a `cond` took."""
        operands = self.operands(op)
        if op.loop:
            body, inputs = op.loop.step, self.stepper(op).inputs_at(operands, step)
        else:
            body, inputs = op.bodies[int(operands[0])], operands[1:]
        return Replay(body, inputs, Entry(self, op, step))


def _run_and_mark(trail: Trail, op: Op, operands: list[Any]) -> list[Any]:
    results = op.run(operands)
    ages = [trail.age[slot] for slot in op.inputs if slot in trail.age]
    for slot, result in zip(op.outputs, results, strict=True):
        marks = np.asarray(result, np.int8) if ages and _flags_nans(op) else mark(result)
        if marks is not None:
            trail.marks[slot], trail.age[slot] = marks, min(ages, default=slot)
    if any(slot in trail.marks for slot in op.outputs):
        if op.bodies or regions(op, (0,) * len(shape_of(op.eqn.outvars[0]))) is None:
            trail.kept.update(zip(op.inputs, operands, strict=True))
        elif op.name == "select_n":
            trail.kept[op.inputs[0]] = operands[0]
    return results


def _flags_nans(op: Op) -> bool:
    """Whether an operation on a bad operand is `isnan`, or passes its answer on.

    Functions such as `jnp.median` write a fresh NaN wherever `isnan` saw one. Marking the true
    flags as NaN keeps the trail whole.
    """
    if op.name == "ne":
        return op.inputs[0] == op.inputs[1]
    return op.name in _KEEP_FLAGS and getattr(op.eqn.outvars[0].aval, "dtype", None) == np.bool_
