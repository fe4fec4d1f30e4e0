"""A jaxpr as a flat list of operations: calls are inlined, and only loops and branches nest."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from optax_gradguard._jax import scopes
from optax_gradguard._jax.jaxprs import Equation, evaluate, run_equation, scopes_of, with_scope
from optax_gradguard._jax.nests import Body, Call, Loop, Nest, Switch
from optax_gradguard._jax.primitives import REF_ACCESS, nest_of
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
    nest: Nest | None
    as_differentiated: bool
    """As for the `Program` that it is in."""
    _jitted: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def eqn(self) -> Equation:
        return self.path[-1]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and self.eqn.params.get("name") != REF_ACCESS

    @property
    def loop(self) -> Loop | None:
        return self.nest if isinstance(self.nest, Loop) else None

    @functools.cached_property
    def bodies(self) -> "tuple[Program, ...]":
        """The step of a loop, or the branches. A call that was left whole shows none."""
        if isinstance(self.nest, Switch):
            return tuple(map(self.program_of, self.nest.bodies))
        return (self._step(self.loop),) if self.loop else ()

    @functools.cached_property
    def tested(self) -> set[int]:
        """The places in a loop's carry that its test reads."""
        if not self.loop or not (test := self.loop.test):
            return set()
        read = {slot for op in Program(test.jaxpr).ops for slot in op.inputs}
        return self.loop.in_carry({at for slot, at in enumerate(test.positions) if slot in read})

    def passed(self, operands: Sequence[Any]) -> list[Any]:
        """Of something for each operand, that for each input of a body. A step gets them all."""
        assert self.nest is not None
        return list(operands) if self.loop else self.nest.bodies[0].inputs(operands)

    def program_of(self, body: Body) -> "Program":
        """A branch, or the body of a call."""
        cotangents = body.inputs(self.reads_cotangent)
        return Program(body.jaxpr, self.path, cotangents, self.as_differentiated)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return run_equation(self.eqn, operands)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compiles `function(self, ...)`, once for all the times that this operation is run."""
        if function not in self._jitted:
            self._jitted[function] = jax.jit(functools.partial(function, self), **options)
        return self._jitted[function]

    def _step(self, loop: Loop) -> "Program":
        """From the constants, the carry and the slices, to the next carry and slices."""
        jaxpr = loop.body.jaxpr
        if loop.test or list(loop.body.positions) != list(range(len(self.inputs))):
            avals = {
                position: aval
                for body in reversed(loop.bodies)
                for position, aval in zip(body.positions, body.jaxpr.in_avals, strict=True)
            }
            jaxpr = jax.make_jaxpr(loop.take_step)([avals[i] for i in range(len(self.inputs))])
        consts, carry, slices = loop.split(self.reads_cotangent)
        # The carry of a backward loop may start as plain zeros, and take up cotangents later.
        cotangents = [*consts, *[any(self.reads_cotangent)] * len(carry), *slices]
        return Program(jaxpr, self.path, cotangents, self.as_differentiated)


class Program:
    """Operations over numbered slots. The inputs come first.

    Args:
        jaxpr: what it computes.
        callers: the equations around that jaxpr.
        cotangents: for each input, whether it descends from the start of a backward pass.
        as_differentiated: whether a call that has a derivative of its own stays one operation.
    """

    def __init__(
        self,
        jaxpr: Any,
        callers: Path = (),
        cotangents: Sequence[bool] = (),
        as_differentiated: bool = False,
    ) -> None:
        self._as_differentiated = as_differentiated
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
                path = (*callers, with_scope(guard, ""), eqn)
            elif scopes.ACT in scopes_of([eqn]):
                guard = eqn
            nest = nest_of(eqn)
            if isinstance(nest, Call) and not (self._as_differentiated and nest.has_own_derivative):
                return self._inline(nest.body.jaxpr, nest.body.inputs(operands), path)
            results = tuple(self._new_slot() for _ in eqn.outvars)
            flags = tuple(slot in self._cotangents for slot in operands)
            self._cotangents.update(results if any(flags) else ())
            self.ops.append(
                Op(path, tuple(operands), results, flags, nest, self._as_differentiated)
            )
            return results

        return evaluate(jaxpr, inputs, add, self._constant)
