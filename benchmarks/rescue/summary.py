"""Tables and a plot from the outcomes of the runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import markdown_table
from benchmarks.rescue.peers import OURS, UNPROTECTED
from benchmarks.rescue.scenarios import CLEAN, INJECTED, NONFINITE, SCENARIOS
from benchmarks.rescue.training import Outcome

Results = dict[str, dict[str, list[Outcome]]]
"""The outcomes of each model, by method."""

_OFF_SCALE = 50


def _losses(outcomes: Sequence[Outcome], scenario: str) -> np.ndarray:
    return np.array([outcome.loss for outcome in outcomes if outcome.scenario == scenario])


def _spread(losses: np.ndarray) -> float:
    """The sample standard deviation over the seeds."""
    return float(losses.std(ddof=1)) if len(losses) > 1 and np.isfinite(losses).all() else 0.0


def _cell(losses: np.ndarray) -> str:
    if died := int(np.isinf(losses).sum()):
        return f"died {died}/{len(losses)}"
    return f"{losses.mean():.3f} ± {_spread(losses):.3f}"


def _against(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"{ours.mean() / theirs.mean() - 1:+.1%}"


def _regret(by_method: dict[str, list[Outcome]], method: str, scenario: str) -> float:
    """A method's mean loss as a multiple of the best mean loss in that scenario."""
    means = {name: _losses(outcomes, scenario).mean() for name, outcomes in by_method.items()}
    return means[method] / min(means.values())


def _loss_table(by_method: dict[str, list[Outcome]]) -> str:
    rows = []
    for scenario in SCENARIOS:
        losses = {name: _losses(outcomes, scenario) for name, outcomes in by_method.items()}
        best_peer = min((x for name, x in losses.items() if OURS not in name), key=np.mean)
        rows.append([scenario, *map(_cell, losses.values()), _against(losses[OURS], best_peer)])
    clean = (_losses(by_method[name], CLEAN) for name in (OURS, UNPROTECTED))
    table = markdown_table(["", *by_method, "To the best peer"], rows)
    return f"{table}\nClean, to no protection: {_against(*clean)}.\n"


def _overview(results: Results) -> str:
    def outcomes(method: str, scenarios: Sequence[str]) -> list[Outcome]:
        return [o for runs in results.values() for o in runs[method] if o.scenario in scenarios]

    def worst(method: str, scenarios: Sequence[str]) -> str:
        ratio = max(_regret(runs, method, s) for runs in results.values() for s in scenarios)
        return f"{ratio:.2f}" if np.isfinite(ratio) else "died"

    def share(method: str, scenarios: Sequence[str], field: str = "caught") -> str:
        runs = outcomes(method, scenarios)
        return f"{sum(getattr(o, field) for o in runs)}/{sum(o.faults for o in runs)}"

    measures: dict[str, Callable[[str], str]] = {
        "Worst loss, to the best method there": lambda m: worst(m, SCENARIOS),
        "The same, without NaN and Inf": lambda m: worst(
            m, [s for s in SCENARIOS if s != NONFINITE]
        ),
        "Injected faults caught": lambda m: share(m, INJECTED),
        "... flagged in just the right leaves": lambda m: (
            share(m, INJECTED, "named") if OURS in m else "-"
        ),
        "Corrupted batches caught": lambda m: share(m, ["corrupted batches"]),
    }
    for model, runs in results.items():
        measures[f"Clean leaf-steps acted on: {model}"] = lambda m, runs=runs: (
            f"{np.mean([o.acted for o in runs[m] if o.scenario == CLEAN]):.2%}"
        )
    methods = list(next(iter(results.values())))
    rows = ([name, *map(measure, methods)] for name, measure in measures.items())
    return markdown_table(["", *methods], rows)


def tables(results: Results) -> str:
    """The overview, then each model's held-out losses, in Markdown."""
    parts = [f"### {model}\n\n{_loss_table(runs)}" for model, runs in results.items()]
    return "\n".join([_overview(results), *parts])


def plot(results: Results, path: Path) -> None:
    """Draws how far each method's loss is above the best one, in each scenario."""
    figure = Figure(figsize=(4.4 * len(results) + 1.4, 4.8), layout="constrained")
    axes = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axis, (model, runs) in zip(axes, results.items(), strict=True):
        excess = 100 * np.array([[_regret(runs, m, s) - 1 for m in runs] for s in SCENARIOS])
        axis.imshow(
            np.minimum(excess, _OFF_SCALE), cmap="Reds", vmin=0, vmax=_OFF_SCALE, aspect="auto"
        )
        for (row, column), value in np.ndenumerate(excess):
            label = f"{value:.{0 if value >= 10 else 1}f}" if np.isfinite(value) else "died"
            colour = "white" if value > 0.6 * _OFF_SCALE else "black"
            axis.text(column, row, label, ha="center", va="center", color=colour, fontsize=9)
        axis.set_xticks(range(len(runs)), list(runs), rotation=35, ha="right")
        axis.set_yticks(range(len(SCENARIOS)), SCENARIOS)
        axis.set_title(model)
    figure.suptitle(
        "Held-out loss above the best method in each scenario, in percent (lower is better)"
    )
    figure.savefig(path, dpi=100)
