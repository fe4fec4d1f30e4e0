"""From an element of a gradient to its twin: the element of the loss that it stems from."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal

import numpy as np

from optax_gradguard._jax.primitives import pull_back
from optax_gradguard.debug._origins.elements import Index, mark, shape_of
from optax_gradguard.debug._origins.program import Op, Program
from optax_gradguard.debug._origins.replay import Replay
from optax_gradguard.debug._origins.roles import is_inside_jax_function, is_transposed
from optax_gradguard.debug._origins.search import Element
from optax_gradguard.debug._origins.source import is_ours, stack_of, user_frames, writer_of

Route = Sequence[tuple[Program, Op]]
Key = Callable[[Op], Hashable]
"""Gives an operation of the loss and those that are derived from it the same value."""


def find_twin(element: Element, loss: Replay, route: Route, key: Key) -> Element | None:
    """The element in the loss, at the end of a route, that one in the gradient corresponds to."""
    loops = [(op, op.loop.index_at(step)) for op, step in element.replay.route if op.loop]
    replay = loss
    for program, outer in route[:-1]:
        if replay.program is not program:
            return None
        step = 0
        # JAX moves what is the same at every step out of the loop. That counts as the first step.
        if outer.loop and loops and key(loops[0][0]) == key(outer):
            step = outer.loop.index_at(loops.pop(0)[1])
        replay = replay.enter(outer, step)
    program, op = route[-1]
    if replay.program is not program or not op.outputs:
        return None
    source = element.producer
    position = source.outputs.index(element.slot) if source.name == op.name else 0
    position = min(position, len(op.outputs) - 1)
    shape = shape_of(op.eqn.outvars[position])
    if 0 in shape:
        return None
    return Element(replay, op.outputs[position], _matching_index(element, shape))


def _matching_index(element: Element, shape: Index) -> Index:
    """Carries an index over to another shape, for the leading axes that the two share."""
    own = element.replay.trail.marks[element.slot].shape
    shared = [i if a == b else 0 for i, a, b in zip(element.at, own, shape, strict=False)]
    return (*shared, *(0,) * (len(shape) - len(shared)))


def find_singular_twin(
    element: Element, loss: Replay, routes: Iterable[Route], key: Key
) -> Element | None:
    """Of several twins that an element may have, the first whose own derivative is not finite."""
    twins = (find_twin(element, loss, route, key) for route in routes)
    return next((twin for twin in twins if twin and _is_singular(twin)), None)


def _is_singular(element: Element) -> bool:
    op, replay = element.producer, element.replay
    fixed = [i for i, slot in enumerate(op.inputs) if slot in replay.program.constants]
    operands = replay.operands(op)
    if op.bodies or op.has_effects:
        return False
    try:
        slopes = pull_back(op.run, operands, fixed)
    except (ValueError, NotImplementedError):  # It has no derivative, so it is not the twin.
        return False
    return any(mark(slope) is not None for slope in slopes)


def dropped_by(element: Element) -> Literal["user", "library"] | None:
    """Whose `where` drops a bad value of the loss, if any does."""
    replay, reached, stack = element.replay, {element.slot}, stack_of(element.producer.path)
    while True:
        marks = replay.trail.marks
        for op in replay.trail.ran:
            read = [slot for slot in op.inputs if slot in reached and slot in marks]
            if read and not is_transposed(op) and not is_ours(op.path):
                left = np.count_nonzero(marks.get(op.outputs[0], 0)) if op.outputs else 0
                cases = [slot for slot in read if slot in op.inputs[1:]]
                if op.name == "select_n" and any(left < np.count_nonzero(marks[s]) for s in cases):
                    is_own = writer_of(op.path) in user_frames(stack + stack_of(op.path))
                    return "user" if is_own and not is_inside_jax_function(op) else "library"
                reached.update(op.outputs)
        if replay.entry is None:
            return None
        replay, reached = replay.entry.replay, set(replay.entry.op.outputs)
