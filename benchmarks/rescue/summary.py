"""The tables and the plot. Each asks for the runs that it needs, which are made if they are new."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import markdown_table
from benchmarks.rescue import peers
from benchmarks.rescue.peers import AGC, BARE, CLIPPING, MECHANIC, PRODIGY, ROLLBACK, STABILIZE
from benchmarks.rescue.scenarios import INJECTED, JUMP, LONG
from benchmarks.rescue.sweep import HEALTHY, REAL, SMALL, Runs

HIGH = (10, 100)
Table = Callable[[Sequence[Runs]], str]


def _name(runs: Runs) -> str:
    return runs.name + (" †" if runs.case.is_set_aside else "")


def _table(header: Sequence[str], problems: Sequence[Runs], lost: np.ndarray) -> str:
    """`lost` is problems by columns by the numbers in one cell."""
    rows = [
        [_name(runs), *(", ".join(f"{x:.1f}" for x in cell) for cell in cells)]
        for runs, cells in zip(problems, lost, strict=True)
    ]
    aside = np.array([runs.case.is_set_aside for runs in problems])
    for title, chosen in (("all", lost), ("set aside †", lost[aside])):
        if len(chosen):
            means, worst = chosen.mean((0, 2)), chosen.max((0, 2))
            cells = (f"**{a:.1f}** ({b:.1f})" for a, b in zip(means, worst, strict=True))
            rows.append([f"Mean (worst), {title}", *cells])
    return markdown_table(header, rows)


def _high_rates(problems: Sequence[Runs]) -> str:
    def lost(method: str, setting: float = 0.0) -> np.ndarray:
        return np.array(
            [[runs.lost(method, x, setting=setting) for x in HIGH] for runs in problems]
        )

    # The peer's threshold is chosen on these very runs, and for each model on its own.
    by_threshold = np.array([lost(AGC, x) for x in peers.AGC_THRESHOLDS])
    best = by_threshold[by_threshold.mean(2).argmin(0), np.arange(len(problems))]
    prodigy = np.array([[runs.lost(PRODIGY)] * len(HIGH) for runs in problems])
    columns = [lost(CLIPPING), best, lost(MECHANIC), prodigy, lost(STABILIZE)]
    header = ["Lost, %", CLIPPING, AGC, MECHANIC, PRODIGY, STABILIZE]
    return _table(header, problems, np.stack(columns, 1))


def _healthy(problems: Sequence[Runs]) -> str:
    methods = STABILIZE, ROLLBACK
    lost = np.array([[[runs.lost(x, baseline=BARE)] for x in methods] for runs in problems])
    outcomes = [run for runs in problems for run in runs.get(ROLLBACK, baseline=BARE)]
    lowered = [
        x.name
        for x in problems
        if any(run.rate_factor < 1 for run in x.get(STABILIZE, baseline=BARE))
    ]
    return (
        f"{_table(['Lost against the bare optimizer, %', *methods], problems, lost)}\n"
        f"Rolled back: {sum(run.rollbacks > 0 for run in outcomes)} of {len(outcomes)} runs. "
        f"Some run ends with a lowered rate: {'; '.join(lowered) or 'none'}.\n"
    )


def _advice(problems: Sequence[Runs]) -> str:
    def advised(runs: Runs, times: float) -> float:
        return times / float(np.median([run.advised_fold for run in runs.get(STABILIZE, times)]))

    rates = np.array([[advised(runs, x) for x in HIGH] for runs in problems])
    # Clipping shortens the steps of SGD, so a rate that suits it bare is then too low.
    lost = np.array(
        [
            [[runs.lost(method, x) for x in own] for method in (CLIPPING, BARE)]
            for runs, own in zip(problems, rates, strict=True)
        ]
    )
    rows = (
        [_name(runs), ", ".join(f"{x:.2g}" for x in own)]
        + [", ".join(f"{x:.1f}" for x in cell) for cell in cells]
        for runs, own, cells in zip(problems, rates, lost, strict=True)
    )
    header = ["", "Advised rate, over the tuned one", "Lost with clipping, %", "Lost bare, %"]
    within = " and ".join(map(str, (lost <= 5).sum((0, 2))))
    return f"{markdown_table(header, rows)}\nWithin 5%: {within} of {rates.size}.\n"


def _other_schedules(problems: Sequence[Runs]) -> str:
    def row(runs: Runs, method: str) -> list[list[float]]:
        long = runs.lost(method, 30, LONG, baseline_scenario=LONG)
        return [[long], [runs.lost(method, 30, JUMP)], [runs.lost(method, 1000, JUMP)]]

    lost = np.array([row(runs, CLIPPING) + row(runs, STABILIZE) for runs in problems])
    cases = "long, 30x", "jump, 30x", "jump, 1000x"
    return _table(
        ["Lost, %", *(f"{m}: {x}" for m in (CLIPPING, STABILIZE) for x in cases)], problems, lost
    )


def _injected(problems: Sequence[Runs]) -> str:
    def row(method: str) -> list[str]:
        chosen = [(runs, x) for runs in problems for x in INJECTED]
        outcomes = [run for runs, x in chosen for run in runs.get(method, 1, x)]
        caught, faults = (sum(getattr(run, k) for run in outcomes) for k in ("caught", "faults"))
        return [
            method,
            f"{caught} of {faults}",
            f"{np.mean([r.lost(method, 1, x) for r, x in chosen]):.1f}",
        ]

    return markdown_table(["", "Caught", "Lost, %"], map(row, (CLIPPING, STABILIZE)))


TABLES: dict[str, tuple[Table, tuple[str, ...]]] = {
    "Real models at 10 and 100 times their rate": (_high_rates, (REAL,)),
    "Small models at 10 and 100 times their rate": (_high_rates, (SMALL,)),
    "Tuned runs and healthy problems": (_healthy, (REAL, SMALL, HEALTHY)),
    "The advised rate": (_advice, (REAL, SMALL)),
    "Other schedules": (_other_schedules, (SMALL,)),
    "Injected faults": (_injected, (SMALL,)),
}
"""Each table, and the groups of problems that it is of."""


def plot(problems: Sequence[Runs], path: Path) -> None:
    """Draws the held-out loss against the learning rate."""
    columns = min(len(problems), 5)
    lines = -(-len(problems) // columns)
    figure = Figure(figsize=(2.8 * columns, 2.2 * lines + 0.5), layout="constrained")
    styles = {
        CLIPPING: ("clipping, in apply_if_finite", "#d55e00"),
        STABILIZE: (STABILIZE, "#0072b2"),
    }
    for i, runs in enumerate(problems):
        axis = figure.add_subplot(lines, columns, i + 1, title=_name(runs), xscale="log")
        first = np.mean([run.first_loss for run in runs.get(CLIPPING)])
        axis.axhline(first, color="grey", linestyle=":", label="as before training, or worse")
        for method, (label, colour) in styles.items():
            losses = [
                np.mean([min(r.loss, first) for r in runs.get(method, x)]) for x in (1, *HIGH)
            ]
            axis.plot(runs.rate() * np.array((1, *HIGH)), losses, "o-", color=colour, label=label)
        axis.set(xlabel="learning rate", ylabel="held-out loss" if i % columns == 0 else "")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)
