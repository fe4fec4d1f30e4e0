"""What `stabilize` records, added to the history of the guard inside it."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from optax_gradguard._core.manifest import read_manifest
from optax_gradguard._run.history import History, with_events, with_scalar
from optax_gradguard._run.totals import ROLLBACKS, Totals, by_leaf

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
        _totals=history._totals and _totals(history._totals, state.totals),
        _dry_run=read_manifest(state.manifest).dry_run,
    )
    history = with_events(history, diverged=ring.diverged[slots] & is_kept)
    if ring.rate_factor is not None:  # Version 1 of the state had no factor.
        history = with_events(history, left_whole=ring.left_whole[slots] & is_kept)
        for name, values in ((RATE_FACTOR, ring.rate_factor), (PEAK_RATE, ring.peak_rate)):
            history = with_scalar(history, name, values[slots], is_kept & (values[slots] > 0))
    return with_scalar(history, "loss", ring.loss[slots], ring.has_loss[slots] & is_kept)


def _totals(totals: Totals, own: Any) -> Totals:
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
