"""From the state of `track_grad_stats`, or gradients at hand, to plain Python values."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._core.rows import Rows
from optax_gradguard._measure.binning import Binned
from optax_gradguard._measure.histograms import MetricsHistogram, unpack
from optax_gradguard._measure.statistics import row_statistics
from optax_gradguard._run.find.finder import Found, find_states, only_one
from optax_gradguard._run.model.sources import Index, StatsStatus
from optax_gradguard._run.read.adapters import bins_of, statistics_of
from optax_gradguard._run.read.readings import Reading, read_member

HIGH_VANISHING = 0.99
"""A leaf is singled out when more than this fraction of its elements vanish. Healthy ReLU layers
and embeddings have many zeros, so a much lower share would single those out."""

COLUMNS = {
    "mean_abs": "mean_abs_grad",
    "max_abs": "max_abs_grad",
    "vanishing_frac": "vanishing_frac",
}
"""What a `History` calls each statistic, and what `GradStats` does."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradStats(Mapping[str, dict[str, Any]]):
    """The element statistics of one step, as a mapping from path. Made by `read_stats`.

    Each value is a dict of `"mean_abs_grad"`, `"max_abs_grad"` and `"vanishing_frac"`, and of a
    `MetricsHistogram` under `"histogram"` if those are kept. The mean and the maximum are NaN or
    Inf for a leaf that holds one, and all three numbers are 0 for an empty leaf.

    Attributes:
        step: The update at which they were taken, counted from 1. At 0 the mapping is empty.
        steps_seen: The updates so far, which with `every` may be more.
        threshold: The threshold with which they were taken.
        stacked: The paths that are layers of a stacked leaf.
    """

    step: int
    steps_seen: int
    threshold: float
    stacked: frozenset[str]
    _leaves: dict[str, dict[str, Any]]

    def __getitem__(self, path: str) -> dict[str, Any]:
        return self._leaves[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __repr__(self) -> str:
        return (
            f"<GradStats: step {self.step}, {len(self)} {'leaf' if len(self) == 1 else 'leaves'}>"
        )

    def select(self, pattern: Pattern) -> "GradStats":
        """Keeps the leaves that match."""
        kept = {path: self[path] for path in filter(matcher(pattern, self.stacked), self)}
        return dataclasses.replace(self, stacked=self.stacked.intersection(kept), _leaves=kept)


def read_stats(opt_state: Any, *, index: Index = None) -> GradStats:
    """Reads the latest statistics of `track_grad_stats`, in one small transfer from the device.

    Args:
        opt_state: Anything that `find_state` searches.
        index: The member to read, if the state has batch axes and its members differ.

    Returns:
        A mapping from path to that leaf's statistics. Its `step` says when they were taken.

    Examples:
        >>> tx = gg.track_grad_stats(every=2)
        >>> opt_state = tx.init({"w": jnp.zeros(())})
        >>> for value in [1.0, 2.0, 3.0, 4.0]:
        ...     _, opt_state = tx.update({"w": jnp.array(value)}, opt_state)
        >>> stats = gg.read_stats(opt_state)
        >>> stats.step, stats["['w']"]["max_abs_grad"]
        (3, 3.0)
    """
    history, status = read_member(only_one(stats_states(opt_state), "`track_grad_stats`"), index)
    assert isinstance(status, StatsStatus)
    statistics = {name: getattr(history, name).ravel() for name in COLUMNS}
    leaves, step = (
        _by_path(history.paths, statistics, status.bins),
        int(history.steps.max(initial=0)),
    )
    return GradStats(step, status.steps_seen, status.threshold, history.stacked, leaves)


def stats_states(tree: Any) -> list[Found]:
    """Finds the states of `track_grad_stats`."""
    return [found for found in find_states(tree) if found.kind == "stats"]


def histograms_in(reading: Reading) -> dict[str, MetricsHistogram]:
    """By path, the histograms that a state keeps."""
    bins = reading.status.bins if isinstance(reading.status, StatsStatus) else ()
    return dict(zip(reading.history.paths, map(unpack, bins), strict=False))


def measure_stats(rows: Rows, threshold: float) -> GradStats:
    """Measures gradients at hand, with the routine of `track_grad_stats`. They have no step."""
    limit = jnp.asarray(threshold, rows.dtype)
    found = row_statistics(rows.values, limit, layers=rows.layers, bins=0, dtype=rows.dtype)
    leaves = _by_path(rows.paths, statistics_of(jax.device_get(found)), ())
    return GradStats(0, 0, float(threshold), frozenset(rows.stacked), leaves)


def measure_histograms(leaves: Sequence[Any], bins: int) -> list[MetricsHistogram]:
    """A histogram of each array at hand, on the host.

    They leave the device packed: XLA takes a minute to compile thousands of small results.
    """
    if not leaves:
        return []
    # The arrays are concrete, but the caller may be inside `jit`.
    with jax.ensure_compile_time_eval():
        dtype = Rows(list(leaves)).dtype
        layers = (None,) * len(leaves)
        found = row_statistics(leaves, np.zeros((), dtype), layers=layers, bins=bins, dtype=dtype)
    return list(map(unpack, bins_of(jax.device_get(found))))


def _by_path(
    paths: Sequence[str], statistics: Mapping[str, np.ndarray], bins: Sequence[Binned]
) -> dict[str, dict[str, Any]]:
    columns = {key: statistics[name].tolist() for name, key in COLUMNS.items()}
    if bins:
        columns["histogram"] = list(map(unpack, bins))
    return {path: {name: x[i] for name, x in columns.items()} for i, path in enumerate(paths)}
