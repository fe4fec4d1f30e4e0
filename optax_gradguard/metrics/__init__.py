"""What a training loop reports: histograms, running means, throughput and progress."""

from optax_gradguard._core.histograms import MetricsHistogram
from optax_gradguard.metrics._progress import (
    BaseProgressBar,
    JSONProgressBar,
    MetricsColumn,
    NullProgressBar,
    RichProgressBar,
    TqdmProgressBar,
    create_progress_bar,
)
from optax_gradguard.metrics._weights import compute_weight_stats

__all__ = [
    "BaseProgressBar",
    "JSONProgressBar",
    "MetricsColumn",
    "MetricsHistogram",
    "NullProgressBar",
    "RichProgressBar",
    "TqdmProgressBar",
    "compute_weight_stats",
    "create_progress_bar",
]
