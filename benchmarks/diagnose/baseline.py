"""Fixed thresholds, with the defaults of SageMaker Debugger's built-in rules.

Its rules read whole tensors, and here they read each leaf's norm. A norm is never below the mean
absolute value, so the vanishing rule fires no more often than its own would.
"""

import numpy as np

import optax_gradguard as gg

_VANISHING = 1e-7
_LARGE_UPDATE, _SMALL_UPDATE = 10.0, 1e-8
_LOSS_STEPS, _LEAST_FALL, _MOST_RISE = 10, 0.001, 0.05


def first_alarm(history: gg.History, *, watches_loss: bool) -> str | None:
    """The code that is nearest in meaning to the rule that fires first, or None if none does."""
    ratios, losses = history.signals["update/asked"], np.asarray(history.losses)
    has_weights = history.signals["weight/norm"] > 0
    alarms = {
        "nonfinite": history.nonfinite.any(1) | ~np.isfinite(losses),
        "no_gradient": (history.norms < _VANISHING).any(1),
        "rate_too_high": ((ratios > _LARGE_UPDATE) & has_weights).any(1),
        "lost_updates": ((ratios < _SMALL_UPDATE) & has_weights).any(1),
    }
    if watches_loss:
        # Means of ten steps, which are kinder to the rule than single noisy losses.
        means = losses.reshape(-1, _LOSS_STEPS).mean(1)
        change = np.repeat([-1, *(np.diff(means) / np.abs(means[:-1]))], _LOSS_STEPS)
        alarms |= {"diverged": change > _MOST_RISE, "stuck": change > -_LEAST_FALL}
    firsts = {code: marks.argmax() for code, marks in alarms.items() if marks.any()}
    return min(firsts, key=firsts.__getitem__, default=None)
