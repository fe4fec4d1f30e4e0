"""The fast skip: replaces the outputs of a traced function where they are computed.

Choosing between an optimizer's old and new state after its update keeps both alive, and so does
`lax.cond`: either more than doubles the time of a step. Here each new value is chosen at the
equation that defines it. Later equations read the chosen value, so XLA can overwrite the old
buffer in place.

This is the only part of a training step that relies on JAX's insides. A caller must be ready for
any of it to fail, and to do without.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from optax_gradguard._jax import jaxprs
from optax_gradguard._jax.primitives import STRAIGHT, WANDERING


class Gate(NamedTuple):
    """When an output is replaced, and by what."""

    closed: jax.Array | None
    """None if it never is."""
    old: Any
    """None for zeros."""

    def __call__(self, new: jax.Array) -> jax.Array:
        return new if self.closed is None else _select(self.closed, self.old, new)


class Traced:
    """A function from arrays to a list of arrays, as a jaxpr."""

    def __init__(self, function: Callable[..., list[Any]], inputs: Sequence[Any]) -> None:
        self._jaxpr: Any = jax.make_jaxpr(function)(*inputs)
        self._inputs = inputs

    def may_read(self, value: Any) -> bool:
        """Whether the function may depend on a value that it closes over."""
        is_traced = isinstance(value, jax.core.Tracer)
        return not is_traced or any(constant is value for constant in self._jaxpr.consts)

    def can_run_in_vain(self) -> bool:
        """Whether it does no harm to run the function on any numbers, and to drop the result.

        Raises:
            NotImplementedError: If that depends on a primitive that is not known here.
        """
        names = {eqn.primitive.name for jaxpr in jaxprs.walk(self._jaxpr) for eqn in jaxpr.eqns}
        if self._jaxpr.effects or names & WANDERING:
            return False
        if unknown := sorted(names - STRAIGHT):
            raise NotImplementedError(f"unknown primitive {', '.join(unknown)}")
        return True

    def run(self, gates: Sequence[Gate], in_vain: jax.Array | None) -> list[Any]:
        """Runs the function, with a gate on each output.

        Args:
            gates: Those that have an old value are applied where the output is computed.
            in_vain: Whether all of the gates are closed; None if they never all are.
        """
        body = jaxprs.opened(self._jaxpr)
        held = [
            (var, i)
            for i, var in enumerate(body.outvars)
            if gates[i].closed is not None
            and gates[i].old is not None
            and not jaxprs.is_literal(var)
        ]
        # A value that is returned twice has two old values, so it is gated at the end.
        uses = collections.Counter(var for var, _ in held)
        early = {var: i for var, i in held if uses[var] == 1}
        outputs: dict[int, Any] = {}

        def gate(var: Any, value: Any) -> Any:
            if var not in early:
                return value
            outputs[early[var]], for_later_equations = _select_twice(*gates[early[var]], value)
            return for_later_equations

        def apply(eqn: jaxprs.Equation, operands: list[Any]) -> list[Any]:
            return [*map(gate, eqn.outvars, jaxprs.run_equation(eqn, operands))]

        constants, inputs = _cut_derivatives(in_vain, [self._jaxpr.consts, self._inputs])
        results = jaxprs.evaluate(self._jaxpr, inputs, apply, constants=constants)
        return [outputs[i] if i in outputs else gates[i](x) for i, x in enumerate(results)]


def cast_like(old: Any, new: Any) -> jax.Array:
    """An optimizer may widen its state at the first step, and a skipped step must do so too."""
    old = jnp.asarray(old)
    old = old if old.dtype == new.dtype else old.astype(new.dtype)
    return old if old.shape == new.shape else jnp.broadcast_to(old, new.shape)


@jax.jit
def _select(closed: jax.Array, old: Any, new: jax.Array) -> jax.Array:
    return jnp.where(
        closed, jnp.zeros_like(new, shape=()) if old is None else cast_like(old, new), new
    )


@jax.jit
def _select_twice(closed: jax.Array, old: Any, new: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives the chosen value twice. No derivative reaches `old` through the second.

    What is computed from a held value is dropped, and may be NaN: Adam divides by zero if its
    first step is held. XLA merges the two selects.
    """
    old = cast_like(old, new)
    return jnp.where(closed, old, new), jnp.where(closed, lax.stop_gradient(old), new)


def _cut_derivatives(cut: jax.Array | None, tree: Any) -> Any:
    """Returns `tree`, with derivatives of zero where `cut`.

    A dropped result has a cotangent of zero, but zero times a NaN in its Jacobian is still NaN.
    """
    leaves, structure = jax.tree.flatten(tree)
    traced = {
        i: x
        for i, x in enumerate(leaves)
        if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    if cut is None or not traced:
        return tree
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | _cut(cut, traced)).values())


@jax.custom_jvp
def _cut(cut: jax.Array, values: dict[int, Any]) -> dict[int, Any]:
    return values


@functools.partial(_cut.defjvp, symbolic_zeros=True)
def _cut_tangents(primals: Any, tangents: Any) -> Any:
    cut, values = primals
    # A tangent that JAX knows to be zero stays so: as an array, it could meet an infinite slope.
    return values, {
        i: t if isinstance(t, jax.custom_derivatives.SymbolicZero) else _select(cut, None, t)
        for i, t in tangents[1].items()
    }
