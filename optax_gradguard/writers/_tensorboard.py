"""Writing event files for TensorBoard."""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optax_gradguard._extras import import_extra
from optax_gradguard._run.history import History
from optax_gradguard._run.report import Report
from optax_gradguard._run.run import VERDICTS
from optax_gradguard._run.scalars import scalar_names, scalar_prefix
from optax_gradguard.writers._writer import Entry, Writer

_FLUSH_SECONDS = 5


class TensorBoardWriter(Writer):
    """Writes norms, scalars and histograms for TensorBoard. Needs the `tensorboard` extra.

    The tags are the keys of `Report.to_scalars`. A keyword argument of `write` may also be a
    `MetricsHistogram`, so `write(report, **compute_weight_stats(params, ".*"))` works. Under
    `jax.distributed`, only the first process writes.

    Args:
        logdir: The folder of the run. The first `write` creates it. On a resume, use the same
            one: TensorBoard then hides the steps that are written again.
        prefix: What the tags of the norms start with. Keyword arguments keep their own names.

    Examples:
        >>> import os
        >>> tx, grads = gg.track_grad_norms(), {"w": jnp.ones(4)}
        >>> _, opt_state = tx.update(grads, tx.init(grads))
        >>> weights = gg.metrics.MetricsHistogram.from_array(jnp.arange(4.0))
        >>> with gg.writers.TensorBoardWriter("runs/first") as writer:
        ...     writer.write(gg.read_report(opt_state), loss=0.5, weights=weights)
        >>> os.listdir("runs/first")
        ['events.out.tfevents...']
    """

    def __init__(self, logdir: str | os.PathLike[str], *, prefix: str = "grad") -> None:
        super().__init__()
        if not isinstance(logdir, str | os.PathLike):
            raise TypeError(f"`logdir` must be a string or a path; got {logdir!r}.")
        self.logdir = os.path.expanduser(logdir) or os.curdir
        if os.path.isfile(self.logdir):
            raise NotADirectoryError(f"`logdir` must be a folder; {self.logdir!r} is a file.")
        self._prefix = scalar_prefix(prefix)
        self._library = import_extra("tensorboardX", "tensorboard")
        self._summaries = import_extra("tensorboardX.proto.summary_pb2", "tensorboard")
        self._events = import_extra("tensorboardX.proto.event_pb2", "tensorboard")
        self._file: Any = None
        self._last_step: int | None = None

    def _split(self, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        from optax_gradguard.metrics import MetricsHistogram

        histograms = {k: x for k, x in values.items() if isinstance(x, MetricsHistogram)}
        for name, histogram in histograms.items():
            if np.ndim(histogram.bin_counts) != 1:
                raise ValueError(f"`{name}` is a batch of histograms. Write them one by one.")
        return {k: x for k, x in values.items() if k not in histograms}, histograms

    def _write(
        self,
        history: History,
        entries: Iterator[Entry],
        report: Report | None,
        others: Mapping[str, Any],
    ) -> None:
        # The library names a file by the second, and overwrites one of the same name.
        self._file = self._file or self._library.FileWriter(
            self.logdir, flush_secs=_FLUSH_SECONDS, filename_suffix=f".{time.time_ns()}"
        )
        names = list(scalar_names(history.paths).values())
        for entry in entries:
            values = {}
            if entry.has_norms:
                self._hide_from(entry.step)
                values = _measured(history, entry.row, names, report)
            for statistic, row in entry.statistics.items():
                values |= _by_leaf(statistic, names, row, history.verdicts[entry.row])
            values = {self._prefix + tag: value for tag, value in values.items()} | {
                **entry.scalars
            }
            self._add(entry.step, [{"tag": k, "simple_value": x} for k, x in values.items()])
        histograms = [{"tag": k, "histo": _histogram(x)} for k, x in jax.device_get(others).items()]
        if histograms:
            self._add(int(history.steps[-1]), histograms)

    def _hide_from(self, step: int) -> None:
        """Marks a start or a restart, at which TensorBoard drops what it has from there on."""
        if self._last_step is None or step <= self._last_step:
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            self._file.add_event(self._events.Event(session_log=start), step)
        self._last_step = step

    def _add(self, step: int, values: list[dict[str, Any]]) -> None:
        # One event for a whole step: one for each tag would cost far more.
        if values:
            self._file.add_summary(self._summaries.Summary(value=values), step)

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()


def _measured(
    history: History, row: int, names: list[str], report: Report | None
) -> dict[str, Any]:
    verdicts, global_norm = history.verdicts[row], float(history.global_norm[row])
    leaves = _by_leaf("norm", names, history.norms[row], verdicts)
    if np.isnan(global_norm) and not leaves:
        return {}
    if report is not None:
        return report.to_scalars("")
    counts = {f"num_{kind}": np.count_nonzero(verdicts == code) for kind, code in VERDICTS.items()}
    return {"global_norm": global_norm, "skipped": float(history.skipped[row])} | counts | leaves


def _by_leaf(
    group: str, names: list[str], values: np.ndarray, verdicts: np.ndarray
) -> dict[str, Any]:
    """Tags for one row, without the entries that were not recorded."""
    recorded = ~np.isnan(values) | (verdicts == VERDICTS["nonfinite"])
    triples = zip(names, values.tolist(), recorded.tolist(), strict=True)
    return {f"{group}/{name}": value for name, value, is_recorded in triples if is_recorded}


def _histogram(histogram: Any) -> dict[str, Any]:
    counts, edges = histogram.numpy_histogram()
    return {
        "min": float(histogram.min),
        "max": float(histogram.max),
        "num": float(counts.sum()),
        "sum": float(histogram.sum),
        "sum_squares": float(histogram.sum_squares),
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }
