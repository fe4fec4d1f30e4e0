"""Whether a function's results depend on the numbers in its argument."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax

from optax_gradguard._jax import jaxprs
from optax_gradguard._jax.nests import Call
from optax_gradguard._jax.primitives import nest_of


def reads_values(function: Callable[[Any], Any], tree: Any) -> bool:
    """Whether any result is computed from the arrays in `tree`, and not just from their shapes."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    traced = jax.make_jaxpr(lambda x: eqx.filter(function(eqx.combine(x, rest)), eqx.is_array))
    return any(_follow(traced(arrays), [True] * len(jax.tree.leaves(arrays))))


def _follow(jaxpr: Any, marks: Sequence[bool]) -> list[bool]:
    def apply(eqn: jaxprs.Equation, operands: list[bool]) -> list[bool]:
        if isinstance(nest := nest_of(eqn), Call):
            return nest.body.run(operands, _follow)
        return [any(operands)] * len(eqn.outvars)

    return jaxprs.evaluate(jaxpr, marks, apply, convert=lambda _: False)
