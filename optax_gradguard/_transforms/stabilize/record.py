"""What `stabilize` writes down: the latest step, the ring of earlier ones, and the totals."""

import jax
import jax.numpy as jnp

from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import UpdateRecord, UpdateTotals
from optax_gradguard._measure.movement import Movement
from optax_gradguard._transforms.monitor import _write


def fresh_record(length: tuple[int, ...], rows: Rows) -> UpdateRecord:
    """An empty record, or with a `length` of one number, an empty ring."""
    by_row = (*length, rows.width)
    return UpdateRecord(
        step=jnp.zeros(length, jnp.int32),
        has_loss=jnp.zeros(length, bool),
        loss=jnp.zeros(length, jnp.float32),
        weight_norms=jnp.zeros(by_row, rows.dtype),
        update_ratios=jnp.zeros(by_row, rows.dtype),
        asked_ratios=jnp.zeros(by_row, rows.dtype),
        limits=jnp.zeros(by_row, rows.dtype),
        uphill=jnp.zeros(by_row, rows.dtype),
        unmoved=jnp.zeros(by_row, rows.dtype),
        limited=jnp.zeros(by_row, bool),
        nonfinite=jnp.zeros(by_row, bool),
        diverged=jnp.zeros(length, bool),
        rolled_back_to=jnp.zeros(length, jnp.int32),
    )


def fresh_totals(rows: Rows) -> UpdateTotals:
    """Nothing counted yet."""
    shapes = [(rows.width,)] * 3 + [()] * 3
    return UpdateTotals(*(jnp.zeros(shape, jnp.int32) for shape in shapes))


@jax.jit
def describe_step(
    step: jax.Array,
    loss: jax.Array | None,
    moved: Movement,
    least_sizes: jax.Array,
    allowed: jax.Array,
    trains: jax.Array,
    diverged: jax.Array,
    rolled_back_to: jax.Array,
) -> UpdateRecord:
    """The record of one step. If it is skipped or part of a probe, it shows no movement."""
    # Weights of zero have no ratio, so theirs is taken against the size that the limit gives them.
    usable = (moved.weight_norms > 0) & jnp.isfinite(moved.weight_norms)
    sizes = jnp.where(usable, moved.weight_norms, least_sizes)
    asked = jnp.where(trains, moved.update_norms, 0)
    return UpdateRecord(
        step=step,
        has_loss=jnp.asarray(loss is not None),
        loss=jnp.zeros((), jnp.float32) if loss is None else loss,
        weight_norms=moved.weight_norms,
        update_ratios=jnp.minimum(asked, allowed) / sizes,
        asked_ratios=asked / sizes,
        limits=allowed / sizes,
        uphill=jnp.where(trains, moved.uphill, 0),
        unmoved=jnp.where(trains, moved.unmoved, 0),
        limited=asked > allowed,
        nonfinite=moved.bad_update | moved.bad_moments,
        diverged=diverged,
        rolled_back_to=rolled_back_to,
    )


def add_to_ring(ring: UpdateRecord | None, latest: UpdateRecord) -> UpdateRecord | None:
    """Writes the record over the oldest one."""
    if ring is None:
        return None
    slot = (latest.step - 1) % ring.step.shape[-1]
    return UpdateRecord(*(_write(old, slot, new) for old, new in zip(ring, latest, strict=True)))


@jax.jit
def add_to_totals(old: UpdateTotals, latest: UpdateRecord, rollbacks: jax.Array) -> UpdateTotals:
    """Counts one more step."""
    is_first = latest.nonfinite & (old.first_nonfinite == 0)
    since = jnp.where(old.diverged_since > 0, old.diverged_since, latest.step)
    return UpdateTotals(
        limited=old.limited + latest.limited.astype(jnp.int32),
        nonfinite=old.nonfinite + latest.nonfinite.astype(jnp.int32),
        first_nonfinite=jnp.where(is_first, latest.step, old.first_nonfinite),
        rollbacks=rollbacks,
        last_rollback=jnp.where(latest.rolled_back_to > 0, latest.step, old.last_rollback),
        diverged_since=jnp.where(latest.diverged, since, 0),
    )
