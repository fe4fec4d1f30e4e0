"""What a training loop reports: histograms, running means, throughput and progress."""

from optax_gradguard._measure.histograms import MetricsHistogram
from optax_gradguard.metrics._progress.base import BaseProgressBar, NullProgressBar
from optax_gradguard.metrics._progress.drawn import MetricsColumn, RichProgressBar, TqdmProgressBar
from optax_gradguard.metrics._progress.factory import create_progress_bar
from optax_gradguard.metrics._progress.json_lines import JSONProgressBar
from optax_gradguard.metrics._running import MetricsTracker
from optax_gradguard.metrics._steps import LossMetrics, StepMetrics
from optax_gradguard.metrics._weights import compute_weight_stats

__all__ = [
    "BaseProgressBar",
    "JSONProgressBar",
    "LossMetrics",
    "MetricsColumn",
    "MetricsHistogram",
    "MetricsTracker",
    "NullProgressBar",
    "RichProgressBar",
    "StepMetrics",
    "TqdmProgressBar",
    "compute_weight_stats",
    "create_progress_bar",
]
