"""What `stabilize` writes down: the latest step, the ring of earlier ones, and the totals."""

import jax
import jax.numpy as jnp

from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import SPARE_ROWS, SPARE_SCALARS, RunTotals, StepRecord
from optax_gradguard._measure.movement import Movement, quotient
from optax_gradguard._transforms.rings import write_step


def fresh_record(length: tuple[int, ...], rows: Rows) -> StepRecord:
    """An empty record, or with a `length` of one number, an empty ring."""
    by_row = (*length, rows.width)
    return StepRecord(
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
        rate_factor=jnp.zeros(length, jnp.float32),
        peak_rate=jnp.zeros(length, jnp.float32),
        left_whole=jnp.zeros(length, bool),
        spare_rows=jnp.zeros((*length, SPARE_ROWS, rows.width), jnp.float32),
        spare_scalars=jnp.zeros((*length, SPARE_SCALARS), jnp.float32),
    )


def fresh_totals(rows: Rows) -> RunTotals:
    """Nothing counted yet."""
    counts = [jnp.zeros(shape, jnp.int32) for shape in [(rows.width,)] * 3 + [()] * 3]
    losses = [jnp.zeros((), dtype) for dtype in (jnp.float32, jnp.int32) * 2]
    return RunTotals._make([*counts, *losses, jnp.zeros(SPARE_SCALARS, jnp.float32)])


@jax.jit
def describe_rows(
    record: StepRecord,
    moved: Movement,
    least_sizes: jax.Array,
    shares: jax.Array,
    limits: jax.Array,
    trains: jax.Array,
) -> StepRecord:
    """Fills in each row. A step that is skipped or part of a probe shows no movement.

    Args:
        record: With what describes the whole step.
        moved: The step that `inner` asked for.
        least_sizes: What stands for weights of zero, which have no ratio.
        shares: How much of each row's step is taken.
        limits: The norm that `max_ratio` allows it.
        trains: Whether the step is taken.
    """
    dtype = record.weight_norms.dtype
    usable = (moved.weight_norms > 0) & jnp.isfinite(moved.weight_norms)
    sizes = jnp.where(usable, moved.weight_norms, least_sizes.astype(dtype))
    asked = quotient(jnp.where(trains, moved.update_norms, 0), sizes)
    return record._replace(
        weight_norms=moved.weight_norms,
        update_ratios=shares.astype(dtype) * asked,
        asked_ratios=asked,
        limits=limits.astype(dtype) / sizes,
        uphill=jnp.where(trains, moved.cosines, 0),
        unmoved=jnp.where(trains, moved.unmoved, 0),
        limited=(shares < 1) & (asked > 0),
        nonfinite=moved.bad_update | moved.bad_moments,
    )


def add_to_ring(ring: StepRecord | None, latest: StepRecord) -> StepRecord | None:
    """Writes the record over the oldest one."""
    return None if ring is None else write_step(ring, latest.step, latest)


@jax.jit
def add_to_totals(
    old: RunTotals, latest: StepRecord, rollbacks: jax.Array, level: jax.Array
) -> RunTotals:
    """Counts one more step. `level` is the median of the latest losses, or Inf."""
    is_first_loss = (old.first_loss_step == 0) & latest.has_loss & jnp.isfinite(latest.loss)
    is_best = level < jnp.where(old.best_loss_step > 0, old.best_loss, jnp.inf)
    is_first = latest.nonfinite & (old.first_nonfinite == 0)
    since = jnp.where(old.diverged_since > 0, old.diverged_since, latest.step)
    return RunTotals(
        limited=old.limited + latest.limited.astype(jnp.int32),
        nonfinite=old.nonfinite + latest.nonfinite.astype(jnp.int32),
        first_nonfinite=jnp.where(is_first, latest.step, old.first_nonfinite),
        rollbacks=rollbacks,
        last_rollback=jnp.where(latest.rolled_back_to > 0, latest.step, old.last_rollback),
        diverged_since=jnp.where(latest.diverged, since, 0),
        first_loss=jnp.where(is_first_loss, latest.loss, old.first_loss),
        first_loss_step=jnp.where(is_first_loss, latest.step, old.first_loss_step),
        best_loss=jnp.where(is_best, level, old.best_loss),
        best_loss_step=jnp.where(is_best, latest.step, old.best_loss_step),
        spare_scalars=old.spare_scalars,
    )
