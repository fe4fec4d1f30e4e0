"""Runs a program on values, and goes into its loops, branches and calls on request.

Its users say only what to do at an operation. On the host that is the function that they give to
`Replay.visit`. In compiled code it is the one that they give to `Program.evaluate`, which hands a
loop or a branch on to `run_bodies`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import lax

from optax_gradguard._jax.replay.program import Op, Program

NEVER = np.int32(np.iinfo(np.int32).max)
"""A step that no loop reaches."""
HOP = 64
"""A loop's carry is kept at a multiple of this many steps, so that a nearby step is not reached
from the start. With fewer, a search through a long loop would wait for the host too often."""

Watch = Callable[[Any, jax.Array, list[Any], list[Any]], Any]
"""Brings some notes up to date, given them, the step, the carry before it, and its results."""
R = TypeVar("R", bound="Replay")


class Caller(NamedTuple, Generic[R]):
    """The run that a replay is part of: through a branch, a call, or one step of a loop."""

    replay: R
    op: Op
    step: int

    def slot_of(self, position: int) -> int:
        """The slot out there of an input. For a carry, it is that of the loop's first."""
        return self.op.passed(self.op.inputs)[position]


class _Enough(Exception):
    """Ends a visit early."""


class Replay:
    """A program with its inputs. Nothing is run until it is asked for.

    Attributes:
        given: by slot, values that are not computed again, such as the results of a long loop.
        kept: by slot, the values that are at hand. Users add those that they will come back to.
        route: the loops, branches and calls around this run, outermost first, each with its step.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Any], caller: Caller[Self] | None = None
    ) -> None:
        self.program, self.inputs, self.caller = program, inputs, caller
        self.root: Self = caller.replay.root if caller else self
        self.route: tuple[tuple[Op, int], ...] = ()
        if caller:
            self.route = (*caller.replay.route, (caller.op, caller.step))
        self.given: dict[int, Any] = {}
        self.kept: dict[int, Any] = {}
        self._entered: dict[tuple[Op, int], Self] = {}
        self._steps: dict[Op, Steps] = {}

    def run(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """The results of one operation."""
        return op.run(operands)

    def visit(
        self, look: Callable[[Op, list[Any], list[Any]], Any], given: Mapping[int, Any] = {}
    ) -> None:
        """Runs the operations in turn, until `look(op, operands, results)` returns true.

        A loop or a branch is one operation. What only leads to `given` slots is left out.
        """

        def apply(op: Op, operands: list[Any]) -> list[Any]:
            results = self.run(op, operands)
            if look(op, operands, results):
                raise _Enough
            return results

        with contextlib.suppress(_Enough):
            self.program.evaluate(self.inputs, apply, given=given)

    def operands(self, op: Op) -> list[Any]:
        """The values that went into an operation, computed again if they were not kept."""
        if any(slot not in self.kept for slot in op.inputs):
            operands = self.program.evaluate(self.inputs, self.run, op.inputs, self.given)
            self.kept.update(zip(op.inputs, operands, strict=True))
        return [self.kept[slot] for slot in op.inputs]

    def steps(self, op: Op) -> "Steps":
        """This run of a loop."""
        if op not in self._steps:
            self._steps[op] = Steps(op, self.operands(op))
        return self._steps[op]

    def enter(self, op: Op, step: int = 0) -> Self:
        """A replay of one step of a loop, of the branch that was taken, or of a call's body."""
        if (op, step) not in self._entered:
            assert op.nest is not None
            operands = self.operands(op)
            if op.loop:
                body, operands = op.bodies[0], self.steps(op).inputs_at(step)
            elif op.bodies:
                body = op.bodies[int(operands[0])]
            else:
                body = op.program_of(op.nest.bodies[0])
            self._entered[op, step] = type(self)(body, op.passed(operands), Caller(self, op, step))
        return self._entered[op, step]


class Steps:
    """One run of a loop. It moves in compiled code, so that only some steps are taken apart.

    Attributes:
        watch: what to do after each step, or None, and its notes so far.
        carries: by the step that gets it, a carry to go on from.
    """

    def __init__(self, op: Op, operands: Sequence[Any]) -> None:
        assert op.loop is not None
        self.op, self.loop = op, op.loop
        self.consts, self._first, self.arrays = self.loop.split(jax.device_put(operands))
        self.watch: tuple[Watch | None, Any] = None, None
        self.carries: dict[int, list[Any]] = {}

    @functools.cached_property
    def length(self) -> int:
        return int(self.advance(0, NEVER)[0]) if self.loop.length is None else self.loop.length

    def advance(self, start: int, stop: Any) -> tuple[Any, list[Any], list[Any], Any]:
        """Runs from step 0, or one whose carry is kept, up to another or to the end.

        Returns the step reached, its carry and slices, and the notes.
        """
        watch, notes = self.watch
        operands = [*self.consts, *(self.carries[start] if start else self._first), *self.arrays]
        run = self.op.jit(_advance, static_argnums=0)
        return run(watch, operands, np.int32(start), np.int32(stop), notes)

    def keep(self, step: int, carry: list[Any]) -> None:
        """Keeps a carry to go on from. It may be a whole model, so only the latest two stay."""
        self.carries = dict([*self.carries.items(), (step, carry)][-2:])

    def inputs_at(self, step: int) -> list[Any]:
        """What the loop's body gets at one step."""
        start = max((kept for kept in self.carries if kept <= step), default=0)
        if (near := (step - 2) // HOP * HOP) > start:
            self.keep(near, self.advance(start, near)[1])
            start = near
        _, carry, slices, _ = self.advance(start, step)
        return [*self.consts, *carry, *slices]

    @functools.cached_property
    def every_input(self) -> list[list[Any]]:
        """What it gets at each step."""
        found = []
        for step in range(self.length):
            _, carry, slices, _ = self.advance(max(step - 1, 0), step)
            self.keep(step, carry)
            found.append([*self.consts, *carry, *slices])
        return found


def _advance(
    op: Op, watch: Watch | None, operands: Sequence[Any], start: Any, stop: Any, notes: Any
) -> Any:
    loop = op.loop
    assert loop is not None
    consts, carry, arrays = loop.split(operands)

    def body(state: Any) -> Any:
        step, carry, notes = state
        results = op.bodies[0].evaluate([*consts, *carry, *loop.slices_at(arrays, step)])
        notes = watch(notes, step, carry, results) if watch else notes
        return step + 1, results[: len(carry)], notes

    step, carry, notes = lax.while_loop(
        lambda state: (state[0] < stop) & loop.proceeds(consts + state[1]),
        body,
        (start, carry, notes),
    )
    return step, carry, loop.slices_at(arrays, step), notes


def run_compiled(program: Program, inputs: Sequence[Any], slots: Sequence[int]) -> dict[int, Any]:
    """The values of some slots, from one compiled run."""
    given = program.constants | dict(enumerate(inputs))
    computed = sorted(set(slots).difference(given))
    values = jax.jit(lambda *inputs: program.evaluate(inputs, outputs=computed))(*inputs)
    return {s: given[s] for s in slots if s in given} | dict(zip(computed, values, strict=True))


def run_bodies(
    op: Op,
    operands: list[Any],
    run: Callable[[Program, list[Any]], list[Any]],
    wrap: Callable[[list[Any]], list[Any]],
    unwrap: Callable[[Any], Any],
) -> list[Any]:
    """Traces a loop or a branch whose values have something of the user's own attached.

    Args:
        op: the loop or branch.
        operands: its operands, each an array or a pytree around one.
        run: gives the outputs of a body, each in the same structure at every call.
        wrap: brings the first carry into that structure.
        unwrap: gives the array within an operand.
    """
    if not (loop := op.loop):
        branches = [functools.partial(run, body) for body in op.bodies]
        return lax.switch(unwrap(operands[0]), branches, op.passed(operands))
    consts, carry, arrays = loop.split(operands)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(op.bodies[0], [*consts, *carry, *slices])
        return results[: loop.num_carry], results[loop.num_carry :]

    def proceeds(carry: list[Any]) -> Any:
        return loop.proceeds([*map(unwrap, consts + carry)])

    carry, stacked = loop.repeat(step, proceeds, wrap(carry), arrays)
    return carry + stacked
