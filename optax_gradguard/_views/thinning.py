"""Making a long run small enough to draw, without losing its spikes."""

import itertools
from typing import NamedTuple

import numpy as np

from optax_gradguard._core.state import Action
from optax_gradguard._run.model.history import UNKNOWN_ACTION, VERDICTS, History

# The cells of all heatmaps of a page, which then takes a few megabytes beside plotly.
MOST_CELLS = 240_000
# About one for each pixel across.
_MOST_COLUMNS = 800
# A curve keeps more than a heatmap, so that a zoom still shows its shape.
_LINE_BUCKETS = 2_000
# With more points than this, plotly is slow to drag.
_MOST_SPIKES = 10_000
# In median deviations. Normal noise gets this far at one step in 20,000.
_SPIKE_DEVIATIONS = 6


class Grid(NamedTuple):
    """Leaves by buckets of consecutive steps."""

    starts: np.ndarray
    """The index of each bucket's first step."""
    first_steps: np.ndarray
    last_steps: np.ndarray
    norms: np.ndarray
    """The largest finite norm, or NaN if there is none."""
    peak_steps: np.ndarray
    """The step of that norm."""
    bounds: np.ndarray | None
    """The upper bound at the step of that norm."""
    verdicts: np.ndarray
    """Bit `v` is set if any step had verdict `v`."""
    actions: np.ndarray
    """The strongest `Action` that is known to have been taken."""


def bucket_starts(length: int, count: int) -> np.ndarray:
    """Where each of up to `count` buckets starts. Their lengths differ by one at most."""
    return np.linspace(0, length, min(length, count) + 1).round().astype(int)[:-1]


def pool(values: np.ndarray, starts: np.ndarray, keep: np.ufunc = np.fmax) -> np.ndarray:
    """One value for each bucket along the first axis: the largest loses no spike and no mark."""
    return keep.reduceat(values, starts) if len(starts) else values


def _buckets(length: int, count: int) -> list[slice]:
    edges = [*bucket_starts(length, count).tolist(), length]
    return [slice(*ends) for ends in itertools.pairwise(edges)]


def thin_grid(history: History, cells: int = MOST_CELLS) -> Grid:
    """Gives each leaf's peak, and all of its verdicts, in each bucket of steps."""
    width = len(history.paths)
    buckets = _buckets(len(history), max(min(_MOST_COLUMNS, cells // max(width, 1)), 16))
    shape, columns = (width, len(buckets)), np.arange(width)
    norms, bounds = np.full(shape, np.nan), np.full(shape, np.nan)
    peak_steps = np.zeros(shape, np.int64)
    for i, bucket in enumerate(buckets):
        block = history.norms[bucket]
        block = np.where(np.isfinite(block), block, -np.inf)
        indices = block.argmax(axis=0)
        norms[:, i] = block[indices, columns]
        peak_steps[:, i] = history.steps[bucket][indices]
        if history.bounds is not None:
            bounds[:, i] = history.bounds[bucket][indices, columns]
    starts = np.array([bucket.start for bucket in buckets], int)
    verdicts = np.zeros(shape, np.uint8)
    for code in VERDICTS.values():
        verdicts[pool(history.verdicts == code, starts).T] |= 1 << code
    actions = np.zeros(shape, np.uint8)
    if history.actions is not None:
        actions = pool(history.actions * (history.actions != UNKNOWN_ACTION), starts).T
    skipped = (history.verdicts != 0) & history.skipped.astype(bool)[:, None]
    actions[pool(skipped, starts).T] = Action.SKIP_STEP
    return Grid(
        starts=starts,
        peak_steps=peak_steps,
        actions=actions,
        first_steps=history.steps[starts],
        last_steps=history.steps[[bucket.stop - 1 for bucket in buckets]],
        norms=np.where(np.isfinite(norms), norms, np.nan),
        bounds=bounds if np.isfinite(bounds).any() else None,
        verdicts=verdicts,
    )


def thin_line(values: np.ndarray) -> np.ndarray:
    """The indices of a curve to draw: its ends, each bucket's extremes, and the spikes besides.

    A spike lies far from its bucket's median, by the bucket's own median deviation. So a small
    spike is kept even beside a large one.
    """
    indices = np.flatnonzero(np.isfinite(values))
    if len(indices) <= 4 * _LINE_BUCKETS:
        return indices
    values = values[indices].astype(np.float64)
    kept, scores = [0, len(indices) - 1], np.zeros(len(indices))
    with np.errstate(all="ignore"):
        for bucket in _buckets(len(indices), _LINE_BUCKETS):
            kept += [bucket.start + values[bucket].argmin(), bucket.start + values[bucket].argmax()]
        # Fewer and longer buckets, so that a few spikes cannot move the median.
        for bucket in _buckets(len(indices), len(indices) // 64):
            deviations = np.abs(values[bucket] - np.median(values[bucket]))
            scores[bucket] = deviations / np.median(deviations)
    spikes = np.flatnonzero(scores > _SPIKE_DEVIATIONS)
    spikes = spikes[np.argsort(-scores[spikes], kind="stable")[:_MOST_SPIKES]]
    # Without its neighbours, a spike of one step would be drawn as a slow climb.
    beside = np.clip(spikes[:_LINE_BUCKETS, None] + [-1, 1], 0, len(indices) - 1)
    return indices[np.unique(np.concatenate([kept, spikes, beside.ravel()]))]


def thin_marks(marks: np.ndarray) -> np.ndarray:
    """The marked indices. Of too many to draw, the first and last in each bucket."""
    indices = np.flatnonzero(marks)
    if len(indices) <= 2 * _LINE_BUCKETS:
        return indices
    changes = np.diff(indices * _LINE_BUCKETS // len(marks)) != 0
    return indices[np.append(True, changes) | np.append(changes, True)]
