"""A passing jump in a norm or in the loss, whether or not a bound caught it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optax_gradguard._core.state import Action
from optax_gradguard._diagnosis.actions import action_at, action_in, said
from optax_gradguard._diagnosis.case import Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._diagnosis.trends import median
from optax_gradguard._text.numbers import count_of, number

EXPLAINS = ("lost_updates",)

# How far above a leaf's upper decile a spike is: with a verdict, and with none.
_FLAGGED_JUMP = 10.0
_UNFLAGGED_JUMP = 20.0
# A leaf whose norms vary widely needs a jump of that spread to this power.
_SPREADS = 3.0
# A leaf this far below the largest holds rounding noise, whose jumps move nothing.
_NEGLIGIBLE = 1e-4
# Adam's second moment takes thousands of steps to forget a spike of this size.
_HARMFUL_JUMP = 1000.0
_LOSS_DEVIATIONS = 30.0
_NEIGHBOURS = 3
_MOST_LISTED = 8
_FIND = "find_bad_examples(loss_fn, params, batch)"


class _Spike(NamedTuple):
    """Steps in a row that stand out, and the worst leaf at the worst of them."""

    first: int
    last: int
    index: int  # type: ignore[assignment]
    columns: list[int]
    jump: float
    """The worst norm over that leaf's median, or over its bound if it has no median."""


def find(case: Case) -> Iterator[Finding]:
    spikes = _spikes(case)
    order = sorted(range(len(spikes)), key=lambda i: (i > 0, -spikes[i].jump))
    listed = order if len(spikes) <= _MOST_LISTED else order[: _MOST_LISTED - 1]
    yield from (_finding(case, spikes[i]) for i in listed)
    if rest := [spikes[i] for i in sorted(order[len(listed) :])]:
        yield _flood(case, rest)
    yield from _unrecorded(case)
    yield from _in_loss(case, spikes)
    ordinary = np.any(case.history.exploding, axis=1)
    for spike in spikes:
        ordinary[spike.first : spike.last + 1] = False
    if ordinary.any():
        case.notes.append(
            f"A leaf was over its bound, but no spike, at {count_of(int(ordinary.sum()), 'step')}, "
            f"first at step {case.step_at(ordinary.argmax()):,}."
        )


def _surroundings(case: Case) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each stretch, with each leaf's median and upper decile on whichever side they are higher."""
    if not case.is_long:
        unknown = np.full(len(case.history.paths), np.nan)
        yield case.indices, unknown, unknown
        return
    levels = np.moveaxis(case.norm_levels, 0, 1)
    # Norms often start far above where they settle, and that is no jump.
    start = np.broadcast_to(case.history.norms[case.indices[0]], levels.shape[1:])
    for i, stretch in enumerate(case.stretches):
        before = median(levels[max(i - _NEIGHBOURS, 0) : i]) if i else start
        usual, high = np.fmax(before, median(levels[i + 1 : i + 1 + _NEIGHBOURS]))
        yield stretch, usual, high


def _spikes(case: Case) -> list[_Spike]:
    history, found = case.history, []
    for stretch, usual, high in _surroundings(case) if history.paths else ():
        norms, flagged = history.norms[stretch], history.verdicts[stretch] == 1
        spread = (high / usual) ** _SPREADS
        floor = _NEGLIGIBLE * np.fmax.reduce(usual)
        low, far = (
            np.fmax(high * np.fmax(x, spread), floor) for x in (_FLAGGED_JUMP, _UNFLAGGED_JUMP)
        )
        is_known = high > 0
        stands_out = np.isfinite(norms) & is_known & (norms > far)
        stands_out |= flagged & np.where(is_known, norms > low, ~(norms <= floor))
        for row in np.flatnonzero(stands_out.any(axis=1)).tolist():
            index, columns = int(stretch[row]), np.flatnonzero(stands_out[row])
            bounds = 1 if history.bounds is None else history.bounds[index]
            jumps = np.nan_to_num(norms[row] / np.where(is_known, usual, bounds))[columns]
            worst = columns[np.argsort(-jumps, kind="stable")].tolist()
            found.append(_Spike(index, index, index, worst, float(jumps.max())))
    spikes: list[_Spike] = []
    for spike in found:
        if spikes and case.step_at(spike.first) == case.step_at(spikes[-1].last) + 1:
            worse = spike if spike.jump > spikes[-1].jump else spikes[-1]
            spikes[-1] = worse._replace(first=spikes[-1].first, last=spike.last)
        else:
            spikes.append(spike)
    return spikes


def _finding(case: Case, spike: _Spike) -> Finding:
    history, column, step = case.history, spike.columns[0], case.step_at(spike.index)
    norm = float(history.norms[spike.index, column])
    bound = math.inf if history.bounds is None else float(history.bounds[spike.index, column])
    is_flagged = history.verdicts[spike.index, column] == 1
    message = f"{case.names([column])} had norm {number(norm)}"
    message += f" against a bound of {number(bound)}" if is_flagged and bound < math.inf else ""
    message += f", {number(spike.jump)} times its usual" if case.is_long else ""
    others = len(spike.columns) - 1
    message += f", and {others:,} more jumped with it." if others else "."
    if spike.last > spike.first:
        message += (
            f" That was at step {step:,}, and it lasted to step {case.step_at(spike.last):,}."
        )
    action = action_at(case, step, "exploding", column) if is_flagged else Action.FLAG
    if history.skipped[spike.index]:
        action = Action.SKIP_STEP
    message += f" {said(case, action)}" if is_flagged or action else " No bound caught it."
    is_harmful = action == Action.FLAG and spike.jump > _HARMFUL_JUMP and not case.has_learned
    return case.finding(
        "spike",
        f"Exploding {case.noun}",
        case.step_at(spike.first),
        spike.columns,
        message,
        _advice(case, action),
        is_failing=is_harmful,
    )


def _advice(case: Case, action: Action | None) -> str:
    if case.history.signal != "gradient":
        return "Look for outliers in that step's batch."
    advice = f"Look for outliers in that step's batch with {_FIND}."
    if action != Action.FLAG:
        return advice
    if case.history._dry_run:
        return f"{advice} Without dry_run, such a step is clipped."
    remedy = "set max_norm=gg.adaptive()" if case.is_guarded else "use gg.guard_anomalous_norms"
    has_bounds = case.history.bounds is not None and np.isfinite(case.history.bounds).any()
    return advice if case.is_guarded and has_bounds else f"{advice} To clip such steps, {remedy}."


def _flood(case: Case, spikes: list[_Spike]) -> Finding:
    steps = [case.step_at(spike.first) for spike in spikes]
    worst = np.bincount([spike.columns[0] for spike in spikes])
    columns = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
    listed = ", ".join(f"{step:,}" for step in steps[:20])
    listed += f" and on to {steps[-1]:,}" if len(steps) > 20 else ""
    intervals = np.diff(steps)
    period = int(np.median(intervals))
    is_periodic = len(steps) > 3 and not (intervals % period).any()
    advice = (
        f"They come every {period:,} steps: look for a bad example, or an epoch's short last batch."
        if is_periodic
        else "So many point to outliers in the data, or to a rate at the edge of stability."
    )
    if case.history.signal == "gradient":
        advice += f" At one of those steps, {_FIND} names any outliers."
    return case.finding(
        "spike",
        f"{len(spikes):,} more spikes",
        steps[0],
        columns,
        f"At steps {listed}, most often in {case.names(columns)}, and up to "
        f"{number(max(spike.jump for spike in spikes))} times the usual norm.",
        advice,
        is_failing=False,
    )


def _unrecorded(case: Case) -> Iterator[Finding]:
    paths = case.history.paths
    gaps = [gap for gap in case.branch.gaps if any(key[0] == "exploding" for key in gap.counts)]
    if not gaps:
        return
    counts = np.array([case.branch.unrecorded["exploding", path] for path in paths])
    columns = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    later = f" The last was by step {gaps[-1].last:,}." if len(gaps) > 1 else ""
    yield case.finding(
        "spike",
        f"Exploding {case.noun}",
        (gaps[0].first, gaps[0].last),
        columns,
        f"In {case.names(columns)}, up to {count_of(int(counts.max()), 'time')}. "
        f"{said(case, action_in(gaps[0], 'exploding', paths[columns[0]]))} The state counted "
        f"these, but their steps were not recorded.{later}",
        "To see their steps and sizes, keep a history as long as the time between two writes.",
        is_failing=False,
    )


def _in_loss(case: Case, spikes: list[_Spike]) -> Iterator[Finding]:
    """The largest jump of the loss that no norm shared."""
    loss, losses = case.loss, case.history.losses
    if loss is None or losses is None or not case.has_learned:
        return
    stretch = np.maximum(np.searchsorted(loss.steps, case.history.steps, side="right") - 1, 0)
    before, after = np.maximum(stretch - 1, 0), np.minimum(stretch + 1, len(loss.steps) - 1)
    usual = np.maximum(loss.levels[before], loss.levels[after])
    noise = np.maximum(loss.noises[before], loss.noises[after])
    excess = np.where(np.isfinite(losses) & (stretch > 0), losses - usual, 0)
    excess[excess <= np.maximum(_LOSS_DEVIATIONS * noise, 0.5 * (loss.start - loss.end))] = 0
    for spike in spikes:
        excess[max(spike.first - 1, 0) : spike.last + 2] = 0
    if excess.any():
        index, count = int(excess.argmax()), int(np.count_nonzero(excess))
        yield case.finding(
            "spike",
            "Loss spike",
            case.step_at((excess > 0).argmax()),
            [],
            f"The loss reached {number(losses[index])} at step {case.step_at(index):,}, from about "
            f"{number(usual[index])}, and came back. It stood out at {count_of(count, 'step')}.",
            "Look for wrong labels or outliers in that step's batch.",
            is_failing=False,
            evidence="loss",
        )
