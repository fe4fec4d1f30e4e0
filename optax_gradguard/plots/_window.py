"""A rolling window of element statistics, kept on the host."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from optax_gradguard._core.checks import check_count, check_number
from optax_gradguard._core.patterns import Pattern, alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._measure.norms import row_norms
from optax_gradguard._run.find.fetching import to_float
from optax_gradguard._run.model.history import History, history_of_statistics
from optax_gradguard._run.views.grad_stats import (
    COLUMNS,
    HIGH_VANISHING,
    GradStats,
    measure_stats,
    read_stats,
    stats_states,
)
from optax_gradguard._text.escaping import list_paths

# The same as that of `track_grad_stats`, so that gradients and states give the same fractions.
_DEFAULT_THRESHOLD = 1e-6


class _Record(NamedTuple):
    step: int
    loss: float
    stats: GradStats
    norms: np.ndarray | None
    """In the order of `stats`; None if they were not measured."""


class StatsWindow:
    """The part of `GradDiagnostics` that records."""

    def __init__(
        self, window_size: int = 100, verbose: bool = True, *, stacked: Pattern | None = None
    ) -> None:
        self.window_size = check_count(window_size, "window_size", least=1)
        self.verbose = verbose
        if stacked is not None:
            alternatives(stacked, "stacked")
        self.stacked = stacked
        self._window: collections.deque[_Record] = collections.deque(maxlen=self.window_size)

    def analyze(self, grads: Any, threshold: float = _DEFAULT_THRESHOLD) -> dict[str, Any]:
        """Measures one step's gradients, without recording them.

        Args:
            grads: A pytree of gradients, an optimizer state, or the result of `read_stats`.
            threshold: An element vanishes if its absolute value is strictly below this number.
                An optimizer state brings its own.

        Returns:
            Under `"per_layer"`, each path's `"mean_abs_grad"`, `"max_abs_grad"` and
            `"vanishing_frac"`. Under `"overall"`, the `"avg_vanishing_frac"` over leaves,
            unweighted; the paths whose fraction is above 0.99, as
            `"layers_with_high_vanishing"`; and the `"threshold"`.
        """
        stats = _stats_in(grads, threshold)
        return _summarize(measure_stats(self._rows(grads), threshold) if stats is None else stats)

    def update(
        self, grads: Any, loss: Any, step: int | None = None, threshold: float = _DEFAULT_THRESHOLD
    ) -> None:
        """Adds one step to the window. Any records of this step or later ones make way for it.

        Statistics from an optimizer state are recorded once, at the step when they were taken.
        With `every`, the first call after a measurement records it, and the others do nothing.

        Args:
            grads: As for `analyze`.
            loss: The step's loss.
            step: Its number. By default that of the optimizer state, or else one more than the
                last, from 1.
            threshold: As for `analyze`.
        """
        loss = to_float(loss, "loss")
        if step is not None:
            step = check_count(np.asarray(step).tolist(), "step", least=0)
        stats, latest = _stats_in(grads, threshold), self._window[-1] if self._window else None
        if stats is None:
            rows = self._rows(grads)
            stats = measure_stats(rows, threshold)
            norms = np.asarray(row_norms(rows, 2.0), np.float64)[: len(stats)]
            step = (latest.step + 1 if latest else 1) if step is None else step
        elif latest and latest.stats.step == stats.step < stats.steps_seen:
            return
        else:
            norms = None
            step = stats.step if step is None else step - (stats.steps_seen - stats.step)
        record = _Record(step, loss, stats, norms)
        while self._window and self._window[-1].step >= step:
            self._window.pop()
        self._window.append(record)
        if self.verbose:
            print(_describe(record))

    def get_summary(self) -> dict[str, Any] | None:
        """The latest `"step"`, `"loss"` and `"grad_summary"` (as from `analyze`), or None."""
        if not self._window:
            return None
        step, loss, stats, _ = self._window[-1]
        return {"step": step, "loss": loss, "grad_summary": _summarize(stats)}

    def reset(self) -> None:
        """Empties the window. Steps count from 1 again."""
        self._window.clear()

    @property
    def history(self) -> History:
        """The window. Its only verdict is non-finite, and it has norms only from gradients."""
        window = self._window
        paths = tuple(dict.fromkeys(path for record in window for path in record.stats))
        columns = {path: i for i, path in enumerate(paths)}
        tables = {name: np.full((len(window), len(paths)), np.nan) for name in ("norms", *COLUMNS)}
        for index, (_, _, stats, norms) in enumerate(window):
            where = [columns[path] for path in stats]
            tables["norms"][index, where] = np.nan if norms is None else norms
            for name, key in COLUMNS.items():
                tables[name][index, where] = [leaf[key] for leaf in stats.values()]
        global_norms = [np.nan if x.norms is None else math.hypot(*x.norms) for x in window]
        return history_of_statistics(
            [record.step for record in window],
            paths,
            frozenset().union(*(record.stats.stacked for record in window)),
            global_norm=np.array(global_norms),
            scalars={"loss": np.array([record.loss for record in window])},
            **tables,
        )

    def _rows(self, grads: Any) -> Rows:
        rows = Rows.at_init(grads, self.stacked)
        if not rows.leaves and jax.tree.leaves(grads):
            raise TypeError(f"`grads` must hold floating-point arrays; got {grads!r:.80}.")
        if any(isinstance(leaf.value, jax.core.Tracer) for leaf in rows.leaves):
            raise TypeError(
                "`GradDiagnostics` runs on the host, not under `jit`. Add `track_grad_stats` to "
                "the optimizer, and pass its state after the step."
            )
        return rows


def _is_optimizer_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax") and type(node).__name__.endswith("State")


def _stats_in(source: Any, threshold: float) -> GradStats | None:
    """The statistics that `source` holds, or None if it is a tree of gradients."""
    check_number(threshold, "threshold")
    if not isinstance(source, GradStats):
        # Adam's moments would pass for gradients, so any optimizer state must hold ours.
        nodes = jax.tree.leaves(source, is_leaf=_is_optimizer_state)
        if not any(map(_is_optimizer_state, nodes)) and not stats_states(source):
            return None
        source = read_stats(source)
    if not source.step:
        raise ValueError("`grads` is an optimizer state before its first update. Pass a later one.")
    if threshold != _DEFAULT_THRESHOLD and not math.isclose(
        threshold, source.threshold, rel_tol=1e-6
    ):
        raise ValueError(
            f"`threshold` is {threshold}, but these statistics were taken with "
            f"{source.threshold}. Pass it to `track_grad_stats` instead."
        )
    return source


def _summarize(stats: GradStats) -> dict[str, Any]:
    fractions = {path: leaf["vanishing_frac"] for path, leaf in stats.items()}
    return {
        "per_layer": {p: {key: leaf[key] for key in COLUMNS.values()} for p, leaf in stats.items()},
        "overall": {
            "avg_vanishing_frac": math.fsum(fractions.values()) / max(len(fractions), 1),
            "layers_with_high_vanishing": [p for p, x in fractions.items() if x > HIGH_VANISHING],
            "threshold": stats.threshold,
        },
    }


def _describe(record: _Record) -> str:
    overall = _summarize(record.stats)["overall"]
    high = overall["layers_with_high_vanishing"]
    bad = [path for path, leaf in record.stats.items() if not math.isfinite(leaf["max_abs_grad"])]
    line = (
        f"step {record.step}: loss {record.loss:.4g}, "
        f"vanishing fraction {overall['avg_vanishing_frac']:.3g}, "
        f"{len(high)} of {len(record.stats)} leaves above {HIGH_VANISHING}"
    )
    line += f": {list_paths(high, 2)}" if high else ""
    return line + (f"; NaN or Inf in {list_paths(bad, 2)}" if bad else "")
