"""Updates that follow the gradient instead of opposing it."""

import re
from collections.abc import Iterator

import numpy as np

from optax_gradguard._diagnosis.case import Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._diagnosis.trends import median
from optax_gradguard._text.escaping import printable
from optax_gradguard._text.numbers import number

EXPLAINS = (
    "diverged",
    "rate_too_high",
    "spike",
    "nonfinite",
    "stuck",
    "no_gradient",
    "rolled_back",
)

# Momentum can turn single updates uphill, but on average it still opposes the gradient.
_UPHILL = 0.2
# Weight decay alone makes steps of about this size, in no particular direction.
_LEAST_RATIO = 1e-5
_LEAST_STRETCHES = 2
# An update that `optax.masked` passed through is the gradient itself.
_SAME_DIRECTION = 0.999
_SIGN = "Check the sign: a chain must end in optax.scale_by_learning_rate, which negates."
_SCHEDULE = "The rate has turned negative, so hold the schedule at 0 past its end."
_RATE = re.compile(r"(^|[/_])(lr|rate)$", re.IGNORECASE)


def find(case: Case) -> Iterator[Finding]:
    found = [*_by_direction(case)] if case.has_updates and len(case.indices) else []
    yield from found or _by_logged_rate(case)


def unchecked(case: Case) -> str:
    if case.has_updates:
        return ""
    return (
        "The updates: whether they are too large, point uphill or get lost. Wrap the optimizer in "
        "gg.stabilize, with dry_run=True to change nothing."
    )


def _by_direction(case: Case) -> Iterator[Finding]:
    cosines = case.history.signals["update/uphill"]
    levels = case.levels(cosines)[0][:, case.live_columns]
    # Once a run has blown up its updates say little, so the first stretches that climb count.
    ratios = case.levels(case.history.signals["update/asked"])[0][:, case.live_columns]
    climbs = (levels > _UPHILL) & (ratios > _LEAST_RATIO)
    if len(levels) >= _LEAST_STRETCHES:
        climbs[:-1] &= climbs[1:] | np.isnan(levels[1:])
        climbs[-1] &= climbs[-2]
    else:
        # With so few steps, most leaves must agree, or the update must be the gradient itself.
        climbs &= (levels > _SAME_DIRECTION) | (median(levels.T)[:, None] > 2 * _UPHILL)
    if not climbs.any():
        return
    start = climbs.argmax(axis=0)
    later = np.arange(len(levels))[:, None] >= start
    known = np.count_nonzero(later & ~np.isnan(levels), axis=0)
    lasting = np.count_nonzero(later & (levels > 0), axis=0) >= 0.9 * known
    if not (chosen := np.flatnonzero(climbs.any(axis=0) & lasting)).size:
        return
    first, columns = int(start[chosen].min()), case.live_columns[chosen]
    cosine = float(np.nanmedian(levels[first:, chosen]))
    step = _turning_step(case, cosines[:, columns], first)
    if cosine > _SAME_DIRECTION and len(columns) < len(case.live_columns):
        advice = (
            "optax.masked passes the leaves that it leaves out on as raw gradients. To freeze "
            "them, use optax.selective_transform."
        )
    elif step > 2 and first == 0:
        advice = f"{_SIGN} If the run went well at first: {_SCHEDULE.lower()}"
    elif first == 0:
        advice = _SIGN
    else:
        advice = _SCHEDULE
    message = f"In {case.names(columns)}, the cosine of update and gradient is {cosine:+.2f}."
    yield case.finding(
        "uphill",
        "Updates go uphill",
        step,
        columns,
        message,
        advice,
        is_failing=True,
        evidence="loss",
    )


def _turning_step(case: Case, cosines: np.ndarray, stretch: int) -> int:
    """The step near a stretch that best parts the updates that descend from those that climb."""
    indices = np.concatenate(case.stretches[max(stretch - 1, 0) : stretch + 1])
    votes = np.sign(np.nan_to_num(cosines[indices])).sum(axis=1)
    before = np.concatenate([[0], np.cumsum(votes)[:-1]])
    return case.step_at(indices[before.argmin()])


def _by_logged_rate(case: Case) -> Iterator[Finding]:
    for name, rates in case.history.scalars.items():
        if _RATE.search(name) and (is_negative := np.asarray(rates) < 0).any():
            yield case.finding(
                "uphill",
                "Negative learning rate",
                case.step_at(is_negative.argmax()),
                [],
                f"{printable(name)} went down to {number(np.nanmin(rates))}.",
                _SCHEDULE,
                is_failing=True,
                evidence="loss",
            )
