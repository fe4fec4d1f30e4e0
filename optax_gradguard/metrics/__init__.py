"""What a training loop reports: histograms, running means, throughput and progress."""

from optax_gradguard.metrics._progress import (
    BaseProgressBar,
    JSONProgressBar,
    MetricsColumn,
    NullProgressBar,
    RichProgressBar,
    TqdmProgressBar,
    create_progress_bar,
)

__all__ = [
    "BaseProgressBar",
    "JSONProgressBar",
    "MetricsColumn",
    "NullProgressBar",
    "RichProgressBar",
    "TqdmProgressBar",
    "create_progress_bar",
]
