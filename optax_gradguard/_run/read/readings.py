"""All that a tree of states knows: a history for each state in it, and for each member."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_gradguard._core.manifest import read_manifest
from optax_gradguard._run.branching.gaps import whole_branch
from optax_gradguard._run.find.fetching import fetch, member_of, members_agree
from optax_gradguard._run.find.finder import Found, main_state
from optax_gradguard._run.model.history import History
from optax_gradguard._run.model.sources import Run, Source
from optax_gradguard._run.read.adapters import history_of, with_streamed_losses
from optax_gradguard._run.views.grad_stats import GradStats, stats_history, stats_of
from optax_gradguard._run.views.readers import report_of
from optax_gradguard._run.views.report import Report

_KINDS_IN_ORDER = ("guard", "track", "model_state", "stats")


class Reading(NamedTuple):
    """One member of one state, on the host."""

    history: History
    """Its `source` is the name of the state."""
    found: Found
    arrays: Mapping[str, Any]
    member: tuple[int, ...]
    batch: tuple[int, ...]
    is_main: bool
    """Whether it is of the state that `read_report` reads, or of the statistics beside that."""

    def report(self) -> Report | None:
        return None if self.found.kind == "stats" else report_of(self.found, self.arrays)

    def stats(self) -> GradStats | None:
        return stats_of(self.arrays["stats"]) if self.found.kind == "stats" else None


def read_sources(
    states: Sequence[Found], others: Any = None, *, merge_replicas: bool = False
) -> tuple[list[Reading], Any]:
    """Fetches the states in one transfer, and reads them in the order of `main_first`.

    Args:
        states: What `find_states` gave.
        others: More arrays to fetch with them, which are returned too.
        merge_replicas: Whether a batch whose members all agree counts as one state.
    """
    states = main_first(states)
    fetched, others = fetch(([found.arrays() for found in states], others))
    if merge_replicas:
        for i, (found, arrays) in enumerate(zip(states, fetched, strict=True)):
            if members_agree(arrays, batch := _batch(found, arrays)):
                fetched[i] = member_of(arrays, (0,) * len(batch))
    return readings_of(states, fetched), others


def run_of(states: Sequence[Found], spell: Callable[[Any], str] = jax.tree_util.keystr) -> Run:
    """The run that some states tell of. `spell` names a state, given its keys."""
    readings, _ = read_sources(states, merge_replicas=True)
    sources = [
        Source(
            name=spell(x.found.keys),
            member=x.member,
            branches=(whole_branch(x.history),),
            newest=int(x.history.steps[-1]) if len(x.history) else 0,
            latest=x.report(),
        )
        for x in readings
        if x.found.kind != "stats" or x.found is readings[0].found
    ]
    notes = []
    if getattr(readings[0].found.state, "ring", ()) is None:
        notes.append("The state keeps its last step and counts only. For more, set history=K.")
    return Run(tuple(sources), tuple(notes))


def readings_of(states: Sequence[Found], fetched: Sequence[Mapping[str, Any]]) -> list[Reading]:
    """Reads states whose `arrays()` are on the host."""
    names = _names(states, fetched)
    main = main_state([found for found in states if found.kind != "stats"] or states)
    main_names = [name for found, name in zip(states, names, strict=True) if found is main]
    readings, streams = [], set()
    for found, arrays, name in zip(states, fetched, names, strict=True):
        batch, stream = _batch(found, arrays), found.keys[: found.stream_depth]
        has_losses = "stream" in arrays and stream not in streams
        streams |= {stream} if has_losses else set()
        for member in np.ndindex(batch):
            own = member_of(arrays, member)
            history = dataclasses.replace(_history(found, own), source=name)
            if has_losses:
                history = with_streamed_losses(history, own["stream"])
            readings.append(Reading(history, found, own, member, batch, name in main_names))
    return readings


def main_first(states: Sequence[Found]) -> list[Found]:
    """Guards of gradients first, then the other states that take norms, then statistics."""
    return sorted(states, key=lambda found: _KINDS_IN_ORDER.index(found.kind))


def _batch(found: Found, arrays: Mapping[str, Any]) -> tuple[int, ...]:
    return arrays[found.kind].steps_seen.shape


def _history(found: Found, arrays: Mapping[str, Any]) -> History:
    if found.kind == "stats":
        stats = stats_of(arrays["stats"])
        history = stats_history([(stats.step, stats, None)] if stats.step else [])
        return dataclasses.replace(history, signal="update") if found.follows_optimizer else history
    history = history_of(found, arrays)
    is_whole = len(history) and history.steps[-1] == arrays[found.kind].steps_seen
    return history if is_whole else history_of(found, arrays, latest_only=True)


def _names(states: Sequence[Found], fetched: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each state's place. In a stream that is counted from the stream, as its own writes do."""
    names = [
        (read_manifest(arrays["stream"].manifest).source or "")
        + jax.tree_util.keystr(found.keys[found.stream_depth :])
        if "stream" in arrays
        else found.place
        for found, arrays in zip(states, fetched, strict=True)
    ]
    if len(set(names)) < len(names):
        names = [found.place for found in states]
    measures = [
        (read_manifest(x[found.kind].manifest).paths, _batch(found, x), found.follows_optimizer)
        for found, x in zip(states, fetched, strict=True)
    ]
    for i, found in enumerate(states):
        if found.kind != "stats":
            continue
        # Statistics belong with the nearest norms that were taken of the same leaves.
        partners = [
            j for j, x in enumerate(states) if x.kind != "stats" and measures[j] == measures[i]
        ]
        if partners:
            names[i] = names[max(partners, key=lambda j: _shared_keys(found, states[j]))]
    return names


def _shared_keys(one: Found, other: Found) -> int:
    pairs = zip(one.keys, other.keys, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
