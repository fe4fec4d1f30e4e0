"""The state of `track_grad_stats`. Pickled states name this module, so it must stay."""

from typing import NamedTuple

import jax


class StatsState(NamedTuple):
    """State of `track_grad_stats`. Read it with `read_stats`.

    The first axis of the arrays that are not scalars counts leaves, in flatten order.

    Attributes:
        steps_seen: Updates so far.
        measured_at: The update at which the statistics were taken, or 0 before the first.
        threshold_used: The threshold at that update.
        mean_abs: Each leaf's mean absolute value. NaN or Inf if the leaf holds one.
        max_abs: Its largest absolute value, likewise.
        vanishing_counts: How many of its elements are under the threshold.
        sizes: How many elements it has. Both are floats, as a leaf may outgrow int32.
        bin_counts: Private: its histogram's counts, and last that of the non-finite elements.
        bin_edges: Private: the edges. There is just one if no histograms are kept.
        bin_summary: Private: minimum, maximum, sum, sum of squares, mean and standard deviation.
        manifest: Private: the paths and the format version.
    """

    steps_seen: jax.Array
    measured_at: jax.Array
    threshold_used: jax.Array
    mean_abs: jax.Array
    max_abs: jax.Array
    vanishing_counts: jax.Array
    sizes: jax.Array
    bin_counts: jax.Array
    bin_edges: jax.Array
    bin_summary: jax.Array
    manifest: jax.Array
