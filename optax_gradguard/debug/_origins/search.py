"""Walks back from one bad element of a result to its birth."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optax_gradguard._jax.primitives import PICKS_AN_OPERAND
from optax_gradguard._jax.replay.program import Op
from optax_gradguard._jax.replay.source import is_users_own, stack_of, user_frames
from optax_gradguard.debug._origins.elements import (
    NAN,
    NEGATIVE_INF,
    POSITIVE_INF,
    Index,
    experiment,
    first_in,
    regions,
)
from optax_gradguard.debug._origins.loops import rewind
from optax_gradguard.debug._origins.marking import MarkedReplay


class NotReproduced(Exception):
    """An element that was bad in compiled code is not bad in the replay."""


class Element(NamedTuple):
    """One element of one value in a replay."""

    replay: MarkedReplay
    slot: int
    at: Index

    @property
    def mark(self) -> int:
        marks = self.replay.trail.marks.get(self.slot)
        return 0 if marks is None else int(marks[self.at])

    @property
    def producer(self) -> Op:
        return self.replay.program.producers[self.slot]


class Birth(NamedTuple):
    """The end of a trail."""

    result: Element | None
    """The result of the operation that made the bad value, or that first read it."""
    given: Element | None = None
    """The input or constant that was bad already, if there is one."""
    from_constant_inf: bool = False
    """Whether the operation made a NaN out of infinities that were written on purpose."""
    trail: tuple[Element, ...] = ()
    """The elements that led here, from the start."""

    @property
    def computed(self) -> list[Element]:
        """Those of the trail that an operation made."""
        return [e for e in self.trail if e.slot in e.replay.program.producers]


def find_birth(start: Element, is_mask: Callable[[int], bool]) -> Birth:
    """Follows a NaN to where it was made, and on through the Inf, if any, that it was made from.

    Args:
        start: a bad element of an output.
        is_mask: whether the infinities in the input at some position are there on purpose.
    """
    # Depth first. A constant is a dead end, and is blamed only if nothing else can be.
    pending: list[tuple[Element, Element | None, tuple[Element, ...]] | Birth]
    pending = [(start, None, ())]
    constant: Birth | None = None
    seen = set()
    while pending:
        task = pending.pop()
        if isinstance(task, Birth):
            return task
        element, reader, trail = task
        trail += (element,)
        replay, slot, index = element
        if (replay.route, slot, index) in seen:
            continue
        seen.add((replay.route, slot, index))
        if not element.mark:
            raise NotReproduced
        is_input = slot < replay.program.num_inputs
        if is_input and replay.caller:
            pending.append((_step_out(element), reader, trail))
        elif is_input and not is_mask(slot):
            return Birth(reader, element, trail=trail)
        elif is_input or slot in replay.program.constants:
            constant = constant or Birth(reader, element, trail=trail)
        elif element.producer.bodies:
            pending.append((_step_in(element), reader, trail))
        else:
            parents = _bad_parents(element)
            if not parents and not (replay.fused or _is_bad_by_itself(element)):
                raise NotReproduced
            if not parents:
                pending.append(Birth(element, trail=trail))
                parents = _nans_that_ended_a_loop(element)
            elif element.mark == NAN and parents[0].mark != NAN:
                pending.append(Birth(element, from_constant_inf=True, trail=trail))
            if reader is None or not _only_lines_up(element, reader):
                reader = element
            pending += [(parent, reader, trail) for parent in reversed(parents)]
    assert constant is not None
    return constant


def _is_bad_by_itself(element: Element) -> bool:
    """False if an element is bad only in a compiled run that the replay has taken it from."""
    replay, slot, index = element
    op = element.producer
    if not replay.is_given(op):
        return True
    return not np.isfinite(np.asarray(op.run(replay.operands(op))[op.outputs.index(slot)])[index])


def _only_lines_up(element: Element, reader: Element) -> bool:
    """Whether an element was only moved into place for a loop, as `vmap` does to a `scan`."""
    entered = len(reader.replay.route) > len(element.replay.route)
    return entered and element.producer.name == "transpose"


def _bad_parents(element: Element) -> list[Element]:
    """The bad elements that one was computed from: the oldest NaN, or else some infinities."""
    replay, slot, index = element
    op = element.producer
    parts = regions(op, index)

    def marked(wanted: int) -> list[Element]:
        if parts is None:
            found = experiment(op, replay.operands(op), op.outputs.index(slot), index, wanted)
            return [Element(replay, op.inputs[found[0]], found[1])] if found else []
        parents = [
            Element(replay, operand, at)
            for operand, part in zip(op.inputs, parts, strict=True)
            if operand in replay.trail.marks
            and (at := first_in(part, replay.trail.marks[operand], wanted)) is not None
        ]
        return sorted(parents, key=lambda parent: replay.trail.age[parent.slot])

    if op.name == "select_n" and parts:
        flag, *cases = (Element(replay, *x) for x in zip(op.inputs, parts, strict=True))  # pyright: ignore
        chosen = cases[int(np.asarray(replay.kept[flag.slot])[flag.at])]
        return [chosen, flag] if flag.mark else [chosen]
    if element.mark == NAN and (nans := marked(NAN)):
        return nans[:1]
    if op.name in PICKS_AN_OPERAND:
        return marked(element.mark)
    return marked(POSITIVE_INF) + marked(NEGATIVE_INF)


def _nans_that_ended_a_loop(element: Element) -> list[Element]:
    """The NaNs in the test of a library's loop, if the same call then fails on what the loop left.

    For example, a NaN step size ends the loop of `odeint`, which then divides by a step of zero.
    """
    replay, slot, index = element
    op, shape, found = element.producer, replay.trail.marks[slot].shape, []
    for other in replay.program.needed_for(op.inputs):
        for tested in (other.outputs[i] for i in sorted(other.tested)):
            marks = replay.trail.marks.get(tested)
            # Under `vmap`, the loop has a test for each member, along the leading axes.
            if marks is not None and marks.shape == shape[: marks.ndim] and _is_one_call(op, other):
                found.append(Element(replay, tested, index[: marks.ndim]))
    return [cause for cause in found if cause.mark == NAN]


def _is_one_call(op: Op, loop: Op) -> bool:
    """Whether one call of a library wrote both an operation and a loop."""
    lines = [user_frames(stack_of(x.path)) for x in (op, loop)]
    return lines[0] == lines[1] and not is_users_own(loop.path)


def _step_in(element: Element) -> Element:
    """The same element, inside the loop or branch that it came out of."""
    replay, slot, index = element
    op = element.producer
    position, step = op.outputs.index(slot), 0
    if op.loop and position < op.loop.num_carry:
        return _rewind(replay, op, replay.steps(op).length, position, index, element.mark)
    if op.loop:
        step, index = op.loop.index_at(index[0]), index[1:]
    inner = replay.enter(op, step)
    return Element(inner, inner.program.outputs[position], index)


def _step_out(element: Element) -> Element:
    """The same element, before it was passed to a branch or to a step of a loop."""
    replay, slot, index = element
    assert replay.caller is not None
    outer, op, step = replay.caller
    if op.loop and slot >= op.loop.num_consts + op.loop.num_carry:
        index = (op.loop.index_at(step), *index)
    elif op.loop and slot >= op.loop.num_consts:
        return _rewind(outer, op, step, slot - op.loop.num_consts, index, element.mark)
    return Element(outer, replay.caller.slot_of(slot), index)


def _rewind(
    replay: MarkedReplay, op: Op, step: int, position: int, index: Index, mark: int
) -> Element:
    """Where the earliest ancestor of an element of a loop's carry came into the carry."""
    steps = replay.steps(op)
    step, position, index = rewind(steps, step, position, index, mark == NAN)
    if step == 0:
        return Element(replay, op.inputs[steps.loop.num_consts + position], index)
    inner = replay.enter(op, step - 1)
    return Element(inner, inner.program.outputs[position], index)
