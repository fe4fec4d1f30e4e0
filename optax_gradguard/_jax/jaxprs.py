"""Running a jaxpr one equation at a time, on every supported JAX."""

from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


def run_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation to values, keeping its source line and named scopes."""
    bound: Any = eqn.primitive.get_bind_params(eqn.params)
    # Older JAX returns an equation's sub-functions apart from its parameters.
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*functions, *operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]
