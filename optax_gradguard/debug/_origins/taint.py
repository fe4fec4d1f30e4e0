"""Follows chosen bad elements forwards through a program, in code that can be compiled."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard.debug._origins.elements import ELEMENTWISE, HARMLESS, ON_MATRICES
from optax_gradguard.debug._origins.program import Loop, Op, Program


class Tainted(NamedTuple):
    """An array, and which of its elements are bad because of the chosen ones."""

    value: Any
    mask: Any


def is_bad(value: Any, nan: Any) -> jax.Array:
    """Where an array is NaN or, if `nan` is false, infinite."""
    return jnp.where(nan, jnp.isnan(value), jnp.isinf(value))


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Tainted) else x


def with_masks(values: Sequence[Any]) -> list[Any]:
    """Gives every float a mask, as loops and branches need one fixed structure."""
    return [
        Tainted(x, jnp.zeros_like(x, bool)) if not isinstance(x, Tainted) and has_norm(x) else x
        for x in values
    ]


def spread(program: Program, nan: Any, *inputs: Any) -> list[Any]:
    """Runs a program on inputs of which some are `Tainted`, following NaNs or else Infs."""
    return with_masks(program.evaluate(inputs, functools.partial(_apply, nan)))


def _apply(nan: Any, op: Op, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(x, Tainted) for x in operands):
        return op.run(operands)
    if op.loop:
        return _through_loop(op.loop, nan, operands)
    if op.bodies:
        branches = [functools.partial(spread, body, nan) for body in op.bodies]
        return lax.switch(operands[0], branches, *operands[1:])
    results = op.run([value_of(x) for x in operands])
    if not any(map(has_norm, results)):
        return results
    return [
        Tainted(result, _reach(op, operands, i, result) & is_bad(result, nan))
        if has_norm(result)
        else result
        for i, result in enumerate(results)
    ]


def _reach(op: Op, operands: list[Any], output: int, result: jax.Array) -> jax.Array:
    """The elements of a result that read a tainted element."""
    masks = [x.mask for x in operands if isinstance(x, Tainted)]
    if op.name == "select_n":
        return lax.select_n(operands[0], *(x.mask for x in with_masks(operands[1:])))
    if op.name in ELEMENTWISE:
        return functools.reduce(jnp.logical_or, (jnp.broadcast_to(m, result.shape) for m in masks))
    if op.name in ON_MATRICES:
        batch = masks[0].any((-2, -1))
        return lax.broadcast_in_dim(batch, result.shape, range(batch.ndim))
    if op.eqn.effects:
        return jnp.stack([mask.any() for mask in masks]).any()

    def heal(x: Any) -> Any:
        if not isinstance(x, Tainted):
            return x
        return jnp.where(jnp.isfinite(x.value) | x.mask, x.value, HARMLESS)

    return ~jnp.isfinite(op.run([heal(x) for x in with_masks(operands)])[output])


def _through_loop(loop: Loop, nan: Any, operands: list[Any]) -> list[Any]:
    consts, carry, slices = loop.split(operands)

    def step(carry: list[Any], sliced: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        results = spread(loop.step, nan, *consts, *carry, *sliced)
        return results[: loop.num_carry], results[loop.num_carry :]

    if loop.length is None:
        return lax.while_loop(
            lambda carry: loop.proceeds([value_of(x) for x in consts + carry]),
            lambda carry: step(carry)[0],
            with_masks(carry),
        )
    carry, slices = lax.scan(step, with_masks(carry), slices, loop.length, loop.reverse)
    return carry + slices
