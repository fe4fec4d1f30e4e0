"""Follows chosen bad elements forwards through a program, in code that can be compiled.

That tells the bad results of a step that are no fault of its own from those that are, and which
element of a loop's carry another one descends from.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import ELEMENTWISE, MOVES, ON_MATRICES, PICKS_AN_OPERAND
from optax_gradguard._jax.replay.driver import run_bodies
from optax_gradguard._jax.replay.flow import outputs_reached
from optax_gradguard._jax.replay.program import Op, Program
from optax_gradguard._jax.replay.source import is_inside_jax_function, is_ours
from optax_gradguard.debug._origins.elements import HARMLESS, is_flag, mark


class Tainted(NamedTuple):
    """An array, and which of its elements are bad because of the chosen ones."""

    value: Any
    mask: Any


class Followed(NamedTuple):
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


def spread(followed: Followed, program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Runs a program on inputs of which some are `Tainted`."""
    chosen = {s for s, x in program.constants.items() if followed.constants and mark(x) is not None}

    def taint(slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
        pairs = zip(slots, values, strict=True)
        return [Tainted(x, is_bad(x, followed.nan)) if slot in chosen else x for slot, x in pairs]

    results = program.evaluate(
        inputs, lambda op, xs: _apply(program, followed, op, taint(op.inputs, xs))
    )
    return with_masks(taint(program.outputs, results))


def _apply(program: Program, followed: Followed, op: Op, operands: list[Any]) -> Sequence[Any]:
    is_tainted = any(isinstance(x, Tainted) for x in operands)
    if op.bodies and (is_tainted or followed.constants):
        return run_bodies(op, operands, functools.partial(spread, followed), with_masks, value_of)
    results = op.run([value_of(x) for x in operands])
    if any(map(has_norm, results)) and followed.adopts(op):
        return [Tainted(x, is_bad(x, followed.nan)) if has_norm(x) else x for x in results]
    if not is_tainted or not any(map(has_norm, results)) or not followed.passes(op, program):
        return results
    return [
        Tainted(result, _reach(op, operands, i, result) & is_bad(result, followed.nan))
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


def only_carried(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """For each result, the elements that hold a bad input or placeholder, merely moved about.

    What our own transformations compute counts too: the alarm has seen all that went into them.
    """
    return _masks_of_results(
        program, inputs, Followed(None, _moves, constants=True, adopts=_is_our_arithmetic)
    )


def may_be_carried(program: Program, inputs: Sequence[Any]) -> list[bool]:
    """For each result, whether a bad input or placeholder has a way into it. Nothing is run."""

    def holds_bad(value: Any) -> bool:
        return mark(value) is not None

    def passes(op: Op, program: Program) -> bool:
        return not is_flag(op) and _moves(op, program)

    return outputs_reached(program, [*map(holds_bad, inputs)], holds_bad, passes)


def inherited(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """For each result, the elements that are bad because an input was."""
    return _masks_of_results(program, inputs, Followed(None))


def _moves(op: Op, program: Program) -> bool:
    written = [slot in program.written_values for slot in op.inputs]
    if op.name == "select_n" and any(written[1:]):
        # A function such as `jnp.var` writes a NaN to say that it has no answer.
        return not is_inside_jax_function(op.path)
    return op.name in MOVES or all(written)


def _is_our_arithmetic(op: Op) -> bool:
    return op.name not in MOVES and is_ours(op.path)


def _masks_of_results(
    program: Program, inputs: Sequence[Any], followed: Followed
) -> list[np.ndarray]:
    is_bad = [mark(x) is not None for x in inputs]

    def run(*inputs: Any) -> list[Any]:
        pairs = zip(inputs, is_bad, strict=True)
        tainted = [Tainted(x, ~jnp.isfinite(x)) if bad else x for x, bad in pairs]
        return [x.mask for x in spread(followed, program, tainted)]

    return [np.asarray(mask) for mask in jax.jit(run)(*inputs)]
