"""What the plots share: figures, labels, scales, and marks for what has no place on an axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard._extras import import_extra
from optax_gradguard._text.escaping import list_paths, printable

NONFINITE = "NaN or Inf"
ZERO = "exactly 0"
RED = "#e8000b"
GREY = "0.75"
# Red is kept for what is not finite, and grey for what has no name in the legend.
COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf")
MARKERS = "osD"
MOST_NAMED = len(COLOURS) * len(MARKERS)

# A longer label would take over a third of the figure's width.
_LONGEST_LABEL = 56
# A path is the user's text, in which `$x$` is no formula.
_AS_TEXT = {"parse_math": False, "usetex": False}


def matplotlib(module: str) -> Any:
    return import_extra(f"matplotlib.{module}", "plots")


def new_figure(
    title: str, size: tuple[float, float], *grid: int, **options: Any
) -> tuple[Any, Any]:
    """A figure and a flat array of its axes."""
    figure, axes = matplotlib("pyplot").subplots(
        *grid, figsize=size, layout="constrained", squeeze=False, **options
    )
    axes[0, 0].set_title(title, loc="left")
    return figure, axes.ravel()


def label(path: str) -> str:
    """A path as it is shown: on one line, and with its middle cut if it is long."""
    text = printable(path) or "(root)"
    head = _LONGEST_LABEL // 2 - 4
    return (
        text
        if len(text) <= _LONGEST_LABEL
        else f"{text[:head]}…{text[head + 1 - _LONGEST_LABEL :]}"
    )


def style(index: int) -> dict[str, Any]:
    """The look of one of the `MOST_NAMED` lines in a legend."""
    marker, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "marker": MARKERS[marker], "markersize": 3.5}


def label_leaves(axis: Any, paths: Sequence[str], most: int, **options: Any) -> None:
    """Names the leaves at positions 0, 1, 2 and so on; if they are many, evenly spaced ones."""
    ticks = range(0, len(paths), math.ceil(len(paths) / most))
    axis.set_ticks(ticks, [label(paths[i]) for i in ticks], fontsize=7, **_AS_TEXT, **options)


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True, min_n_ticks=1))


def add_legend(figure: Any) -> None:
    """One legend beside all axes, with each label once and the marks last."""
    entries = {}
    for axes in figure.axes:
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True):
            entries.setdefault(text, handle)
    if not entries:
        return
    texts = sorted(entries, key=lambda text: text in (NONFINITE, ZERO))
    handles = [entries[text] for text in texts]
    legend = figure.legend(handles, texts, loc="outside right upper", fontsize=7, frameon=False)
    for text in legend.get_texts():
        text.set(**_AS_TEXT)


def name_nonfinite(figure: Any, paths: Sequence[str], bad: np.ndarray) -> None:
    """Says under the figure which leaves its red marks stand for, the earliest first.

    Args:
        figure: The figure.
        paths: The leaves that it shows.
        bad: Where they were not finite: by leaf, or as steps by leaves.
    """
    bad = np.atleast_2d(bad)
    columns = np.flatnonzero(bad.any(0))
    columns = columns[np.argsort(bad[:, columns].argmax(0), kind="stable")]
    if columns.size:
        text = f"{NONFINITE} in {list_paths([label(paths[int(i)]) for i in columns], 2)}"
        figure.supxlabel(text, color=RED, fontsize=9, **_AS_TEXT)


def set_scale(axes: Any, values: np.ndarray, is_fraction: bool = False) -> None:
    """Fits the y axis to some values, with room for the marks above and below them."""
    axes.grid(alpha=0.25)
    if is_fraction:
        axes.set_ylim(-0.04, 1.12)
        return
    low, high = log_range(values)
    margin = max(0.09 * (math.log10(high) - math.log10(low)), 0.1)
    axes.set_ylim(low / 10**margin, high * 10**margin)
    axes.set_yscale("log")


def log_range(values: np.ndarray) -> tuple[float, float]:
    """The range of the positive finite values, widened to a decade if it is less."""
    positive = values[(values > 0) & np.isfinite(values)]
    if not positive.size:
        return 0.1, 10.0
    low, high = float(positive.min()), float(positive.max())
    stretch = math.sqrt(max(10 * low / high, 1))
    return low / stretch, high * stretch


def draw_series(axes: Any, x: Any, values: np.ndarray, bad: np.ndarray, **options: Any) -> None:
    """Draws a line. What is not finite is marked at the top, and on a log axis 0 at the bottom."""
    zero = (values == 0) & (axes.get_yscale() == "log")
    axes.plot(x, np.where(zero, np.nan, values), **{"linewidth": 1.2, **options})
    mark_nonfinite(axes, np.asarray(x)[bad])
    mark(axes, np.asarray(x)[zero], 0.025, marker="v", color=options["color"], gid=ZERO)
    if zero.any():
        axes.plot([], [], "v", color="0.3", markersize=5, label=ZERO)


def mark_nonfinite(axes: Any, x: np.ndarray) -> None:
    mark(axes, x, 0.97, marker="X", color=RED, markersize=7, label=NONFINITE)


def mark(axes: Any, x: np.ndarray, height: float, **options: Any) -> None:
    """Puts markers at a share of the axes' height."""
    if len(x):
        options = {"markersize": 5, "linestyle": "none", "zorder": 3, **options}
        axes.plot(x, np.full(len(x), height), transform=axes.get_xaxis_transform(), **options)
