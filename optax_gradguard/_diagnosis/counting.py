"""Counting a run's faults, from its recorded steps and from the state's own totals."""

import math

import numpy as np

from optax_gradguard._run.history import History
from optax_gradguard._run.run import Run


def _rows_after_totals(run: Run) -> slice:
    step = run.totals.step if run.totals else -math.inf
    return slice(int(np.searchsorted(run.history.steps, step, side="right")), None)


def verdict_counts(run: Run, kind: str) -> np.ndarray:
    """How often each leaf had a verdict, in the recorded steps or by the state's own count."""
    marks = getattr(run.history, kind)
    counts = np.count_nonzero(marks, axis=0)
    if run.totals is None:
        return counts
    earlier = np.array([run.totals.counts[kind].get(path, 0) for path in run.history.paths], int)
    # A state that was made anew on a resume has counted less than the log holds.
    return np.maximum(counts, earlier + np.count_nonzero(marks[_rows_after_totals(run)], axis=0))


def first_steps(history: History, marks: np.ndarray) -> dict[int, int]:
    """The first marked step of each column that has one."""
    columns = np.flatnonzero(marks.any(axis=0)).tolist()
    return {column: int(history.steps[marks[:, column].argmax()]) for column in columns}


def first_nonfinite_steps(run: Run) -> dict[int, int]:
    first = first_steps(run.history, run.history.nonfinite)
    for column, path in enumerate(run.history.paths):
        if step := run.totals and run.totals.first_nonfinite.get(path):
            first[column] = min(step, first.get(column, step))
    return first


def nonfinite_losses(run: Run) -> np.ndarray:
    """Marks the steps whose loss was NaN or Inf."""
    history = run.history
    marks = np.isin(history.steps, run.nan_losses)
    return marks if history.losses is None else marks | np.isinf(history.losses)


def skip_count(run: Run) -> int:
    """How many steps were skipped, recorded or not."""
    skipped = run.history.skipped
    counted = run.totals.skips + int(skipped[_rows_after_totals(run)].sum()) if run.totals else 0
    return max(int(skipped.sum()), counted)
