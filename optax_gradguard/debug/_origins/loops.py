"""Finds the step of a loop at which an element turned bad, in compiled code."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.replay.driver import HOP, NEVER, Steps
from optax_gradguard._jax.replay.program import Op
from optax_gradguard.debug._origins.elements import NAN, Index, find_culprit, first, mark
from optax_gradguard.debug._origins.taint import Followed, Tainted, is_bad, spread

# A fault mostly begins at one of the first few changes. Beyond these, bisection finds it.
_MAX_CHANGES = 32

Targets = Mapping[int, tuple[np.ndarray, int]]
"""By position among a step's results, the elements to watch and the step from which to do so."""


def first_turn(steps: Steps, targets: Targets) -> int | None:
    """The first step at which one of some results turned bad for good, if any did."""
    turns = {i: np.full(mask.shape, NEVER) for i, (mask, _) in targets.items()}
    steps.watch = _note_turns, (turns, {i: np.int32(start) for i, (_, start) in targets.items()})
    end = int(NEVER) if steps.loop.length is None else steps.loop.length
    found, near = NEVER, {}
    for start in range(0, end, HOP):
        stop = min(start + HOP, end)
        reached, carry, _, notes = steps.advance(start, stop)
        steps.watch = _note_turns, notes
        turned = {
            i: np.min(np.asarray(notes[0][i]), initial=NEVER, where=targets[i][0]) for i in targets
        }
        found = min(turned.values())
        if start <= found < stop:
            near = dict(steps.carries)
        # What a step has put out stays bad, so there is no need to go on.
        if reached < stop or any(turned[i] == found < stop for i in turned if i >= len(carry)):
            break
        steps.keep(stop, carry)
    steps.carries = near
    return None if found == NEVER else int(found)


def rewind(
    steps: Steps, step: int, position: int, index: Index, nan: bool
) -> tuple[int, int, Index]:
    """Traces a bad element of the carry back to the first carry that held its ancestor.

    Takes and returns the step that receives the carry, a position in it and an index.
    """
    if step == 0:
        return step, position, index
    empty = np.zeros(_MAX_CHANGES, np.int32)
    steps.watch = _note_changes, (np.bool_(nan), np.int32(0), empty, np.int32(0))

    @functools.lru_cache(maxsize=3)
    def bad_at(start: int) -> tuple[list[Any], list[Any]]:
        carry = steps.loop.split(steps.inputs_at(start))[1]
        return carry, [_bad_elements(x, nan) if has_norm(x) else None for x in carry]

    def reaches(start: int, masks: list[Any] | None = None) -> bool:
        carry, bad = bad_at(start)
        masks = masks or bad
        if not any(np.any(mask) for mask in masks):
            return False
        carry = [x if m is None else Tainted(x, m) for x, m in zip(carry, masks, strict=True)]
        operands = [*steps.consts, *carry, *steps.arrays]
        end = steps.op.jit(_spread)(operands, np.int32(start), np.int32(step), nan)
        return bool(np.asarray(end[position].mask)[index])

    # An ancestor mostly turns up where the number of bad elements changes: try there first.
    changes = steps.advance(0, step)[3][2]
    likely = sorted({0, step, *np.asarray(changes).tolist()})
    found = bisect.bisect_left(likely, True, hi=len(likely) - 1, key=reaches)
    start = likely[found]
    if found and likely[found - 1] < start - 1 and reaches(start - 1):
        start = bisect.bisect_left(range(start), True, likely[found - 1] + 1, key=reaches)
    if start == step:
        return step, position, index

    suspects = bad_at(start)[1]
    earlier = bad_at(start - 1)[1] if start else [None] * len(suspects)
    # It is also mostly an element that has only just turned bad.
    for at, (now, before) in enumerate(zip(suspects, earlier, strict=True)):
        fresh = None if now is None else first(now if before is None else now & ~before)
        if fresh is not None:
            masks = [None if m is None else np.zeros(m.shape, bool) for m in suspects]
            masks[at][fresh] = True  # pyright: ignore[reportOptionalSubscript]
            if reaches(start, masks):
                return start, at, fresh
            break
    culprit = find_culprit(suspects, functools.partial(reaches, start))
    return (start, *culprit) if culprit else (step, position, index)


def _note_changes(notes: Any, step: jax.Array, carry: list[Any], results: list[Any]) -> Any:
    """Notes the first few steps that begin with a new number of NaNs, or Infs, in the carry."""
    nan, before, changes, used = notes
    floats = filter(has_norm, results[: len(carry)])
    after = sum((is_bad(x, nan).sum(dtype=jnp.int32) for x in floats), jnp.int32(0))
    changes = jnp.where(jnp.arange(_MAX_CHANGES, dtype=jnp.int32) == used, step + 1, changes)
    return nan, after, changes, used + (after != before).astype(jnp.int32)


def _note_turns(notes: Any, step: jax.Array, carry: list[Any], results: list[Any]) -> Any:
    """Notes, by position, the step at which each element of some results turned bad.

    An element of the carry must have stayed so. For the others, steps before a start do not count.
    """
    turns, starts = notes

    def note(position: int, since: jax.Array) -> jax.Array:
        is_finite = jnp.isfinite(results[position])
        if position >= len(carry):
            return jnp.where(is_finite | (step < starts[position]), since, jnp.minimum(since, step))
        return jnp.where(is_finite, NEVER, jnp.where(jnp.isfinite(carry[position]), step, since))

    return {position: note(position, since) for position, since in turns.items()}, starts


def _spread(op: Op, operands: Sequence[Any], start: Any, stop: Any, nan: Any) -> list[Any]:
    """Runs from one step to another on a `Tainted` carry."""
    loop = op.loop
    assert loop is not None
    consts, carry, arrays = loop.split(operands)

    def body(step: Any, carry: list[Any]) -> list[Any]:
        inputs = [*consts, *carry, *loop.slices_at(arrays, step)]
        return spread(Followed(nan), op.bodies[0], inputs)[: len(carry)]

    return lax.fori_loop(start, stop, body, carry)


def _bad_elements(value: Any, nan: bool) -> np.ndarray:
    marks = mark(value)
    if marks is None:
        return np.zeros(np.shape(value), bool)
    return np.asarray(marks == NAN if nan else marks > NAN)
