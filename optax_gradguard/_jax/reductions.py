"""Sums and maxima, each in the form that the backend runs without a copy of what it reads.

XLA's CPU backend stores the whole input of a plain reduction, but fuses that of a variadic one.
There it adds one element after another, which rounds badly, so long sums take two stages. Across
devices, XLA would gather the shards for a variadic reduction.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import is_on_explicit_axes, on_one_cpu, on_one_device
from optax_gradguard._jax.fences import unshared

# Runs of so many elements are added one by one. Longer ones round worse, and shorter ones leave
# more partial sums to store. Statistics take the shorter, as their sums may cancel.
_SUM_RUN, _STATISTICS_RUN = 512, 128
# A row up to this size is summed in one stage, as a second would cost more than it gains.
_SHORT_ROW = 16_384
FOLDED = 8
"""XLA's CPU backend makes vector code for a sum of up to this many slices, and few terms."""

Reduce = Callable[[jax.Array, tuple[int, ...]], Any]
"""Reduces an array along some axes, to one result or several."""
Term = Callable[[jax.Array], jax.Array]
"""Gives what is summed, for each element of an array."""


def _sum_together(
    terms: Sequence[jax.Array], zero: Any, axes: Sequence[int]
) -> Sequence[jax.Array]:
    """Several sums as one reduction, which reads each array once and stores none of the terms."""
    zeros = (zero,) * len(terms)
    return lax.reduce(tuple(terms), zeros, lambda a, b: tuple(map(jnp.add, a, b)), axes)


def sum_in_place(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum over the last axes, for which XLA reserves no copy of `x`."""
    if not on_one_cpu():
        return jnp.sum(x, axes)
    kept = x.shape[: x.ndim - len(axes)]
    size = math.prod(x.shape[len(kept) :])
    padding = [(0, 0)] * len(kept) + [(0, -size % _SUM_RUN)]
    runs = jnp.pad(x.reshape(*kept, size), padding).reshape(*kept, -(-size // _SUM_RUN), _SUM_RUN)
    first, second = _sum_together([runs, runs], np.zeros((), x.dtype), [len(kept) + 1])
    return jnp.sum(first / 2 + second / 2, -1)


def sums_with_fallback(
    term: Term, fallback: Term, reduce: Callable[[Reduce], Any], join: Term
) -> Sequence[jax.Array]:
    """The sums of a term, and those of another, which are of use only if a first is not finite.

    Args:
        term: the first.
        fallback: the other.
        reduce: applies a reduction to each of some arrays, and packs its results into vectors.
        join: adds up such vectors over the devices.
    """

    def plain(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return jnp.sum(term(unshared(x)), axes)

    if on_one_cpu():
        # A second pass over the arrays is slow here and a branch costs nothing.
        sums = join(reduce(plain))
        return sums, lax.cond(
            jnp.isfinite(sums).all(),
            lambda: sums,
            lambda: join(reduce(lambda x, axes: sum_in_place(fallback(x), axes))),
        )

    def apart() -> Sequence[jax.Array]:
        return reduce(lambda x, axes: [plain(x, axes), jnp.sum(fallback(x), axes)])

    def pair(x: jax.Array, axes: tuple[int, ...]) -> list[jax.Array]:
        terms = term(x), fallback(x)
        return [*_sum_together(terms, np.zeros((), terms[0].dtype), axes)]

    # A branch would stall an accelerator and need collectives of its own. One reduction of pairs is
    # fastest on a GPU. The choice waits for the compiler, as a step may still run on the CPU.
    if on_one_device():
        return [*join(jnp.stack(lax.platform_dependent(cpu=apart, default=lambda: reduce(pair))))]
    return [*join(jnp.stack(apart()))]


def sum_each(terms: Sequence[jax.Array], axes: tuple[int, ...]) -> jax.Array:
    """The sums of arrays of one shape and type over their last axes, stacked on a new last one."""
    if not on_one_device():
        return jnp.stack([jnp.sum(x, axes) for x in terms], -1)
    joint = axes if math.prod(terms[0].shape[axis] for axis in axes) <= _SHORT_ROW else axes[-1:]
    sums = jnp.stack(_sum_together(terms, np.zeros((), terms[0].dtype), joint), -1)
    return jnp.sum(sums, axes[: len(axes) - len(joint)])


def is_foldable(leaf: Any, layers: int | None) -> bool:
    """Whether it pays to `fold` what is summed over a leaf: it is large, and on one CPU."""
    size = math.prod(np.shape(leaf)[layers is not None :])
    fits = size > _SHORT_ROW and size % FOLDED == 0 and leaf.dtype == jnp.float32
    return fits and isinstance(leaf, jax.core.Tracer) and on_one_cpu()


def fold(terms: Sequence[jax.Array], rows: int, after: jax.Array) -> Sequence[jax.Array]:
    """Adds up `FOLDED` slices of each row, in the loop that makes the terms.

    Args:
        terms: float32 arrays of one shape.
        rows: how many rows each has.
        after: a sum of squares to wait for, so that many leaves share one buffer in turn.
    """
    slices = [x.reshape(rows, FOLDED, -1) for x in terms]
    return _sum_together(slices, (after < 0).astype(jnp.float32), [1])


def may_flatten(x: jax.Array) -> bool:
    """Whether `x` is whole on one CPU, where reshaping it is free and loops over it pay."""
    return on_one_cpu() and not is_on_explicit_axes(x)


def sums_and_maxima(
    summed: Sequence[jax.Array], maximized: Sequence[jax.Array] = ()
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Reduces arrays of one shape to scalars. There must be at least two, for XLA to fuse them."""
    terms, split = [*summed, *maximized], len(summed)
    if terms[0].size and may_flatten(terms[0]):
        terms = _by_chunk(terms, split)
    sums = [jnp.sum(x, dtype=x.dtype) for x in terms[:split]]
    return sums, [jnp.max(x, initial=_lowest(x.dtype)) for x in terms[split:]]


def _lowest(dtype: Any) -> Any:
    return -np.inf if jnp.issubdtype(dtype, jnp.floating) else np.iinfo(dtype).min


def _by_chunk(terms: Sequence[jax.Array], split: int) -> list[jax.Array]:
    """Reduces short runs of elements, all terms at once."""
    size = terms[0].size
    length = min(size, _STATISTICS_RUN)
    starts = [np.array(0 if i < split else _lowest(x.dtype), x.dtype) for i, x in enumerate(terms)]
    chunks = [
        lax.pad(x.ravel(), start, [(0, -size % length, 0)]).reshape(
            math.ceil(size / length), length
        )
        for x, start in zip(terms, starts, strict=True)
    ]

    def combine(left: Any, right: Any) -> list[jax.Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [a + b if i < split else lax.max(a, b) for i, (a, b) in pairs]

    return lax.reduce(chunks, starts, combine, [1])
