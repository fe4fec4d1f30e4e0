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


STRAIGHT = _CALLS | frozenset(
    """
    abs add add_any cbrt ceil clamp complex conj div floor fma fmuladd imag integer_pow max min mul
    mulhi neg nextafter one_minus_square polynomial pow real rem round rsqrt sign sqrt square sub
    acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh
    erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2 log2p1 logistic
    and clz eq eq_to ge gt is_finite le le_to lt lt_to ne not or population_count select_n xor
    shift_left shift_right_arithmetic shift_right_logical
    bitcast_convert_type convert_element_type copy empty empty2 iota reduce_precision
    broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack
    dynamic_slice dynamic_update_slice gather
    scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub
    approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum sort top_k
    reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    reduce_window reduce_window_max reduce_window_min reduce_window_sum
    select_and_gather_add select_and_scatter_add conv_general_dilated dot_general fft
    random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    rng_bit_generator threefry2x32
    all_gather all_gather_invariant all_to_all axis_index pmax pmin ppermute psum psum_invariant
    reduce_scatter
    device_put layout_constraint mesh_cast pbroadcast pcast pvary reshard sharding_constraint
    cond name optimization_barrier platform_index scan shard_map stage stop_gradient
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)
"""Primitives that always end and do nothing but compute, whatever numbers they are given."""

WANDERING = frozenset(
    """
    while custom_linear_solve call_hi_primitive
    cholesky eig eigh geqrf hessenberg householder_product lu lu_pivots_to_permutation qr schur svd
    triangular_solve tridiagonal tridiagonal_solve
    igamma igamma_grad_a igammac random_gamma regularized_incomplete_beta
    debug_callback debug_print io_callback pure_callback ffi_call pallas_call
    """.split()  # noqa: SIM905
)
"""Primitives that may search for ever on a NaN or Inf, or that run code which we cannot see."""
