"""Choosing a progress bar."""

import sys
from collections.abc import Sequence
from typing import Literal, TextIO

import jax
import rich.console
import rich.progress

from optax_gradguard._core.checks import check_count
from optax_gradguard._extras import import_extra
from optax_gradguard._text.escaping import printable
from optax_gradguard.metrics._progress.base import BaseProgressBar, NullProgressBar
from optax_gradguard.metrics._progress.drawn import (
    MetricsColumn,
    SoleRichProgressBar,
    TqdmProgressBar,
)
from optax_gradguard.metrics._progress.json_lines import JSONProgressBar
from optax_gradguard.metrics._progress.postfix import check_names

_KINDS = ("auto", "rich", "tqdm", "json", "null")


def create_progress_bar(
    total: int | None,
    desc: str = "",
    *,
    kind: Literal["auto", "rich", "tqdm", "json", "null"] = "auto",
    metrics_to_show: Sequence[str] | None = None,
    file: TextIO | None = None,
) -> BaseProgressBar:
    """Makes the progress bar that suits where the output goes.

    Every process but the first of a distributed run gets a `NullProgressBar`, whatever `kind` is.

    Args:
        total: The number of steps, or None if unknown.
        desc: What is in progress.
        kind: `"auto"` is `"rich"` in a terminal or notebook, and `"json"` for a file or pipe.
            `"tqdm"` needs the `tqdm` extra.
        metrics_to_show: The names that a drawn bar shows, or None for all. A log gets them all.
        file: Where to write; by default, standard output.

    Examples:
        >>> with gg.metrics.create_progress_bar(2, "train", kind="json") as bar:
        ...     for loss in [0.5, 0.25]:
        ...         bar.update()
        ...         bar.set_postfix(loss=loss)
        {"desc": "train", "n": 1, "total": 2, "elapsed": ..., "loss": 0.5}
        {"desc": "train", "n": 2, "total": 2, "elapsed": ..., "loss": 0.25}
    """
    if kind not in _KINDS:
        raise ValueError(f"`kind` must be one of {', '.join(map(repr, _KINDS))}; got {kind!r}.")
    if not isinstance(desc, str):
        raise TypeError(f"`desc` must be a string; got {desc!r}.")
    total = None if total is None else check_count(total, "total", least=0)
    metrics_to_show = check_names(metrics_to_show)
    if kind == "null" or jax.process_index() != 0:
        return NullProgressBar()
    if kind == "tqdm":
        tqdm = import_extra("tqdm.auto", "tqdm").tqdm
        pbar = tqdm(total=total, desc=printable(desc), file=file or sys.stdout, dynamic_ncols=True)
        return TqdmProgressBar(pbar, metrics_to_show)
    console = rich.console.Console(file=file, force_jupyter=None if file is None else False)
    if kind == "json" or (kind == "auto" and not (console.is_interactive or console.is_jupyter)):
        return JSONProgressBar(desc, total=total, file=file)
    progress = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        MetricsColumn(metrics_to_show),
        console=console,
        # Rich reroutes prints to above the bar, which must not take them out of a file.
        redirect_stdout=sys.stdout.isatty(),
        redirect_stderr=sys.stderr.isatty(),
    )
    bar = SoleRichProgressBar(progress, progress.add_task(printable(desc), total=total))
    progress.start()
    return bar
