"""Runs a program one operation at a time, and remembers where the bad elements were."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_gradguard._jax.replay.program import Op, Program
from optax_gradguard.debug._origins.elements import NAN, is_flag, mark, regions, shape_of
from optax_gradguard.debug._origins.loops import Stepper

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "not"})
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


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
    ran: list[Op]
    """The operations that were run, in order."""


class _Enough(Exception):
    """Ends a run early."""


class Replay:
    """A program with its inputs. It is run in full only if its trail is asked for.

    Args:
        program: what to run.
        inputs: its inputs.
        entry: how it was reached, if it is part of another.
        known: the values of some slots, which are then not computed again.
        fused: whether to take the values from one compiled run, which rounds as the user's does.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        entry: Entry | None = None,
        known: dict[int, Any] | None = None,
        fused: bool = False,
    ) -> None:
        self.program, self.inputs, self.entry, self.fused = program, inputs, entry, fused
        self._given = known or {}
        self._trail: Trail | None = None
        self._entered: dict[tuple[Op, int], Replay] = {}
        self.route: tuple[tuple[Op, int], ...] = ()
        """The loops and branches around this run, outermost first, each with its step."""
        self.root: Replay = entry.replay.root if entry else self
        self._steppers: dict[Op, Stepper] = {}
        if entry:
            self.route = (*entry.replay.route, (entry.op, entry.step))
            self._steppers = entry.replay._steppers
        self._kept: dict[int, Any] = dict(self._given)

    @functools.cached_property
    def _known(self) -> dict[int, Any]:
        if not self.fused:
            return self._given
        # A product that had to be stored could not be fused with the sum that reads it.
        slots = [slot for op in self.program.ops if op.name != "mul" for slot in op.outputs]
        return run_compiled(self.program, self.inputs, slots) | self._given

    def run(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return [self._known[slot] for slot in op.outputs] if self.is_given(op) else op.run(operands)

    def is_given(self, op: Op) -> bool:
        """Whether the results of an operation come from a compiled run."""
        return bool(op.outputs) and all(slot in self._known for slot in op.outputs)

    @property
    def trail(self) -> Trail:
        """That of the whole program, unless `run_until` has stopped earlier."""
        if self._trail is None:
            self._trail = self.run_until(lambda op, trail: False)
        return self._trail

    def run_until(self, is_enough: Callable[[Op, Trail], bool]) -> Trail:
        """Lays the trail up to an operation. A search that starts there needs no more."""
        trail = self._trail = Trail({}, {}, self._kept, [])
        for slot, value in (self.program.constants | dict(enumerate(self.inputs))).items():
            if (marks := mark(value)) is not None:
                trail.marks[slot], trail.age[slot] = marks, 0

        def apply(op: Op, operands: list[Any]) -> list[Any]:
            results = self._run_and_mark(trail, op, operands)
            if is_enough(op, trail):
                raise _Enough
            return results

        finite = {slot: value for slot, value in self._given.items() if mark(value) is None}
        with contextlib.suppress(_Enough):
            self.program.evaluate(self.inputs, apply, given=finite)
        return trail

    def operands(self, op: Op) -> list[Any]:
        """The values that went into an operation, computed again if they were not kept."""
        if any(slot not in self._kept for slot in op.inputs):
            operands = self.program.evaluate(self.inputs, self.run, op.inputs, self._given)
            self._kept.update(zip(op.inputs, operands, strict=True))
        return [self._kept[slot] for slot in op.inputs]

    def stepper(self, op: Op) -> Stepper:
        assert op.loop is not None
        if op not in self._steppers:
            self._steppers[op] = Stepper(op.loop)
        return self._steppers[op]

    def enter(self, op: Op, step: int = 0) -> "Replay":
        """Replays one step of a loop, or the branch that a `cond` took."""
        if (op, step) not in self._entered:
            operands = self.operands(op)
            if op.loop:
                body, inputs = op.loop.step, self.stepper(op).inputs_at(operands, step)
            else:
                body, inputs = op.bodies[int(operands[0])], operands[1:]
            replay = Replay(body, inputs, Entry(self, op, step), fused=self.fused)
            self._entered[op, step] = replay
        return self._entered[op, step]

    def _run_and_mark(self, trail: Trail, op: Op, operands: list[Any]) -> list[Any]:
        results = self.run(op, operands)
        trail.ran.append(op)
        ages = [trail.age[slot] for slot in op.inputs if slot in trail.age]
        for slot, result in zip(op.outputs, results, strict=True):
            if ages and is_flag(op):
                marks = mark_flags(op, operands, [trail.marks.get(slot) for slot in op.inputs])
            else:
                marks = mark(result)
            if marks is not None:
                trail.marks[slot], trail.age[slot] = marks, min(ages, default=op.outputs[0])
        if any(slot in trail.marks for slot in op.outputs):
            if op.bodies or regions(op, (0,) * len(shape_of(op.eqn.outvars[0]))) is None:
                trail.kept.update(zip(op.inputs, operands, strict=True))
            elif op.name == "select_n":
                trail.kept[op.inputs[0]] = operands[0]
        return results


def run_compiled(program: Program, inputs: Sequence[Any], slots: Sequence[int]) -> dict[int, Any]:
    """The values of some slots, from one compiled run."""
    given = program.constants | dict(enumerate(inputs))
    computed = sorted(set(slots).difference(given))
    values = jax.jit(lambda *inputs: program.evaluate(inputs, outputs=computed))(*inputs)
    return {s: given[s] for s in slots if s in given} | dict(zip(computed, values, strict=True))


def mark_flags(
    op: Op, operands: Sequence[Any], marks: Sequence[np.ndarray | None]
) -> np.ndarray | None:
    """The marks of a boolean result, given those of the operands.

    Functions such as `jnp.median` and `jnp.hypot` write a fresh NaN or Inf wherever a comparison
    saw one. Marking the flags that they select with keeps the trail whole.
    """
    shape = shape_of(op.eqn.outvars[0])
    known = [np.zeros((), np.int8) if m is None else m for m in marks]
    if op.name == "ne" and op.inputs[0] == op.inputs[1]:
        parts = [known[0] * (known[0] == NAN)]
    elif op.name in _COMPARISONS:
        parts = known
    elif op.name in ("and", "or"):
        # A flag makes no difference where the other one settles the result by itself.
        settles = [
            (np.asarray(x) == (op.name == "or")) & (m == 0)
            for x, m in zip(operands, known, strict=True)
        ]
        parts = [known[0] * ~settles[1], known[1] * ~settles[0]]
    elif op.name in ("reduce_and", "reduce_or"):
        axes = tuple(op.eqn.params["axes"])
        parts = [known[0].max(axes, initial=0), (known[0] == NAN).any(axes) * np.int8(NAN)]
    elif op.name in _RESHAPES and regions(op, (0,) * len(shape)) is not None:
        parts = [np.asarray(op.run([known[0]])[0])]
    else:
        return None
    merged = functools.reduce(lambda a, b: np.where((a == NAN) | (b == 0), a, b), parts)
    return np.broadcast_to(merged.astype(np.int8), shape) if merged.any() else None
