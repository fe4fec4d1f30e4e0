"""Figures of a `History`. Drawing one needs the `plots` extra; importing this does not."""

from optax_gradguard.plots._by_layer import (
    plot_diagnostics,
    plot_gradient_magnitude_by_layer,
    plot_summary_statistics,
)
from optax_gradguard.plots._diagnostics import GradDiagnostics
from optax_gradguard.plots._heatmaps import plot_gradient_ratio_heatmap, plot_norm_heatmap
from optax_gradguard.plots._over_time import plot_norms, plot_vanishing_over_time

__all__ = [
    "GradDiagnostics",
    "plot_diagnostics",
    "plot_gradient_magnitude_by_layer",
    "plot_gradient_ratio_heatmap",
    "plot_norm_heatmap",
    "plot_norms",
    "plot_summary_statistics",
    "plot_vanishing_over_time",
]
