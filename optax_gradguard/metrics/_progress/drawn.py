"""The bars that are drawn, by tqdm or by rich."""

from collections.abc import Sequence
from typing import Any

import rich.progress
import rich.text

from optax_gradguard._text.numbers import jsonable
from optax_gradguard.metrics._progress.base import BaseProgressBar
from optax_gradguard.metrics._progress.postfix import check_names, chosen, describe


class TqdmProgressBar(BaseProgressBar):
    """Drives a tqdm bar.

    Args:
        pbar: The bar. It is closed with this one.
        metrics_to_show: As for `MetricsColumn`.

    Examples:
        >>> import io, tqdm
        >>> with gg.metrics.TqdmProgressBar(tqdm.tqdm(total=9, file=io.StringIO())) as bar:
        ...     bar.set_postfix(rate=1e-8)
        >>> bar.pbar.postfix
        'rate=1e-08'
    """

    def __init__(self, pbar: Any, metrics_to_show: Sequence[str] | None = None) -> None:
        self.pbar = pbar
        self.metrics_to_show = check_names(metrics_to_show)

    def update(self, n: int = 1) -> None:
        self.pbar.update(n)

    def set_postfix(self, /, **metrics: Any) -> None:
        self.pbar.set_postfix_str(describe(chosen(metrics, self.metrics_to_show)))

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
        self.metrics_to_show = check_names(metrics_to_show)

    def render(self, task: rich.progress.Task) -> rich.text.Text:
        metrics = chosen(task.fields.get("metrics", {}), self.metrics_to_show)
        # `Text`, so that brackets in a name are not taken for markup.
        return rich.text.Text(describe(metrics))


class RichProgressBar(BaseProgressBar):
    """Drives one task of a rich `Progress`. Closing it leaves the other tasks running.

    Args:
        progress: The display. It needs a `MetricsColumn` to show values.
        task_id: What `progress.add_task` returned.

    Examples:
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
        self.progress.update(self.task_id, metrics=jsonable(metrics))

    def reset(self) -> None:
        self.progress.update(self.task_id, metrics={})
        self.progress.reset(self.task_id)

    def close(self) -> None:
        if not self._closed and self.task_id in self.progress.task_ids:
            self.progress.stop_task(self.task_id)
        self._closed = True


class SoleRichProgressBar(RichProgressBar):
    """The only task of a display, which ends with it."""

    def close(self) -> None:
        if not self._closed:
            super().close()
            self.progress.stop()
