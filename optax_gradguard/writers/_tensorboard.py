"""Writing event files for TensorBoard."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optax_gradguard._measure.histograms import MetricsHistogram
from optax_gradguard._run.model.history import History
from optax_gradguard._run.read.readings import Reading
from optax_gradguard._run.views.grad_stats import histograms_in
from optax_gradguard._run.views.logger_keys import (
    logged_additions,
    logged_values,
    scalar_names,
    scalar_prefix,
    subject_prefix,
)
from optax_gradguard._signals import Shape, declared
from optax_gradguard._storage.event_files import EventFolder, folder_address, require_tensorboard
from optax_gradguard._storage.unwritten import NewStep, indices_with_norms
from optax_gradguard.writers._writer import NewPart, SourceData, Writer


class TensorBoardWriter(Writer):
    """Writes norms, scalars and histograms for TensorBoard. Needs the `tensorboard` extra.

    The tags are the keys of `Report.to_scalars`. A keyword argument of `write` may also be a
    `MetricsHistogram`, so `write(opt_state, **compute_weight_stats(params))` works. Further
    sources, and the members of a batch, each get a folder inside `logdir`, which TensorBoard shows
    as a run. Under `jax.distributed`, only the first process writes.

    Args:
        logdir: The folder of the run. The first `write` creates it. On a resume, use the same
            one: TensorBoard then hides the steps that are written again. A string may also be an
            address that tensorboardX can write to, such as `"gs://bucket/run"`.
        prefix: What the tags of the norms start with. Keyword arguments keep their own names.

    Examples:
        >>> import os
        >>> tx, grads = gg.track_grad_norms(), {"w": jnp.ones(4)}
        >>> _, opt_state = tx.update(grads, tx.init(grads))
        >>> weights = gg.metrics.MetricsHistogram.from_array(jnp.arange(4.0))
        >>> with gg.writers.TensorBoardWriter("runs/first") as writer:
        ...     writer.write(opt_state, loss=0.5, weights=weights)
        >>> os.listdir("runs/first")
        ['events.out.tfevents...']
    """

    def __init__(self, logdir: str | os.PathLike[str], *, prefix: str = "grad") -> None:
        super().__init__()
        self.logdir = folder_address(logdir)
        self._prefix = scalar_prefix(prefix)
        require_tensorboard()
        self._folders: dict[int, EventFolder] = {}

    def _split(self, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        histograms = {k: x for k, x in values.items() if isinstance(x, MetricsHistogram)}
        for name, histogram in histograms.items():
            if np.ndim(histogram.bin_counts) != 1:
                raise ValueError(f"`{name}` is a batch of histograms. Write them one by one.")
        # Fetched before the lock is taken: they may wait for a step whose stream needs it.
        return {k: x for k, x in values.items() if k not in histograms}, jax.device_get(histograms)

    def _histograms_in(self, reading: Reading) -> dict[str, Any]:
        kept, start = histograms_in(reading), subject_prefix(self._prefix, reading.history.signal)
        names = scalar_names(tuple(kept))
        return {f"{start}histogram/{names[path]}": x for path, x in kept.items()}

    def _write(self, parts: Sequence[NewPart]) -> None:
        is_alone = len({part.number for part in parts}) == 1
        for number, source, news in parts:
            history, entries = source.history, news.entries
            if number not in self._folders:
                self._folders[number] = EventFolder(self._folder_for(source, is_alone))
            folder, start = self._folders[number], subject_prefix(self._prefix, history.signal)
            if news.replaces_from is not None:
                folder.hide_from(news.replaces_from)
            elif not folder.is_started and any(entry.has_norms for entry in entries):
                entries = _resume(folder, history, entries, f"{start}global_norm")
            for entry in entries:
                values = (
                    logged_values(history, entry.index, self._prefix) if entry.has_norms else {}
                )
                values |= logged_additions(
                    history, entry.index, self._prefix, entry.rows, entry.scalars
                )
                folder.add(entry.step, [{"tag": k, "simple_value": x} for k, x in values.items()])
            # A state's own histograms stay the same until it measures again.
            if source.histograms and (entries or indices_with_norms(history)):
                tagged = [{"tag": k, "histo": _histogram(x)} for k, x in source.histograms.items()]
                folder.add(int(history.steps[-1]), tagged)

    def _folder_for(self, source: SourceData, is_alone: bool) -> str:
        name, member, _, is_main = source.identity
        taken = {folder.path for folder in self._folders.values()}
        if not member and (is_main or is_alone) and self.logdir not in taken:
            return self.logdir
        parts = list(scalar_names((name,)).values()) if name else []
        parts += [f"member_{'_'.join(map(str, member))}"] if member else []
        path = os.path.join(self.logdir, *parts or ["main"])
        return f"{path}_{len(taken)}" if path in taken else path

    def _close(self) -> None:
        with contextlib.ExitStack() as closing:
            for folder in self._folders.values():
                closing.callback(folder.close)


def _resume(
    folder: EventFolder, history: History, entries: list[NewStep], tag: str
) -> list[NewStep]:
    """Hides what an earlier process wrote of the steps that were done again, and no more.

    A ring reaches back before the checkpoint. The folder has those steps already, with their
    losses, so they are left out of the entries that are returned.
    """
    stored = folder.stored(tag, entries[0].step, entries[-1].step)
    hidden = entries[-1].step + 1
    for entry in entries:
        with np.errstate(over="ignore"):
            norm = np.float32(history.global_norm[entry.index])
        is_new = entry.scalars.keys() - {signal.name for signal in declared(Shape.NUMBER)}
        if is_new or not np.array_equal(stored.get(entry.step, norm), norm, equal_nan=True):
            hidden = entry.step
            break
    folder.hide_from(hidden)
    last_kept = max((step for step in stored if step < hidden), default=-1)
    return [entry for entry in entries if entry.step > last_kept]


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
