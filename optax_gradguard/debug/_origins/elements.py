"""Which elements of its operands one element of a result was computed from."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax.primitives import ELEMENTWISE, ON_MATRICES, REDUCTIONS, is_ref
from optax_gradguard._jax.replay.program import Op

Index = tuple[int, ...]
Region = tuple[int | slice, ...]

NAN, POSITIVE_INF, NEGATIVE_INF = 1, 2, 3
"""The marks of bad elements. A finite one has the mark 0."""

HARMLESS = 0.5
"""Stands in for a bad value in an experiment: few functions have trouble with it."""

_ALL = slice(None)


def mark(value: Any) -> np.ndarray | None:
    """The mark of each element, or `None` if no element is bad."""
    if not has_norm(value) or is_ref(value):
        return None
    array = np.asarray(value)
    finite = np.isfinite(array)
    if finite.all():
        return None
    nan = np.isnan(array)
    if nan.all():
        return np.broadcast_to(np.int8(NAN), array.shape)
    marks = np.array(nan, np.int8)
    infinite = ~(finite | nan)
    marks[infinite] = np.where(np.real(array[infinite]) < 0, NEGATIVE_INF, POSITIVE_INF)
    return marks


def first(mask: Any) -> Index | None:
    """The index of the first true element."""
    mask = np.asarray(mask)
    return unravel(int(mask.argmax()), mask.shape) if mask.any() else None


def unravel(flat: int, shape: Sequence[int]) -> Index:
    return tuple(map(int, np.unravel_index(flat, shape)))


def shape_of(atom: Any) -> Index:
    return getattr(atom.aval, "shape", ())


def is_flag(op: Op) -> bool:
    return len(op.outputs) == 1 and getattr(op.eqn.outvars[0].aval, "dtype", None) == np.bool_


def regions(op: Op, index: Index) -> list[Region] | None:
    """The part of each operand that an element of the result reads, if shapes alone can tell."""
    params, shapes = op.eqn.params, [shape_of(atom) for atom in op.eqn.invars]

    def region(operand: int, axes: Sequence[int], values: Sequence[int]) -> Region:
        fixed = dict(zip(axes, values, strict=False))
        sizes = enumerate(shapes[operand])
        return tuple(0 if size == 1 else fixed.get(axis, _ALL) for axis, size in sizes)

    def other_axes(operand: int, axes: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(shapes[operand])) if axis not in axes]

    if op.name in ELEMENTWISE:
        return [region(i, range(len(index)), index) for i in range(len(shapes))]
    if op.name in ON_MATRICES:
        return [region(i, range(len(shapes[0]) - 2), index) for i in range(len(shapes))]
    if op.name in REDUCTIONS:
        return [region(0, other_axes(0, params["axes"]), index)]
    if op.name == "transpose":
        return [region(0, params["permutation"], index)]
    if op.name == "broadcast_in_dim":
        kept = [index[axis] for axis in params["broadcast_dimensions"]]
        return [region(0, range(len(kept)), kept)]
    if op.name == "squeeze" or (op.name == "reshape" and params["dimensions"] is None):
        flat = np.ravel_multi_index(index, shape_of(op.eqn.outvars[0])) if index else 0
        return [unravel(int(flat), shapes[0])]
    if op.name == "dot_general":
        summed, batch = params["dimension_numbers"]
        left, right = ([*batch[i], *other_axes(i, [*batch[i], *summed[i]])] for i in (0, 1))
        right_index = index[: len(batch[0])] + index[len(left) :]
        return [region(0, left, index), region(1, right, right_index)]
    if op.has_effects:
        # An experiment would repeat the effect, so everything counts as read.
        return [(_ALL,) * len(shape) for shape in shapes]
    return None


def first_in(region: Region, marks: np.ndarray, wanted: int) -> Index | None:
    """The index, in the whole array, of the first element of a region with a given mark."""
    found = first(marks[region] == wanted)
    if found is None:
        return None
    rest = iter(found)
    return tuple(next(rest) if isinstance(part, slice) else part for part in region)


def find_culprit(
    suspects: Sequence[np.ndarray | None], spoils: Callable[[list[Any]], bool]
) -> tuple[int, Index] | None:
    """Finds by bisection an element that spoils a result, which all the suspects together do.

    Args:
        suspects: a mask, or `None`, for each of some arrays.
        spoils: whether the result is bad when only the elements in some such masks are.

    Returns:
        The array's position and the element's index, or `None` if the result is bad without any.
    """
    flat = [np.empty(0, int) if mask is None else np.flatnonzero(mask) for mask in suspects]
    starts = np.cumsum([0, *map(len, flat)])

    def first_few_spoil(count: int) -> bool:
        masks = [None if mask is None else np.zeros(mask.shape, bool) for mask in suspects]
        for mask, elements, start in zip(masks, flat, starts, strict=False):
            if mask is not None:
                mask.flat[elements[: max(count - start, 0)]] = True
        return spoils(masks)

    count = bisect.bisect_left(range(starts[-1]), True, key=first_few_spoil)
    if count == 0:
        return None
    position = int(np.searchsorted(starts, count)) - 1
    element = flat[position][count - 1 - starts[position]]
    return position, unravel(element, np.shape(suspects[position]))  # pyright: ignore


def experiment(
    op: Op, operands: Sequence[Any], output: int, index: Index, wanted: int
) -> tuple[int, Index] | None:
    """Finds an element with a given mark that spoils a result, by healing all the others."""
    marks = [mark(operand) for operand in operands]
    suspects = [None if m is None else m == wanted for m in marks]
    if not any(mask is not None and mask.any() for mask in suspects):
        return None

    def heal(operand: Any, sick: np.ndarray) -> Any:
        healed = np.array(operand)
        healed[sick] = HARMLESS
        return jax.device_put(healed, operand.sharding) if hasattr(operand, "sharding") else healed

    def spoils(kept: list[Any]) -> bool:
        healed = [
            x if m is None else heal(x, (m != 0) & ~keep)
            for x, m, keep in zip(operands, marks, kept, strict=True)
        ]
        return not np.isfinite(np.asarray(op.run(healed)[output])[index])

    return find_culprit(suspects, spoils) if spoils(suspects) else None
