"""One interface for progress bars: in a terminal, in a log, or nowhere."""

import abc
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TextIO

import jax
import rich.console
import rich.progress
import rich.text

from optax_gradguard._core.checks import check_count
from optax_gradguard._core.extras import import_extra
from optax_gradguard._core.patterns import printable

_KINDS = ("auto", "rich", "tqdm", "json", "null")
_LONGEST_SILENCE = 10.0


class BaseProgressBar(abc.ABC):
    """What every progress bar can do. As a context manager, it closes itself."""

    @abc.abstractmethod
    def update(self, n: int = 1) -> None:
        """Advances by `n` steps."""

    @abc.abstractmethod
    def set_postfix(self, /, **metrics: Any) -> None:
        """Shows these values in place of the previous ones. It waits for any JAX array."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Goes back to step 0, with no values shown."""

    @abc.abstractmethod
    def close(self) -> None:
        """Shows the final state and stops. Closing again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class NullProgressBar(BaseProgressBar):
    """Shows nothing, and never waits for the device.

    Example:
        >>> with gg.metrics.NullProgressBar() as bar:
        ...     bar.set_postfix(loss=0.5)
    """

    def update(self, n: int = 1) -> None:
        pass

    def set_postfix(self, /, **metrics: Any) -> None:
        pass

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class TqdmProgressBar(BaseProgressBar):
    """Drives a tqdm bar.

    Args:
        pbar: The bar. It is closed with this one.
        metrics_to_show: As for `MetricsColumn`.

    Example:
        >>> import io, tqdm
        >>> with gg.metrics.TqdmProgressBar(tqdm.tqdm(total=9, file=io.StringIO())) as bar:
        ...     bar.set_postfix(rate=1e-8)
        >>> bar.pbar.postfix
        'rate=1e-08'
    """

    def __init__(self, pbar: Any, metrics_to_show: Sequence[str] | None = None) -> None:
        self.pbar = pbar
        self.metrics_to_show = _check_names(metrics_to_show)

    def update(self, n: int = 1) -> None:
        self.pbar.update(n)

    def set_postfix(self, /, **metrics: Any) -> None:
        self.pbar.set_postfix_str(_describe(_chosen(metrics, self.metrics_to_show)))

    def reset(self) -> None:
        self.pbar.set_postfix_str("", refresh=False)
        self.pbar.reset()

    def close(self) -> None:
        self.pbar.close()


class MetricsColumn(rich.progress.ProgressColumn):
    """The column of a rich `Progress` that shows the values given to `set_postfix`.

    Args:
        metrics_to_show: The names to show, or None for all. `"loss"` also stands for
            `"train/loss"`.

    See `RichProgressBar` for an example.
    """

    def __init__(self, metrics_to_show: Sequence[str] | None = None) -> None:
        super().__init__()
        self.metrics_to_show = _check_names(metrics_to_show)

    def render(self, task: rich.progress.Task) -> rich.text.Text:
        metrics = _chosen(task.fields.get("metrics", {}), self.metrics_to_show)
        # `Text`, so that brackets in a name are not taken for markup.
        return rich.text.Text(_describe(metrics))


class RichProgressBar(BaseProgressBar):
    """Drives one task of a rich `Progress`. Closing it leaves the other tasks running.

    Args:
        progress: The display. It needs a `MetricsColumn` to show values.
        task_id: What `progress.add_task` returned.

    Example:
        >>> import rich.progress
        >>> column = gg.metrics.MetricsColumn(["loss"])
        >>> progress = rich.progress.Progress(rich.progress.BarColumn(), column)
        >>> with gg.metrics.RichProgressBar(progress, progress.add_task("train")) as bar:
        ...     bar.set_postfix(loss=0.25, accuracy=0.9)
        >>> print(column.render(progress.tasks[0]))
        loss=0.25
    """

    def __init__(self, progress: rich.progress.Progress, task_id: rich.progress.TaskID) -> None:
        self.progress = progress
        self.task_id = task_id
        self._closed = False

    def update(self, n: int = 1) -> None:
        self.progress.advance(self.task_id, n)

    def set_postfix(self, /, **metrics: Any) -> None:
        # Rich draws later, from a thread, by when a donated array would be gone.
        self.progress.update(self.task_id, metrics=_plain(metrics))

    def reset(self) -> None:
        self.progress.update(self.task_id, metrics={})
        self.progress.reset(self.task_id)

    def close(self) -> None:
        if not self._closed and self.task_id in self.progress.task_ids:
            self.progress.stop_task(self.task_id)
        self._closed = True


class _SoleRichProgressBar(RichProgressBar):
    """The only task of a display, which ends with it."""

    def close(self) -> None:
        if not self._closed:
            super().close()
            self.progress.stop()


class JSONProgressBar(BaseProgressBar):
    """Writes progress for a log, as one strict JSON object a line.

    Each `set_postfix` writes a line, with `desc`, `n`, `total`, `elapsed` and the values. A value
    with one of those four names is written as `metrics/NAME`. NaN and Inf become the strings
    `"NaN"`, `"Infinity"` and `"-Infinity"`, which `float` reads. Steps that no line has covered
    are reported after ten seconds, and by `close`.

    Args:
        desc: What is in progress.
        total: The number of steps, if known.
        file: Where to write; by default, standard output. It is left open.

    Example:
        >>> with gg.metrics.JSONProgressBar("train") as bar:
        ...     bar.update()
        ...     bar.set_postfix(rate=1e-8)
        {"desc": "train", "n": 1, "total": null, "elapsed": ..., "rate": 1e-08}
    """

    def __init__(
        self, desc: str = "", *, total: int | None = None, file: TextIO | None = None
    ) -> None:
        self.desc = desc
        self.total = total
        self.file = file
        self.reset()

    def update(self, n: int = 1) -> None:
        self.n += n
        if time.monotonic() - self._written_at >= _LONGEST_SILENCE:
            self.set_postfix()

    def set_postfix(self, /, **metrics: Any) -> None:
        self._written_n, self._written_at = self.n, time.monotonic()
        elapsed = round(self._written_at - self._started_at, 3)
        line = {"desc": self.desc, "n": self.n, "total": self.total, "elapsed": elapsed}
        for name, value in metrics.items():
            while name in line:
                name = f"metrics/{name}"
            line[name] = value
        print(json.dumps(_plain(line), allow_nan=False), file=self.file, flush=True)

    def reset(self) -> None:
        self.n = self._written_n = 0
        self._started_at = self._written_at = time.monotonic()

    def close(self) -> None:
        if self.n != self._written_n:
            self.set_postfix()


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

    Example:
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
    metrics_to_show = _check_names(metrics_to_show)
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
    bar = _SoleRichProgressBar(progress, progress.add_task(printable(desc), total=total))
    progress.start()
    return bar


def _check_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"`metrics_to_show` must be a list of names, or None; got {names!r}.")
    return tuple(names)


def _chosen(metrics: Mapping[str, Any], names: Sequence[str] | None) -> Mapping[str, Any]:
    if names is None:
        return metrics
    endings = tuple(f"/{name}" for name in names)
    return {key: value for key, value in metrics.items() if f"/{key}".endswith(endings)}


def _plain(value: Any) -> Any:
    """A value in the types that strict JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    return value if value is None or isinstance(value, int) else str(value)


def _describe(metrics: Mapping[str, Any]) -> str:
    # Significant digits, not decimals: a tiny value must not read as zero.
    pairs = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in _plain(metrics).items()
    )
    return printable(", ".join(pairs))
