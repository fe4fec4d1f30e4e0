"""Moves through a loop in compiled code, so that only the step at fault is taken apart."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard.debug._origins.elements import NAN, Index, find_culprit, first, mark
from optax_gradguard.debug._origins.program import Loop
from optax_gradguard.debug._origins.taint import Tainted, is_bad, spread

_NO_LIMIT = np.iinfo(np.int32).max
_MAX_CHANGES = 32

# Each function runs only a few times. This level compiles a third faster, and runs about as fast.
_compile = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


def _slices_at(loop: Loop, slices: Sequence[Any], step: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(x, loop.index_at(step), keepdims=False) for x in slices]


def _advance(loop: Loop, operands: Sequence[Any], stop: Any, nan: Any) -> Any:
    """Runs up to a step, or to the end of a `while_loop`.

    Returns the step reached, its carry and slices, and the first few steps that began with another
    number of NaNs (or Infs, if `nan` is false) in the carry than the step before. With `nan=None`
    nothing is counted.
    """
    consts, carry, slices = loop.split(operands)

    def count(carry: list[Any]) -> jax.Array:
        watched = [] if nan is None else filter(has_norm, carry)
        return sum((is_bad(x, nan).sum(dtype=jnp.int32) for x in watched), jnp.int32(0))

    def body(state: Any) -> Any:
        step, carry, before, changes, used = state
        carry = loop.step.evaluate([*consts, *carry, *_slices_at(loop, slices, step)])[: len(carry)]
        if nan is None:
            return step + 1, carry, before, changes, used
        after = count(carry)
        changes = jnp.where(jnp.arange(_MAX_CHANGES, dtype=jnp.int32) == used, step + 1, changes)
        return step + 1, carry, after, changes, used + (after != before).astype(jnp.int32)

    state = jnp.int32(0), carry, count(carry), jnp.zeros(_MAX_CHANGES, jnp.int32), jnp.int32(0)
    step, carry, _, changes, _ = lax.while_loop(
        lambda state: (state[0] < stop) & loop.proceeds(consts + state[1]), body, state
    )
    return step, carry, _slices_at(loop, slices, step), changes


def _spread(loop: Loop, operands: Sequence[Any], start: Any, stop: Any, nan: Any) -> list[Any]:
    """Runs from one step to another on a `Tainted` carry."""
    consts, carry, slices = loop.split(operands)

    def body(step: Any, carry: list[Any]) -> list[Any]:
        return spread(loop.step, nan, *consts, *carry, *_slices_at(loop, slices, step))[
            : len(carry)
        ]

    return lax.fori_loop(start, stop, body, carry)


class Stepper:
    """The compiled forms of one loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._advance = _compile(functools.partial(_advance, loop))
        self._spread = _compile(functools.partial(_spread, loop))
        self._watch = False
        """Whether to count bad elements. It slows compilation, so it is off until it is needed."""

    def length(self, operands: Sequence[Any]) -> int:
        if self.loop.length is not None:
            return self.loop.length
        return int(self._run(operands, _NO_LIMIT)[0])

    def inputs_at(self, operands: Sequence[Any], step: int) -> list[Any]:
        """What the loop's body takes at a step."""
        _, carry, slices, _ = self._run(operands, step)
        return [*operands[: self.loop.num_consts], *carry, *slices]

    def rewind(
        self, operands: Sequence[Any], step: int, position: int, index: Index, nan: bool
    ) -> tuple[int, int, Index]:
        """Traces a bad element of the carry back to the first carry that held its ancestor.

        Takes and returns the step that receives the carry, a position in it and an index.
        """
        if step == 0:
            return step, position, index
        consts, _, slices = self.loop.split(operands)
        self._watch = True

        @functools.lru_cache(maxsize=3)
        def bad_at(start: int) -> tuple[list[Any], list[Any]]:
            carry = self._run(operands, start)[1]
            return carry, [_bad_elements(x, nan) if has_norm(x) else None for x in carry]

        def reaches(start: int, masks: list[Any] | None = None) -> bool:
            carry, bad = bad_at(start)
            masks = masks or bad
            if not any(np.any(mask) for mask in masks):
                return False
            carry = [x if m is None else Tainted(x, m) for x, m in zip(carry, masks, strict=True)]
            end = self._spread([*consts, *carry, *slices], np.int32(start), np.int32(step), nan)
            return bool(np.asarray(end[position].mask)[index])

        # An ancestor mostly turns up where the number of bad elements changes: try there first.
        likely = sorted({0, step, *np.asarray(self._run(operands, step, nan)[3]).tolist()})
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

    def _run(self, operands: Sequence[Any], stop: int, nan: bool = True) -> Any:
        return self._advance(list(operands), np.int32(stop), nan if self._watch else None)


def _bad_elements(value: Any, nan: bool) -> np.ndarray:
    marks = mark(value)
    if marks is None:
        return np.zeros(np.shape(value), bool)
    return np.asarray(marks == NAN if nan else marks > NAN)
