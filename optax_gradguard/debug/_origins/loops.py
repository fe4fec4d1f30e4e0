"""Moves through a loop in compiled code, so that only the step at fault is taken apart."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.replay.program import Loop
from optax_gradguard.debug._origins.elements import NAN, Index, find_culprit, first, mark
from optax_gradguard.debug._origins.taint import Rule, Tainted, is_bad, spread

_NEVER = np.int32(np.iinfo(np.int32).max)
_MAX_CHANGES = 32
_HOP = 64
"""The carry is kept every so many steps, so that a nearby step is not reached from the start."""

Watch = Callable[[Any, jax.Array, list[Any], list[Any]], Any]
"""Brings some notes up to date, given them, the step, the carry before it, and its results."""
Targets = Mapping[int, tuple[np.ndarray, int]]
"""By position among a step's results, the elements to watch and the step from which to do so."""


def _advance(
    loop: Loop, watch: Watch | None, operands: Sequence[Any], start: Any, stop: Any, notes: Any
) -> Any:
    """Runs from one step to another, or to the end of a `while_loop`.

    Returns the step reached, its carry and slices, and the notes.
    """
    consts, carry, slices = loop.split(operands)

    def body(state: Any) -> Any:
        step, carry, notes = state
        results = loop.step.evaluate([*consts, *carry, *loop.slices_at(slices, step)])
        notes = watch(notes, step, carry, results) if watch else notes
        return step + 1, results[: len(carry)], notes

    step, carry, notes = lax.while_loop(
        lambda state: (state[0] < stop) & loop.proceeds(consts + state[1]),
        body,
        (start, carry, notes),
    )
    return step, carry, loop.slices_at(slices, step), notes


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
        return jnp.where(is_finite, _NEVER, jnp.where(jnp.isfinite(carry[position]), step, since))

    return {position: note(position, since) for position, since in turns.items()}, starts


def _spread(loop: Loop, operands: Sequence[Any], start: Any, stop: Any, nan: Any) -> list[Any]:
    """Runs from one step to another on a `Tainted` carry."""
    consts, carry, slices = loop.split(operands)

    def body(step: Any, carry: list[Any]) -> list[Any]:
        return spread(loop.step, Rule(nan), *consts, *carry, *loop.slices_at(slices, step))[
            : len(carry)
        ]

    return lax.fori_loop(start, stop, body, carry)


class Stepper:
    """The compiled forms of one loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._advance = jax.jit(functools.partial(_advance, loop), static_argnums=0)
        self._spread = jax.jit(functools.partial(_spread, loop))
        self._watch: tuple[Watch | None, Any] = None, None
        """The latest watch and its notes. Running on with it saves compiling the loop without."""
        self._operands: Sequence[Any] = ()
        self._carries: dict[int, list[Any]] = {}

    def length(self, operands: Sequence[Any]) -> int:
        if self.loop.length is not None:
            return self.loop.length
        return int(self._run_from(operands, 0, int(_NEVER))[0])

    def inputs_at(self, operands: Sequence[Any], step: int) -> list[Any]:
        """What the loop's body takes at a step."""
        _, carry, slices, _ = self._run(operands, step)
        return [*operands[: self.loop.num_consts], *carry, *slices]

    def first_turn(self, operands: Sequence[Any], targets: Targets) -> int | None:
        """The first step at which one of some results turned bad for good, if any did."""
        turns = {i: np.full(mask.shape, _NEVER) for i, (mask, _) in targets.items()}
        starts = {i: np.int32(start) for i, (_, start) in targets.items()}
        self._watch = _note_turns, (turns, starts)
        self._switch_to(operands)
        end = int(_NEVER) if self.loop.length is None else self.loop.length
        found, near = _NEVER, {}
        for start in range(0, end, _HOP):
            stop = min(start + _HOP, end)
            reached, carry, _, notes = self._run_from(operands, start, stop)
            self._watch = _note_turns, notes
            steps = {
                i: np.min(np.asarray(notes[0][i]), initial=_NEVER, where=targets[i][0])
                for i in targets
            }
            found = min(steps.values())
            if start <= found < stop:
                near = dict(self._carries)
            # What a step has put out stays bad, so there is no need to go on.
            if reached < stop or any(steps[i] == found < stop for i in steps if i >= len(carry)):
                break
            self._keep(stop, carry)
        self._carries = near
        return None if found == _NEVER else int(found)

    def rewind(
        self, operands: Sequence[Any], step: int, position: int, index: Index, nan: bool
    ) -> tuple[int, int, Index]:
        """Traces a bad element of the carry back to the first carry that held its ancestor.

        Takes and returns the step that receives the carry, a position in it and an index.
        """
        if step == 0:
            return step, position, index
        consts, _, slices = self.loop.split(operands)
        empty = np.zeros(_MAX_CHANGES, np.int32)
        self._watch = _note_changes, (np.bool_(nan), np.int32(0), empty, np.int32(0))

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
        changes = self._run_from(operands, 0, step)[3][2]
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

    def _run(self, operands: Sequence[Any], stop: int) -> Any:
        """Runs up to a step, from the nearest carry that was kept."""
        self._switch_to(operands)
        start = max((step for step in self._carries if step <= stop), default=0)
        if (near := (stop - 2) // _HOP * _HOP) > start:
            self._keep(near, self._run_from(operands, start, near)[1])
            start = near
        return self._run_from(operands, start, stop)

    def _run_from(self, operands: Sequence[Any], start: int, stop: int) -> Any:
        self._switch_to(operands)
        consts, carry, slices = self.loop.split(operands)
        operands = [*consts, *(self._carries[start] if start else carry), *slices]
        watch, notes = self._watch
        return self._advance(watch, operands, np.int32(start), np.int32(stop), notes)

    def _switch_to(self, operands: Sequence[Any]) -> None:
        """Forgets the carries of another run: a loop within a loop has many."""
        if list(map(id, operands)) != list(map(id, self._operands)):
            self._operands, self._carries = operands, {}

    def _keep(self, step: int, carry: list[Any]) -> None:
        self._carries = dict([*self._carries.items(), (step, carry)][-2:])


def _bad_elements(value: Any, nan: bool) -> np.ndarray:
    marks = mark(value)
    if marks is None:
        return np.zeros(np.shape(value), bool)
    return np.asarray(marks == NAN if nan else marks > NAN)
