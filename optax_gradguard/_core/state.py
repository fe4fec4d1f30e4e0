"""The optimizer states: plain arrays of fixed shape, where all zeros mean a fresh start.

Per-row values are packed along the last axis, in flatten order. These fields and codes are a
stored format: see docs/formats.md before changing one.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Verdict(enum.IntEnum):
    """What was wrong with a row at one step."""

    NONE = 0
    EXPLODING = 1
    VANISHING = 2
    NONFINITE = 3


class Action(enum.IntEnum):
    """What a row's verdict made the guard do."""

    FLAG = 0
    CLIP = 1
    ZERO = 2
    SKIP_LEAF = 3
    SKIP_STEP = 4


class Ledger(NamedTuple):
    """What is kept for each row beyond its latest norm and verdict."""

    bounds: jax.Array
    """The lower and upper bounds of the latest step: 0 and Inf where there was none."""
    verdict_counts: jax.Array
    """How often it was exploding, vanishing and non-finite."""
    first_nonfinite: jax.Array
    """The first step at which it was non-finite, or 0."""
    baselines: jax.Array
    """What the lower and upper adaptive bounds have learned."""


class Ring(NamedTuple):
    """The last K steps. Step `s` is in slot `(s - 1) % K`, and an unused slot has step 0."""

    steps: jax.Array
    norms: jax.Array
    upper_bounds: jax.Array
    verdicts: jax.Array
    global_norm: jax.Array
    skipped: jax.Array


class Interventions(NamedTuple):
    """What a guard has done."""

    actions: jax.Array
    """The `Action` that each row caused at the latest step."""
    globally_clipped: jax.Array
    """Whether the latest step was scaled down to `max_global_norm`, or as a recurring level."""
    total_skips: jax.Array
    skip_streak: jax.Array
    idle_streaks: jax.Array
    """For how many steps in a row each row has been skipped or zeroed, for anyone's fault."""
    last_blamed: jax.Array
    """The latest step at which each row caused a skip or was zeroed, or 0."""


class TrackState(NamedTuple):
    """State of `track_grad_norms`. The vectors have an entry for each leaf, in flatten order.

    Attributes:
        steps_seen: Updates so far.
        leaf_norms: The latest norm of each leaf.
        global_norm: The latest norm of all leaves as one vector. A guard stores -Inf here at a
            step whose loss, passed as `value`, was not finite.
        exploding_mask: The leaves above their upper bound.
        vanishing_mask: The leaves below their lower bound.
        nonfinite_mask: The leaves that hold a NaN or Inf.
        ledger: Private: bounds, counts and what adaptive bounds have learned.
        ring: The last `history` steps, or None. Read it with `read_history`.
        manifest: Private: the paths and the format version.
    """

    steps_seen: jax.Array
    leaf_norms: jax.Array
    global_norm: jax.Array
    exploding_mask: jax.Array
    vanishing_mask: jax.Array
    nonfinite_mask: jax.Array
    ledger: Ledger
    ring: Ring | None
    manifest: jax.Array


class GuardState(NamedTuple):
    """State of `guard_anomalous_norms`: the fields of `TrackState`, and three more.

    Attributes:
        step_skipped: Whether the latest step was skipped whole. It still counts in `steps_seen`.
        interventions: Private: what was done to each leaf, and the streaks of skips.
        inner_state: The state of `inner`.
    """

    steps_seen: jax.Array
    leaf_norms: jax.Array
    global_norm: jax.Array
    exploding_mask: jax.Array
    vanishing_mask: jax.Array
    nonfinite_mask: jax.Array
    ledger: Ledger
    ring: Ring | None
    manifest: jax.Array
    step_skipped: jax.Array
    interventions: Interventions
    inner_state: Any


NONFINITE_LOSS = -float("inf")
"""Stands in for `global_norm`, in a guard's state and ring, at a step whose loss was not finite."""


def loss_was_nonfinite(global_norm: Any) -> Any:
    """Whether `value=` held a NaN or Inf, given the stored `global_norm` of one step or several.

    No norm is negative, so no other step, and no state of 0.1.0, can be taken for such a step. Its
    true global norm follows from the norms of the leaves. This takes NumPy and JAX arrays alike.
    """
    return global_norm == NONFINITE_LOSS


def fresh_ring(length: int, width: int, dtype: Any) -> Ring | None:
    """An empty ring, or None for no history: Orbax refuses to save an empty array."""
    if not length:
        return None
    return Ring(
        steps=jnp.zeros(length, jnp.int32),
        norms=jnp.zeros((length, width), dtype),
        upper_bounds=jnp.zeros((length, width), dtype),
        verdicts=jnp.zeros((length, width), jnp.uint8),
        global_norm=jnp.zeros(length, dtype),
        skipped=jnp.zeros(length, bool),
    )
