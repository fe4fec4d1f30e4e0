"""The sums over each row that say how an update moves its weights."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import AxisName, Shards, after_all, all_rows, with_auto_axes
from optax_gradguard._measure.groups import group_leaves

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
    outward: jax.Array
    """The cosine between the weights and the negated gradient."""
    uphill: jax.Array
    """The cosine between the update and the gradient."""
    unmoved: jax.Array
    """Of the elements that have a gradient, the share that the update does not change."""
    bad_update: jax.Array
    bad_moments: jax.Array


def measure_movement(
    steps: Sequence[LeafStep],
    layers: tuple[int | None, ...],
    dtype: np.dtype,
    axis_name: AxisName | None,
    count: jax.Array,
) -> Movement:
    """Measures every row. The arguments after `steps` are as for `row_norms`."""
    if not any(n != 0 for n in layers):
        return _from_sums(jnp.zeros((_SUMS, 1), dtype))
    return _measure(list(steps), layers, dtype, axis_name, count)


def widen(x: jax.Array) -> jax.Array:
    """Half precision as float32, in which small factors and squares do not underflow."""
    return x.astype(jnp.float32) if jnp.finfo(x.dtype).bits < 32 else x


def bounded(update: jax.Array) -> jax.Array:
    """The update as it is measured: finite, and with no element beyond `LARGEST_UPDATE`."""
    if jnp.iscomplexobj(update):
        return lax.complex(bounded(update.real), bounded(update.imag))
    update = widen(update)
    return jnp.where(jnp.isfinite(update), jnp.clip(update, -LARGEST_UPDATE, LARGEST_UPDATE), 0)


_SUMS = 9


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _measure(
    steps: Sequence[LeafStep],
    layers: tuple[int | None, ...],
    dtype: np.dtype,
    axis_name: AxisName | None,
    count: jax.Array,
) -> Movement:
    flat, structure = jax.tree.flatten(lax.stop_gradient(steps))

    def sum_rows(flat: Sequence[jax.Array]) -> jax.Array:
        steps = jax.tree.unflatten(structure, flat)
        updates = [step.update for step in steps]
        shards = Shards(updates, [1 if n is None else n for n in layers], axis_name)
        starts = np.cumsum([0, *(1 if n is None else n for n in layers)])
        sums, order = [], []
        for i, (step, n) in enumerate(zip(steps, layers)):
            found = _sums(step, n is not None, dtype)
            sums.append(all_rows(jnp.atleast_2d(found)))
        return shards.sum(jnp.concatenate(sums).T)

    return _from_sums(after_all(with_auto_axes(sum_rows, flat), flat, count))


def _sums(step: LeafStep, by_row: bool, dtype: np.dtype) -> jax.Array:
    def total(x: jax.Array) -> jax.Array:
        return jnp.sum(x.real.astype(dtype), tuple(range(by_row, x.ndim)))

    update = bounded(step.update)
    weights, gradient = (x.astype(update.dtype) for x in (step.weights, step.gradient))
    active = gradient != 0
    bad_moments = jnp.zeros_like(total(active))
    for moment in step.moments:
        bad = ~jnp.isfinite(moment)
        bad_moments += total(bad) if bad.shape == active.shape else jnp.sum(bad.astype(dtype))
    sums = [
        total(weights * weights.conj()),
        total(gradient * gradient.conj()),
        total(update * update.conj()),
        total(weights * gradient.conj()),
        total(update * gradient.conj()),
        total(active),
        total(active & (_rounded(weights + update, step.weights.dtype) == weights)),
        total(~jnp.isfinite(step.update)),
        bad_moments,
    ]
    return jnp.stack(sums, -1)


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a cast to a narrower type and back, but never this.
    info = jnp.finfo(dtype)
    return x if jnp.iscomplexobj(x) else lax.reduce_precision(x, info.nexp, info.nmant)


def _from_sums(sums: jax.Array) -> Movement:
    weights, gradients, updates = jnp.sqrt(sums[:3])
    along_weights, along_updates, active, unmoved, bad_update, bad_moments = sums[3:]

    def share(part: jax.Array, whole: jax.Array) -> jax.Array:
        known = jnp.isfinite(part) & jnp.isfinite(whole) & (whole > 0)
        return jnp.clip(jnp.where(known, part, 0) / jnp.where(known, whole, 1), -1, 1)

    return Movement(
        weight_norms=weights,
        update_norms=updates,
        outward=share(-along_weights, weights * gradients),
        uphill=share(along_updates, updates * gradients),
        unmoved=share(unmoved, active),
        bad_update=bad_update != 0,
        bad_moments=bad_moments != 0,
    )
