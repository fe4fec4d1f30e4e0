"""Running means of the loss and the accuracy."""

import math
from typing import Any

from optax_gradguard._run.find.fetching import to_float


class MetricsTracker:
    """Keeps the mean loss and accuracy since the last reset, leaving out NaN and Inf.

    Each `update` counts once, however many steps lie between two of them.

    Attributes:
        start_step: The step of the last reset.
        step: The step of the latest update.
        nonfinite_losses: How many losses were left out since the last reset.
        first_nonfinite_step: The step of the first of those, or None.

    Examples:
        >>> tracker = gg.metrics.MetricsTracker()
        >>> tracker.update(4.0, 0.5, step=1)
        (4.0, 0.5)
        >>> tracker.update(float("nan"), None, step=2)
        4.0
        >>> tracker.update(2.0, 1.0, step=3), tracker.nonfinite_losses
        ((3.0, 0.75), 1)
    """

    def __init__(self) -> None:
        self.reset()

    def update(
        self, loss: Any, accuracy: Any = None, step: int | None = None
    ) -> tuple[float, float] | float:
        """Adds one step's values. Arrays are averaged first.

        Args:
            loss: The step's loss.
            accuracy: Its accuracy, or None.
            step: Its number; by default, one more than the last.

        Returns:
            `(mean_loss, mean_accuracy)`, or the mean loss alone if `accuracy` is None or not
            finite. The mean loss is NaN until there has been a finite one.
        """
        loss = to_float(loss, "loss")
        accuracy = math.nan if accuracy is None else to_float(accuracy, "accuracy")
        self.step = self.step + 1 if step is None else int(to_float(step, "step"))
        if math.isfinite(loss):
            self._loss.add(loss)
        else:
            self.nonfinite_losses += 1
            if self.first_nonfinite_step is None:
                self.first_nonfinite_step = self.step
        if not math.isfinite(accuracy):
            return self._loss.value
        self._accuracy.add(accuracy)
        return self._loss.value, self._accuracy.value

    def reset(self, step: int = 0) -> None:
        """Forgets all values, as of `step`."""
        self.start_step = self.step = int(to_float(step, "step"))
        self.nonfinite_losses = 0
        self.first_nonfinite_step: int | None = None
        self._loss, self._accuracy = _Mean(), _Mean()


class _Mean:
    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def value(self) -> float:
        return self.total / self.count if self.count else math.nan
