"""Follows a leaf forwards, through the elements that have a slope with respect to it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import touches_ref
from optax_gradguard._jax.replay.program import Op
from optax_gradguard.debug._zeros.slopes import Mask, pass_on
from optax_gradguard.debug._zeros.tape import Tape, as_arrays

# How many of a loop's steps are taken apart, from the last one that the leaf reached. Each costs a
# replay of the body, and the first nearly always shows the end.
_STEPS_TRIED = 3


class End(NamedTuple):
    """An operation that a leaf's effect goes into, and does not come out of."""

    tape: Tape
    op: Op
    masks: Sequence[Mask]


class Reach(NamedTuple):
    """The mask of each slot that a leaf reaches, and where its paths end, earliest first."""

    masks: dict[int, Mask]
    ends: list[End]


def _drops_carry(op: Op, operands: Sequence[Mask], results: Sequence[Mask]) -> bool:
    """Whether a leaf's effect dies in a loop's carry. Slices of early steps may pass it on."""
    if not op.loop or all(mask is None for mask in op.loop.split(operands)[1]):
        return False
    return all(mask is None for mask in results[: op.loop.num_carry])


class Follower:
    """Follows many leaves. Their paths soon merge, and the part in common is worked out once.

    Args:
        flat: the slope up to which an activation ends a path.
    """

    def __init__(self, flat: float) -> None:
        self._flat = flat
        self._masks: dict[Any, Mask] = {}
        self._passed: dict[Any, list[Mask]] = {}

    def follow(self, tape: Tape, masks: Sequence[Mask]) -> Reach:
        """Goes through a tape, given the mask of each input. It stays out of loops."""
        given = {slot: self._shared(mask) for slot, mask in enumerate(masks) if slot in tape.needed}
        reach = Reach({slot: mask for slot, mask in given.items() if mask is not None}, [])
        for op in tape.ops:
            if reach.masks.keys().isdisjoint(op.inputs):
                continue
            operands, count = [reach.masks.get(slot) for slot in op.inputs], len(reach.ends)
            if touches_ref(op.eqn):
                results = [None] * len(op.outputs)
            elif op.bodies and not op.loop:
                branch = tape.enter(op)
                inner = self.follow(branch, op.passed(operands))
                reach.ends.extend(inner.ends)
                results = [inner.masks.get(slot) for slot in branch.program.outputs]
            else:
                results = self._pass_on(tape, op, operands)
            reached = {
                slot: mask
                for slot, mask in zip(op.outputs, results, strict=True)
                if mask is not None and slot in tape.needed
            }
            reach.masks.update(reached)
            if (not reached and len(reach.ends) == count) or _drops_carry(op, operands, results):
                reach.ends.append(End(tape, op, operands))
        return reach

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
        for step, values in enumerate(steps.every_input):
            at = steps.loop.index_at(step)
            inputs = [*consts, *carry, *(None if mask is None else mask[at] for mask in slices)]
            outputs = op.jit(_pass_through_step, static_argnums=0)(self._flat, values, inputs)
            outputs = [None if mask is None else np.asarray(mask) for mask in outputs]
            carry = outputs[: len(carry)]
            yield inputs, outputs

    def _within_loop(self, end: End) -> list[End]:
        tape, op, masks = end
        if not op.loop or touches_ref(op.eqn):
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


class _Masked(NamedTuple):
    value: Any
    mask: Mask


def _pass_through_step(loop: Op, flat: float, inputs: list[Any], masks: list[Mask]) -> list[Mask]:
    """The masks of the outputs of one step. Each floating-point input needs one."""

    def apart(xs: Sequence[Any]) -> tuple[list[Any], list[Mask]]:
        pairs = [x if isinstance(x, _Masked) else _Masked(x, None) for x in xs]
        return [x.value for x in pairs], [x.mask for x in pairs]

    def apply(op: Op, operands: list[Any]) -> list[Any]:
        values, masks = apart(operands)
        return [*map(_Masked, op.run(values), pass_on(op, as_arrays(op, values), masks, flat))]

    results = loop.bodies[0].evaluate([*map(_Masked, inputs, masks)], apply)
    return [
        jnp.zeros(np.shape(x), bool) if mask is None and has_norm(x) else mask
        for x, mask in zip(*apart(results), strict=True)
    ]
