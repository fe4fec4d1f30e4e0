"""Describes a birth in terms of the operation that the user wrote."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import ELEMENTWISE
from optax_gradguard._jax.replay.program import Op
from optax_gradguard._jax.replay.sites import Path, site_of
from optax_gradguard._jax.replay.source import Frame, is_users_own, library_functions, stack_of
from optax_gradguard.debug._origins.elements import Index, regions
from optax_gradguard.debug._origins.roles import is_training_loop
from optax_gradguard.debug._origins.search import Element


@dataclasses.dataclass(frozen=True)
class Description:
    """What went into and came out of an operation, at one element."""

    primitive: str
    index: Index
    operands: tuple[Any, ...]
    value: Any
    dtype: str
    elementwise: bool
    stack: tuple[Frame, ...]
    """All the calls that led to it, outermost first."""
    iterations: tuple[int, ...]
    functions: frozenset[str]
    """The library functions that it is part of."""
    backward: bool = False
    in_update: bool = False
    of_derivative: bool = False
    """Whether `value` came out of this operation's derivative."""
    in_custom_rule: bool = False
    """Whether it is part of a differentiation rule that the user wrote."""
    dropped_by: Literal["user", "library"] | None = None
    """If its own result is bad and a `where` then drops that, whose `where` it is."""

    @property
    def is_bad(self) -> bool:
        return not np.isfinite(self.value)


def describe(element: Element, sites: Sequence[Path] = ()) -> Description:
    """Describes the operation that computed an element. `sites` are those of a gradient."""
    replay, slot, index = element
    op = element.producer
    operands = replay.operands(op)
    result = np.asarray(replay.run(op, operands)[op.outputs.index(slot)])
    return Description(
        primitive=op.name,
        index=index,
        operands=_operands_at(op, operands, index),
        value=result[index].item(),
        dtype=result.dtype.name,
        elementwise=op.name in ELEMENTWISE,
        stack=tuple(stack_of(op.path)),
        iterations=tuple(
            outer.loop.index_at(step)
            for outer, step in replay.route
            if outer.loop and _counts(outer, sites)
        ),
        functions=library_functions(op.path),
    )


def _counts(loop: Op, sites: Sequence[Path]) -> bool:
    """Whether a loop's iteration means something to the user: it is theirs, or it trains."""
    site = site_of(loop.path) if sites else None
    if site is not None:
        return is_users_own(sites[site]) and is_users_own(loop.path)
    has_length = loop.loop is not None and loop.loop.length is not None
    return is_users_own(loop.path) or (has_length and is_training_loop(loop))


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
