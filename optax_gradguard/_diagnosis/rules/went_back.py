"""The optimizer's state began again, or the run went back to an earlier one."""

from collections.abc import Iterator

import numpy as np

from optax_gradguard._diagnosis.case import Case
from optax_gradguard._diagnosis.finding import Finding
from optax_gradguard._run.model.history import History, happened
from optax_gradguard._run.model.sources import Turn
from optax_gradguard._run.model.totals import ROLLBACKS
from optax_gradguard._text.numbers import count_of, number

EXPLAINS = ("spike", "diverged")

_MOST_ROLLBACKS = 5


def find(case: Case) -> Iterator[Finding]:
    if (left := case.earlier) is not None and left.turn is not None:
        yield _turn(case, left.history, left.turn)
    yield from _rollbacks(case)


def _turn(case: Case, left: History, turn: Turn) -> Finding:
    left_at, came_to, is_restart = turn
    steps, number_left = left.steps, case.branch_number - 1
    kept = (
        f"Steps {steps[0]:,} to {left_at:,} are" if steps[0] < left_at else f"Step {left_at:,} is"
    )
    if not is_restart:
        return case.finding(
            "rolled_back",
            "The run went back" if is_restart is False else "The run went back or restarted",
            came_to,
            [],
            f"After step {left_at:,} came step {came_to:,}. {kept} kept as abandoned branch "
            f"{number_left}.",
            "",
            is_failing=False,
        )
    message = f"After step {left_at:,}, the optimizer's state began again. "
    message += f"{kept} kept as phase {number_left}."
    before, after = _losses(left), _losses(case.history)
    is_failing = False
    if len(before) and len(after):
        reached, peak, end = np.median(before[-5:]), after[:50].max(), np.median(after[-5:])
        if peak > before[-20:].max():
            message += f" The loss had reached {number(reached)}, rose to {number(peak)}, "
            message += f"and ended at {number(end)}."
        is_failing = end - reached > max(0.25 * abs(before[0] - reached), 4 * np.std(before[-20:]))
    return case.finding(
        "restarted",
        "The optimizer restarted",
        max(came_to, 1),
        [],
        message,
        "If this was a resume, restore the optimizer's state along with the params: a fresh one "
        "has no moments, and starts its schedule again.",
        is_failing=bool(is_failing),
        evidence="loss",
    )


def _losses(history: History) -> np.ndarray:
    losses = np.zeros(0) if history.losses is None else np.asarray(history.losses, float)
    return losses[np.isfinite(losses)]


def _rollbacks(case: Case) -> Iterator[Finding]:
    history, branch = case.history, case.branch
    indices = np.flatnonzero(happened(history, "rollback")).tolist()
    total = len(indices) + branch.unrecorded[ROLLBACKS]
    if not total:
        return
    spans = [(gap.first, gap.last) for gap in branch.gaps if gap.counts[ROLLBACKS]]
    last = branch.totals.status.get("last_rollback", 0) if branch.totals else 0
    if total == 1 and spans and spans[0][0] <= last <= spans[0][1]:
        spans = [(last, last)]
    moves = [
        f"at step {case.step_at(i):,} to those of step {int(history.events['rollback'][i]):,}"
        for i in indices[:_MOST_ROLLBACKS]
    ]
    yield case.finding(
        "rolled_back",
        "Rolled back",
        min([*spans, *((case.step_at(i), case.step_at(i)) for i in indices)]),
        [],
        f"stabilize took the params back {count_of(total, 'time')}"
        f"{': ' if moves else ''}{', '.join(moves)}. It also shortened the steps.",
        "A lower learning rate would need no rollback.",
        is_failing=False,
        evidence="loss",
    )
