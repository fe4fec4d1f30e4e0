"""Making a long run small enough to draw, without losing its spikes."""

import itertools
from typing import NamedTuple

import numpy as np

from optax_gradguard._run.history import History
from optax_gradguard._run.run import VERDICTS

MOST_CELLS = 240_000
MOST_COLUMNS = 800
LINE_BUCKETS = 2_000
MOST_SPIKES = 10_000
_SPIKE_DEVIATIONS = 6


class Grid(NamedTuple):
    """Leaves by buckets of consecutive steps."""

    first_steps: np.ndarray
    last_steps: np.ndarray
    norms: np.ndarray
    """The largest finite norm, or NaN if there is none."""
    bounds: np.ndarray | None
    """The upper bound at the step of that norm."""
    verdicts: np.ndarray
    """Bit `v` is set if any step had verdict `v`."""
    fractions: np.ndarray | None
    """The largest vanishing fraction."""


def _buckets(length: int, count: int) -> list[slice]:
    edges = np.linspace(0, length, min(length, count) + 1).round().astype(int).tolist()
    return [slice(*ends) for ends in itertools.pairwise(edges)]


def thin_grid(history: History) -> Grid:
    """Gives each leaf's peak, and all of its verdicts, in each bucket of steps."""
    width = len(history.paths)
    buckets = _buckets(len(history), max(min(MOST_COLUMNS, MOST_CELLS // max(width, 1)), 16))
    shape, columns = (width, len(buckets)), np.arange(width)
    norms, bounds = np.full(shape, np.nan), np.full(shape, np.nan)
    verdicts, fractions = np.zeros(shape, np.uint8), np.full(shape, np.nan)
    for i, bucket in enumerate(buckets):
        block = history.norms[bucket]
        block = np.where(np.isfinite(block), block, -np.inf)
        rows = block.argmax(axis=0)
        norms[:, i] = block[rows, columns]
        if history.bounds is not None:
            bounds[:, i] = history.bounds[bucket][rows, columns]
        if history.vanishing_frac is not None:
            fractions[:, i] = np.fmax.reduce(history.vanishing_frac[bucket])
        for code in VERDICTS.values():
            verdicts[(history.verdicts[bucket] == code).any(axis=0), i] |= 1 << code
    return Grid(
        first_steps=history.steps[[bucket.start for bucket in buckets]],
        last_steps=history.steps[[bucket.stop - 1 for bucket in buckets]],
        norms=np.where(np.isfinite(norms), norms, np.nan),
        bounds=bounds if np.isfinite(bounds).any() else None,
        verdicts=verdicts,
        fractions=fractions if np.isfinite(fractions).any() else None,
    )


def thin_line(values: np.ndarray) -> np.ndarray:
    """The rows of a curve to draw: its ends, each bucket's extremes, and the spikes besides.

    A spike lies far from its bucket's median, by the bucket's own median deviation. So a small
    spike is kept even beside a large one.
    """
    rows = np.flatnonzero(np.isfinite(values))
    if len(rows) <= 4 * LINE_BUCKETS:
        return rows
    values = values[rows].astype(np.float64)
    kept, scores = [0, len(rows) - 1], np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for bucket in _buckets(len(rows), LINE_BUCKETS):
            kept += [bucket.start + values[bucket].argmin(), bucket.start + values[bucket].argmax()]
        # Fewer and longer buckets, so that a few spikes cannot move the median.
        for bucket in _buckets(len(rows), len(rows) // 64):
            deviations = np.abs(values[bucket] - np.median(values[bucket]))
            scores[bucket] = deviations / np.median(deviations)
    spikes = np.flatnonzero(scores > _SPIKE_DEVIATIONS)
    spikes = spikes[np.argsort(-scores[spikes], kind="stable")[:MOST_SPIKES]]
    # Without its neighbours, a spike of one step would be drawn as a slow climb.
    beside = np.clip(spikes[:LINE_BUCKETS, None] + [-1, 1], 0, len(rows) - 1)
    return rows[np.unique(np.concatenate([kept, spikes, beside.ravel()]))]


def thin_marks(marks: np.ndarray) -> np.ndarray:
    """The marked rows. Of too many to draw, the first and last in each bucket."""
    rows = np.flatnonzero(marks)
    if len(rows) <= 2 * LINE_BUCKETS:
        return rows
    changes = np.diff(rows * LINE_BUCKETS // len(marks)) != 0
    return rows[np.append(True, changes) | np.append(changes, True)]
