"""A window of element statistics, with its plots as methods."""

from typing import TYPE_CHECKING

from optax_gradguard.plots import _by_layer, _heatmaps, _over_time
from optax_gradguard.plots._window import StatsWindow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class GradDiagnostics(StatsWindow):
    """Follows vanishing gradients over a window of steps, and plots them.

    It takes gradients, or an optimizer state that holds `track_grad_stats`. The state is cheaper:
    the gradients then never have to leave the jitted step.

    Args:
        window_size: How many of the latest updates to keep.
        verbose: Whether `update` prints a line.
        stacked: A pattern for gradient leaves whose first axis counts layers.

    Examples:
        >>> diagnostics = gg.GradDiagnostics()
        >>> diagnostics.update({"dead": jnp.zeros(4), "fine": jnp.ones(4)}, loss=0.25)
        step 1: loss 0.25, vanishing fraction 0.5, 1 of 2 leaves above 0.99: ['dead']
        >>> diagnostics.plot_summary_statistics().savefig("gradients.png")
    """

    def plot_diagnostics(self, step: int | None = None) -> "Figure":
        """Plots the vanishing fraction by layer. `step` is an index into the window."""
        return _by_layer.plot_diagnostics(self.history, step)

    def plot_gradient_magnitude_by_layer(self, step: int | None = None) -> "Figure":
        """Plots the mean absolute gradient by layer. `step` is an index into the window."""
        return _by_layer.plot_gradient_magnitude_by_layer(self.history, step)

    def plot_gradient_ratio_heatmap(self, steps_to_show: int = 10) -> "Figure":
        """Plots the vanishing fraction of every leaf at the latest steps."""
        return _heatmaps.plot_gradient_ratio_heatmap(self.history, steps_to_show)

    def plot_summary_statistics(self, step: int | None = None) -> "Figure":
        """Plots every leaf's mean, maximum and fraction. `step` is an index into the window."""
        return _by_layer.plot_summary_statistics(self.history, step)

    def plot_vanishing_over_time(self, layers_to_show: _over_time.Layers = None) -> "Figure":
        """Plots the vanishing fraction of some layers or paths; by default the first five."""
        return _over_time.plot_vanishing_over_time(self.history, layers_to_show)
