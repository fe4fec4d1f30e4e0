"""Runs a program one operation at a time, and remembers where the bad elements were."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from optax_gradguard._jax.primitives import COMPARISONS, RESHAPES
from optax_gradguard._jax.replay.driver import Caller, Replay, run_compiled
from optax_gradguard._jax.replay.program import Op, Program
from optax_gradguard.debug._origins.elements import NAN, is_flag, mark, regions, shape_of


class Trail(NamedTuple):
    """What a run leaves behind, by slot: a byte for each element of a bad array."""

    marks: dict[int, np.ndarray]
    age: dict[int, int]
    """For each slot with marks, how early its oldest bad ancestor was computed."""
    ran: list[Op]
    """The operations that were run, in order."""


class MarkedReplay(Replay):
    """A replay that marks bad elements. It is run in full only if its trail is asked for.

    Args:
        given: the values of some slots, which are then not computed again.
        fused: whether to take the values from one compiled run, which rounds as the user's does.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        caller: Caller[Self] | None = None,
        given: Mapping[int, Any] = {},
        fused: bool = False,
    ) -> None:
        super().__init__(program, inputs, caller)
        self.fused: bool = caller.replay.fused if caller else fused
        self.given, self.kept = dict(given), dict(given)
        self._trail: Trail | None = None

    @functools.cached_property
    def _known(self) -> dict[int, Any]:
        if not self.fused:
            return self.given
        # A product that had to be stored could not be fused with the sum that reads it.
        slots = [slot for op in self.program.ops if op.name != "mul" for slot in op.outputs]
        return run_compiled(self.program, self.inputs, slots) | self.given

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
        trail = self._trail = Trail({}, {}, [])
        for slot, value in (self.program.constants | dict(enumerate(self.inputs))).items():
            if (marks := mark(value)) is not None:
                trail.marks[slot], trail.age[slot] = marks, 0

        def look(op: Op, operands: list[Any], results: list[Any]) -> bool:
            self._mark(trail, op, operands, results)
            return is_enough(op, trail)

        self.visit(look, given={slot: x for slot, x in self.given.items() if mark(x) is None})
        return trail

    def _mark(self, trail: Trail, op: Op, operands: list[Any], results: list[Any]) -> None:
        trail.ran.append(op)
        ages = [trail.age[slot] for slot in op.inputs if slot in trail.age]
        for slot, result in zip(op.outputs, results, strict=True):
            if ages and is_flag(op):
                marks = _mark_flags(op, operands, [trail.marks.get(slot) for slot in op.inputs])
            else:
                marks = mark(result)
            if marks is not None:
                trail.marks[slot], trail.age[slot] = marks, min(ages, default=op.outputs[0])
        # Of the values, only those are kept that it takes to trace a bad element back.
        if any(slot in trail.marks for slot in op.outputs):
            if op.bodies or regions(op, (0,) * len(shape_of(op.eqn.outvars[0]))) is None:
                self.kept.update(zip(op.inputs, operands, strict=True))
            elif op.name == "select_n":
                self.kept[op.inputs[0]] = operands[0]


def _mark_flags(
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
    elif op.name in COMPARISONS | {"is_finite", "not"}:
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
    elif op.name in RESHAPES and regions(op, (0,) * len(shape)) is not None:
        parts = [np.asarray(op.run([known[0]])[0])]
    else:
        return None
    merged = functools.reduce(lambda a, b: np.where((a == NAN) | (b == 0), a, b), parts)
    return np.broadcast_to(merged.astype(np.int8), shape) if merged.any() else None
