"""Describes an operation of a gradient through the one in the loss that it stems from.

A gradient holds copies of the loss's operations, which count as the forward pass, and their
derivatives. Where we took the gradient ourselves, sites tie the two together. In the user's own
step, the place in the source does. The element of the loss that one of the gradient stems from is
its twin.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal

import numpy as np

from optax_gradguard._jax.primitives import backward_rule, has_custom_rule, pull_back
from optax_gradguard._jax.replay.program import Op, Program
from optax_gradguard._jax.replay.sites import Path, site_of
from optax_gradguard._jax.replay.source import (
    Frame,
    is_in_own_backward_rule,
    is_inside_jax_function,
    is_ours,
    is_users_own,
    library_functions,
    place_of,
    stack_of,
    user_frames,
    writer_of,
)
from optax_gradguard.debug._origins.description import Description, describe
from optax_gradguard.debug._origins.elements import Index, mark, shape_of
from optax_gradguard.debug._origins.marking import MarkedReplay
from optax_gradguard.debug._origins.roles import is_transposed, is_update
from optax_gradguard.debug._origins.search import Element

Route = Sequence[tuple[Program, Op]]
Key = Callable[[Op], Hashable]
"""Gives an operation of the loss and those that are derived from it the same value."""


def describe_in_gradient(
    element: Element, loss: MarkedReplay, sites: Sequence[Path]
) -> Description:
    """For a gradient of `loss`. Without `sites`, the two programs are matched by source line."""
    op, seen = element.producer, describe(element, sites)
    site = site_of(op.path) if sites else None
    routes = [route for route in loss.program.walk() if _site(route[-1][1]) == _site(op)]
    for route in routes:
        if _may_be_copy(op, route[-1][1]) and (twin := find_twin(element, loss, route, _site)):
            original = describe(twin)
            # Two compilations of one loop may round differently.
            same = np.allclose(original.operands, seen.operands, 1e-2, 0, equal_nan=True)
            if same and original.is_bad:
                return dataclasses.replace(original, dropped_by=dropped_by(twin))

    outer = () if site is None else sites[site]
    if outer and not has_custom_rule(outer[-1]):
        # Rewriting a `shard_map` puts broadcasts and the like beside the operation itself.
        name = outer[-1].primitive.name
        routes = [route for route in routes if route[-1][1].name == name] or routes
        if len(routes) == 1 and not routes[0][-1][1].bodies:
            twin = find_twin(element, loss, routes[0], _site)
        else:
            alike = (route for route in routes if _place(route[-1][1]) == _place(op))
            twin = find_singular_twin(element, loss, alike, _site)
        if twin:
            return _as_derivative(twin, seen)
    is_custom = bool(outer) and has_custom_rule(outer[-1])
    if is_custom and not is_users_own(outer) and user_frames(seen.stack):
        # A library's rule, such as a solver's, differentiates the user's function by itself.
        seen = dataclasses.replace(describe_in_step(element), iterations=seen.iterations)
    else:
        seen = dataclasses.replace(seen, backward=True)
    stack = stack_of(outer)
    inner = [frame for frame in seen.stack if frame not in stack]
    functions = seen.functions | library_functions(outer)
    seen = dataclasses.replace(seen, stack=(*stack, *inner), functions=functions)
    if not is_custom or not is_users_own(outer):
        return seen
    frames = user_frames(stack)
    own_body = any(user_frames(stack_of(route[-1][1].path)) != frames for route in routes)
    is_own = own_body or user_frames(seen.stack) != frames
    return _in_rule(seen, element, outer) if is_own else seen


def describe_in_step(element: Element) -> Description:
    """For a program that holds the loss, its gradient and the optimizer."""
    op, seen, step = element.producer, describe(element), element.replay.root
    in_update = is_update(op, element.replay.program)
    routes = step.program.walk(written=True)
    earlier = itertools.takewhile(lambda route: route[-1][1] is not op, routes)
    forward = [route for route in earlier if not is_transposed(route[-1][1])]
    place, callers = _place(op), user_frames(seen.stack)
    alike = [route for route in forward if _place(route[-1][1]) == place]
    # One line may be called from many others.
    alike = [r for r in alike if user_frames(stack_of(r[-1][1].path)) == callers] or alike
    if not is_transposed(op):
        alike = [route for route in alike if not _may_be_copy(op, route[-1][1])]
    twin = None if in_update else find_singular_twin(element, step, alike, _place)
    if not is_transposed(op) and (twin is None or describe(twin).is_bad):
        own = twin or element
        return dataclasses.replace(describe(own), in_update=in_update, dropped_by=dropped_by(own))
    if twin is None and len(alike) == 1 and not any(map(has_custom_rule, alike[0][-1][1].path)):
        twin = find_twin(element, step, alike[0], _place)
    if twin:
        return _as_derivative(twin, seen)
    in_rule = is_in_own_backward_rule(seen.stack)
    seen = dataclasses.replace(seen, backward=True, in_custom_rule=in_rule)
    paths = (route[-1][1].path for route in forward)
    calls = (p[: i + 1] for p in paths for i, eqn in enumerate(p) if has_custom_rule(eqn))
    line = writer_of(op.path)
    rule = next((c for c in calls if line in stack_of(c) and "bwd" in c[-1].params), None)
    return _in_rule(seen, element, rule) if rule and is_users_own(rule) else seen


def _as_derivative(twin: Element, seen: Description) -> Description:
    original = describe(twin)
    return dataclasses.replace(
        original,
        value=seen.value,
        dtype=seen.dtype,
        backward=True,
        of_derivative=True,
        dropped_by=dropped_by(twin) if original.is_bad else None,
    )


def _in_rule(seen: Description, element: Element, call: Path) -> Description:
    """An operation of the user's own rule, with its line there if JAX has left that out."""
    inner = _stack_in_backward_rule(element, call) if is_transposed(element.producer) else []
    stack = (*seen.stack, *(frame for frame in inner if frame not in seen.stack))
    return dataclasses.replace(seen, stack=stack, in_custom_rule=True)


def _stack_in_backward_rule(element: Element, call: Path) -> list[Frame]:
    if (jaxpr := backward_rule(call[-1])) is None:
        return []
    op = element.producer
    own = [route[-1][1] for route in Program(jaxpr).walk(written=True)]
    own = [other for other in own if other.name == op.name]
    inlined = [
        other
        for other in element.replay.program.written
        if other.name == op.name and is_transposed(other) and _where(other) == _where(op)
    ]
    # Operations of one name come in the same order in the rule and in each call of it.
    if own and len(inlined) % len(own) == 0:
        own = [own[inlined.index(op) % len(own)]]
    stacks = [stack_of(other.path) for other in own]
    return stacks[0] if len({user_frames(stack) for stack in stacks}) == 1 else []


def _site(op: Op) -> Hashable:
    site = site_of(op.path)
    return user_frames(stack_of(op.path))[-1:] if site is None else site


def _place(op: Op) -> Hashable:
    return place_of(op.path)


def _where(op: Op) -> Hashable:
    return site_of(op.path), writer_of(op.path)


def _may_be_copy(op: Op, original: Op) -> bool:
    def signature(op: Op) -> Hashable:
        return op.name, op.eqn.params.get("y"), tuple(shape_of(atom) for atom in op.eqn.invars)

    return not any(op.reads_cotangent) and signature(op) == signature(original)


def find_twin(element: Element, loss: MarkedReplay, route: Route, key: Key) -> Element | None:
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
    element: Element, loss: MarkedReplay, routes: Iterable[Route], key: Key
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
                    return "user" if is_own and not is_inside_jax_function(op.path) else "library"
                reached.update(op.outputs)
        if replay.caller is None:
            return None
        replay, reached = replay.caller.replay, set(replay.caller.op.outputs)
