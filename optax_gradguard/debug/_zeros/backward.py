"""Finds where a gradient is lost although no slope is zero: it cancels, or it underflows."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import CUSTOM_RULES
from optax_gradguard._jax.replay.program import Op
from optax_gradguard.debug._zeros.following import End, Follower, Reach
from optax_gradguard.debug._zeros.slopes import Mask, is_opaque, of_operands, placed_like
from optax_gradguard.debug._zeros.tape import Tape


class Lost(NamedTuple):
    """The first operation in a leaf's reach whose result has a gradient."""

    end: End
    reach: Reach
    reason: Literal["cancels", "underflows", "rule", "unknown"]
    size: float
    """The largest element of the gradient that arrives there."""


def find_lost(
    follower: Follower, tape: Tape, masks: Sequence[Mask], cotangents: Sequence[Any]
) -> Lost | None:
    """Runs the backward pass over a leaf's reach. Gives `None` if the gradient is not lost here.

    Args:
        follower: what follows the leaf.
        tape: the run.
        masks: for each of its inputs.
        cotangents: for each of its outputs, or `None` for zeros.
    """
    reach = follower.follow(tape, masks)
    totals: dict[int, Any] = {}
    _add(totals, tape.program.outputs, cotangents)
    first = None
    for op in reversed(tape.ops):
        if any(_is_live(totals.get(slot), reach.masks.get(slot)) for slot in op.outputs):
            end = End(tape, op, [reach.masks.get(slot) for slot in op.inputs])
            arriving = [totals.get(slot) for slot in op.outputs]
            first = end, arriving, _pull_back(end, arriving)
            _add(totals, op.inputs, first[2])
    if first is None or any(_is_live(totals.get(slot), m) for slot, m in enumerate(masks)):
        return None

    end, arriving, leaving = first
    size = max(float(np.abs(x).max(initial=0)) for x in arriving if x is not None)
    if any(map(_is_live, leaving, end.masks)):
        return Lost(end, reach, "cancels", size)
    if end.op.bodies:
        return _within(follower, end, arriving) or Lost(end, reach, "unknown", size)
    # A power of two changes no rounding, so terms that cancelled still do.
    scale = 2.0 ** min(7 - math.frexp(size)[1], 1000)
    larger = [None if x is None else _scaled(x, scale) for x in arriving]
    if any(map(_is_live, _pull_back(end, larger), end.masks)):
        return Lost(end, reach, "underflows", size)
    if end.op.name in CUSTOM_RULES:
        return Lost(end, reach, "rule", size)
    return Lost(end, reach, "unknown" if is_opaque(end.op) else "cancels", size)


def _within(follower: Follower, end: End, arriving: list[Any]) -> Lost | None:
    tape, op, masks = end
    if not op.loop:
        return find_lost(follower, tape.enter(op), op.passed(masks), arriving)
    values, loop, first = tape.steps(op).every_input, op.loop, None
    filled = _with_zeros(arriving, [tape.values[slot] for slot in op.outputs])
    carry, slices = filled[: loop.num_carry], filled[loop.num_carry :]
    by_step = list(follower.masks_by_step(tape, op, masks))
    for step, (inputs, outputs) in reversed(list(enumerate(by_step))):
        cotangents = [*carry, *(None if x is None else x[loop.index_at(step)] for x in slices)]
        if any(map(_is_live, cotangents, outputs)):
            first = step, inputs, cotangents
        carry = loop.split(op.jit(_pull_through_step)(values[step], cotangents))[1]
    return first and find_lost(follower, tape.enter(op, first[0]), *first[1:])


def _pull_back(end: End, cotangents: Sequence[Any]) -> list[Any]:
    operands = end.tape.operands(end.op)
    moved = [i for i, mask in enumerate(end.masks) if mask is not None]
    function = of_operands(end.op, operands, moved)
    results, pullback = jax.vjp(function, *(operands[i] for i in moved))
    filled = _with_zeros(cotangents, [end.tape.values[slot] for slot in end.op.outputs])
    pulled = pullback([*map(placed_like, [x for x in filled if x is not None], results)])
    found = dict(zip(moved, map(np.asarray, pulled), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _pull_through_step(loop: Op, inputs: list[Any], cotangents: list[Any]) -> list[Any]:
    """The cotangents of the inputs of one step. Each floating-point output needs one."""

    def step(floats: list[Any]) -> list[Any]:
        given = [x if new is None else new for x, new in zip(inputs, floats, strict=True)]
        return [x if has_norm(x) else None for x in loop.bodies[0].evaluate(given)]

    return jax.vjp(step, [x if has_norm(x) else None for x in inputs])[1](cotangents)[0]


def _with_zeros(cotangents: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return [
        np.zeros(x.shape, x.dtype) if cotangent is None and has_norm(x) else cotangent
        for x, cotangent in zip(values, cotangents, strict=True)
    ]


def _add(totals: dict[int, Any], slots: Sequence[int], cotangents: Sequence[Any]) -> None:
    for slot, cotangent in zip(slots, cotangents, strict=True):
        if cotangent is not None:
            totals[slot] = np.asarray(totals.get(slot, 0) + np.asarray(cotangent), cotangent.dtype)


def _is_live(cotangent: Any, mask: Mask) -> bool:
    if cotangent is None or mask is None:
        return False
    return bool(((np.asarray(cotangent) != 0) & mask).any())


def _scaled(x: np.ndarray, scale: float) -> np.ndarray:
    return np.asarray(x.astype(complex if np.iscomplexobj(x) else float) * scale).astype(x.dtype)
