"""Measure, judge and record: the part of an update that trackers and guards share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from optax_gradguard import _limits as limits
from optax_gradguard._core.checks import check_count, require_static
from optax_gradguard._core.manifest import rows_at_update, rows_differ, write_manifest
from optax_gradguard._core.patterns import Pattern, alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.state import (
    NONFINITE_LOSS,
    GuardState,
    Ledger,
    TrackState,
    fresh_ring,
)
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import AxisName, varying_axes
from optax_gradguard._measure.adaptive import Baseline, Hindsight
from optax_gradguard._measure.bounds import BASELINE_FIELDS, Bound, Side, require_ordered
from optax_gradguard._measure.norms import check_ord, combine_norms, row_norms
from optax_gradguard._measure.overflow import bound_overflow
from optax_gradguard._measure.verdicts import VerdictMasks, judge
from optax_gradguard._transforms.rings import write_step

State = TypeVar("State", TrackState, GuardState)
Describe = Callable[[Rows], dict[str, Any]]
"""Gives what the manifest says besides the rows, as keyword arguments of `write_manifest`."""

# A NaN in one leaf casts doubt on the norms of all the others. But a leaf that stays non-finite
# must not keep the rest from ever learning a bound, so after this many such steps it is ignored.
_NONFINITE_PATIENCE = 25


class Inspection(NamedTuple):
    """One step's gradients, measured and judged."""

    rows: Rows
    norms: jax.Array
    lower: jax.Array
    upper: jax.Array
    verdicts: VerdictMasks
    baselines: jax.Array
    """What the adaptive bounds would learn from this step."""
    baseline: Baseline
    """What the upper one had learned before it."""
    hindsight: Hindsight | None
    """None if no upper bound is adaptive."""


class Monitor:
    """The checked arguments that `track_grad_norms` and `guard_anomalous_norms` have in common."""

    def __init__(
        self,
        ord: Any,
        min_norm: Bound,
        max_norm: Bound,
        stacked: Pattern | None,
        history: int,
        axis_name: AxisName | None,
        *,
        judges_overflow: bool = True,
    ) -> None:
        require_static(ord, "ord", ("ord", "history"))
        require_static(history, "history", ("ord", "history"))
        self.ord = check_ord(ord)
        self.history = check_count(history, "history", least=0)
        self.lower, self.upper = Side(min_norm, is_upper=False), Side(max_norm, is_upper=True)
        require_ordered(self.lower, self.upper)
        if stacked is not None:
            alternatives(stacked, "stacked")
        self.stacked = stacked
        self.judges_overflow = judges_overflow
        self.axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name

    def init(self, params: Any, describe: Describe) -> tuple[Rows, TrackState]:
        rows = Rows.at_init(params, self.stacked)
        limits.ROWS.check(len(rows.paths))
        require_ordered(self.lower, self.upper, rows)
        width, dtype = rows.width, rows.dtype
        # Each field gets zeros of its own: a shared buffer cannot be donated.
        return rows, TrackState(
            steps_seen=jnp.zeros((), jnp.int32),
            leaf_norms=jnp.zeros(width, dtype),
            global_norm=jnp.zeros((), dtype),
            exploding_mask=jnp.zeros(width, bool),
            vanishing_mask=jnp.zeros(width, bool),
            nonfinite_mask=jnp.zeros(width, bool),
            ledger=Ledger(
                bounds=jnp.zeros((2, width), dtype),
                verdict_counts=jnp.zeros((3, width), jnp.int32),
                first_nonfinite=jnp.zeros(width, jnp.int32),
                baselines=jnp.zeros((2, BASELINE_FIELDS, width), jnp.float32),
            ),
            ring=fresh_ring(self.history, width, dtype),
            manifest=write_manifest(rows, self.ord, **describe(rows)),
        )

    def match(
        self, updates: Any, state: State, params: Any, describe: Describe
    ) -> tuple[Rows, State]:
        """The rows of one step's gradients, and the state without what it knew of other rows.

        Its vectors go by position, so after a rename they may be those of other leaves.
        """
        self._require_same_history(state)
        width = state.leaf_norms.shape[-1]
        rows = rows_at_update(updates, params, self.stacked, state.manifest, width)
        self._require_known_axes(rows, state)
        with jax.named_scope(scopes.JUDGE):
            renamed = rows_differ(state.manifest, rows, self.ord, **describe(rows))
            return rows, _forget(state, renamed)

    def inspect(self, rows: Rows, state: TrackState | GuardState, params: Any) -> Inspection:
        """Measures and judges one step's gradients."""
        with jax.named_scope(scopes.MEASURE):
            norms = row_norms(rows, self.ord, self.axis_name, state.steps_seen)
            norms = norms.astype(state.leaf_norms.dtype)
        with jax.named_scope(scopes.JUDGE):
            below, above = jnp.asarray(state.ledger.baselines)
            baseline, previous = Baseline(*above), state.leaf_norms
            lower, below, _ = self.lower.step(rows, norms, state.steps_seen, below, previous)
            upper, above, hindsight = self.upper.step(
                rows, norms, state.steps_seen, above, previous
            )
            learned = jnp.stack([below, above])
            if self.judges_overflow:
                upper, is_huge = bound_overflow(
                    rows, norms, upper, self.axis_name, state.steps_seen
                )
                learned = jnp.where(is_huge[None, None], state.ledger.baselines, learned)
            verdicts = judge(rows, norms, lower, upper)
            return Inspection(rows, norms, lower, upper, verdicts, learned, baseline, hindsight)

    @jax.named_scope(scopes.RECORD)
    def record(
        self,
        state: TrackState | GuardState,
        found: Inspection,
        describe: Describe,
        skipped: jax.Array | bool = False,
        spoiled: jax.Array | bool = False,
        bad_loss: jax.Array | None = None,
    ) -> TrackState:
        """The state after a step.

        Args:
            state: The state before it.
            found: What `inspect` gave.
            describe: For the manifest.
            skipped: Whether the step was skipped whole.
            spoiled: Whether that was for a NaN or Inf. Such a step teaches the bounds nothing.
            bad_loss: Whether the loss was not finite; None if it is not known.
        """
        step = jnp.asarray(optax.safe_increment(state.steps_seen))
        global_norm = combine_norms(found.norms, self.ord)
        ledger, ring = state.ledger, state.ring
        stays_nonfinite = state.nonfinite_mask & (ledger.verdict_counts[2] >= _NONFINITE_PATIENCE)
        doubtful = spoiled | jnp.any(found.verdicts.nonfinite & ~stays_nonfinite)
        if bad_loss is not None:
            doubtful |= bad_loss
            global_norm = jnp.where(bad_loss, NONFINITE_LOSS, global_norm)
        is_first = found.verdicts.nonfinite & (ledger.first_nonfinite == 0)
        if ring is not None:
            entry = (step, found.norms, found.upper, found.verdicts.codes(), global_norm, skipped)
            ring = write_step(ring, step, entry)
        return TrackState(
            steps_seen=step,
            leaf_norms=found.norms,
            global_norm=global_norm,
            exploding_mask=found.verdicts.exploding,
            vanishing_mask=found.verdicts.vanishing,
            nonfinite_mask=found.verdicts.nonfinite,
            ledger=Ledger(
                bounds=jnp.stack([found.lower, found.upper]),
                verdict_counts=ledger.verdict_counts + jnp.stack(found.verdicts).astype(jnp.int32),
                first_nonfinite=jnp.where(is_first, step, ledger.first_nonfinite),
                baselines=jnp.where(doubtful, ledger.baselines, found.baselines),
            ),
            ring=ring,
            manifest=write_manifest(found.rows, self.ord, state.manifest, **describe(found.rows)),
        )

    def _require_known_axes(self, rows: Rows, state: TrackState | GuardState) -> None:
        own = varying_axes(state.leaf_norms) if self.axis_name is None else None
        if own and (axes := own & frozenset().union(*map(varying_axes, rows.values))):
            names = tuple(sorted(axes, key=str))
            raise ValueError(
                f"Both the gradients and the state differ between the devices along {names}. "
                f"Pass axis_name={names} if those hold shards of one model, or axis_name=() if "
                "each has a model of its own."
            )

    def _require_same_history(self, state: TrackState | GuardState) -> None:
        length = 0 if state.ring is None else state.ring.steps.shape[-1]
        if length != self.history:
            raise ValueError(
                f"The state was made with history={length}, but this transformation has "
                f"history={self.history}. Use `state._replace(ring=tx.init(params).ring)`."
            )


def _forget(state: State, condition: jax.Array) -> State:
    """Zeroes what the next step would read of each row, and empties the ring."""

    def cleared(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.where(condition, jnp.zeros_like(x), x), tree)

    ring = state.ring and state.ring._replace(steps=cleared(state.ring.steps))
    state = state._replace(ledger=cleared(state.ledger), ring=ring)
    if isinstance(state, GuardState):
        old = state.interventions
        streaks, blamed = cleared((old.idle_streaks, old.last_blamed))
        return state._replace(interventions=old._replace(idle_streaks=streaks, last_blamed=blamed))
    return state
