"""Tables and plots from the outcomes of the runs."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import markdown_table
from benchmarks.rescue import sweep
from benchmarks.rescue.peers import CLIPPING, PEERS, QK_NORM, ROLLBACK, ROLLBACK_ALONE, STABILIZE
from benchmarks.rescue.scenarios import INJECTED, USUAL
from benchmarks.rescue.workloads import NEVER_TUNED_ON, RISING, SWEPT

_TIE = 0.01
_COMPARED = (*PEERS, STABILIZE, ROLLBACK)


class Results:
    """The runs, by model, method, scenario and multiple of the best rate."""

    def __init__(self, runs: Iterable[dict[str, Any]]) -> None:
        self._runs = collections.defaultdict(list)
        for run in runs:
            self._runs[run["model"], run["method"], run["scenario"], run["multiple"]].append(run)
        self.models = list(dict.fromkeys(key[0] for key in self._runs))
        self.swept = [model for model in self.models if model in SWEPT]

    def get(
        self,
        field: str,
        models: Sequence[str],
        method: str,
        multiples: Sequence[float],
        scenario: str = USUAL,
    ) -> np.ndarray:
        """One value for each model, multiple and seed that was run, always in the same order."""
        keys = itertools.product(models, [method], [scenario], multiples)
        return np.array(
            [self._value(run, field) for key in keys for run in self._runs.get(key, [])]
        )

    def _value(self, run: dict[str, Any], field: str) -> float:
        if field != "lost":
            return run[field]
        tuned = self._runs[run["model"], CLIPPING, USUAL, 1]
        best = next(other["loss"] for other in tuned if other["seed"] == run["seed"])
        return min((run["loss"] - best) / (run["first_loss"] - best), 1)


def _percent(lost: np.ndarray) -> str:
    return f"{100 * lost.mean():.1f}" if lost.size else "-"


def _dead(lost: np.ndarray) -> str:
    """A run is dead if it ends no better than it began, or not finite."""
    return f"{(lost >= 1).sum()}/{lost.size}" if lost.size else "-"


def _duel(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.size != theirs.size:
        return "-"
    wins, losses = (theirs - ours > _TIE).sum(), (ours - theirs > _TIE).sum()
    return f"{wins}/{ours.size - wins - losses}/{losses}"


def _overview(results: Results) -> str:
    def lost(method: str, multiples: Sequence[float], models: Any = results.swept) -> np.ndarray:
        return results.get("lost", models, method, multiples)

    rows = [
        [
            method,
            *(_percent(lost(method, [x])) for x in sweep.MULTIPLES),
            f"**{_percent(lost(method, sweep.HIGH))}**",
            _percent(np.maximum(lost(method, sweep.HIGH), 0)),
            _percent(lost(method, sweep.HIGH, NEVER_TUNED_ON)),
            _dead(lost(method, sweep.HIGH)),
            *(
                _duel(lost(STABILIZE, xs), lost(method, xs)) if method in PEERS else ""
                for xs in ([1], sweep.HIGH)
            ),
        ]
        for method in _COMPARED
    ]
    header = ["Lost, %", *(f"{x}x" for x in sweep.MULTIPLES), "10x to 100x", "No credit for gains"]
    header += ["Models not tuned on", "Dead", "W/T/L at 1x", "W/T/L at 10x to 100x"]
    return markdown_table(header, rows)


def _at_high_rates(results: Results) -> str:
    methods = (*PEERS, QK_NORM, STABILIZE, ROLLBACK)
    rows = (
        [model, *(_percent(results.get("lost", [model], x, sweep.HIGH)) for x in methods)]
        for model in results.swept
    )
    return markdown_table(["Lost, %", *methods], rows)


def _at_healthy_rates(results: Results) -> str:
    def row(name: str, models: Sequence[str]) -> list[str]:
        def get(field: str, method: str, multiples: Sequence[float]) -> np.ndarray:
            return results.get(field, models, method, multiples)

        def behind(method: str, x: float) -> str:
            ours, theirs = get("lost", method, [x]), get("lost", CLIPPING, [x])
            return _percent(ours - theirs) if ours.size == theirs.size else "-"

        multiples = (*sweep.LOW, 1)
        rollbacks = get("rollbacks", ROLLBACK, multiples)
        cells = [behind(method, x) for method in (STABILIZE, ROLLBACK) for x in multiples]
        return [name, *cells, f"{np.count_nonzero(rollbacks)}/{rollbacks.size}"]

    rows = [row(model, [model]) for model in results.models]
    rows += [row("**all that are swept**", results.swept), row("**rising losses**", RISING)]
    header = [f"{method}, {x}x" for method in (STABILIZE, ROLLBACK) for x in (*sweep.LOW, 1)]
    return markdown_table(["Lost beyond clipping, %", *header, "Runs rolled back"], rows)


def _other_schedules(results: Results) -> str:
    cases = [(name, x) for name, multiples in sweep.OTHER_SCHEDULES.items() for x in multiples]

    def cell(method: str, scenario: str, x: float) -> str:
        lost = results.get("lost", sweep.ON_OTHER_SCHEDULES, method, [x], scenario)
        return _percent(lost) + (f" ({(lost >= 1).sum()} dead)" if (lost >= 1).any() else "")

    rows = ([x, *(cell(x, *case) for case in cases)] for x in (*_COMPARED, ROLLBACK_ALONE))
    table = markdown_table(["Lost, %", *(f"{name}, {x}x" for name, x in cases)], rows)
    return f"{table}\n{_after_nan(results)}"


def _after_nan(results: Results) -> str:
    """The runs in which clipping ended at params whose loss is not finite."""
    cases = [(name, x) for name, multiples in sweep.OTHER_SCHEDULES.items() for x in multiples]

    def get(field: str, method: str) -> np.ndarray:
        models = sweep.ON_OTHER_SCHEDULES
        return np.concatenate([results.get(field, models, method, [x], name) for name, x in cases])

    chosen = np.isinf(get("loss", CLIPPING))
    losses = {method: get("lost", method) for method in (STABILIZE, ROLLBACK, ROLLBACK_ALONE)}
    rows = (
        [method, _percent(lost[chosen]), _dead(lost[chosen])]
        for method, lost in losses.items()
        if lost.size == chosen.size
    )
    return markdown_table(["Where clipping ends in NaN", "Lost, %", "Dead"], rows)


def _injected(results: Results) -> str:
    def row(method: str) -> list[str]:
        lost, caught, faults = (
            np.concatenate([results.get(field, results.models, method, [1], x) for x in INJECTED])
            for field in ("lost", "caught", "faults")
        )
        return [method, f"{caught.sum():.0f}/{faults.sum():.0f}", _percent(lost)]

    return markdown_table(["", "Caught", "Lost, %"], map(row, sweep.SEE_FAULTS))


def _losses(results: Results) -> str:
    def row(model: str) -> list[str]:
        def median(field: str, method: str, x: float) -> str:
            values = results.get(field, [model], method, [x])
            return f"{np.median(values):.4g}" if values.size else "-"

        pairs = (
            " / ".join(median("loss", m, x) for m in (CLIPPING, STABILIZE)) for x in (1, 10, 100)
        )
        return [model, median("best_rate", CLIPPING, 1), median("first_loss", CLIPPING, 1), *pairs]

    header = ["Clipping / stabilize", "Best rate", "First loss", "1x", "10x", "100x"]
    return markdown_table(header, map(row, results.swept))


def tables(results: Results) -> str:
    """All the tables, in Markdown."""
    parts = {
        "All models": _overview,
        "Each model, at 10 to 100 times its best rate": _at_high_rates,
        "At the best rate, and below": _at_healthy_rates,
        "Other schedules": _other_schedules,
        "Median held-out losses": _losses,
        "Injected faults": _injected,
    }
    return "\n".join(f"### {title}\n\n{table(results)}" for title, table in parts.items())


def plot(results: Results, models: Sequence[str], path: Path) -> None:
    """Draws the held-out loss against the learning rate: a dot for each run, and their median."""
    columns = min(len(models), 4)
    lines = -(-len(models) // columns)
    figure = Figure(figsize=(3.1 * columns, 2.7 * lines + 0.5), layout="constrained")
    multiples = (*sweep.LOW, *sweep.MULTIPLES)
    styles = {
        CLIPPING: ("clipping, in apply_if_finite", "#d55e00"),
        STABILIZE: (STABILIZE, "#0072b2"),
    }
    for i, model in enumerate(models):
        axis = figure.add_subplot(lines, columns, i + 1, title=model, xscale="log")
        rates = results.get("best_rate", [model], CLIPPING, [1])[0] * np.array(multiples)
        first = np.median(results.get("first_loss", [model], CLIPPING, [1]))
        axis.axhline(first, color="grey", linestyle=":", label="untrained, or worse")
        for method, (label, colour) in styles.items():
            losses = results.get("loss", [model], method, multiples).reshape(len(rates), -1)
            if losses.size:
                losses = np.minimum(losses, first)
                axis.plot(rates, np.median(losses, 1), color=colour, label=label, linewidth=2)
                axis.plot(rates, losses, ".", color=colour, alpha=0.5)
        axis.set(xlabel="learning rate", ylabel="held-out loss" if i % columns == 0 else "")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)
