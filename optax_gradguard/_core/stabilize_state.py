"""The state of `stabilize`: plain arrays of fixed shape, where all zeros mean a fresh start.

Per-row values are packed along the last axis, in the order of the guard's rows. These fields are a
stored format: see docs/formats.md before changing one.
"""

from typing import Any, NamedTuple

import jax

from optax_gradguard._core.state import GuardState


class UpdateRecord(NamedTuple):
    """What happened to the weights at one step. In a ring, each field gains a first axis of K."""

    step: jax.Array
    """The step, or 0 for none yet. In a ring, step `s` is in slot `(s - 1) % K`."""
    has_loss: jax.Array
    """Whether `value=` was passed."""
    loss: jax.Array
    weight_norms: jax.Array
    """The norm of each row's weights before the step."""
    update_ratios: jax.Array
    """The norm of each row's update, after the limit, over that of its weights."""
    asked_ratios: jax.Array
    """The same for the update that `inner` asked for, before the limit."""
    limits: jax.Array
    """The limit on that ratio that was in force, or Inf for none."""
    uphill: jax.Array
    """The cosine between each row's movement and its gradient. A healthy one is negative."""
    unmoved: jax.Array
    """Of each row's elements that had a gradient, the share that did not change, from 0 to 1."""
    limited: jax.Array
    """The rows that the limit held back."""
    nonfinite: jax.Array
    """The rows for which `inner` made a NaN or Inf, in its update or in its state."""
    diverged: jax.Array
    """Whether the loss has risen above the run's best and stayed there."""
    rolled_back_to: jax.Array
    """One more than the step of the snapshot, at the step when a rollback is decided; else 0."""


class UpdateTotals(NamedTuple):
    """Counts since `init`. A rollback does not take them back."""

    limited: jax.Array
    """For each row, the steps at which the limit held it back."""
    nonfinite: jax.Array
    """For each row, the steps at which `inner` made a NaN or Inf."""
    first_nonfinite: jax.Array
    """For each row, the first of those steps, or 0."""
    rollbacks: jax.Array
    last_rollback: jax.Array
    """The step at which the latest rollback was decided, or 0."""
    diverged_since: jax.Array
    """The step at which the present divergence began, or 0 if there is none."""


class LimitMemory(NamedTuple):
    """What the limit on the update keeps. The vectors have an entry for each row."""

    least_sizes: jax.Array
    """The norm that a row counts as having if its own is smaller; 0 before the first step."""
    pull: jax.Array
    """How steadily the gradient has asked for larger weights, or below zero, for smaller ones."""
    strain: jax.Array
    """About how many steps each row has lately spent far over its limit."""
    recent: jax.Array
    """The moving mean of the steps that were taken, in the units of `max_ratio`."""
    tightened: jax.Array
    """The limit that the latest rollback set, or 0 for none."""
    calm_needed: jax.Array
    """The steps without trouble that are left until that limit begins to ease."""


class LossMemory(NamedTuple):
    """What the watch on the loss keeps."""

    seen: jax.Array
    """The losses taken in since the watch began, or began again on new data."""
    window: jax.Array
    """The latest losses, the newest last."""
    start: jax.Array
    """The first loss."""
    best: jax.Array
    """The lowest median that the window has had."""
    noise: jax.Array
    """The usual deviation of one loss."""
    slack: jax.Array
    """The least rise that counts, after a rise that proved to be the data's doing."""
    diverged: jax.Array


class RollbackMemory(NamedTuple):
    """The two snapshots, and the comparison of one with the params that is under way."""

    snapshots: tuple[Any, Any]
    """Two trees like the params. One is trusted, and the other is the spare."""
    taken_at: jax.Array
    """For each, one more than the step after which the params were so; 0 if it is empty."""
    trusted: jax.Array
    """The index of the trusted one."""
    probe_step: jax.Array
    """The steps since the comparison began, 0 outside one, and -1 on the way back after one."""
    scores: jax.Array
    """The lowest loss of this round at the snapshot, and at the params that are in doubt."""
    evidence: jax.Array
    """The sum over the rounds of how much better the snapshot did."""


class Memory(NamedTuple):
    """What the parts of `stabilize` keep from step to step."""

    limit: LimitMemory
    loss: LossMemory
    rollback: RollbackMemory | None
    restart_moments: jax.Array
    """Whether the next step begins with fresh moments in `inner`."""
    resumed_from: jax.Array
    """What `resume_gently` leaves for the next step's `rolled_back_to`."""


class StabilizeState(NamedTuple):
    """State of `stabilize`. Read it with `read_report`, `read_history` or a writer.

    Attributes:
        steps_seen: Updates so far, which a rollback does not take back.
        manifest: Private: the paths and the format version.
        latest: Private: the record of the latest step.
        ring: Private: the records of the last `history` steps, or None.
        totals: Private: the counts since `init`.
        guard_state: The state of the gradient guard, which holds that of `inner`.
        memory: Private: what the limit, the watch on the loss and the rollback keep.
    """

    steps_seen: jax.Array
    manifest: jax.Array
    latest: UpdateRecord
    ring: UpdateRecord | None
    totals: UpdateTotals
    guard_state: GuardState
    memory: Memory
