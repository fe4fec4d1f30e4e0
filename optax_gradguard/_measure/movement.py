"""The sums over each row that say how an update moves its weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import (
    AxisName,
    Shards,
    after_all,
    all_rows,
    on_one_cpu,
    on_one_device,
    with_auto_axes,
)
from optax_gradguard._jax.fences import unshared
from optax_gradguard._measure.groups import group_leaves
from optax_gradguard._measure.norms import widen

LARGEST_UPDATE = 1e14
"""A larger element counts as this much, so that the squares of any leaf have a finite sum."""

_LARGE_LEAF = 16_384
_SAMPLED = 128
_FOLDED = 8


class LeafStep(NamedTuple):
    """One leaf at one step."""

    weights: jax.Array
    gradient: jax.Array
    update: jax.Array
    moments: tuple[jax.Array, ...]
    """What the optimizer keeps for this leaf, after the step."""


class Movement(NamedTuple):
    """One step, as packed vectors. Elements of the update that are not finite count as zeros."""

    weight_norms: jax.Array
    update_norms: jax.Array
    outward: jax.Array
    """The cosine between the weights and the negated gradient."""
    uphill: jax.Array
    """The cosine between the update and the gradient."""
    unmoved: jax.Array
    """Of the elements that have a gradient, the share that the update does not change."""
    bad_update: jax.Array
    bad_moments: jax.Array


class _Sums(NamedTuple):
    """Sums over each row or its sample. `wg` is that of weights times gradient, and so on."""

    ww: Any
    gg: Any
    uu: Any
    wg: Any
    ug: Any
    active: Any
    unmoved: Any
    bad_update: Any
    bad_moments: Any


def bounded(update: jax.Array) -> jax.Array:
    """The update as it is measured: finite, and with no element beyond `LARGEST_UPDATE`."""
    if jnp.iscomplexobj(update):
        return lax.complex(bounded(update.real), bounded(update.imag))
    update = widen(update)
    return jnp.where(jnp.isfinite(update), jnp.clip(update, -LARGEST_UPDATE, LARGEST_UPDATE), 0)


def is_large(leaf: Any, layers: int | None) -> bool:
    """Whether a leaf is measured in the way that suits a large array on one CPU.

    Its norms and its check for NaN still take in every element. The rest comes from a sample.
    """
    size = math.prod(np.shape(leaf)[layers is not None :])
    fits = size > _LARGE_LEAF and size % _FOLDED == 0 and leaf.dtype == jnp.float32
    return fits and isinstance(leaf, jax.core.Tracer) and on_one_cpu()


def measure_movement(
    steps: Sequence[LeafStep],
    copy: Callable[[jax.Array], jax.Array],
    layers: tuple[int | None, ...],
    dtype: np.dtype,
    axis_name: AxisName | None,
    count: jax.Array,
) -> Movement:
    """Measures every row.

    Args:
        steps: One for each leaf.
        copy: Gives a large update for one more reader: see `with_copier`.
        layers: As `Rows.layers`.
        dtype: The type of the results.
        axis_name: As for `row_norms`.
        count: As for `row_norms`.
    """
    if all(n == 0 for n in layers):
        nothing = _Sums(*jnp.zeros((len(_Sums._fields), 1), dtype))
        return _from_sums(nothing, nothing)
    large = {
        i: copy(step.update)
        for i, (step, n) in enumerate(zip(steps, layers, strict=True))
        if is_large(step.update, n)
    }
    steps = [x._replace(update=copy(x.update)) if i in large else x for i, x in enumerate(steps)]
    return _measure(steps, large, layers, dtype, axis_name, count)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _measure(
    steps: Sequence[LeafStep],
    large: dict[int, jax.Array],
    layers: tuple[int | None, ...],
    dtype: np.dtype,
    axis_name: AxisName | None,
    count: jax.Array,
) -> Movement:
    steps, large = lax.stop_gradient((steps, large))
    samples = [_sample(x) if i in large else x for i, x in enumerate(steps)]
    flat, structure = jax.tree.flatten(samples)

    def sum_rows(flat: Sequence[jax.Array]) -> jax.Array:
        return _sum_rows(jax.tree.unflatten(structure, flat), layers, dtype, axis_name)

    sampled = whole = _Sums(*after_all(with_auto_axes(sum_rows, flat), flat, count))
    if large:
        whole = _with_large(sampled, steps, large, layers)
    return _from_sums(sampled, whole)


class _Member(NamedTuple):
    """A leaf's step, with what `group_leaves` asks of an array."""

    step: LeafStep
    size: int
    shape: tuple[int, ...]
    dtype: tuple[Any, ...]

    @classmethod
    def of(cls, step: LeafStep) -> "_Member":
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves(step))
        return cls(step, step.update.size, step.update.shape, types)


def _sum_rows(
    steps: Sequence[LeafStep],
    layers: tuple[int | None, ...],
    dtype: np.dtype,
    axis_name: AxisName | None,
) -> jax.Array:
    """The fields of `_Sums` along the first axis, and the rows along the second."""
    members: Any = [*map(_Member.of, steps)]
    groups: Any = group_leaves(members, layers)
    sums = []
    for group in groups:
        alike = [member.step for member in group.leaves]
        step = jax.tree.map(lambda *x: jnp.stack(x), *alike) if len(alike) > 1 else alike[0]
        spoiled = _spoiled(step, by_leaf=len(alike) > 1)
        sums.append(all_rows(jnp.atleast_2d(_sum_elements(step, spoiled, group.by_row, dtype))))
    order = np.argsort(np.concatenate([group.rows for group in groups]))
    packed = jnp.concatenate(sums)
    packed = packed if (np.diff(order) == 1).all() else packed[order]
    counts = [1 if n is None else n for n in layers]
    return Shards([step.update for step in steps], counts, axis_name).sum(packed.T)


def _spoiled(step: LeafStep, by_leaf: bool = False) -> jax.Array:
    """Zeros in the shape of the update, with a NaN wherever a moment is not finite.

    A moment of another shape marks its whole leaf. If `by_leaf`, the first axis counts leaves.
    """
    marks = jnp.zeros_like(step.update, jnp.float32)
    for moment in step.moments:
        mark = (0 * moment).real.astype(jnp.float32)
        if mark.shape != marks.shape:
            mark = jnp.sum(mark, tuple(range(by_leaf, mark.ndim)))
            mark = lax.expand_dims(mark, range(by_leaf, marks.ndim))
        marks += mark
    return marks


def _sum_elements(step: LeafStep, spoiled: jax.Array, by_row: bool, dtype: np.dtype) -> jax.Array:
    weights, gradient, update, _ = step
    u = bounded(update)
    w, g = weights.astype(u.dtype), gradient.astype(u.dtype)
    terms = _Sums(
        ww=w * w.conj(),
        gg=g * g.conj(),
        uu=u * u.conj(),
        wg=w * g.conj(),
        ug=u * g.conj(),
        active=g != 0,
        unmoved=(g != 0) & (_rounded(w + u, weights.dtype) == w),
        bad_update=~jnp.isfinite(update),
        bad_moments=spoiled,
    )
    terms, axes = tuple(jnp.real(x).astype(dtype) for x in terms), tuple(range(by_row, u.ndim))
    if not on_one_device():
        # XLA would gather the shards for a joint reduction.
        return jnp.stack([jnp.sum(x, axes) for x in terms], -1)
    # One reduction for all the sums reads each array once, and stores none of the terms. A CPU adds
    # the elements one by one, which rounds badly, so a large leaf is summed in two stages.
    joint = axes if math.prod(u.shape[by_row:]) <= _LARGE_LEAF else axes[-1:]
    zeros = (np.zeros((), dtype),) * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), joint)
    return jnp.sum(jnp.stack(sums, -1), axes[: len(axes) - len(joint)])


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a cast to a narrower type and back, but never this.
    info = jnp.finfo(dtype)
    return x if jnp.iscomplexobj(x) else lax.reduce_precision(x, info.nexp, info.nmant)


def _sample(step: LeafStep) -> LeafStep:
    """The first columns of a large leaf. With all of its rows, that suits an embedding too."""
    columns = -(-step.update.shape[-1] // _SAMPLED)
    return LeafStep(*(x[..., :columns] for x in step[:3]), moments=())


def _with_large(
    sampled: _Sums,
    steps: Sequence[LeafStep],
    large: dict[int, jax.Array],
    layers: tuple[int | None, ...],
) -> _Sums:
    """Puts the norms and the flags of the large leaves in place of those of their samples."""
    starts = np.cumsum([0, *(1 if n is None else n for n in layers)])
    rows = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in large])
    found, previous = [], jnp.zeros((), jnp.float32)
    for i, update in large.items():
        found.append(_sum_large(steps[i]._replace(update=update), layers[i] or 1, previous))
        previous = found[-1][1][0]
    ww, uu = (jnp.concatenate(x).astype(sampled.ww.dtype) for x in zip(*found, strict=True))
    # Where the sum is spoiled, the sample gives the size of the rest of the update.
    scales = np.repeat(
        [x.size / _sample(steps[i]).update.size for i, x in large.items()],
        [layers[i] or 1 for i in large],
    )
    estimate = sampled.uu[rows] * scales.astype(uu.dtype)
    return sampled._replace(
        ww=sampled.ww.at[rows].set(ww),
        uu=sampled.uu.at[rows].set(jnp.where(jnp.isfinite(uu), uu, estimate)),
        bad_update=sampled.bad_update.at[rows].add(jnp.isinf(uu).astype(uu.dtype)),
        bad_moments=sampled.bad_moments.at[rows].add(jnp.isnan(uu).astype(uu.dtype)),
    )


@functools.partial(jax.jit, static_argnums=1)
def _sum_large(step: LeafStep, rows: int, previous: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's `ww` and `uu`. The second is Inf for a bad update, and NaN for bad moments."""
    update = step.update
    squares = jnp.where(jnp.isfinite(update), jnp.minimum(update**2, LARGEST_UPDATE**2), jnp.inf)
    terms = (squares + _spoiled(step)).reshape(rows, _FOLDED, -1)
    # XLA would store the terms of a plain sum. A short sum with a rule of its own joins the loop
    # that makes them, and its result is an eighth of their size. It starts from a zero that depends
    # on the previous leaf's sum, so that the leaves take turns and share one buffer for that.
    zero = (previous < 0).astype(jnp.float32)
    folded = lax.reduce(terms, zero, lambda a, b: a + jnp.abs(b), [1])
    weights = widen(unshared(step.weights)).reshape(rows, -1)
    return jnp.sum(weights * weights, 1), jnp.sum(folded, 1)


def _from_sums(sampled: _Sums, whole: _Sums) -> Movement:
    def share(part: jax.Array, total: jax.Array) -> jax.Array:
        known = jnp.isfinite(part) & jnp.isfinite(total) & (total > 0)
        return jnp.clip(jnp.where(known, part, 0) / jnp.where(known, total, 1), -1, 1)

    gradients = jnp.sqrt(sampled.gg)
    return Movement(
        weight_norms=jnp.sqrt(whole.ww),
        update_norms=jnp.sqrt(whole.uu),
        outward=share(-sampled.wg, jnp.sqrt(sampled.ww) * gradients),
        uphill=share(sampled.ug, jnp.sqrt(sampled.uu) * gradients),
        unmoved=share(sampled.unmoved, sampled.active),
        bad_update=whole.bad_update != 0,
        bad_moments=whole.bad_moments != 0,
    )
