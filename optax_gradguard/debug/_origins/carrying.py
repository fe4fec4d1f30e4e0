"""Tells the bad results of a step that are no fault of its own from those that are."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard.debug._origins.elements import mark
from optax_gradguard.debug._origins.program import Op, Program
from optax_gradguard.debug._origins.roles import is_inside_jax_function
from optax_gradguard.debug._origins.source import is_ours
from optax_gradguard.debug._origins.taint import Rule, Tainted, spread

_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice
    dynamic_update_slice gather jit max min name optimization_barrier pad reduce_max reduce_min
    reshape rev scatter select_n sharding_constraint slice sort split squeeze stack stop_gradient
    tile transpose unstack""".split()  # noqa: SIM905
)


def only_carried(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """For each result, the elements that hold a bad input or placeholder, merely moved about.

    What our own transformations compute counts too: the alarm has seen all that went into them.
    """

    def passes(op: Op, program: Program) -> bool:
        written = [slot in program.written_values for slot in op.inputs]
        if op.name == "select_n" and any(written[1:]):
            # A function such as `jnp.var` writes a NaN to say that it has no answer.
            return not is_inside_jax_function(op)
        return op.name in _MOVES or all(written)

    return _spread(program, inputs, Rule(None, passes, constants=True, adopts=_is_our_arithmetic))


def inherited(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """For each result, the elements that are bad because an input was."""
    return _spread(program, inputs, Rule(None))


def _is_our_arithmetic(op: Op) -> bool:
    return op.name not in _MOVES and is_ours(op.path)


def _spread(program: Program, inputs: Sequence[Any], rule: Rule) -> list[np.ndarray]:
    is_bad = [mark(x) is not None for x in inputs]

    def run(*inputs: Any) -> list[Any]:
        pairs = zip(inputs, is_bad, strict=True)
        results = spread(
            program, rule, *(Tainted(x, ~jnp.isfinite(x)) if bad else x for x, bad in pairs)
        )
        return [x.mask for x in results]

    return [np.asarray(mask) for mask in jax.jit(run)(*inputs)]
