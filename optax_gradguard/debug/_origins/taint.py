"""Follows chosen bad elements forwards through a program, in code that can be compiled.

That tells the bad results of a step that are no fault of its own from those that are, and which
element of a loop's carry another one descends from.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.replay.program import Loop, Op, Program
from optax_gradguard._jax.replay.source import is_inside_jax_function, is_ours
from optax_gradguard.debug._origins.elements import (
    ELEMENTWISE,
    HARMLESS,
    ON_MATRICES,
    PICKS_AN_OPERAND,
    is_flag,
    mark,
)

_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice
    dynamic_update_slice gather jit max min name optimization_barrier pad reduce_max reduce_min
    reshape rev scatter select_n sharding_constraint slice sort split squeeze stack stop_gradient
    tile transpose unstack""".split()  # noqa: SIM905
)


class Tainted(NamedTuple):
    """An array, and which of its elements are bad because of the chosen ones."""

    value: Any
    mask: Any


class Rule(NamedTuple):
    """What is followed."""

    nan: Any
    """True for NaNs, false for Infs, and None for both."""
    passes: Callable[[Op, Program], bool] = lambda op, program: True
    """Whether to follow them through an operation."""
    constants: bool = False
    """Whether the bad elements of constants are among the chosen ones."""
    adopts: Callable[[Op], bool] = lambda op: False
    """Whether all the bad results of an operation are."""


def is_bad(value: Any, nan: Any) -> jax.Array:
    """Where an array is NaN; or if `nan` is false, infinite; or if it is None, either."""
    if nan is None:
        return ~jnp.isfinite(value)
    return jnp.where(nan, jnp.isnan(value), jnp.isinf(value))


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Tainted) else x


def with_masks(values: Sequence[Any]) -> list[Any]:
    """Gives every float a mask, as loops and branches need one fixed structure."""
    return [
        Tainted(x, jnp.zeros_like(x, bool)) if not isinstance(x, Tainted) and has_norm(x) else x
        for x in values
    ]


def spread(program: Program, rule: Rule, *inputs: Any) -> list[Any]:
    """Runs a program on inputs of which some are `Tainted`."""
    chosen = {s for s, x in program.constants.items() if rule.constants and mark(x) is not None}

    def taint(slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
        pairs = zip(slots, values, strict=True)
        return [Tainted(x, is_bad(x, rule.nan)) if slot in chosen else x for slot, x in pairs]

    results = program.evaluate(
        inputs, lambda op, xs: _apply(program, rule, op, taint(op.inputs, xs))
    )
    return with_masks(taint(program.outputs, results))


def _apply(program: Program, rule: Rule, op: Op, operands: list[Any]) -> Sequence[Any]:
    is_tainted = any(isinstance(x, Tainted) for x in operands)
    if op.loop and (is_tainted or rule.constants):
        return _through_loop(op.loop, rule, operands)
    if op.bodies and (is_tainted or rule.constants):
        branches = [functools.partial(spread, body, rule) for body in op.bodies]
        return lax.switch(operands[0], branches, *operands[1:])
    results = op.run([value_of(x) for x in operands])
    if any(map(has_norm, results)) and rule.adopts(op):
        return [Tainted(x, is_bad(x, rule.nan)) if has_norm(x) else x for x in results]
    if not is_tainted or not any(map(has_norm, results)) or not rule.passes(op, program):
        return results
    return [
        Tainted(result, _reach(op, operands, i, result) & is_bad(result, rule.nan))
        if has_norm(result)
        else result
        for i, result in enumerate(results)
    ]


def _reach(op: Op, operands: list[Any], output: int, result: jax.Array) -> jax.Array:
    """The elements of a result that read a tainted element."""
    masks = [x.mask for x in operands if isinstance(x, Tainted)]
    if op.name == "select_n":
        return lax.select_n(operands[0], *(x.mask for x in with_masks(operands[1:])))
    if op.name in ELEMENTWISE - PICKS_AN_OPERAND:
        return functools.reduce(jnp.logical_or, (jnp.broadcast_to(m, result.shape) for m in masks))
    if op.name in ON_MATRICES:
        batch = masks[0].any((-2, -1))
        return lax.broadcast_in_dim(batch, result.shape, range(batch.ndim))
    reads_any = jnp.stack([mask.any() for mask in masks]).any()
    if op.has_effects:
        return reads_any

    def heal(x: Any) -> Any:
        if not isinstance(x, Tainted):
            return x
        return jnp.where(jnp.isfinite(x.value) | x.mask, x.value, HARMLESS)

    healed = op.run([heal(x) for x in with_masks(operands)])[output]
    if op.name in PICKS_AN_OPERAND:
        # A bound of Inf is not to blame for a NaN that takes its place.
        reads_any &= jnp.isnan(healed) == jnp.isnan(result)
    return reads_any & ~jnp.isfinite(healed)


def _through_loop(loop: Loop, rule: Rule, operands: list[Any]) -> list[Any]:
    consts, carry, slices = loop.split(operands)

    def step(carry: list[Any], sliced: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        results = spread(loop.step, rule, *consts, *carry, *sliced)
        return results[: loop.num_carry], results[loop.num_carry :]

    if loop.length is None:
        return lax.while_loop(
            lambda carry: loop.proceeds([value_of(x) for x in consts + carry]),
            lambda carry: step(carry)[0],
            with_masks(carry),
        )
    carry, slices = lax.scan(step, with_masks(carry), slices, loop.length, loop.reverse)
    return carry + slices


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
        return not is_inside_jax_function(op.path)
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
