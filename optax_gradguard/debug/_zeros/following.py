"""Follows a leaf forwards, through the elements that have a slope with respect to it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.replay.program import Op
from optax_gradguard.debug._zeros.slopes import Mask, pass_on
from optax_gradguard.debug._zeros.tape import Tape, holds_ref

# How many of a loop's steps are taken apart, from the last one that the trail entered.
_STEPS_TRIED = 3


class End(NamedTuple):
    """An operation that a trail goes into, and does not come out of."""

    tape: Tape
    op: Op
    masks: Sequence[Mask]


class Trail(NamedTuple):
    """The mask of each slot that a leaf reaches, and where its paths end, earliest first."""

    masks: dict[int, Mask]
    ends: list[End]


def _drops_carry(op: Op, operands: Sequence[Mask], results: Sequence[Mask]) -> bool:
    """Whether a trail dies in a loop's carry. The slices of early steps may still pass it on."""
    if not op.loop or all(mask is None for mask in op.loop.split(operands)[1]):
        return False
    return all(mask is None for mask in results[: op.loop.num_carry])


class Follower:
    """Follows many leaves. Their trails soon merge, and the part in common is worked out once.

    Args:
        flat: the slope up to which an activation ends a trail.
    """

    def __init__(self, flat: float) -> None:
        self._flat = flat
        self._masks: dict[Any, Mask] = {}
        self._passed: dict[Any, list[Mask]] = {}

    def follow(self, tape: Tape, masks: Sequence[Mask]) -> Trail:
        """Goes through a tape, given the mask of each input. It stays out of loops."""
        given = {slot: self._shared(mask) for slot, mask in enumerate(masks) if slot in tape.needed}
        trail = Trail({slot: mask for slot, mask in given.items() if mask is not None}, [])
        for op in tape.ops:
            if trail.masks.keys().isdisjoint(op.inputs):
                continue
            operands, count = [trail.masks.get(slot) for slot in op.inputs], len(trail.ends)
            if holds_ref(op):
                results = [None] * len(op.outputs)
            elif op.bodies and not op.loop:
                branch = tape.enter(op)
                inner = self.follow(branch, operands[1:])
                trail.ends.extend(inner.ends)
                results = [inner.masks.get(slot) for slot in branch.program.outputs]
            else:
                results = self._pass_on(tape, op, operands)
            reached = {
                slot: mask
                for slot, mask in zip(op.outputs, results, strict=True)
                if mask is not None and slot in tape.needed
            }
            trail.masks.update(reached)
            if (not reached and len(trail.ends) == count) or _drops_carry(op, operands, results):
                trail.ends.append(End(tape, op, operands))
        return trail

    def within_loops(self, ends: Sequence[End]) -> list[End]:
        """Replaces each loop by the ends inside it, where some can be found."""
        return [inner for end in ends for inner in self._within_loop(end) or [end]]

    def masks_by_step(self, tape: Tape, op: Op, masks: Sequence[Mask]) -> Iterator[tuple[Any, Any]]:
        """The masks of the inputs and of the outputs of each step of a loop."""
        steps = tape.steps(op)
        filled = [
            np.broadcast_to(False, np.shape(x)) if mask is None and has_norm(x) else mask
            for x, mask in zip(tape.operands(op), masks, strict=True)
        ]
        consts, carry, slices = steps.loop.split(filled)
        for step in range(len(steps.carries)):
            at = steps.loop.index_at(step)
            inputs = [*consts, *carry, *(None if mask is None else mask[at] for mask in slices)]
            outputs = steps.pass_on(step, inputs, self._flat)
            outputs = [None if mask is None else np.asarray(mask) for mask in outputs]
            carry = outputs[: len(carry)]
            yield inputs, outputs

    def _within_loop(self, end: End) -> list[End]:
        tape, op, masks = end
        if not op.loop or holds_ref(op):
            return []
        entered = [
            (step, inputs)
            for step, (inputs, _) in enumerate(self.masks_by_step(tape, op, masks))
            if any(mask is not None and mask.any() for mask in inputs)
        ]
        for step, inputs in entered[: -_STEPS_TRIED - 1 : -1]:
            if ends := self.follow(tape.enter(op, step), inputs).ends:
                return self.within_loops(ends)
        return []

    def _pass_on(self, tape: Tape, op: Op, masks: list[Mask]) -> list[Mask]:
        key = (tape, op, *map(id, masks))
        if key not in self._passed:
            if op.loop:
                results = self._through_loop(tape, op, masks)
            else:
                results = pass_on(op, tape.operands(op), masks, self._flat)
            self._passed[key] = [*map(self._shared, results)]
        return self._passed[key]

    def _through_loop(self, tape: Tape, op: Op, masks: list[Mask]) -> list[Mask]:
        loop = tape.steps(op).loop
        carry, slices = loop.split(masks)[1], []
        for _, outputs in self.masks_by_step(tape, op, masks):
            carry = outputs[: loop.num_carry]
            slices.append(outputs[loop.num_carry :])
        rows = slices[::-1] if loop.reverse else slices
        stacked = [None if x[0] is None else np.stack(x) for x in zip(*rows, strict=True)]
        return [*carry, *(stacked or [None] * (len(op.outputs) - loop.num_carry))]

    def _shared(self, mask: Mask) -> Mask:
        """One object for all equal masks, so that its identity can be a key."""
        if mask is None or not (mask := np.asarray(mask)).any():
            return None
        if mask.all():
            return self._masks.setdefault(mask.shape, np.broadcast_to(True, mask.shape))
        digest = hashlib.blake2b(np.packbits(mask).tobytes()).digest()
        return self._masks.setdefault((mask.shape, digest), mask)
