"""Describes a birth in terms of the operation that the user wrote."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import CUSTOM_RULES
from optax_gradguard.debug._origins.elements import ELEMENTWISE, Index, regions, shape_of
from optax_gradguard.debug._origins.program import Op, Program
from optax_gradguard.debug._origins.replay import Replay
from optax_gradguard.debug._origins.search import Element
from optax_gradguard.debug._origins.sites import Path, site_of
from optax_gradguard.debug._origins.source import Frame, library_functions, stack_of, user_frames

Route = Sequence[tuple[Program, Op]]


@dataclasses.dataclass(frozen=True)
class Operation:
    """What went into and came out of an operation, at one element."""

    primitive: str
    index: Index
    operands: tuple[Any, ...]
    value: Any
    dtype: str
    elementwise: bool
    frames: tuple[Frame, ...]
    iterations: tuple[int, ...]
    functions: frozenset[str]
    """The library functions that it is part of."""
    backward: bool = False
    of_derivative: bool = False
    """Whether `value` came out of this operation's derivative."""
    in_custom_rule: bool = False
    """Whether it is part of a differentiation rule that the user wrote."""
    before_where: bool = False
    """Whether its own result is bad, and goes on to a `where`."""


def describe(element: Element) -> Operation:
    """Describes the operation that computed an element."""
    replay, slot, index = element
    op = element.producer
    operands = replay.operands(op)
    result = np.asarray(op.run(operands)[op.outputs.index(slot)])
    return Operation(
        primitive=op.name,
        index=index,
        operands=_operands_at(op, operands, index),
        value=result[index].item(),
        dtype=result.dtype.name,
        elementwise=op.name in ELEMENTWISE,
        frames=user_frames(stack_of(op.path)),
        iterations=tuple(index for _, index in _loops(replay)),
        functions=library_functions(op.path),
    )


def describe_in_gradient(element: Element, loss: Replay, sites: Sequence[Path]) -> Operation:
    """Describes an operation of the gradient through the one in the loss that it stems from.

    A gradient holds copies of the loss's operations, which count as the forward pass, and their
    derivatives. Without `sites`, the two programs are matched by source line.
    """
    op, seen = element.producer, describe(element)
    site = site_of(op.path) if sites else None
    key = _key(op)
    routes = [route for route in loss.program.walk() if _key(route[-1][1]) == key]
    for route in routes:
        if _may_be_copy(op, route[-1][1]) and (twin := _find_twin(element, loss, route)):
            original = describe(twin)
            # Two compilations of one loop may round differently.
            same = np.allclose(original.operands, seen.operands, 1e-2, 0, equal_nan=True)
            if same and _is_bad(original):
                return dataclasses.replace(original, before_where=_feeds_where(route))

    custom = site is not None and sites[site][-1].primitive.name in CUSTOM_RULES
    if site is not None and not custom:
        # Rewriting a `shard_map` puts broadcasts and the like beside the operation itself.
        name = sites[site][-1].primitive.name
        routes = [route for route in routes if route[-1][1].name == name] or routes
    plain = site is not None and not custom and len(routes) == 1 and not routes[0][-1][1].bodies
    if plain and (twin := _find_twin(element, loss, routes[0])):
        original = describe(twin)
        return dataclasses.replace(
            original,
            value=seen.value,
            dtype=seen.dtype,
            backward=True,
            of_derivative=True,
            before_where=_is_bad(original) and _feeds_where(routes[0]),
        )
    outer = () if site is None else sites[site]
    frames = user_frames(stack_of(outer))
    inner = tuple(frame for frame in seen.frames if frame not in frames)
    own_body = any(user_frames(stack_of(route[-1][1].path)) != frames for route in routes)
    return dataclasses.replace(
        seen,
        frames=frames + inner,
        functions=seen.functions | library_functions(outer),
        backward=True,
        in_custom_rule=custom and (bool(inner) or own_body),
    )


def _is_bad(operation: Operation) -> bool:
    return not np.isfinite(operation.value)


def _key(op: Op) -> Any:
    site = site_of(op.path)
    return user_frames(stack_of(op.path))[-1:] if site is None else site


def _loops(replay: Replay) -> list[tuple[Op, int]]:
    return [(op, op.loop.index_at(step)) for op, step in replay.route if op.loop]


def _may_be_copy(op: Op, original: Op) -> bool:
    def signature(op: Op) -> Any:
        return op.name, op.eqn.params.get("y"), [shape_of(atom) for atom in op.eqn.invars]

    return not any(op.reads_cotangent) and signature(op) == signature(original)


def _find_twin(element: Element, loss: Replay, route: Route) -> Element | None:
    """The element in the loss, at the end of a route, that one in the gradient corresponds to."""
    loops, replay = _loops(element.replay), loss
    for program, outer in route[:-1]:
        if replay.program is not program:
            return None
        step = 0
        # JAX moves what is the same at every step out of the loop. That counts as the first step.
        if outer.loop and loops and _key(loops[0][0]) == _key(outer):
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
    index = _matching_index(element, shape)
    return Element(replay, op.outputs[position], index)


def _matching_index(element: Element, shape: Index) -> Index:
    """Carries an index over to another shape, for the leading axes that the two share."""
    own = element.replay.trail.marks[element.slot].shape
    shared = [i if a == b else 0 for i, a, b in zip(element.at, own, shape, strict=False)]
    return (*shared, *(0,) * (len(shape) - len(shared)))


def _feeds_where(route: Route) -> bool:
    for program, start in reversed(route):
        reached = set(start.outputs)
        for op in program.ops:
            if reached.intersection(op.inputs):
                if op.name == "select_n":
                    return True
                reached.update(op.outputs)
    return False


def _operands_at(op: Op, operands: Sequence[Any], index: Index) -> tuple[Any, ...]:
    """What an element read from each operand. Of many numbers, the largest in magnitude."""
    parts = regions(op, index) or [...] * len(operands)
    numbers = []
    for operand, part in zip(operands, parts, strict=True):
        if has_norm(operand) or _is_integer(operand):
            values = np.ravel(np.asarray(operand)[part])
            if values.size:
                numbers.append(values[np.abs(values).argmax()].item())
    return tuple(numbers)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", "V") in "biu"
