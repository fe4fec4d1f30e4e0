"""Chooses where a search starts: at the bad element of a result that turned bad first."""

from collections.abc import Iterable

import numpy as np

from optax_gradguard._jax.replay.program import Op
from optax_gradguard.debug._origins.elements import NAN, first, shape_of
from optax_gradguard.debug._origins.loops import first_turn
from optax_gradguard.debug._origins.marking import MarkedReplay, Trail
from optax_gradguard.debug._origins.roles import is_training_loop
from optax_gradguard.debug._origins.search import Element, NotReproduced

Masks = dict[int, np.ndarray]
"""By slot, the elements that count."""


def earliest(replay: MarkedReplay, wanted: Masks) -> Element:
    """Of some bad elements, the first to be computed. In a loop, that of the earliest iteration."""
    sources: Masks = {}
    for slot, mask in wanted.items():
        slot, mask = _before_reshaping(replay, slot, mask)
        sources[slot] = sources.get(slot, False) | mask

    def among(slots: Iterable[int], trail: Trail) -> Masks:
        marked = (slot for slot in slots if slot in sources and slot in trail.marks)
        return {s: mask for s in marked if (mask := sources[s] & (trail.marks[s] != 0)).any()}

    trail = replay.run_until(lambda op, trail: bool(among(op.outputs, trail)))
    marks, bad = trail.marks, among(sources, trail)
    if not bad:
        raise NotReproduced
    # An input or a constant that is returned as it is comes last: it is no fault.
    slot = min(bad, key=lambda slot: (slot not in replay.program.producers, slot))
    op = replay.program.producers.get(slot)
    if op is not None and op.loop and (inner := _in_loop(replay, op, bad)):
        return inner
    nans = bad[slot] & (marks[slot] == NAN)
    index = first(nans if nans.any() else bad[slot])
    assert index is not None
    return Element(replay, slot, index)


def _before_reshaping(replay: MarkedReplay, slot: int, mask: np.ndarray) -> tuple[int, np.ndarray]:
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


def _in_loop(replay: MarkedReplay, op: Op, bad: Masks) -> Element | None:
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
    step = first_turn(replay.steps(op), targets) if targets else None
    if step is None:
        return None
    inner = replay.enter(op, step)
    wanted: Masks = {}
    for position, (mask, start) in targets.items():
        if position < loop.num_carry:
            mask = mask & np.isfinite(np.asarray(inner.inputs[loop.num_consts + position]))
        if start <= step:
            slot = inner.program.outputs[position]
            wanted[slot] = wanted.get(slot, False) | mask
    return earliest(inner, wanted)
