"""Which elements of an operation's results have a slope with respect to some of its operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.jaxprs import jaxprs_in, walk
from optax_gradguard._jax.primitives import CUSTOM_RULES, REVERSE_ONLY_RULES
from optax_gradguard._jax.replay.program import Op
from optax_gradguard._jax.replay.source import library_functions

Mask = Any
"""For each element of an array, whether it has a slope. `None` stands for all false."""

FLAT = 1e-7
"""A slope this small is lost beside 1 in float32. An activation that has it is saturated."""

SATURATING = {"tanh": "tanh", "logistic": "sigmoid", "erf": "erf", "erfc": "erfc"}
SATURATING |= {"exp": "exp", "exp2": "exp2", "expm1": "expm1"}
ACTIVATIONS = (
    *("hard_silu", "hard_sigmoid", "hard_tanh", "log_sigmoid", "mish", "softplus"),
    *("gelu", "silu", "selu", "celu", "elu"),
)
"""JAX's activations that are made of several operations. Each comes before those that it calls."""

# The tangents to try. Their number is prime, so that tiling them repeats along no usual axis.
_GENERIC = np.random.default_rng(0).uniform(1, 2, 1021).astype(np.float32)


def pass_on(op: Op, operands: Sequence[Any], masks: Sequence[Mask], flat: float) -> list[Mask]:
    """The masks of the results, from those of the operands. It can be traced.

    Each operation gets fresh tangents of about 1, so that nothing cancels or underflows on the way.
    The slope of an activation counts only above `flat`.
    """
    avals: list[Any] = [atom.aval for atom in op.eqn.outvars]
    moved = [i for i, mask in enumerate(masks) if mask is not None]
    if not moved or not any(map(has_norm, avals)):
        return [None] * len(avals)
    function, primals = of_operands(op, operands, moved), [operands[i] for i in moved]
    given = [masks[i] for i in moved]
    xp = jnp if any(isinstance(x, jax.core.Tracer) for x in (*operands, *given)) else np
    passes = xp.stack([mask.any() for mask in given]).any()
    try:
        if not _is_reverse_only(op):
            found = _forwards(xp, function, primals, given, flat if _saturates(op) else 0, op)
            return _beside_integers(avals, [mask & passes for mask in found])
        passes = _backwards(xp, function, primals, given)
    except Exception:
        # An operation that cannot be differentiated alone is never blamed. It passes all on.
        pass
    return [xp.broadcast_to(passes, aval.shape) if has_norm(aval) else None for aval in avals]


def of_operands(op: Op, operands: Sequence[Any], moved: Sequence[int]) -> Callable[..., Any]:
    """The floating-point results of an operation, as a function of some of its operands."""

    def function(*values: Any) -> list[Any]:
        changed = dict(zip(moved, values, strict=True))
        return [*filter(has_norm, op.run([changed.get(i, x) for i, x in enumerate(operands)]))]

    return function


def placed_like(value: Any, like: Any) -> Any:
    """With explicit sharding, a tangent must be sharded as its array is."""
    if isinstance(like, jax.core.Tracer) or not isinstance(like, jax.Array):
        return value
    return (
        jax.device_put(value, like.sharding) if isinstance(like.sharding, NamedSharding) else value
    )


def is_softmax(op: Op) -> bool:
    """Whether an operation gives the result of JAX's softmax."""
    if op.name in CUSTOM_RULES:
        return rule_name(op).lstrip("_") == "softmax"
    return op.name == "div" and "softmax" in library_functions(op.path)


def is_opaque(op: Op) -> bool:
    """Whether an operation runs other operations, so that its name says nothing of a cause."""
    is_simple = op.name.startswith(("scatter", "reduce"))
    return op.name == "call_hi_primitive" or (bool([*jaxprs_in(op.eqn.params)]) and not is_simple)


def rule_name(op: Op) -> str:
    """The name of the function that has a custom rule."""
    return next(jaxprs_in(op.eqn.params)).debug_info.func_name


def _forwards(
    xp: Any, function: Any, primals: list[Any], masks: list[Mask], flat: float, op: Op
) -> list[Mask]:
    tangents = [_generic(xp, x, i, masks[i]) for i, x in enumerate(primals)]
    found = []
    for result, tangent in zip(*jax.jvp(function, primals, tangents), strict=True):
        result, tangent = xp.asarray(result), xp.asarray(tangent)
        # A NaN beside a sound result is a tangent of 0 that met an infinite slope.
        mask = (abs(tangent) > flat) | (xp.isnan(tangent) & xp.isnan(result))
        # The two terms of a softmax's slope cancel, and that slope is p * (1 - p).
        found.append(mask & (result > flat) & (result < 1) if is_softmax(op) else mask)
    return found


def _backwards(xp: Any, function: Any, primals: list[Any], masks: list[Mask]) -> Any:
    results, pullback = jax.vjp(function, *primals)
    slopes = pullback([_generic(xp, x, i, True) for i, x in enumerate(results)])
    found = [((xp.asarray(x) != 0) & mask).any() for x, mask in zip(slopes, masks, strict=True)]
    return xp.stack(found).any()


def _generic(xp: Any, like: Any, number: int, mask: Mask) -> Any:
    """Numbers with no pattern where the mask is true, and zeros elsewhere."""
    values, size = np.roll(_GENERIC, -97 * number), math.prod(like.shape)
    if jnp.issubdtype(like.dtype, jnp.complexfloating):
        values = values + 1j * values[::-1]
    values = xp.tile(values.astype(like.dtype), size // len(values) + 1)[:size].reshape(like.shape)
    return placed_like(xp.where(mask, values, np.zeros((), like.dtype)), like)


def _beside_integers(avals: Sequence[Any], masks: Sequence[Mask]) -> list[Mask]:
    rest = iter(masks)
    return [next(rest) if has_norm(aval) else None for aval in avals]


def _saturates(op: Op) -> bool:
    if op.name in SATURATING or is_softmax(op):
        return True
    return not library_functions(op.path).isdisjoint(ACTIVATIONS)


def _is_reverse_only(op: Op) -> bool:
    inner = (e for top in jaxprs_in(op.eqn.params) for jaxpr in walk(top) for e in jaxpr.eqns)
    return any(eqn.primitive.name in REVERSE_ONLY_RULES for eqn in (op.eqn, *inner))
