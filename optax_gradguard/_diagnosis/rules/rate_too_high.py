"""A rate that `stabilize` had to lower, or else steps or weights that are too large.

Without the factor, as in a dry run or a record of 0.2.0, the size of the steps has to tell.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from optax_gradguard._diagnosis.case import LEAST_STEPS, Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._diagnosis.trends import median
from optax_gradguard._run.model.history import happened
from optax_gradguard._signals import RATE_FACTOR
from optax_gradguard._text.numbers import number, roughly

EXPLAINS = ("diverged", "spike", "nonfinite", "no_gradient", "stuck", "lost_updates", "rolled_back")

# A step's size is taken over that of the weights at the start, as the median over the leaves.
_USUAL = 0.007
_SUSPECT = 0.04
"""Healthy runs reach this in their first steps, so it counts only if harm follows."""
_FAR_TOO_LARGE = 0.15
_FAR_OVER_THE_LIMIT = 7.0
# Weights that have far to go take large steps too, but each is close to the way downhill.
_STRAIGHT = -0.65
_RUNAWAY = 10.0
# A rate is tuned only to within about this factor, so a milder cut is nothing to report.
_LOWERED = 0.5
_LEARNING_RATE = re.compile(r"(^|[/_])(lr|learning_rate|peak_rate)$", re.IGNORECASE)


def find(case: Case) -> Iterator[Finding]:
    if not len(case.indices) or not case.history.paths:
        return
    if happened(case.history, "left_whole").any():
        case.notes.append(
            "The optimizer remembers where it sent the params, so stabilize left its updates "
            "whole, and cannot lower its rate."
        )
        if case.has_learned:
            return
    if RATE_FACTOR in case.history.scalars and not case.history._dry_run:
        yield from _by_factor(case)
    elif case.has_updates:
        yield from _by_steps(case) if case.is_long else _by_counts(case)
    elif case.is_long and case.history.signal == "weight":
        yield from _by_weights(case)


def _by_factor(case: Case) -> Iterator[Finding]:
    """The run ends with a lowered rate. One that was cut for a while and let go is no fault."""
    factors = np.nan_to_num(case.history.scalars[RATE_FACTOR][case.indices], nan=1)
    factor, last = float(np.median(factors[-LEAST_STEPS:])), case.step_at(case.indices[-1])
    if factor > _LOWERED or last < LEAST_STEPS:
        return
    free = np.flatnonzero(factors[: -LEAST_STEPS // 2] == 1)
    began = case.step_at(case.indices[free[-1] + 1 if free.size else 0])
    # The factor is known to a few tens of percent, so it is given with two digits at the most.
    fold = float(f"{1 / factor:.2g}")
    advice = f"Lower the rate about {fold:,.{int(fold % 1 > 0)}f}-fold"
    rates = [x for name, x in case.history.scalars.items() if _LEARNING_RATE.search(name)]
    if rates and (rate := float(np.fmax.reduce(rates[0], initial=0))) > 0:
        advice += f": train at {rate / fold:.2g}, not {rate:.2g}"
    loss = case.loss
    yield case.finding(
        "rate_too_high",
        "The rate is too high",
        began,
        [],
        f"stabilize multiplies it by {factor:.2g}.",
        f"{advice}.",
        is_failing=loss is not None and loss.end > loss.start + 2 * loss.noise,
        evidence="loss",
    )


def _by_counts(case: Case) -> Iterator[Finding]:
    """With no ring: the latest step is far over the limit, and most steps were over it too."""
    signals, columns, steps = (
        case.history.signals,
        case.live_columns,
        case.step_at(case.indices[-1]),
    )
    asked, limit = (signals[f"update/{x}"][case.indices[-1], columns] for x in ("asked", "limit"))
    size, over = float(median(asked)), float(median(asked / limit))
    share = float(median(case.branch.counts("update/limited")[columns] / steps))
    if steps >= LEAST_STEPS and size > _SUSPECT and over > _FAR_OVER_THE_LIMIT and share > 0.5:
        yield case.finding(
            "rate_too_high",
            "The rate is too high",
            (1, steps),
            columns[np.argsort(-asked)[:10]],
            f"The latest step was {number(size)} of the weights' size, where {_USUAL} is usual. A "
            f"typical leaf was over the limit at {share:.0%} of all steps.",
            f"Lower the rate about {roughly(size / _USUAL)}-fold.",
            is_failing=not case.is_limited,
            evidence="update/ratio",
        )


def _by_steps(case: Case) -> Iterator[Finding]:
    signals = case.history.signals
    weights = case.levels(signals["weight/norm"])[0]
    start = signals["weight/norm"][case.indices[0]]
    columns = case.sized_columns
    if not columns.size:
        return
    growth = (weights / start)[:, columns]
    asked = case.levels(signals["update/asked"])[0][:, columns]
    by_leaf = asked if case.is_limited else asked * np.fmax(growth, 1)
    # The limit allows for weights that start small, and for those that have far to go.
    over = median((asked / case.levels(signals["update/limit"])[0][:, columns]).T)
    sizes, cosines = (
        median(x.T) for x in (by_leaf, case.levels(signals["update/uphill"])[0][:, columns])
    )
    is_large = (sizes > _SUSPECT) & ~(cosines > 0.2)
    if case.is_limited:
        is_large &= over > _FAR_OVER_THE_LIMIT
        if 4 * is_large.sum() < len(sizes):
            return
    if not is_large.any():
        return
    first = int(is_large.argmax())
    is_far = (sizes > _FAR_TOO_LARGE) & ~(over < _FAR_OVER_THE_LIMIT) & (cosines > _STRAIGHT)
    # Weights that start small take large steps too, and the factor of a dry run allows for them.
    is_far &= RATE_FACTOR not in case.history.scalars or bool(
        (case.history.scalars[RATE_FACTOR] <= _LOWERED).any()
    )
    is_harmed = _is_harmed(case, first, int(np.flatnonzero(is_large)[-1]))
    if not (case.is_limited or is_harmed or is_far.any()) or _gradient_grew_first(case, first):
        return
    size = float(np.quantile(sizes[is_large], 0.9))
    calm = np.flatnonzero(sizes[:first] < _SUSPECT / 2)
    began = int(calm[-1]) + 1 if calm.size else 0
    order = np.argsort(-np.nan_to_num(np.fmax.reduce(by_leaf if case.is_limited else growth)))
    worst = case.names(columns[order[:1]])
    message = f"A step was {number(size)} of the weights' size, where {_USUAL} is usual. "
    if case.is_limited:
        message += (
            f"The limit cut a typical one {number(float(np.nanmedian(over[is_large])))}-fold."
        )
    else:
        message += f"{worst} grew {number(float(np.fmax.reduce(growth[:, order[0]])))}-fold."
    advice = f"Lower the rate about {roughly(size / _USUAL)}-fold."
    if size > 5 * median(sizes[: len(sizes) // 5 + 1]) and sizes[0] < size / 5:
        advice += " The steps began small, so check that the schedule does not rise."
    yield case.finding(
        "rate_too_high",
        "The rate is too high",
        case.step_at(case.stretches[began][0]),
        columns[order[:10]],
        message,
        advice,
        is_failing=not case.is_limited or (is_harmed and not case.has_learned),
        evidence="update/ratio",
    )


def _is_harmed(case: Case, stretch: int, last: int) -> bool:
    """Whether the gradients died, or the loss overshot from one stretch to soon after another."""
    levels = case.norm_levels[0]
    was_alive = np.flatnonzero(case.history.norms[case.indices[0]] > 0)
    has_died = ~(case.history.norms[case.tail][:, was_alive] > 0).any(axis=0)
    if 2 * has_died.sum() > len(was_alive) and not np.isnan(levels[0]).all():
        return True
    if (loss := case.loss) is None:
        return False
    is_later = loss.steps >= case.step_at(case.stretches[stretch][0])
    before = min(loss.start, loss.first) if is_later.all() else loss.levels[~is_later].min()
    margin = max(4 * loss.noise, 0.5 * abs(before)) if not is_later.all() else abs(before)
    is_fair = not is_later.all() or abs(before) > loss.noise / 4
    is_soon = loss.steps <= case.step_at(case.stretches[min(last + 2, len(case.stretches) - 1)][0])
    return bool(is_fair and (loss.levels[is_later & is_soon] > before + margin).any())


def _gradient_grew_first(case: Case, stretch: int) -> bool:
    """Plain SGD takes larger steps whenever the gradient grows, and then they are a symptom."""
    norm = case.log_norm
    if norm is None or stretch < 4:
        return False
    earlier = norm.levels[norm.steps < case.step_at(case.stretches[stretch - 1][0])]
    return bool(earlier.size and earlier[-1] - np.median(earlier) > math.log(5))


def _by_weights(case: Case) -> Iterator[Finding]:
    """For a tracker that is given the weights."""
    start = case.history.norms[case.indices[0]]
    columns = np.flatnonzero(start > 0)
    growth = case.norm_levels[0][:, columns] / start[columns]
    if columns.size and (typical := median(growth.T))[-1] > _RUNAWAY:
        order = np.argsort(-np.nan_to_num(growth[-1]))
        yield case.finding(
            "rate_too_high",
            "The weights run away",
            case.step_at(case.stretches[int((typical > 2).argmax())][0]),
            columns[order[:10]],
            f"A typical leaf grew {number(typical[-1])}-fold.",
            f"Unless they have far to go, lower the rate about {roughly(typical[-1])}-fold.",
            is_failing=True,
        )
