"""What is known about JAX's primitives: their names, and where they keep their parts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from optax_gradguard._jax.jaxprs import Equation

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"})
_CALLS = CUSTOM_RULES | {
    *("jit", "pjit", "call", "core_call", "closed_call", "eval_jaxpr"),
    *("checkpoint", "remat", "remat2", "custom_vmap_call"),
}


def as_call(eqn: Equation, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr and its operands, if all that an equation does is to run one."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        key = next(k for k in ("jaxpr", "call_jaxpr", "fun_jaxpr", "call") if k in params)
        return params[key], operands
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        start = sizes.matvec + sizes.vecmat
        constants = operands[start : start + sizes.solve]
        return params["jaxprs"].solve, [*constants, *operands[sum(sizes) :]]
    if name == "cond" and params.get("branches_platforms"):
        # The branches for other platforms may not even compile here.
        choices: dict[str, Any] = {
            platform: functools.partial(int, branch)
            for branch, platforms in enumerate(params["branches_platforms"])
            for platform in platforms or ("default",)
        }
        with jax.ensure_compile_time_eval():
            return params["branches"][int(lax.platform_dependent(**choices))], operands[1:]
    return None


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many its carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
