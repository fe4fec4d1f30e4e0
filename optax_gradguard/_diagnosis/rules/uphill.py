"""Updates that follow the gradient instead of opposing it."""

import re
from collections.abc import Iterator

import numpy as np

from optax_gradguard._diagnosis.case import Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._diagnosis.trends import median, sample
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
_DEVIATIONS = 3.0
_LEAST_RISES = 8
_SMALL_STEP = 0.02
# An update that `optax.masked` passed through is the gradient itself.
_SAME_DIRECTION = 0.999
_SIGN = "Check the sign: a chain must end in optax.scale_by_learning_rate, which negates."
_SCHEDULE = "The rate has turned negative, so hold the schedule at 0 past its end."
_RATE = re.compile(r"(^|[/_])(lr|rate)$", re.IGNORECASE)


def find(case: Case) -> Iterator[Finding]:
    found = [*_by_direction(case)] if case.has_updates and len(case.indices) else []
    yield from found or [*_by_logged_rate(case)] or _by_loss(case)


def unchecked(case: Case) -> str:
    if case.has_updates:
        return ""
    return (
        "The updates: whether they are too large, point uphill or get lost. Wrap the optimizer in "
        "gg.stabilize, with dry_run=True to change nothing."
    )


def _by_direction(case: Case) -> Iterator[Finding]:
    cosines = case.history.signals["update/uphill"]
    moves = case.history.signals["update/asked"] > _LEAST_RATIO
    found = _climbing(case, cosines, moves) if case.is_long else _climbing_now(case, cosines, moves)
    if not found:
        return
    first, columns = min(found.values()), np.array(list(found))
    later = np.concatenate(case.stretches[first:])
    cosine = float(np.median(cosines[later][:, columns][moves[later][:, columns]]))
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


def _climbing(case: Case, cosines: np.ndarray, moves: np.ndarray) -> dict[int, int]:
    """By column, the stretch from which a leaf's updates climb to the end."""
    samples = [sample(stretch) for stretch in case.stretches]
    counts = np.array([(moves[x] & (cosines[x] != 0)).sum(axis=0) for x in samples])
    sums = np.array([np.where(moves[x], np.nan_to_num(cosines[x]), 0).sum(axis=0) for x in samples])
    found = {}
    for column in case.live_columns.tolist():
        own, count = sums[:, column], counts[:, column]
        # The split that leaves the most climbing after it, beyond what chance gives.
        first = int(np.argmax(np.cumsum((own - _UPHILL * count)[::-1])[::-1]))
        total, steps = own[first:].sum(), count[first:].sum()
        # The cosine of a leaf with one element is 1 or -1, so a few steps prove nothing.
        if total > max(_UPHILL * steps, _DEVIATIONS * steps**0.5):
            found[column] = first
    return found


def _climbing_now(case: Case, cosines: np.ndarray, moves: np.ndarray) -> dict[int, int]:
    """With few steps, nearly all leaves must agree, or an update must be the gradient itself."""
    history, index, columns = case.history, case.indices[-1], case.live_columns
    climbs = ((cosines[index] > _UPHILL) & moves[index])[columns]
    if climbs.sum() < max(0.9 * len(columns), 2):
        sizes = history.signals["update/asked"][index] * history.signals["weight/norm"][index]
        is_same = np.isclose(sizes, history.norms[index], rtol=1e-3, atol=0)
        climbs &= (is_same & (cosines[index] > _SAME_DIRECTION))[columns]
    return dict.fromkeys(columns[climbs].tolist(), 0)


def _turning_step(case: Case, cosines: np.ndarray, stretch: int) -> int:
    """The step near a stretch that best parts the updates that descend from those that climb."""
    indices = np.concatenate(case.stretches[max(stretch - 1, 0) : stretch + 1])
    votes = np.sign(np.nan_to_num(cosines[indices])).sum(axis=1)
    before = np.concatenate([[0], np.cumsum(votes)[:-1]])
    return case.step_at(indices[before.argmin()])


def _by_loss(case: Case) -> Iterator[Finding]:
    """Small steps downhill cannot keep raising the loss, unless they are negated later."""
    if not case.has_updates or not case.is_long or (loss := case.loss) is None:
        return
    if case.step_at(0) > 1:
        return
    if len(loss.levels) < _LEAST_RISES or (np.diff(loss.levels[:_LEAST_RISES]) <= 0).any():
        return
    asked = case.levels(case.history.signals["update/asked"])[0][:_LEAST_RISES, case.sized_columns]
    has_blown_up = loss.end - loss.start > max(3 * abs(loss.start), 10 * loss.noise)
    if has_blown_up and not case.has_rivals and median(median(asked)) < _SMALL_STEP:
        yield case.finding(
            "uphill",
            "The loss climbs",
            1,
            [],
            f"The updates are small and oppose the gradient, yet the loss rose steadily from "
            f"{number(loss.start)} to {number(loss.end)}.",
            "Check that the updates are added to the params, as optax.apply_updates does, and "
            "that the logged value is the one that is minimised.",
            is_failing=True,
            evidence="loss",
        )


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
