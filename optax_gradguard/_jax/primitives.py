"""What is known about JAX's primitives: their names, and where they keep their parts."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.ref
from jax import lax

from optax_gradguard._jax.jaxprs import Equation, jaxprs_in, opened, run_equation

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"})
_CALLS = CUSTOM_RULES | {
    *("jit", "pjit", "call", "core_call", "closed_call", "eval_jaxpr"),
    *("checkpoint", "remat", "remat2", "custom_vmap_call"),
}
_ANNOTATED_CALLS = frozenset({"composite", "compute_on", "xla_metadata_call"})
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
PRINTS = frozenset({"debug_callback", "debug_print"})
NEW_REFS = frozenset({"new_ref", "mutable_array", "empty_ref"})
REF_ACCESS = "gradguard_ref_access"
"""The name of a call that reads or writes a copy of a reference, and counts as one operation."""


def is_ref(value: Any) -> bool:
    """Whether a value is a `jax.Ref`. On JAX 0.7, only its type tells that of a traced one."""
    aval = getattr(value, "aval", None)
    return isinstance(value, jax.Ref) or isinstance(aval, jax.ref.AbstractRef)


def has_custom_rule(eqn: Equation) -> bool:
    """Whether an equation is differentiated by a rule of its own, and not through its body."""
    inner = type(eqn.params.get("_prim")).__name__
    return eqn.primitive.name in CUSTOM_RULES or inner.startswith("Custom")


def as_call(eqn: Equation, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr and its operands, if all that an equation does is to run one."""
    name, params = eqn.primitive.name, eqn.params
    if params.get("name") == REF_ACCESS:
        return None
    if name in _CALLS | _ANNOTATED_CALLS and (key := next((k for k in _BODIES if k in params), "")):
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
    if is_runtime_check(eqn):
        return params["branches"][0], operands[1:]
    body = _expansion(eqn)
    return None if body is None else (body, operands)


def is_runtime_check(eqn: Equation) -> bool:
    """Whether an equation is the branch on which Equinox's `error_if` raises."""
    if eqn.primitive.name != "cond":
        return False
    callbacks = (inner.params.get("callback") for inner in opened(eqn.params["branches"][-1]).eqns)
    functions = (getattr(callback, "callback_func", None) for callback in callbacks)
    return any(getattr(f, "__module__", None) == "equinox._errors" for f in functions)


def _expansion(eqn: Equation) -> Any:
    """The jaxpr of a primitive that is written in terms of others, as those of Lineax are."""
    primitive: Any = eqn.primitive
    if primitive.name == "call_hi_primitive":
        function = primitive.to_lojax
    elif getattr(primitive.impl, "__module__", "jax").startswith(("jax", "functools")):
        return None
    else:
        function = primitive.impl

    avals = tuple(atom.aval for atom in eqn.invars)
    try:
        jaxpr = _trace(function, avals, tuple(eqn.params.items()))
    except Exception:  # It is then one operation, whose insides are not searched.
        return None
    is_itself = any(x.primitive is primitive and x.params == eqn.params for x in jaxpr.eqns)
    return None if is_itself or len(jaxpr.out_avals) != len(eqn.outvars) else jaxpr


@functools.lru_cache(maxsize=256)
def _trace(function: Callable[..., Any], avals: Any, params: Any) -> Any:
    return jax.make_jaxpr(lambda *xs: jax.tree.leaves(function(*xs, **dict(params))))(*avals)


def equations(jaxpr: Any) -> list[Equation]:
    """All that a jaxpr runs, at any depth, with what its primitives are written in."""
    found, pending, seen = [], [opened(jaxpr)], {}
    while pending:
        if id(body := pending.pop()) not in seen:
            seen[id(body)] = body
            found += body.eqns
            pending += [inner for eqn in body.eqns for inner in bodies(eqn)]
    return found


def bodies(eqn: Equation) -> list[Any]:
    """The jaxprs that an equation runs."""
    call = as_call(eqn, eqn.invars)
    return [opened(call[0])] if call else list(jaxprs_in(eqn.params))


def backward_rule(eqn: Equation) -> Any:
    """The jaxpr of the backward rule of a `custom_vjp`, with its own lines; None if it has none.

    Within a gradient, JAX credits all of that rule to the line that called the function.
    """
    from jax.extend import linear_util

    rule: Any = eqn.params.get("bwd")
    given: list[Any] = []
    if not hasattr(rule, "call_wrapped"):
        return None

    def note(*args: Any) -> Any:
        given[:] = args
        return rule.call_wrapped(*args)

    def gradient(*operands: Any) -> Any:
        noting = linear_util.wrap_init(note, debug_info=rule.debug_info)
        copy = eqn.replace(params=eqn.params | {"bwd": noting})
        return pull_back(functools.partial(run_equation, copy), operands)

    def traced(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        results = rule.call_wrapped(*(next(rest) if isinstance(x, jax.Array) else x for x in given))
        return [x for x in jax.tree.leaves(results) if isinstance(x, jax.Array)]

    try:
        jax.make_jaxpr(gradient)(*(atom.aval for atom in eqn.invars))
        return jax.make_jaxpr(traced)(*(jax.typeof(x) for x in given if isinstance(x, jax.Array)))
    except Exception:  # A rule that closes over traced values cannot be run again.
        return None


def pull_back(
    function: Callable[[list[Any]], Sequence[Any]],
    operands: Sequence[Any],
    fixed: Container[int] = (),
) -> list[Any]:
    """The derivative of the sum of all results, by each float operand that is not `fixed`."""

    def is_float(x: Any) -> bool:
        return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)

    def of_floats(floats: dict[int, Any]) -> list[Any]:
        return [*filter(is_float, function([floats.get(i, x) for i, x in enumerate(operands)]))]

    floats = {i: x for i, x in enumerate(operands) if is_float(x) and i not in fixed}
    results, pull = jax.vjp(of_floats, floats)
    return list(pull([jnp.ones_like(x) for x in results])[0].values())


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
