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
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from optax_gradguard._jax import jaxprs
from optax_gradguard._jax.primitives import ALWAYS_FINISH, MAY_NOT_FINISH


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
        self._closed_over = set(map(id, self._jaxpr.consts))

    def may_read(self, value: Any) -> bool:
        """Whether the function may depend on a value that it closes over."""
        is_traced = isinstance(value, jax.core.Tracer)
        return not is_traced or id(value) in self._closed_over

    def can_run_in_vain(self) -> bool:
        """Whether it does no harm to run the function on any numbers, and to drop the result.

        Raises:
            NotImplementedError: If that depends on a primitive that is not known here.
        """
        names = {eqn.primitive.name for jaxpr in jaxprs.walk(self._jaxpr) for eqn in jaxpr.eqns}
        if self._jaxpr.effects or names & MAY_NOT_FINISH:
            return False
        if unknown := sorted(names - ALWAYS_FINISH):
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
        olds = {i: gate.old for i, gate in enumerate(gates) if gate.old is not None}
        # What is computed in vain may be NaN: Adam divides by zero if its first step is held. Its
        # cotangent is zero, but zero times NaN is NaN. So derivatives go around such a run.
        constants, inputs, cut_olds = _rerouted(in_vain, [self._jaxpr.consts, self._inputs, olds])
        gates = [gate._replace(old=cut_olds.get(i)) for i, gate in enumerate(gates)]

        def apply(eqn: jaxprs.Equation, operands: list[Any]) -> list[Any]:
            results = zip(eqn.outvars, jaxprs.run_equation(eqn, operands), strict=True)
            return [gates[early[var]](x) if var in early else x for var, x in results]

        results = jaxprs.evaluate(self._jaxpr, inputs, apply, constants=constants)
        gated = {early[var] for eqn in body.eqns for var in eqn.outvars if var in early}
        results = [x if i in gated else gates[i](x) for i, x in enumerate(results)]
        return _rerouted(in_vain, results, olds)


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


def _rerouted(when: jax.Array | None, tree: Any, sources: Mapping[int, Any] | None = None) -> Any:
    """Returns `tree`. If `when`, its leaf `i` has the derivative of `sources[i]`, or else zero."""
    leaves, structure = jax.tree.flatten(tree)
    traced = _differentiable(dict(enumerate(leaves)))
    if when is None or not traced:
        return tree
    rerouted = _reroute(when, traced, _differentiable(sources or {}))
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | rerouted).values())


def _differentiable(values: Mapping[int, Any]) -> dict[int, Any]:
    return {
        i: x
        for i, x in values.items()
        if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
    }


@jax.custom_jvp
def _reroute(when: jax.Array, values: dict[int, Any], sources: dict[int, Any]) -> dict[int, Any]:
    return values


@functools.partial(_reroute.defjvp, symbolic_zeros=True)
def _reroute_tangents(primals: Any, tangents: Any) -> Any:
    (when, values, _), (_, own, sources) = primals, tangents

    def is_zero(tangent: Any) -> bool:
        return tangent is None or isinstance(tangent, jax.custom_derivatives.SymbolicZero)

    def tangent_of(i: int) -> Any:
        if is_zero(sources.get(i)):
            # A tangent that JAX knows to be zero stays so. As an array of zeros, it could meet an
            # infinite slope, such as that of a root at zero.
            return own[i] if is_zero(own[i]) else _select(when, None, own[i])
        return _select(when, sources[i], jnp.zeros_like(values[i]) if is_zero(own[i]) else own[i])

    return values, {i: tangent_of(i) for i in values}
