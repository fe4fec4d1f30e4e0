"""The functions that read one state out of an optimizer's state."""

import dataclasses
from typing import Any

from optax_gradguard._core.state import GuardState, TrackState
from optax_gradguard._run.find.finder import Found, find_states, main_state, only_one
from optax_gradguard._run.model.history import History
from optax_gradguard._run.model.sources import GuardStatus, Index
from optax_gradguard._run.read.readings import read_member
from optax_gradguard._run.views.report import Report, report_of

_MAKERS = "`track_grad_norms`, `guard_anomalous_norms` or `stabilize`"


def _norm_states(opt_state: Any) -> list[Found]:
    return [found for found in find_states(opt_state) if found.takes_norms]


def find_state(opt_state: Any) -> TrackState | GuardState:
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
    return only_one(_norm_states(opt_state), _MAKERS).state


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
    return _report(only_one(_norm_states(opt_state), _MAKERS), index)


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
    return {found.place: _report(found, index, found.place) for found in states}


def read_history(opt_state: Any, *, index: Index = None) -> History:
    """Reads the steps kept by `history=K`, oldest first. See `History` for an example.

    Of several states it reads the one that has a ring, which need not be the one that
    `read_report` reads. The history's `source` and `signal` then say which it is.

    Args:
        opt_state: Anything that `find_state` searches.
        index: The member to read, if the state has batch axes and its members differ.
    """
    states = _norm_states(opt_state)
    found = only_one([found for found in states if found.state.ring is not None] or states, _MAKERS)
    if found.state.ring is None:
        raise ValueError(f"This state keeps no history. Pass history=K to {_MAKERS}.")
    history, _ = read_member(found, index, with_ring=True)
    is_main = found is main_state(states)
    return history if is_main else dataclasses.replace(history, source=found.place)


def _report(found: Found, index: Index, source: str | None = None) -> Report:
    history, status = read_member(found, index)
    assert isinstance(status, GuardStatus)
    return report_of(dataclasses.replace(history, source=source), status)
