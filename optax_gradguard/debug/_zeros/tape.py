"""A replay that keeps every value, of the part of a program that the loss depends on."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.replay.driver import Caller, Replay
from optax_gradguard._jax.replay.flow import leading_to, outputs_needed
from optax_gradguard._jax.replay.program import Op, Program


class Tape(Replay):
    """A replay of a loss, or of a body within it of whose outputs only some may matter.

    Attributes:
        ops: the operations that lead to the loss.
        needed: the slots that do.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Any], caller: Caller[Self] | None = None
    ) -> None:
        super().__init__(program, inputs, caller)
        outputs = outputs_needed(caller.op, caller.replay.needed) if caller else {0}
        self.ops, self.needed = leading_to(program, outputs)

    @functools.cached_property
    def values(self) -> dict[int, Any]:
        """The value in each slot."""
        values = self.program.constants | dict(enumerate(self.inputs))
        self.visit(lambda op, _, results: values.update(zip(op.outputs, results, strict=True)))
        return values

    def operands(self, op: Op) -> list[Any]:
        return as_arrays(op, [self.values[slot] for slot in op.inputs])


def as_arrays(op: Op, operands: Sequence[Any]) -> list[Any]:
    """The operands, with an array in the place of each literal float."""
    avals: list[Any] = [atom.aval for atom in op.eqn.invars]
    return [
        x if isinstance(x, jax.Array) or not has_norm(aval) else np.asarray(x, aval.dtype)
        for x, aval in zip(operands, avals, strict=True)
    ]
