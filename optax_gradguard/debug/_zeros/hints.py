"""Says why a gradient dies at an operation, from the values that were there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_gradguard._jax.primitives import CUSTOM_RULES
from optax_gradguard._text.escaping import list_paths
from optax_gradguard.debug._origins.call import Call
from optax_gradguard.debug._origins.printing import where
from optax_gradguard.debug._origins.program import Op
from optax_gradguard.debug._origins.source import (
    jax_functions,
    library_functions,
    stack_of,
    user_frames,
    writer_of,
)
from optax_gradguard.debug._zeros.backward import Lost
from optax_gradguard.debug._zeros.slopes import (
    ACTIVATIONS,
    FLAT,
    SATURATING,
    is_opaque,
    is_softmax,
    rule_name,
)
from optax_gradguard.debug._zeros.tape import Tape, holds_ref
from optax_gradguard.debug._zeros.trail import End, Follower
from optax_gradguard.debug._zeros.zeros import is_zero, relu_input, sources_of

UNUSED = (
    "The loss never uses this leaf. Check that the model reads it from the params that it is "
    "given, and not from a copy that it closes over."
)
NOT_REPRODUCED = (
    "Cannot tell where: the gradient is zero when compiled, but not when the operations are run "
    "one by one. The two round differently, so it may be a sum that all but cancels."
)

_SAMPLERS = (
    *("categorical", "bernoulli", "multinomial", "binomial"),
    *("choice", "geometric", "poisson", "randint"),
)
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"})
_RANKINGS = {"argmax": "argmax", "argmin": "argmin", "sort": "argsort", "top_k": "top_k"}
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated", "div"})
_SELECTIONS = frozenset(
    """dynamic_slice dynamic_update_slice gather pad scatter slice split unstack reduce_max
    reduce_min reduce_window_max reduce_window_min""".split()  # noqa: SIM905
)
_STRAIGHT_THROUGH = "To pass the gradient straight through, write x + stop_gradient(f(x) - x)."
_SMALLER_INPUTS = "Normalise its input, or use smaller initial weights or a lower rate."


class Cause(NamedTuple):
    """The operation whose line is named, and what to say of it."""

    op: Op
    hint: str
    is_saturation: bool = False


def failed(error: Exception) -> str:
    summary = str(error).strip().partition("\n")[0]
    return f"Cannot tell where: replaying the loss raised {type(error).__name__}: {summary}"


def is_aside(op: Op) -> bool:
    """Whether an operation ends only a side path in most models, as the test of a `where` does."""
    is_inside = op.name == "stop_gradient" and not _is_called_by_user(op)
    return is_inside or op.name in _COMPARISONS or op.name == "is_finite"


def most_telling(ends: Sequence[End]) -> End:
    """The last end, as the leaf still had an effect up to there.

    If that only picks among a loop's results, as `ys[-1]` does, an end inside the loop says more.
    """
    last = ends[-1]
    if last.op.name in _SELECTIONS:
        maker = last.tape.program.producers.get(last.op.inputs[0])
        for end in reversed(ends):
            if end.tape.entry and end.tape.entry.op is maker and not is_aside(end.op):
                return end
    return last


def for_end(end: End, follower: Follower, call: Call) -> Cause:
    """Explains an operation with a slope of zero."""
    if hint := _never_has_slope(end.op):
        return Cause(end.op, hint)
    if hint := _saturation(end):
        return Cause(end.op, hint, is_saturation=True)
    tape, op, masks = end
    if (x := relu_input(tape, op)) is not None and (np.asarray(_reached(end)) <= 0).all():
        if not is_zero(x):
            return Cause(op, _dead_relu(op, _reached(end)))
        said = "This ReLU's input is exactly 0, where its slope is 0."
        return _behind_zeros(end, op.inputs, said, call)
    if op.name in _PRODUCTS:
        others = [op.inputs[1 - i] for i, mask in enumerate(masks) if mask is not None]
        return _product(end, others, call)
    if op.name in CUSTOM_RULES:
        return _custom_rule(end, follower, call)
    return Cause(op, _has_none_here(end))


def for_lost(lost: Lost) -> Cause:
    """Explains a gradient that arrives at an operation, and goes no further."""
    op = lost.end.op
    if lost.reason == "unknown":
        return Cause(op, _somewhere_in(op))
    if lost.reason == "rule":
        return Cause(op, _rule_gives_zeros(op))
    if lost.reason == "underflows":
        dtype = _reached(lost.end).dtype
        cure = "Scale the loss up before differentiating, or compute this in float32."
        if jnp.finfo(dtype).minexp < -100:
            cure = "Slopes below 1 have multiplied up: shorten the chain, or add skip connections."
        hint = f"The gradient is at most {lost.size:.3g} here, and underflows to 0 in {dtype.name}."
        return Cause(op, f"{hint} {cure}")
    for other in lost.end.tape.ops:
        is_reached = not lost.trail.masks.keys().isdisjoint(other.inputs)
        if is_reached and _is_one_hot(lost.end.tape, other, op):
            hint = f"This softmax is saturated: each probability is 0 or 1. {_SMALLER_INPUTS}"
            return Cause(other, hint, is_saturation=True)
    return Cause(
        op,
        "A gradient arrives here, but its terms add up to exactly 0. That is harmless at a "
        "minimum, and for a bias in front of a softmax or a normalisation. Otherwise, look for "
        "a value that is subtracted from itself, or normalised over an axis of length 1.",
    )


def _is_called_by_user(op: Op) -> bool:
    # Under `vmap`, JAX puts a `stop_gradient` of its own on the branches of a `cond`.
    if jax_functions(op.path) or "cond" in library_functions(op.path[-1:]):
        return False
    return writer_of(op.path) in user_frames(stack_of(op.path))


def _is_one_hot(tape: Tape, op: Op, near: Op) -> bool:
    """Whether an operation computes the terms of a softmax, and each of them is 0 or 1.

    A softmax that is written by hand counts if it is on the same line as the operation `near`.
    """
    if op.name in CUSTOM_RULES and _names_softmax(rule_name(op)):
        body = tape.enter(op)
        return any(_is_one_hot(body, inner, inner) for inner in body.ops)
    if op.name != "exp":
        return False
    is_near = user_frames(stack_of(op.path)) == user_frames(stack_of(near.path))
    if not is_near and not any(map(_names_softmax, library_functions(op.path))):
        return False
    terms = np.asarray(tape.values[op.outputs[0]])
    ones, zeros = terms == 1, terms < FLAT
    return bool(ones.any() and zeros.any() and (ones | zeros).all())


def _names_softmax(function: str) -> bool:
    return "softmax" in function or "logsumexp" in function


def _never_has_slope(op: Op) -> str | None:
    functions = library_functions(op.path)
    if sampler := next((name for name in _SAMPLERS if name in functions), None):
        return (
            f"Sampling with jax.random.{sampler} has no gradient. Differentiate the sample's log "
            "probability (REINFORCE), or use a relaxation such as the Gumbel softmax."
        )
    if op.name == "stop_gradient" and not _is_called_by_user(op):
        return "A stop_gradient inside the library function that this line calls ends it."
    if op.name == "stop_gradient":
        return "stop_gradient ends it. If the leaf is not frozen on purpose, remove that call."
    if op.name in ("round", "floor", "ceil", "sign"):
        name = "Floor division" if "floor_divide" in functions else op.name
        return f"{name} is flat between its jumps, so it has no gradient. {_STRAIGHT_THROUGH}"
    if op.name in ("argmax", "argmin"):
        return f"{op.name} gives an index, which has no gradient. Use a softmax in its place."
    if op.name in _COMPARISONS or op.name == "is_finite":
        return "A comparison gives a boolean, which has no gradient. Use a sigmoid in its place."
    dtype = getattr(op.eqn.outvars[0].aval, "dtype", float) if op.outputs else float
    if op.name.endswith(("convert_element_type", "convert_type")) and (
        op.name.startswith("bitcast") or not jnp.issubdtype(dtype, jnp.inexact)
    ):
        return f"A cast to {np.dtype(dtype).name} has no gradient. {_STRAIGHT_THROUGH}"
    if holds_ref(op):
        return "Cannot tell where: the value goes into a mutable array here, which is not followed."
    return None


def _saturation(end: End) -> str | None:
    op, functions = end.op, library_functions(end.op.path)
    if is_softmax(op):
        if (np.asarray(end.tape.values[op.outputs[0]]) == 1).all():
            return "This softmax is over a single element, so it is always 1. Check its axis."
        return (
            "This softmax is saturated or masked: each probability that the leaf affects is 0 or "
            f"1. {_SMALLER_INPUTS}"
        )
    if name := next((name for name in ACTIVATIONS if name in functions), None):
        return f"This {name} is saturated: it is flat at every input. {_SMALLER_INPUTS}"
    if op.name == "exp" and any(map(_names_softmax, functions)):
        return f"This softmax is saturated or masked where the leaf acts. {_SMALLER_INPUTS}"
    name = SATURATING.get(op.name)
    if op.name in CUSTOM_RULES and rule_name(op) == "relu6":
        name = "relu6"
    if name:
        x = _reached(end)
        return (
            f"This {name} is saturated: it is flat in {x.dtype.name} at its inputs, {_span(x)}. "
            f"{_SMALLER_INPUTS}"
        )
    return None


def _has_none_here(end: End) -> str:
    op = end.op
    if op.name == "clamp" or (op.name in ("max", "min") and "clip" in library_functions(op.path)):
        return (
            f"This clip is saturated: it cuts off every input, {_span(_reached(end))}. Widen its "
            "bounds, or use a smooth one such as tanh."
        )
    if op.name in ("max", "min"):
        return (
            f"This {op.name}imum takes its other operand everywhere, which clips the leaf's "
            f"values, {_span(_reached(end))}."
        )
    if op.name == "select_n":
        return (
            "The leaf only affects a branch of this where or cond that is not taken, at any "
            "element. Check the condition or the mask, or try another batch."
        )
    if op.name == "cond":
        return (
            "The leaf is only used in a branch of this cond that is not taken. Check the "
            "condition, or try another batch."
        )
    if op.name in _RANKINGS:
        return (
            f"Of this {_RANKINGS[op.name]}, the loss reads only indices, which have no gradient, "
            "or values that the leaf does not affect."
        )
    if op.name in _SELECTIONS:
        return (
            f"This {op.name} leaves out every element that the leaf affects, so the loss does "
            "not use them. Check which elements it selects."
        )
    if op.loop and not end.tape.steps(op).carries:
        return "This loop takes no step, so the loss does not use the leaf."
    if is_opaque(op):
        return _somewhere_in(op)
    name = f"x ** {op.eqn.params['y']}" if op.name == "integer_pow" else op.name
    return f"The derivative of {name} is 0 at its inputs, {_span(_reached(end))}."


def _somewhere_in(op: Op) -> str:
    return f"The gradient dies inside this {op.name}, but it is not possible to tell where or why."


def _dead_relu(op: Op, x: Any) -> str:
    cure = "check the bias in front of it, lower the rate, or use a leaky ReLU."
    if op.name == "max":
        cure = f"In a hinge loss, that means that every margin is met. In a layer, {cure}"
    return (
        f"This ReLU is dead: its inputs, {_span(x)}, are never above 0. {cure[0].upper()}{cure[1:]}"
    )


def _product(end: End, others: Sequence[int], call: Call) -> Cause:
    factors = [np.asarray(end.tape.values[slot]) for slot in others]
    if any(map(is_zero, factors)):
        return _behind_zeros(end, others, "The gradient is multiplied by zero.", call)
    if end.op.name != "div" and any((factor == 0).any() for factor in factors):
        return Cause(end.op, "The gradient is multiplied by zero wherever the leaf has an effect.")
    operands = " and ".join(_span(np.asarray(x)) for x in end.tape.operands(end.op))
    dtype = _reached(end).dtype.name
    return Cause(end.op, f"The slope of {end.op.name} is 0 in {dtype}, at operands {operands}.")


def _behind_zeros(end: End, slots: Sequence[int], said: str, call: Call) -> Cause:
    """Adds where some zeros come from. If that is a dead ReLU, its line is the one to name."""
    inputs, makers = [], []
    for source in sources_of(end.tape, slots):
        if source.op and (x := relu_input(source.tape, source.op)) is not None and not is_zero(x):
            starved = f"The leaf comes after it, and gets only its zeros{_at(end.op)}."
            return Cause(source.op, f"{_dead_relu(source.op, x)} {starved}")
        if source.op:
            makers.append(source)
        elif source.tape.entry is None and source.slot < len(call.names):
            inputs.append(source.slot)
    if inputs:
        said += f" The zeros come from {list_paths([call.names[i] for i in inputs], 3)}."
        if min(inputs) < len(call.paths):
            said += " If that has a gradient itself, as in LoRA, this passes after one step."
    elif makers and (op := makers[0].op):
        x = makers[0].tape.operands(op)[0] if op.inputs else 0
        if op.name == "convert_element_type" and not is_zero(x):
            dtype = makers[0].tape.values[makers[0].slot].dtype.name
            said += f" The zeros are numbers that underflow in a cast to {dtype}{_at(op)}."
        elif op.name != "broadcast_in_dim":
            what = "a comparison that is false everywhere" if op.name in _COMPARISONS else op.name
            said += f" The zeros come from {what}{_at(op)}."
    return Cause(end.op, said)


def _custom_rule(end: End, follower: Follower, call: Call) -> Cause:
    tape, op, masks = end
    body = tape.enter(op)
    trail = follower.follow(body, masks)
    if trail.ends and trail.masks.keys().isdisjoint(body.program.outputs):
        last = follower.within_loops(trail.ends[-1:])[-1]
        # Where the function never has a slope, as with rounding, the rule is there to supply one.
        if not _never_has_slope(last.op):
            cause = for_end(last, follower, call)
            rule = f"The custom derivative of {list_paths([rule_name(op)])} gives zeros too."
            return cause._replace(hint=f"{cause.hint} {rule}")
    return Cause(op, _rule_gives_zeros(op))


def _rule_gives_zeros(op: Op) -> str:
    kind = "custom_jvp" if "jvp" in op.name else "custom_vjp"
    return f"The {kind} rule of {list_paths([rule_name(op)])} returns zeros here. Check that rule."


def _reached(end: End) -> np.ndarray:
    """The elements of the first operand that the leaf affects."""
    pairs = zip(end.tape.operands(end.op), end.masks, strict=True)
    return next(np.asarray(x)[mask] for x, mask in pairs if mask is not None)


def _span(x: Any) -> str:
    values = np.asarray(np.abs(x) if np.iscomplexobj(x) else x, float)
    low, high = f"{values.min():.3g}", f"{values.max():.3g}"
    return f"all {low}" if low == high else f"from {low} to {high}"


def _at(op: Op) -> str:
    frames = user_frames(stack_of(op.path))
    return f", at {where(frames[-1])}" if frames else ""
