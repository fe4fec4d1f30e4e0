"""Second copies of an optimizer's updates, which XLA computes where they are read.

On a CPU, XLA stores an array that has two readers if a root or a division went into it. To store
the updates takes as much memory as the gradient, and doubles the time of the step. So a reader that
only measures them gets a copy of its own, worked out again from the optimizer's new state.

Only elementwise arithmetic is done again. Anything else, such as a product of matrices, or a
primitive that is not known here, is shared with the original.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax import lax

from optax_gradguard._jax import jaxprs
from optax_gradguard._jax.primitives import CUSTOM_RULES, RECOMPUTABLE, listed_nest

Copier = Callable[[jax.Array], jax.Array]


def with_copier(update: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any, Copier]:
    """Returns `(updates, state)` from `update()`, and a function to copy a leaf of `updates`."""
    try:
        return _run_traced(update)
    except Exception:
        # This only saves time, and leans on JAX's insides. The optimizer's own errors come again.
        return *update(), lambda leaf: leaf


def _run_traced(update: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any, Copier]:
    traced, shapes = jax.make_jaxpr(update, return_shape=True)()
    outvars, count = jaxprs.opened(traced).outvars, len(jax.tree.leaves(shapes[0]))
    stored = {var for var in outvars[count:] if not jaxprs.is_literal(var)}
    for eqn in reversed(jaxprs.opened(traced).eqns):
        sources = (eqn.invars[j] for i, j in _passed_on(eqn).items() if eqn.outvars[i] in stored)
        stored |= {var for var in sources if not jaxprs.is_literal(var)}
    # By the identity of each result that is only an operand passed on: that result and operand.
    aliases: dict[int, tuple[Any, Any]] = {}
    # By the identity of each value that can be computed again: its equation, operands and results.
    recipes: dict[int, tuple[Any, Sequence[Any], Sequence[Any]]] = {}

    def apply(eqn: jaxprs.Equation, operands: list[Any]) -> list[Any]:
        results = jaxprs.run_equation(eqn, operands)
        for i, j in _passed_on(eqn).items():
            if results[i] is not operands[j]:
                aliases[id(results[i])] = results[i], operands[j]
        if stored.isdisjoint(eqn.outvars) and _is_elementwise(eqn):
            made = [x for x in results if all(x is not operand for operand in operands)]
            recipes.update({id(x): (eqn, operands, results) for x in made})
        return results

    updates, state = jax.tree.unflatten(
        jax.tree.structure(shapes), jaxprs.evaluate(traced, [], apply)
    )
    marks = iter(range(2**31))

    def copy(leaf: jax.Array) -> jax.Array:
        copies: dict[int, Any] = {}
        # The mark keeps XLA from merging the barriers of two copies.
        mark = np.int32(next(marks))

        def again(value: Any) -> Any:
            while id(value) in aliases:
                value = aliases[id(value)][1]
            if np.shape(value) != leaf.shape or not isinstance(value, jax.core.Tracer):
                return value
            if id(value) not in copies and id(value) in recipes:
                eqn, operands, results = recipes[id(value)]
                redone = jaxprs.run_equation(eqn, [*map(again, operands)])
                copies.update(zip(map(id, results), redone, strict=True))
            elif id(value) not in copies:
                copies[id(value)] = lax.optimization_barrier((value, mark))[0]
            return copies[id(value)]

        return again(leaf)

    return updates, state, copy


def _passed_on(eqn: jaxprs.Equation) -> dict[int, int]:
    """For a function that only has a derivative of its own, the operand that each result is."""
    if eqn.primitive.name not in CUSTOM_RULES or (call := listed_nest(eqn)) is None:
        return {}
    body = jaxprs.opened(call.bodies[0].jaxpr)
    places = {id(var): j for j, var in enumerate(body.invars)}
    return {i: places[id(var)] for i, var in enumerate(body.outvars) if id(var) in places}


def _is_elementwise(eqn: jaxprs.Equation) -> bool:
    inner = [part for jaxpr in jaxprs.jaxprs_in(eqn.params) for part in jaxpr.eqns]
    return eqn.primitive.name in RECOMPUTABLE and all(map(_is_elementwise, inner))
