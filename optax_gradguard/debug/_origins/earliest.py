"""Chooses where a search starts: at the bad element of a result that turned bad first."""

import numpy as np

from optax_gradguard.debug._origins.elements import NAN, first, shape_of
from optax_gradguard.debug._origins.program import Op
from optax_gradguard.debug._origins.replay import Replay
from optax_gradguard.debug._origins.roles import is_training_loop
from optax_gradguard.debug._origins.search import Element, NotReproduced

Masks = dict[int, np.ndarray]
"""By slot, the elements that count."""


def earliest(replay: Replay, wanted: Masks) -> Element:
    """Of some bad elements, the oldest. In a loop, that is the one of the earliest iteration."""
    marks, age = replay.trail.marks, replay.trail.age
    bad: Masks = {}
    for slot, mask in wanted.items():
        slot, mask = _before_reshaping(replay, slot, mask)
        if slot in marks and (mask := mask & (marks[slot] != 0)).any():
            bad[slot] = bad.get(slot, False) | mask
    if not bad:
        raise NotReproduced
    slot = min(bad, key=lambda slot: (age[slot], slot))
    op = replay.program.producers.get(slot)
    if op is not None and op.loop and (inner := _in_loop(replay, op, bad)):
        return inner
    nans = bad[slot] & (marks[slot] == NAN)
    index = first(nans if nans.any() else bad[slot])
    assert index is not None
    return Element(replay, slot, index)


def _before_reshaping(replay: Replay, slot: int, mask: np.ndarray) -> tuple[int, np.ndarray]:
    """The same elements, before `vmap` or the user moved the axes of a loop's results."""
    while op := replay.program.producers.get(slot):
        if op.name == "transpose":
            mask = mask.transpose(np.argsort(op.eqn.params["permutation"]))
        elif op.name == "reshape" and op.eqn.params["dimensions"] is None:
            mask = mask.reshape(shape_of(op.eqn.invars[0]))
        else:
            break
        slot = op.inputs[0]
    return slot, mask


def _in_loop(replay: Replay, op: Op, bad: Masks) -> Element | None:
    """The oldest of a loop's bad results, in the iteration at which it turned bad."""
    loop, trains = op.loop, is_training_loop(op)
    assert loop is not None
    targets = {}
    for position, slot in enumerate(op.outputs):
        # In other loops, one NaN may take another's place, which only a trail from the end shows.
        if slot in bad and position < loop.num_carry and trains:
            targets[position] = bad[slot], 0
        elif slot in bad and position >= loop.num_carry:
            rows = np.flatnonzero(bad[slot].reshape(len(bad[slot]), -1).any(1))
            targets[position] = bad[slot].any(0), int(np.min(loop.index_at(rows)))
    step = replay.stepper(op).first_turn(replay.operands(op), targets) if targets else None
    if step is None:
        return None
    inner = replay.enter(op, step)
    wanted: Masks = {}
    for position, (mask, start) in targets.items():
        before = inner.trail.marks.get(loop.num_consts + position)
        if position < loop.num_carry and before is not None:
            mask = mask & (before == 0)
        if start <= step:
            slot = inner.program.outputs[position]
            wanted[slot] = wanted.get(slot, False) | mask
    return earliest(inner, wanted)
