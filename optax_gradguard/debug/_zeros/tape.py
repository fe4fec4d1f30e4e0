"""One run of a program, with every value kept, and the runs of its branches and loops."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.jaxprs import jaxprs_in, walk
from optax_gradguard._jax.primitives import CUSTOM_RULES, as_call
from optax_gradguard._jax.replay.program import Loop, Op, Program
from optax_gradguard.debug._zeros.slopes import Mask, pass_on


class Entry(NamedTuple):
    """How a tape was reached: through a branch, a custom rule's body, or one step of a loop."""

    tape: "Tape"
    op: Op
    step: int


class Tape:
    """A program with its inputs, of whose outputs only some matter to the loss.

    Attributes:
        ops: the operations that lead to those outputs.
        needed: the slots that do.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        wanted: Collection[int],
        entry: Entry | None = None,
    ) -> None:
        self.program, self.entry, self._inputs = program, entry, inputs
        self.ops, self.needed = _leading_to(program, wanted)
        self._entered: dict[tuple[Op, int], Tape] = {}
        self._loops: dict[Op, Steps] = {}

    @functools.cached_property
    def values(self) -> dict[int, Any]:
        """The value in each slot."""
        values = self.program.constants | dict(enumerate(self._inputs))

        def keep(op: Op, operands: list[Any]) -> list[Any]:
            results = op.run(operands)
            values.update(zip(op.outputs, results, strict=True))
            return results

        self.program.evaluate(self._inputs, keep)
        return values

    def operands(self, op: Op) -> list[Any]:
        return _as_arrays(op, [self.values[slot] for slot in op.inputs])

    def steps(self, op: Op) -> "Steps":
        assert op.loop is not None
        if op not in self._loops:
            self._loops[op] = Steps(op.loop, self.operands(op))
        return self._loops[op]

    def enter(self, op: Op, step: int = 0) -> "Tape":
        """One step of a loop, the branch that a `cond` took, or the body of a call."""
        if (op, step) not in self._entered:
            operands = self.operands(op)
            if op.loop:
                body, inputs = op.loop.step, self.steps(op).inputs_at(step)
            elif op.bodies:
                body, inputs = op.bodies[int(operands[0])], operands[1:]
            else:
                jaxpr, inputs = as_call(op.eqn, operands)  # pyright: ignore[reportGeneralTypeIssues]
                body = Program(jaxpr, op.path, whole=op.whole)
            wanted = _wanted_within(op, self.needed)
            self._entered[op, step] = Tape(body, inputs, wanted, Entry(self, op, step))
        return self._entered[op, step]


class Steps:
    """One run of a loop, whose steps are compiled.

    Attributes:
        carries: the carry that went into each step.
    """

    def __init__(self, loop: Loop, operands: Sequence[Any]) -> None:
        self.loop = loop
        consts, carry, slices = loop.split(operands)
        self._consts, self._slices = jax.device_put((consts, slices))
        self._pass_on = jax.jit(functools.partial(_pass_through_step, loop), static_argnums=0)
        self._pull_back = jax.jit(functools.partial(_pull_through_step, loop))
        advance = jax.jit(lambda *state: loop.step.evaluate(_inputs(loop, *state))[: len(carry)])
        proceeds = jax.jit(loop.proceeds)
        self.carries: list[list[Any]] = []
        while len(self.carries) != loop.length:
            if loop.length is None and not proceeds([*consts, *carry]):
                break
            self.carries.append(carry)
            carry = advance(*self._state(len(self.carries) - 1))

    def inputs_at(self, step: int) -> list[Any]:
        return _inputs(self.loop, *self._state(step))

    def pass_on(self, step: int, masks: Sequence[Mask], flat: float) -> list[Mask]:
        """The masks of a step's outputs. Each floating-point input needs one."""
        return self._pass_on(flat, self._state(step), list(masks))

    def pull_back(self, step: int, cotangents: Sequence[Any]) -> list[Any]:
        """The cotangents of a step's inputs. Each floating-point output needs one."""
        return self._pull_back(self._state(step), list(cotangents))

    def _state(self, step: int) -> tuple[Any, ...]:
        return self._consts, self.carries[step], self._slices, np.int32(step)


def as_differentiated(jaxpr: Any) -> Program:
    """A program that inlines only the calls which JAX differentiates through their bodies."""
    equations = (eqn for inner in walk(jaxpr) for eqn in inner.eqns)
    bodiless = {eqn.primitive.name for eqn in equations if not [*jaxprs_in(eqn.params)]}
    return Program(jaxpr, whole=CUSTOM_RULES | {"custom_linear_solve", *bodiless})


def holds_ref(op: Op) -> bool:
    """Whether an operation makes, reads or writes a mutable array."""
    return any(hasattr(atom.aval, "inner_aval") for atom in (*op.eqn.invars, *op.eqn.outvars))


def _as_arrays(op: Op, operands: Sequence[Any]) -> list[Any]:
    avals: list[Any] = [atom.aval for atom in op.eqn.invars]
    return [
        x if isinstance(x, jax.Array) or not has_norm(aval) else np.asarray(x, aval.dtype)
        for x, aval in zip(operands, avals, strict=True)
    ]


def _inputs(loop: Loop, consts: list[Any], carry: list[Any], slices: list[Any], step: Any) -> Any:
    return [*consts, *carry, *loop.slices_at(slices, step)]


class _Masked(NamedTuple):
    value: Any
    mask: Mask


def _pass_through_step(loop: Loop, flat: float, state: Any, masks: list[Mask]) -> list[Mask]:
    def apart(xs: Sequence[Any]) -> tuple[list[Any], list[Mask]]:
        pairs = [x if isinstance(x, _Masked) else _Masked(x, None) for x in xs]
        return [x.value for x in pairs], [x.mask for x in pairs]

    def apply(op: Op, operands: list[Any]) -> list[Any]:
        values, masks = apart(operands)
        return [*map(_Masked, op.run(values), pass_on(op, _as_arrays(op, values), masks, flat))]

    results = loop.step.evaluate([*map(_Masked, _inputs(loop, *state), masks)], apply)
    return [
        jnp.zeros(np.shape(x), bool) if mask is None and has_norm(x) else mask
        for x, mask in zip(*apart(results), strict=True)
    ]


def _pull_through_step(loop: Loop, state: Any, cotangents: list[Any]) -> list[Any]:
    inputs = _inputs(loop, *state)

    def step(floats: list[Any]) -> list[Any]:
        given = [x if new is None else new for x, new in zip(inputs, floats, strict=True)]
        return [x if has_norm(x) else None for x in loop.step.evaluate(given)]

    return jax.vjp(step, [x if has_norm(x) else None for x in inputs])[1](cotangents)[0]


def _leading_to(program: Program, wanted: Collection[int]) -> tuple[list[Op], set[int]]:
    """The operations and slots that some outputs are computed from."""
    needed, ops = {program.outputs[position] for position in wanted}, []
    for op in reversed(program.ops):
        if holds_ref(op) or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs[position] for position in _read_by(op, needed))
            ops.append(op)
    return ops[::-1], needed


def _read_by(op: Op, needed: set[int]) -> Collection[int]:
    """The positions of the operands that the needed results are computed from."""
    if not op.bodies or op.name == "while":
        return range(len(op.inputs))
    wanted = _wanted_within(op, needed)
    read = {i for b in op.bodies for i in _leading_to(b, wanted)[1] if i < b.num_inputs}
    if op.loop:
        return read | {op.loop.num_consts + i for i in wanted if i < op.loop.num_carry}
    return {0, *(i + 1 for i in read)}


def _wanted_within(op: Op, needed: set[int]) -> set[int]:
    """The outputs of a body that matter: the needed results, and the carries that they read."""
    wanted = {position for position, slot in enumerate(op.outputs) if slot in needed}
    while op.loop:
        read = _leading_to(op.loop.step, wanted)[1]
        carried = {i for i in range(op.loop.num_carry) if op.loop.num_consts + i in read}
        if carried <= wanted:
            break
        wanted |= carried
    return wanted
