"""The loss or the norms rose and stayed up, quickly or slowly."""

import math
from collections.abc import Iterator

import numpy as np

from optax_gradguard._diagnosis.case import Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._diagnosis.trends import Trend, median
from optax_gradguard._run.model.history import nonfinite_losses
from optax_gradguard._text.numbers import number

EXPLAINS = ("spike", "nonfinite", "stuck", "no_gradient", "lost_updates", "rolled_back")

# A run that has learned has diverged when it gives this share of its gain back.
_GIVEN_BACK = 0.33
_DEVIATIONS = 4.0
# A gain counts as learning if it is this share of the first loss, or far beyond the noise.
_LARGE_GAIN = 0.4
# A loss that never fell must rise by this many times its own size. One player's loss in a game,
# such as a GAN, moves that much by itself.
_BLOWN_UP = 1.5
_BLOWN_UP_IN_A_GAME = 10.0
_NORM_GROWTH = 30.0
_OVER_THE_START = 10.0


def find(case: Case) -> Iterator[Finding]:
    loss, norm = case.loss, case.log_norm
    began = [_loss_rose(case, loss) if loss else None, _norm_rose(case, norm) if norm else None]
    if not (steps := [step for step in began if step is not None]):
        yield from _as_watched(case)
        return
    facts = []
    if loss is not None:
        low = min(loss.levels.min(), loss.start)
        facts.append(f"the loss went from {number(low)} to {number(loss.end)}")
    if norm is not None and (growth := norm.end - min(norm.levels.min(), norm.start)) > math.log(2):
        facts.append(f"the {case.noun} grew {number(math.exp(min(growth, 700)))}-fold")
    columns = _leaders(case) if norm is not None else []
    message = f"Since then, {' and '.join(facts)}."
    message += f" It grew first in {case.names(columns[:3])}." if len(columns) else ""
    yield case.finding(
        "diverged",
        "The run diverged",
        min(steps),
        columns,
        message,
        _advice(case, min(steps)),
        is_failing=True,
        evidence="loss" if began[0] is not None else "norms",
    )


def unchecked(case: Case) -> str:
    if case.history.losses is not None:
        return ""
    return "The loss. Pass value=loss to the update of gg.stabilize, or loss=loss to a writer."


def _loss_rose(case: Case, loss: Trend) -> int | None:
    """The step from which the loss rose, if it did so for good."""
    best, noise, start = float(loss.levels.min()), loss.noise, max(loss.start, loss.levels[0])
    gain, rise = start - best, loss.end - best
    least_gain = max(_DEVIATIONS * noise, min(_LARGE_GAIN * abs(start), 5 * _DEVIATIONS * noise))
    blown_up = _BLOWN_UP_IN_A_GAME if case.has_rivals else _BLOWN_UP
    if (
        gain > least_gain
        and rise > max(_GIVEN_BACK * gain, _DEVIATIONS * noise)
        and not case.has_rivals
    ):
        return loss.rise_began(noise / 2)
    first = min(loss.start, loss.first)
    if best - first > max(2 * blown_up * abs(first), noise):
        # It blew up within the first stretch.
        return int(loss.steps[0])
    if rise > max(blown_up * abs(best), 3 * _DEVIATIONS * noise) and loss.end > loss.start + noise:
        return loss.rise_began(noise / 2)
    return None


def _norm_rose(case: Case, norm: Trend) -> int | None:
    """The same for the global norm. While the loss falls, its growth is part of learning."""
    low = min(norm.levels.min(), norm.start)
    if case.has_learned or norm.end - norm.start < math.log(_OVER_THE_START):
        return None
    if norm.end - low < math.log(_NORM_GROWTH):
        return None
    # Norms wander in a healthy run, so the rise is traced back from where it was well under way.
    under_way, halfway = (
        norm.rise_began(share * (norm.end - norm.levels.min())) for share in (0.25, 0.5)
    )
    if norm.levels.min() - norm.start > math.log(_OVER_THE_START):
        return int(norm.steps[0])
    return max(2 * under_way - halfway, norm.rise_began(max(norm.noise, 0.1)))


def _leaders(case: Case) -> list[int]:
    """The leaves whose norms grew, by when they had grown threefold for good."""
    levels = case.norm_levels[0][:, case.live_columns]
    growth = levels / np.fmin.accumulate(levels)
    end = np.nan_to_num(median(growth[-max(len(growth) // 20, 1) :]))
    last_low = len(growth) - np.argmax(growth[::-1] < 3, axis=0)
    order = np.lexsort([-end, last_low])
    return case.live_columns[order[end[order] >= 3]].tolist()


def _advice(case: Case, step: int) -> str:
    if case.has_updates:
        if step <= case.step_at(case.stretches[min(2, len(case.stretches) - 1)][0]):
            return "Check that the updates are added to the params, as optax.apply_updates does."
        return f"Look for what changed near step {step:,}: in the data, the loss or a schedule."
    return (
        f"Resume from before step {step:,}, and lower the rate about 3-fold. gg.stabilize finds "
        "the rate, and records whether the size of the updates or their sign is at fault."
    )


def _as_watched(case: Case) -> Iterator[Finding]:
    """With too few steps for a trend, the watch of `stabilize` still knows."""
    since = case.branch.totals.status.get("diverged_since", 0) if case.branch.totals else 0
    has_seen_the_best = (
        case.loss is not None and case.history.steps[0] <= since - len(case.history) / 10
    )
    if since and not has_seen_the_best and not nonfinite_losses(case.history)[-1]:
        message = "By the watch of stabilize, the loss has been well above its best since then."
        yield case.finding(
            "diverged",
            "The run diverged",
            since,
            [],
            message,
            _advice(case, since),
            is_failing=True,
            evidence="loss",
        )
