"""Tells the bad results of a step that are no fault of its own from those that are."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard.debug._origins.elements import mark
from optax_gradguard.debug._origins.flags import is_flag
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
    return _spread(program, inputs, Rule(None, _moves, constants=True, adopts=_is_our_arithmetic))


def may_be_carried(program: Program, inputs: Sequence[Any]) -> list[bool]:
    """For each result, whether a bad input or placeholder has a way into it. Nothing is run."""
    return _has_a_way(program, [mark(x) is not None for x in inputs])


def inherited(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """For each result, the elements that are bad because an input was."""
    return _spread(program, inputs, Rule(None))


def _moves(op: Op, program: Program) -> bool:
    written = [slot in program.written_values for slot in op.inputs]
    if op.name == "select_n" and any(written[1:]):
        # A function such as `jnp.var` writes a NaN to say that it has no answer.
        return not is_inside_jax_function(op)
    return op.name in _MOVES or all(written)


def _has_a_way(program: Program, is_bad: Sequence[bool]) -> list[bool]:
    slots = {slot for slot, bad in enumerate(is_bad) if bad}
    slots |= {slot for slot, x in program.constants.items() if mark(x) is not None}
    for op in program.ops:
        given = [slot in slots for slot in op.inputs]
        if loop := op.loop:
            carry, before = slice(loop.num_consts, loop.num_consts + loop.num_carry), None
            found = []
            while given != before:
                before, found = list(given), _has_a_way(loop.step, given)
                given[carry] = [a or b for a, b in zip(given[carry], found, strict=False)]
            found[: loop.num_carry] = given[carry]
        elif op.bodies:
            found = map(any, zip(*(_has_a_way(b, given[1:]) for b in op.bodies), strict=True))
        else:
            found = [any(given) and not is_flag(op) and _moves(op, program)] * len(op.outputs)
        slots.update(itertools.compress(op.outputs, found))
    return [slot in slots for slot in program.outputs]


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
