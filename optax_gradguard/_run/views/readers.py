"""From an optimizer state to a `Report` or a `History`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.state import GuardState, Interventions, TrackState
from optax_gradguard._run.find.fetching import Index, choose_member, fetch
from optax_gradguard._run.find.finder import Found, find_states, main_state, only_one
from optax_gradguard._run.model.history import History, nonfinite_scalars
from optax_gradguard._run.read.adapters import RATE_FACTOR, checked_manifest, history_of
from optax_gradguard._run.views.report import Report

NormState = TrackState | GuardState
MAKERS = "`track_grad_norms`, `guard_anomalous_norms` or `stabilize`"


def _norm_states(opt_state: Any) -> list[Found]:
    return [found for found in find_states(opt_state) if found.kind != "stats"]


def find_state(opt_state: Any) -> NormState:
    """Finds the state of the tracker or guard. Works under `jit`, and transfers nothing.

    Args:
        opt_state: Any pytree that holds it: a chain's state, a `TrainState`, an `nnx.Optimizer`,
            or the dicts and lists that a checkpoint restores to.

    Raises:
        ValueError: If there is none, or there are several and not exactly one guard.

    Examples:
        >>> tx = optax.chain(gg.track_grad_norms(), optax.adam(1e-3))
        >>> int(gg.find_state(tx.init(jnp.zeros(3))).steps_seen)
        0
    """
    return only_one(_norm_states(opt_state), MAKERS).state


def read_report(opt_state: Any, *, index: Index = None) -> Report:
    """Reads the latest step, in one small transfer from the device.

    Args:
        opt_state: Anything that `find_state` searches.
        index: The member to read, if the state has batch axes and its members differ.

    Examples:
        >>> tx = gg.guard_anomalous_norms(max_norm=1.0)
        >>> grads = {"w": jnp.array([3.0, 4.0])}
        >>> print(gg.read_report(tx.update(grads, tx.init(grads))[1]))
        step 1: global norm 5, 1 exploding of 1 leaf
          leaf   norm  verdict    bound  action
          ['w']  5     exploding  1      clipped
    """
    found = only_one(_norm_states(opt_state), MAKERS)
    return report_of(found, _fetch(found, index, with_ring=False))


def read_norms(opt_state: Any) -> dict[str, float]:
    """Reads every leaf's latest norm: `read_report(opt_state).norms`."""
    return read_report(opt_state).norms


def read_flagged(opt_state: Any) -> dict[str, float]:
    """Reads the norms of the leaves with a verdict: `read_report(opt_state).flagged`."""
    return read_report(opt_state).flagged


def read_reports(opt_state: Any, *, index: Index = None) -> dict[str, Report]:
    """Reads every tracker and guard, keyed by where its state sits.

    Examples:
        >>> tx = optax.chain(gg.track_grad_norms(), optax.adam(1e-3), gg.track_grad_norms())
        >>> list(gg.read_reports(tx.init(jnp.zeros(3))))
        ['[0]', '[2]']
    """
    states = _norm_states(opt_state)
    if not states:
        only_one(states, MAKERS)
    return {
        found.place: report_of(found, _fetch(found, index, with_ring=False), found.place)
        for found in states
    }


def read_history(opt_state: Any, *, index: Index = None) -> History:
    """Reads the steps kept by `history=K`, oldest first. See `History` for an example.

    Of several states it reads the one that has a ring, which need not be the one that
    `read_report` reads. The history's `source` and `signal` then say which it is.

    Args:
        opt_state: Anything that `find_state` searches.
        index: The member to read, if the state has batch axes and its members differ.
    """
    states = _norm_states(opt_state)
    found = only_one([found for found in states if found.state.ring is not None] or states, MAKERS)
    if found.state.ring is None:
        raise ValueError(f"This state keeps no history. Pass history=K to {MAKERS}.")
    history = history_of(found, _fetch(found, index, with_ring=True))
    is_main = found is main_state(states)
    return history if is_main else dataclasses.replace(history, source=found.place)


def _fetch(found: Found, index: Index, with_ring: bool) -> dict[str, Any]:
    arrays = {kind: state for kind, state in found.arrays().items() if kind != "stream"}
    if not with_ring:
        arrays = {kind: state._replace(ring=None) for kind, state in arrays.items()}
    arrays = fetch(arrays)
    return choose_member(arrays, arrays[found.kind].steps_seen.shape, index)


def report_of(found: Found, arrays: Mapping[str, Any], source: str | None = None) -> Report:
    """The latest step of a state, given one member of its arrays on the host."""
    state = arrays[found.kind]
    manifest, latest = checked_manifest(state), history_of(found, arrays, latest_only=True)
    paths, step = manifest.paths, int(state.steps_seen)

    def by_path(values: np.ndarray, where: np.ndarray | None = None) -> dict[str, Any]:
        """The entries that are marked, or else those that are not zero."""
        rows = np.flatnonzero((values if where is None else where)[: len(paths)])
        return dict(zip([paths[i] for i in rows.tolist()], values[rows].tolist(), strict=True))

    norms, (lower, upper) = state.leaf_norms, state.ledger.bounds
    zeros = np.zeros(len(norms), int)
    nothing_done = Interventions._make([zeros, 0, 0, 0, zeros, zeros])
    done: Any = getattr(state, "interventions", nothing_done)
    return Report(
        step=step,
        norms=dict(zip(paths, norms.tolist(), strict=False)),
        exploding=by_path(norms, state.exploding_mask),
        vanishing=by_path(norms, state.vanishing_mask),
        nonfinite=by_path(norms, state.nonfinite_mask),
        bounds=by_path(upper, np.isfinite(upper)) if step else {},
        global_norm=float(latest.global_norm[0]) if step else 0.0,
        skipped=bool(getattr(state, "step_skipped", False)),
        total_skips=int(done.total_skips),
        skip_streak=int(done.skip_streak),
        counts={
            path: {"exploding": exploding, "vanishing": vanishing, "nonfinite": nonfinite}
            for path, exploding, vanishing, nonfinite in zip(
                paths, *state.ledger.verdict_counts.tolist(), strict=False
            )
        },
        first_nonfinite=by_path(state.ledger.first_nonfinite),
        signal=latest.signal,
        nonfinite_loss=bool(nonfinite_scalars(latest, "loss").any()),
        **_update_fields(latest, arrays.get("stabilize")),
        _latest=dataclasses.replace(latest, source=source),
        _lower_bounds=by_path(lower, state.vanishing_mask),
        _actions=by_path(done.actions),
        _idle_streaks=by_path(done.idle_streaks),
        _last_blamed=by_path(done.last_blamed),
        _ord=manifest.ord,
    )


def _update_fields(latest: History, state: Any) -> dict[str, Any]:
    """The fields of a `Report` that only `stabilize` fills."""

    def by_path(values: Any, mark: str | None = None) -> dict[str, Any]:
        if state is None or not latest.steps[0]:
            return {}
        entries = zip(latest.paths, values(state).tolist(), strict=False)
        marked = np.ones(len(latest.paths), bool) if mark is None else latest.signals[mark][0]
        return dict(itertools.compress(entries, marked))

    return {
        "weight_norms": by_path(lambda x: x.latest.weight_norms),
        "update_ratios": by_path(lambda x: x.latest.update_ratios),
        "limited": by_path(lambda x: x.latest.asked_ratios, "update/limited"),
        "nonfinite_updates": by_path(lambda x: x.totals.nonfinite, "update/nonfinite"),
        "rate_factor": float(latest.scalars.get(RATE_FACTOR, [1])[0]),
        "diverged": state is not None and bool(state.latest.diverged),
        "rollbacks": 0 if state is None else int(state.totals.rollbacks),
    }
