"""Noisy series over many steps, as a few robust levels."""

from typing import NamedTuple

import numpy as np

# A finding is dated to a stretch, so this dates it to a hundredth of the run.
_MOST_STRETCHES = 100
# Enough for a median and an upper decile, and the rules then cost no more on a longer run.
_MOST_SAMPLES = 48
# The median of this many passes over a spike of three steps.
_SHORTEST_STRETCH = 8


def stretches_of(length: int) -> list[slice]:
    """Cuts a series into stretches that are long enough for a median to pass over a spike."""
    count = min(max(length // _SHORTEST_STRETCH, 1), _MOST_STRETCHES) if length else 0
    edges = np.linspace(0, length, count + 1).round().astype(int).tolist()
    return [slice(edges[i], edges[i + 1]) for i in range(count)]


def quantiles(values: np.ndarray, shares: tuple[float, ...]) -> np.ndarray:
    """Quantiles along the first axis, over what is not NaN. They are NaN where nothing is left."""
    if not len(values):
        return np.full((len(shares), *values.shape[1:]), np.nan)
    ordered = np.sort(values, axis=0)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    places = [np.round(share * np.asarray(last)).astype(int)[None] for share in shares]
    return np.concatenate([np.take_along_axis(ordered, place, axis=0) for place in places])


def median(values: np.ndarray) -> np.ndarray:
    return quantiles(values, (0.5,))[0]


def sample(indices: np.ndarray) -> np.ndarray:
    """At most a few dozen of some indices. They are not evenly spaced, as a run may be periodic."""
    if len(indices) <= _MOST_SAMPLES:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, _MOST_SAMPLES, replace=False))


class Trend(NamedTuple):
    """A series by stretches."""

    steps: np.ndarray
    """The first step of each stretch."""
    levels: np.ndarray
    """Its median."""
    noises: np.ndarray
    """The standard deviation of one value about that, taken from the differences of neighbours."""
    first: float
    start: float
    """The median of the first three values, since a loss may fall within the first stretch."""

    @property
    def end(self) -> float:
        return float(np.median(self.levels[-max(len(self.levels) // 20, 1) :]))

    @property
    def best(self) -> int:
        """The lowest stretch."""
        return int(self.levels.argmin())

    @property
    def noise(self) -> float:
        """The noise up to the lowest stretch, which a later divergence cannot swell."""
        return float(np.median(self.noises[self.best // 2 : self.best + 2]))

    def rise_began(self, tolerance: float) -> int:
        """The step from which the series stayed more than `tolerance` above its lowest."""
        last_low = int(np.flatnonzero(self.levels <= self.levels.min() + tolerance)[-1])
        return int(self.steps[min(last_low + 1, len(self.steps) - 1)])


def trend_of(steps: np.ndarray, values: np.ndarray) -> Trend | None:
    """The trend of the finite values, or None if they do not fill two stretches."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite].astype(np.float64)
    stretches = stretches_of(len(values))
    if len(stretches) < 2:
        return None
    # For normal noise, the median difference of two values is 0.954 standard deviations.
    noises = [np.median(np.abs(np.diff(values[part]))) / 0.954 for part in stretches]
    return Trend(
        steps=steps[[part.start for part in stretches]],
        levels=np.array([np.median(values[part]) for part in stretches]),
        noises=np.array(noises),
        first=float(values[0]),
        start=float(np.median(values[:3])),
    )
