"""A jaxpr as a flat list of operations: calls are inlined, and only loops and branches nest."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_gradguard._jax import scopes
from optax_gradguard._jax.jaxprs import Equation, evaluate, run_equation, scopes_of, with_scope
from optax_gradguard._jax.primitives import REF_ACCESS, as_call, scan_sizes
from optax_gradguard._jax.replay.sites import Path
from optax_gradguard._jax.replay.source import begins_in_our_code


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One equation, which reads and writes the numbered slots of its program."""

    path: Path
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    reads_cotangent: tuple[bool, ...]
    """For each input, whether it descends from the cotangent that starts the backward pass."""
    whole: frozenset[str] = frozenset()
    """As for the `Program` that it is in."""

    @property
    def eqn(self) -> Equation:
        return self.path[-1]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and self.eqn.params.get("name") != REF_ACCESS

    @functools.cached_property
    def loop(self) -> "Loop | None":
        build = {"scan": _scan_loop, "while": _while_loop}.get(self.name)
        return build(self) if build else None

    @functools.cached_property
    def bodies(self) -> "tuple[Program, ...]":
        """The step of a loop, or the branches of a `cond`."""
        if self.name == "cond":
            branches = self.eqn.params["branches"]
            flags = self.reads_cotangent[1:]
            return tuple(Program(b, self.path, flags, self.whole) for b in branches)
        return (self.loop.step,) if self.loop else ()

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return run_equation(self.eqn, operands)


class Program:
    """Operations over numbered slots. The inputs come first.

    A call whose primitive is named in `whole` stays one operation.
    """

    def __init__(
        self,
        jaxpr: Any,
        callers: Path = (),
        cotangents: Sequence[bool] = (),
        whole: frozenset[str] = frozenset(),
    ) -> None:
        self._whole = whole
        self.num_inputs = self._num_slots = len(jaxpr.in_avals)
        self.constants: dict[int, Any] = {}
        self._cotangents = {slot for slot, flag in enumerate(cotangents) if flag}
        self.ops: list[Op] = []
        self.outputs = self._inline(jaxpr, range(self.num_inputs), callers)
        self.written = self.ops
        """All the operations, with those that no output needs."""
        self.ops = self.needed_for(self.outputs)
        self.producers = {slot: op for op in self.written for slot in op.outputs}

    @functools.cached_property
    def written_values(self) -> set[int]:
        """The slots that follow from constants alone."""
        slots = set(self.constants)
        for op in self.ops:
            slots.update(op.outputs if slots.issuperset(op.inputs) else ())
        return slots

    def evaluate(
        self,
        inputs: Sequence[Any],
        apply: Callable[[Op, list[Any]], Sequence[Any]] = Op.run,
        outputs: Sequence[int] | None = None,
        given: Mapping[int, Any] = {},
    ) -> list[Any]:
        """Computes the outputs, or other slots, and frees each value after its last use.

        What is needed only for the slots whose values are `given` is not computed.
        """
        outputs = self.outputs if outputs is None else outputs
        ops = self.needed_for(outputs, given)
        last_use: dict[int, Op | None] = {s: op for op in ops for s in op.outputs + op.inputs}
        last_use.update(dict.fromkeys(outputs))
        values = self.constants | dict(enumerate(inputs)) | dict(given)
        for op in ops:
            values.update(zip(op.outputs, apply(op, [values[s] for s in op.inputs]), strict=True))
            for slot in {s for s in op.inputs + op.outputs if last_use[s] is op}:
                del values[slot]
        return [values[slot] for slot in outputs]

    def walk(self, written: bool = False) -> Iterator[tuple[tuple["Program", Op], ...]]:
        """Yields the route to every operation at any depth: each enclosing one, then itself."""
        for op in self.written if written else self.ops:
            yield ((self, op),)
            for body in op.bodies:
                yield from (((self, op), *route) for route in body.walk(written))

    def needed_for(self, outputs: Sequence[int], given: Iterable[int] = ()) -> list[Op]:
        needed, ops, given = set(outputs), [], set(given)
        for op in reversed(self.written):
            if op.has_effects or needed.intersection(op.outputs) - given:
                needed.update(op.inputs)
                ops.append(op)
        return ops[::-1]

    def _new_slot(self) -> int:
        self._num_slots += 1
        return self._num_slots - 1

    def _constant(self, value: Any) -> int:
        slot = self._new_slot()
        self.constants[slot] = value
        return slot

    def _inline(self, jaxpr: Any, inputs: Sequence[int], callers: Path) -> list[int]:
        guard: Equation | None = None

        def add(eqn: Equation, operands: list[int]) -> Sequence[int]:
            nonlocal guard
            path = (*callers, eqn)
            if guard is not None and begins_in_our_code(eqn):
                # The guard's own equations still know the line that called it.
                path = (*callers, with_scope(guard, "", keep_line=True), eqn)
            elif scopes.ACT in scopes_of([eqn]):
                guard = eqn
            if eqn.primitive.name not in self._whole and (call := as_call(eqn, operands)):
                return self._inline(*call, path)
            results = tuple(self._new_slot() for _ in eqn.outvars)
            flags = tuple(slot in self._cotangents for slot in operands)
            self._cotangents.update(results if any(flags) else ())
            self.ops.append(Op(path, tuple(operands), results, flags, self._whole))
            return results

        return evaluate(jaxpr, inputs, add, self._constant)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A `scan` or a `while_loop`, whose operands are constants, then the carry, then the slices."""

    step: Program
    """From the constants, the carry and one slice of each input, to the next carry and slices."""
    num_consts: int
    num_carry: int
    length: int | None
    """The number of steps of a `scan`."""
    reverse: bool = False
    proceeds: Callable[[Sequence[Any]], Any] = lambda operands: True
    """The condition of a `while_loop`, given the constants and the carry."""
    tested: tuple[int, ...] = ()
    """The positions in the carry that the condition reads."""

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.num_consts + self.num_carry
        parts = operands[: self.num_consts], operands[self.num_consts : end], operands[end:]
        return list(parts[0]), list(parts[1]), list(parts[2])

    def index_at(self, step: Any) -> Any:
        """The index of the slice that a step reads. It is its own inverse."""
        return self.length - 1 - step if self.reverse and self.length else step

    def slices_at(self, arrays: Sequence[Any], step: Any) -> list[Any]:
        """What a step reads of each of the scanned inputs."""
        return [lax.dynamic_index_in_dim(x, self.index_at(step), keepdims=False) for x in arrays]


def _loop_step(op: Op, jaxpr: Any, num_consts: int, num_carry: int) -> Program:
    flags = list(op.reads_cotangent)
    # The carry of a backward loop may start as plain zeros, and take up cotangents later.
    flags[num_consts : num_consts + num_carry] = [any(flags)] * num_carry
    return Program(jaxpr, op.path, flags, op.whole)


def keep_finished(running: Any, following: Sequence[Any], carry: Sequence[Any]) -> list[Any]:
    """Under `vmap` a `while_loop` runs until all lanes end. Those that have keep their carry."""
    if not jnp.ndim(running):
        return list(following)
    return [
        lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)
        for new, old in zip(following, carry, strict=True)
    ]


def _scan_loop(op: Op) -> Loop:
    params = op.eqn.params
    sizes = scan_sizes(params)
    return Loop(
        _loop_step(op, params["jaxpr"], *sizes), *sizes, params["length"], params["reverse"]
    )


def _while_loop(op: Op) -> Loop:
    params = op.eqn.params
    cond, body, start = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
    num_consts = start + params["body_nconsts"]

    def running(operands: Sequence[Any]) -> jax.Array:
        return evaluate(cond, [*operands[:start], *operands[num_consts:]])[0]

    def step(*operands: Any) -> list[Any]:
        carry = evaluate(body, operands[start:])
        return keep_finished(running(operands), carry, operands[num_consts:])

    jaxpr = jax.make_jaxpr(step)(*cond.in_avals[:start], *body.in_avals)
    sizes = num_consts, len(op.outputs)
    program = _loop_step(op, jaxpr, *sizes)
    read = {slot for test in Program(cond).ops for slot in test.inputs}
    return Loop(
        program,
        *sizes,
        None,
        proceeds=lambda operands: jnp.any(running(operands)),
        tested=tuple(i for i in range(len(op.outputs)) if start + i in read),
    )
