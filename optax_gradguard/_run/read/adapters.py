"""From the arrays of one state, on the host, to the `History` that they hold."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.manifest import Conduct, Manifest, read_manifest
from optax_gradguard._core.state import Action, Ring, Verdict, loss_was_nonfinite
from optax_gradguard._run.find.finder import Found
from optax_gradguard._run.model.history import UNKNOWN_ACTION, History, with_events, with_scalar
from optax_gradguard._run.model.totals import ROLLBACKS, SKIPS, Key, Totals, by_leaf
from optax_gradguard._run.views.report import joint_norm

_ONLY_FLAGS = Conduct("flag", "flag")


def history_of(found: Found, arrays: Mapping[str, Any], *, latest_only: bool = False) -> History:
    """The steps in a state's ring, or else its latest step, with its totals.

    Args:
        found: The state, for its kind and its place.
        arrays: One member of `found.arrays()`, fetched.
        latest_only: Whether to give the latest step although there is a ring. At step 0 that is a
            step with nothing recorded.
    """
    state = arrays[found.kind]
    manifest = checked_manifest(state)
    conduct = _ONLY_FLAGS if found.kind == "track" else manifest.conduct
    step, width = int(state.steps_seen), len(manifest.paths)
    ring: Any = state.ring
    if latest_only or ring is None:
        ring = _latest_as_ring(state)
    else:
        slots = np.argsort(ring.steps)[np.count_nonzero(ring.steps == 0) :]
        ring = Ring(*(field[slots] for field in ring))
    norms, verdicts, bounds = (x[:, :width] for x in (ring.norms, ring.verdicts, ring.upper_bounds))
    actions = _actions(verdicts, conduct)
    clipped = _globally_clipped(norms, bounds, actions, conduct) & ~ring.skipped
    if found.kind != "track" and len(ring.steps) and ring.steps[-1] == step:
        actions[-1] = state.interventions.actions[:width]
        clipped[-1] = state.interventions.globally_clipped
    bad_loss, global_norm = loss_was_nonfinite(ring.global_norm), ring.global_norm.copy()
    global_norm[bad_loss] = [joint_norm(step, manifest.ord) for step in norms[bad_loss]]
    history = History(
        steps=ring.steps.astype(np.int64),
        paths=manifest.paths,
        norms=norms,
        verdicts=verdicts,
        global_norm=global_norm,
        skipped=ring.skipped,
        bounds=bounds,
        stacked=manifest.stacked,
        signal=manifest.signal or ("update" if found.follows_optimizer else "gradient"),
        actions=actions,
        _totals=_totals(state, manifest.paths, conduct),
    )
    history = with_events(history, global_clip=clipped, nonfinite_loss=bad_loss)
    if "stabilize" in arrays:
        return with_updates(history, arrays["stabilize"], latest_only=latest_only)
    return history


def with_streamed_losses(history: History, stream: Any) -> History:
    """Adds the losses that a stream's state keeps, for the steps that the history has."""
    slots = history.steps % len(stream.losses)
    is_kept = (stream.loss_steps[slots] == history.steps) & (history.steps > 0)
    return with_scalar(history, "loss", stream.losses[slots], is_kept)


def checked_manifest(state: Any) -> Manifest:
    manifest = read_manifest(state.manifest)
    width = len(state.leaf_norms)
    if state.steps_seen and max(len(manifest.paths), 1) != width:
        raise ValueError(
            f"The state names {len(manifest.paths)} leaves but holds {width} norms. "
            "Restore all of its fields from one checkpoint."
        )
    return manifest


def _latest_as_ring(state: Any) -> Ring:
    verdicts = np.zeros(len(state.leaf_norms), np.uint8)
    for verdict in (Verdict.EXPLODING, Verdict.VANISHING, Verdict.NONFINITE):
        verdicts[getattr(state, f"{verdict.name.lower()}_mask")] = verdict
    measured = (state.leaf_norms, state.ledger.bounds[1], state.global_norm)
    norms, bounds, global_norm = (x if state.steps_seen else x * np.nan for x in measured)
    skipped = getattr(state, "step_skipped", False)
    fields = state.steps_seen, norms, bounds, verdicts, global_norm, skipped
    return Ring._make(np.asarray(field)[None] for field in fields)


def _actions(verdicts: np.ndarray, conduct: Conduct | None) -> np.ndarray:
    """What the verdicts made the guard do. A ring keeps only the verdicts."""
    by_verdict = np.zeros(len(Verdict), np.uint8)
    by_verdict[[Verdict.EXPLODING, Verdict.NONFINITE]] = (
        [Action[name.upper()] for name in conduct[:2]] if conduct else UNKNOWN_ACTION
    )
    actions = by_verdict[verdicts]
    if conduct and conduct.exempt and verdicts.size:
        exempt = list(conduct.exempt)
        actions[:, exempt] *= verdicts[:, exempt] != Verdict.EXPLODING
    return actions


def _globally_clipped(
    norms: np.ndarray, bounds: np.ndarray, actions: np.ndarray, conduct: Conduct | None
) -> np.ndarray:
    """The steps at which what was left after the leaves' actions was above `max_global_norm`."""
    if conduct is None or conduct.max_global_norm is None:
        return np.zeros(len(norms), bool)
    left = np.where(actions == Action.CLIP, bounds, norms).astype(np.float64)
    left = np.where(np.isfinite(left) & (actions <= Action.CLIP), left, 0)
    return np.hypot.reduce(left, axis=1, initial=0) > conduct.max_global_norm


def _totals(state: Any, paths: tuple[str, ...], conduct: Conduct | None) -> Totals:
    counts: dict[Key, int] = {}
    marks = ("exploding", "vanishing", "nonfinite")
    for mark, values in zip(marks, state.ledger.verdict_counts, strict=True):
        counts |= by_leaf(mark, paths, values)
    firsts = by_leaf("nonfinite", paths, state.ledger.first_nonfinite)
    totals = Totals(int(state.steps_seen), paths, Counter(counts), firsts, conduct=conduct)
    if (done := getattr(state, "interventions", None)) is None or not done.total_skips:
        return totals
    totals.counts[SKIPS] = int(done.total_skips)
    return dataclasses.replace(totals, status={"skip_streak": int(done.skip_streak)})


RATE_FACTOR, PEAK_RATE = "update/rate_factor", "update/peak_rate"
"""The scalars that `stabilize` adds to a history, at the steps where it knows them."""

_SIGNALS = {
    "weight/norm": "weight_norms",
    "update/ratio": "update_ratios",
    "update/asked": "asked_ratios",
    "update/limit": "limits",
    "update/uphill": "uphill",
    "update/unmoved": "unmoved",
    "update/limited": "limited",
    "update/nonfinite": "nonfinite",
}


def with_updates(history: History, state: Any, *, latest_only: bool) -> History:
    """Adds the record of a `StabilizeState` that is on the host, at the history's steps."""
    ring = state.ring
    if latest_only or ring is None:
        ring = type(state.latest)._make(x if x is None else x[None] for x in state.latest)
    slots = (history.steps - 1) % len(ring.step)
    is_kept = (ring.step[slots] == history.steps) & (history.steps > 0)

    def by_step(field: str) -> np.ndarray:
        values = getattr(ring, field)[slots, : len(history.paths)]
        return np.where(is_kept[:, None], values, False if values.dtype == bool else np.nan)

    went_to = ring.rolled_back_to[slots] * is_kept
    rollbacks = {"rollback": np.where(went_to > 0, went_to - 1, np.nan)} if went_to.any() else {}
    history = dataclasses.replace(
        history,
        signals={name: by_step(field) for name, field in _SIGNALS.items()},
        events={**history.events, **rollbacks},
        _totals=history._totals and _with_update_totals(history._totals, state.totals),
        _dry_run=read_manifest(state.manifest).dry_run,
    )
    history = with_events(history, diverged=ring.diverged[slots] & is_kept)
    if ring.rate_factor is not None:  # Version 1 of the state had no factor.
        history = with_events(history, left_whole=ring.left_whole[slots] & is_kept)
        for name, values in ((RATE_FACTOR, ring.rate_factor), (PEAK_RATE, ring.peak_rate)):
            history = with_scalar(history, name, values[slots], is_kept & (values[slots] > 0))
    return with_scalar(history, "loss", ring.loss[slots], ring.has_loss[slots] & is_kept)


def _with_update_totals(totals: Totals, own: Any) -> Totals:
    counts = Counter({ROLLBACKS: int(own.rollbacks)})
    counts.update(by_leaf("update/limited", totals.paths, own.limited))
    counts.update(by_leaf("update/nonfinite", totals.paths, own.nonfinite))
    status = {"last_rollback": int(own.last_rollback), "diverged_since": int(own.diverged_since)}
    return dataclasses.replace(
        totals,
        counts=totals.counts + counts,
        firsts={**totals.firsts, **by_leaf("update/nonfinite", totals.paths, own.first_nonfinite)},
        status={**totals.status, **status},
    )
