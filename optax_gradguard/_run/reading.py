"""From an optimizer state to a `Report` or a `History`."""

from typing import Any

import numpy as np

from optax_gradguard._core.manifest import Manifest, read_manifest
from optax_gradguard._core.state import GuardState, Interventions, TrackState
from optax_gradguard._run.finding import Index, fetch, find_all, only_one
from optax_gradguard._run.history import History
from optax_gradguard._run.report import Report

NormState = TrackState | GuardState
_MAKERS = "`track_grad_norms` or `guard_anomalous_norms`"


def _norm_states(opt_state: Any) -> dict[str, NormState]:
    return find_all(opt_state, TrackState, GuardState)


def _choose(states: dict[str, NormState]) -> NormState:
    guards = [state for state in states.values() if isinstance(state, GuardState)]
    return guards[0] if len(guards) == 1 else only_one(states, _MAKERS)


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
    return _choose(_norm_states(opt_state))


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
    return _report(find_state(opt_state), index)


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
        only_one(states, _MAKERS)
    return {place: _report(state, index) for place, state in states.items()}


def read_history(opt_state: Any, *, index: Index = None) -> History:
    """Reads the steps kept by `history=K`, oldest first. See `History` for an example.

    Args:
        opt_state: Anything that `find_state` searches.
        index: The member to read, if the state has batch axes and its members differ.
    """
    states = _norm_states(opt_state)
    state = _choose({place: s for place, s in states.items() if s.ring is not None} or states)
    state = fetch(_without_inner(state), index)
    if state.ring is None:
        raise ValueError(f"This state keeps no history. Pass history=K to {_MAKERS}.")
    manifest = _manifest(state)
    ring: Any = state.ring
    slots = np.argsort(ring.steps)[np.count_nonzero(ring.steps == 0) :]
    count = len(manifest.paths)
    return History(
        steps=ring.steps[slots].astype(np.int64),
        paths=manifest.paths,
        norms=ring.norms[slots, :count],
        verdicts=ring.verdicts[slots, :count],
        global_norm=ring.global_norm[slots],
        skipped=ring.skipped[slots],
        bounds=ring.upper_bounds[slots, :count],
        stacked=manifest.stacked,
    )


def _without_inner(state: NormState) -> NormState:
    return state._replace(inner_state=None) if isinstance(state, GuardState) else state


def _manifest(state: NormState) -> Manifest:
    manifest = read_manifest(state.manifest)
    width = len(state.leaf_norms)
    if state.steps_seen and max(len(manifest.paths), 1) != width:
        raise ValueError(
            f"The state names {len(manifest.paths)} leaves but holds {width} norms. "
            "Restore all of its fields from one checkpoint."
        )
    return manifest


def _report(found: NormState, index: Index) -> Report:
    state: Any = fetch(_without_inner(found)._replace(ring=None), index)
    manifest = _manifest(state)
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
        global_norm=float(state.global_norm),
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
        _lower_bounds=by_path(lower, state.vanishing_mask),
        _actions=by_path(done.actions),
        _idle_streaks=by_path(done.idle_streaks),
        _last_blamed=by_path(done.last_blamed),
        _globally_clipped=bool(done.globally_clipped),
        _stacked=manifest.stacked,
        _ord=manifest.ord,
    )
