"""The sums over each row that say how an update moves its weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.rows import row_counts
from optax_gradguard._jax.devices import (
    AxisName,
    Shards,
    after_all,
    all_rows,
    with_auto_axes,
)
from optax_gradguard._jax.fences import unshared
from optax_gradguard._jax.reductions import FOLDED, fold, is_foldable, sum_each
from optax_gradguard._measure.groups import group_leaves, in_row_order
from optax_gradguard._measure.norms import widen

LARGEST_UPDATE = 1e14
"""A larger element counts as this much, so that the squares of any leaf have a finite sum."""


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
    gradient_norms: jax.Array
    slopes: jax.Array
    """The dot product of the update and the gradient: the change of the loss that it predicts."""
    active: jax.Array
    """How many elements have a gradient."""
    unmoved: jax.Array
    """Of those, the share that the update does not change."""
    bad_update: jax.Array
    bad_moments: jax.Array

    @property
    def cosines(self) -> jax.Array:
        """The cosine between the update and the gradient."""
        return jnp.clip(quotient(self.slopes, self.update_norms * self.gradient_norms), -1, 1)


class _Sums(NamedTuple):
    """Sums over each row. `ug` is that of update times gradient, and so on."""

    ww: Any
    uu: Any
    ug: Any
    active: Any
    unmoved: Any
    spoiled: Any
    """NaN for moments that are not finite, and else Inf for such an update."""


class _Static(NamedTuple):
    """The static arguments of `measure_movement`."""

    layers: tuple[int | None, ...]
    dtype: np.dtype
    axis_name: AxisName | None


def quotient(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`top / bottom`, or 0 with a derivative of 0 where `bottom` is not positive and finite."""
    usable = (bottom > 0) & jnp.isfinite(bottom)
    return jnp.where(usable, top, 0) / jnp.where(usable, bottom, 1)


def bounded(update: jax.Array) -> jax.Array:
    """The update as it is measured: finite, and with no element beyond `LARGEST_UPDATE`."""
    if jnp.iscomplexobj(update):
        return lax.complex(bounded(update.real), bounded(update.imag))
    update = widen(update)
    return jnp.where(jnp.isfinite(update), jnp.clip(update, -LARGEST_UPDATE, LARGEST_UPDATE), 0)


def measure_movement(
    steps: Sequence[LeafStep],
    gradient_norms: jax.Array,
    copy: Callable[[jax.Array], jax.Array],
    layers: tuple[int | None, ...],
    axis_name: AxisName | None,
    count: jax.Array,
) -> Movement:
    """Measures every element of every row, so the result is the same on any devices.

    Args:
        steps: One for each leaf.
        gradient_norms: The 2-norm of each row's gradient. The results have its type.
        copy: Gives a large update for one more reader: see `with_copier`.
        layers: As `Rows.layers`.
        axis_name: As for `row_norms`.
        count: As for `row_norms`.
    """
    if all(n == 0 for n in layers):
        return _from_sums(_Sums(*[0 * gradient_norms] * len(_Sums._fields)), gradient_norms)
    large = tuple(is_foldable(step.update, n) for step, n in zip(steps, layers, strict=True))
    steps = [x._replace(update=copy(x.update)) if large[i] else x for i, x in enumerate(steps)]
    static = _Static(layers, gradient_norms.dtype, axis_name)
    return _jitted(static, large, steps, gradient_norms, count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _measure(
    static: _Static,
    large: tuple[bool, ...],
    steps: Sequence[LeafStep],
    gradient_norms: jax.Array,
    count: jax.Array,
) -> Movement:
    flat, structure = jax.tree.flatten(steps)

    def sum_rows(flat: Sequence[jax.Array]) -> jax.Array:
        return _sum_rows(jax.tree.unflatten(structure, flat), static, large)

    sums = _Sums(*after_all(with_auto_axes(sum_rows, flat), flat, count))
    return _from_sums(sums, gradient_norms)


_jitted = jax.jit(_measure, static_argnums=(0, 1))


@_measure.defjvp
def _measure_tangents(static: _Static, large: Any, primals: Any, tangents: Any) -> Any:
    """The fused sums are slow to differentiate, and a root has no derivative at zero."""
    moved = _measure(static, large, *primals)

    def dots(step: LeafStep, change: LeafStep, layers: int | None) -> jax.Array:
        (w, g, u), (dw, dg, du) = ([*map(widen, x[:3])] for x in (step, change))
        dw, dg, du = (jnp.where(jnp.isfinite(x), d, 0) for x, d in ((w, dw), (g, dg), (u, du)))
        w, g, u = map(bounded, (w, g, u))

        def dot(a: jax.Array, b: jax.Array) -> jax.Array:
            product = jnp.real(a.astype(u.dtype).conj() * b.astype(u.dtype)).astype(static.dtype)
            return jnp.atleast_1d(jnp.sum(product, tuple(range(layers is not None, u.ndim))))

        return jnp.stack([dot(w, dw), dot(u, du), dot(g, dg), dot(g, du) + dot(u, dg)])

    parts = jnp.concatenate([*map(dots, primals[0], tangents[0], static.layers)], 1)
    *halves, slopes = _shards(primals[0], static).sum(parts)
    norms = map(quotient, halves, moved[:3])
    zeros, no_flags = jnp.zeros_like(slopes), np.zeros(slopes.shape, jax.dtypes.float0)
    return moved, Movement._make([*norms, slopes, zeros, zeros, no_flags, no_flags])


def _shards(steps: Sequence[LeafStep], static: _Static) -> Shards:
    return Shards([step.update for step in steps], row_counts(static.layers), static.axis_name)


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


def _sum_rows(steps: Sequence[LeafStep], static: _Static, large: tuple[bool, ...]) -> jax.Array:
    """The fields of `_Sums` along the first axis, and the rows along the second."""
    members: Any = [*map(_Member.of, steps)]
    groups: Any = group_leaves(members, static.layers)
    folded = {id(member) for member, is_folded in zip(members, large, strict=True) if is_folded}
    sums, previous = [], jnp.zeros((), jnp.float32)
    for group in groups:
        alike = [member.step for member in group.leaves]
        if id(group.leaves[0]) in folded:
            sums.append(_sum_large(alike[0], len(group.rows), previous).astype(static.dtype))
            previous = sums[-1][0, 1].astype(jnp.float32)
            continue
        step = jax.tree.map(lambda *x: jnp.stack(x), *alike) if len(alike) > 1 else alike[0]
        sums.append(all_rows(_sum_elements(step, len(alike) > 1, group.by_row, static.dtype)))
    return _shards(steps, static).sum(in_row_order(groups, sums).T)


def _terms(step: LeafStep, by_leaf: bool) -> _Sums:
    """What is summed, for each element. If `by_leaf`, the first axis counts leaves."""
    u = bounded(step.update)
    w, g = step.weights.astype(u.dtype), step.gradient.astype(u.dtype)
    spoiled = jnp.where(jnp.isfinite(step.update), np.float32(0), np.float32(np.inf))
    for moment in step.moments:
        mark = (0 * moment).real.astype(jnp.float32)
        if mark.shape != spoiled.shape:
            # A moment of another shape marks its whole leaf.
            mark = jnp.sum(mark, tuple(range(by_leaf, mark.ndim)))
            mark = lax.expand_dims(mark, range(by_leaf, spoiled.ndim))
        spoiled += mark
    unmoved = (g != 0) & (_rounded(w + u, step.weights.dtype) == w)
    return _Sums(w * w.conj(), u * u.conj(), u * g.conj(), g != 0, unmoved, spoiled)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _sum_elements(step: LeafStep, by_leaf: bool, by_row: bool, dtype: np.dtype) -> jax.Array:
    terms = [jnp.real(x).astype(dtype) for x in _terms(step, by_leaf)]
    return jnp.atleast_2d(sum_each(terms, tuple(range(by_row, step.update.ndim))))


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a cast to a narrower type and back, but never this.
    info = jnp.finfo(dtype)
    return (
        x
        if jnp.iscomplexobj(x) or x.dtype == dtype
        else lax.reduce_precision(x, info.nexp, info.nmant)
    )


@functools.partial(jax.jit, static_argnums=1)
def _sum_large(step: LeafStep, rows: int, previous: jax.Array) -> jax.Array:
    """The same sums in two stages, of which the first joins the loop that makes the update."""
    terms = _terms(step, by_leaf=False)
    # Two counts of up to `FOLDED` and the marks share one term, as digits of one number.
    base = 2 * FOLDED
    digits = jnp.where(terms.unmoved, base + 1.0, terms.active.astype(jnp.float32)) + terms.spoiled
    w = widen(unshared(step.weights))
    ww = jnp.sum(w * w, tuple(range(rows > 1, w.ndim))).reshape(rows)
    uu, ug, digits = fold([terms.uu, terms.ug, digits], rows, previous)
    uu, ug, whole = (jnp.sum(x, 1) for x in (uu, ug, digits))
    unmoved = jnp.sum(jnp.floor(digits / base), 1)
    is_sound = jnp.isfinite(whole)
    active = jnp.where(is_sound, whole - base * unmoved, step.update.size / rows)
    spoiled = jnp.where(is_sound, 0, whole)
    return jnp.stack(_Sums(ww, uu, ug, active, jnp.where(is_sound, unmoved, 0), spoiled), -1)


def _from_sums(sums: _Sums, gradient_norms: jax.Array) -> Movement:
    return Movement(
        weight_norms=jnp.sqrt(sums.ww),
        update_norms=jnp.sqrt(sums.uu),
        gradient_norms=gradient_norms,
        slopes=jnp.where(jnp.isfinite(sums.ug), sums.ug, 0),
        active=sums.active,
        unmoved=jnp.clip(quotient(sums.unmoved, sums.active), 0, 1),
        bad_update=jnp.isinf(sums.spoiled),
        bad_moments=jnp.isnan(sums.spoiled),
    )
