"""What went wrong in a run, in words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optax_gradguard._diagnosis.counting import nonfinite_losses, skip_count
from optax_gradguard._run.history import History
from optax_gradguard._run.run import Run
from optax_gradguard._run.stats import HIGH_VANISHING
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._text.numbers import count_of, number


class Finding(NamedTuple):
    """One kind of trouble, told from its first step (None if only its count is known)."""

    kind: str
    step: int | None
    title: str
    detail: str
    column: int | None = None
    """The leaf to look at first."""


def find_trouble(
    run: Run, counts: Mapping[str, np.ndarray], first_nonfinite: dict[int, int]
) -> list[Finding]:
    """One finding for each kind of trouble, in the order in which they began."""
    history = run.history
    findings = [
        *_nonfinite(run, counts["nonfinite"], first_nonfinite),
        *_exploding(history, counts["exploding"]),
        *_vanishing(history, counts["vanishing"]),
        *_vanishing_elements(history),
        *_bad_loss(run),
        *_skips(run),
    ]
    unknown = history.steps[0] - 0.5 if _is_unbroken(history) else math.inf
    findings.sort(key=lambda finding: unknown if finding.step is None else finding.step)
    return findings or [_all_clear(history)]


def when(finding: Finding, history: History) -> str:
    """When a finding began, as far as that is known."""
    if finding.step is not None:
        return f"step {finding.step:,}"
    is_earlier = finding.kind != "clear" and _is_unbroken(history)
    return f"before step {history.steps[0]:,}" if is_earlier else ""


def _is_unbroken(history: History) -> bool:
    """Whether a step that was not recorded can only lie before the first that was."""
    return len(history) > 0 and history.steps[-1] - history.steps[0] < len(history)


def _names(history: History, columns: Sequence[int] | np.ndarray) -> str:
    if len(columns) == len(history.paths) > 1:
        return f"all {len(columns):,} leaves"
    return list_paths([history.paths[column] for column in columns], 3)


def _spread(history: History, marks: np.ndarray, counts: np.ndarray) -> str:
    """How many steps and leaves had a verdict."""
    rows = np.flatnonzero(marks.any(axis=1))
    leaves = count_of(int(np.count_nonzero(counts)), "leaf", "leaves")
    unrecorded = counts - np.count_nonzero(marks, axis=0)
    if unrecorded.any():
        steps = count_of(len(rows) + int(unrecorded.max()), "step")
        which = f"before {history.steps[0]:,} " if _is_unbroken(history) else ""
        return f"In all, at least {steps} and {leaves}, counting unrecorded steps {which}too."
    if len(rows) == 1:
        return "No other step had this."
    last = history.steps[rows[-1]]
    return f"In all, {count_of(len(rows), 'step')} and {leaves}, the last at step {last:,}."


def _nonfinite(run: Run, counts: np.ndarray, first: dict[int, int]) -> Iterator[Finding]:
    if not first:
        return
    history, step = run.history, min(first.values())
    columns = sorted(column for column in first if first[column] == step)
    outcome = ""
    if (row := history.steps == step).any():
        outcome = " The step was skipped." if history.skipped[row].any() else " It was not skipped."
    yield Finding(
        "nonfinite",
        step,
        "NaN or Inf gradient",
        f"In {_names(history, columns)}.{outcome} {_spread(history, history.nonfinite, counts)} "
        "To find the line that made it, replay that step's batch with find_nan_origin.",
        columns[0],
    )


def _only_counted(history: History, kind: str, counts: np.ndarray) -> Finding:
    columns = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return Finding(
        kind,
        None,
        f"{kind.capitalize()} gradient",
        f"In {_names(history, columns)}, up to {count_of(int(counts.max()), 'time')}. The state "
        "counted these, but their steps were not recorded.",
        int(columns[0]),
    )


def _exploding(history: History, counts: np.ndarray) -> Iterator[Finding]:
    marks = history.exploding
    rows = np.flatnonzero(marks.any(axis=1))
    if not len(rows):
        yield from [_only_counted(history, "exploding", counts)] if counts.any() else []
        return

    def excess(rows: np.ndarray) -> np.ndarray:
        """Each exploding norm over its bound, or the norm itself where bounds are unknown."""
        norms = history.norms[rows]
        with np.errstate(all="ignore"):
            ratios = norms if history.bounds is None else norms / history.bounds[rows]
        return np.where(marks[rows], np.fmax(ratios, 0), -1)

    def worst_column(row: int) -> int:
        return int(excess(np.array([row])).argmax())

    def describe(row: int) -> str:
        column = worst_column(row)
        bound = math.nan if history.bounds is None else float(history.bounds[row, column])
        against = f" against a bound of {number(bound)}" if math.isfinite(bound) else ""
        norm = number(history.norms[row, column])
        return f"{list_paths([history.paths[column]])} had norm {norm}{against}"

    blocks = np.array_split(rows, len(rows) // 4096 + 1)
    worst = rows[np.concatenate([excess(block).max(axis=1) for block in blocks]).argmax()]
    others = int(np.count_nonzero(marks[rows[0]])) - 1
    detail = describe(rows[0])
    detail += f", and {others:,} more exploded with it." if others else "."
    if history.skipped[rows[0]]:
        detail += " The step was skipped."
    if worst != rows[0]:
        detail += f" The worst was step {history.steps[worst]:,}, where {describe(worst)}."
    detail += f" {_spread(history, marks, counts)}"
    step = int(history.steps[rows[0]])
    yield Finding("exploding", step, "Exploding gradient", detail, worst_column(rows[0]))


def _vanishing(history: History, counts: np.ndarray) -> Iterator[Finding]:
    if (marks := history.vanishing).any():
        yield _first_vanishing(history, marks, counts, "Vanishing gradient", "In")
    elif counts.any():
        yield _only_counted(history, "vanishing", counts)


def _vanishing_elements(history: History) -> Iterator[Finding]:
    if history.vanishing_frac is None:
        return
    marks = (history.vanishing_frac > HIGH_VANISHING) & ~history.vanishing
    if marks.any():
        start = f"Over {HIGH_VANISHING:.0%} of the elements were under the threshold in"
        yield _first_vanishing(history, marks, marks.sum(axis=0), "Vanishing elements", start)


def _first_vanishing(
    history: History, marks: np.ndarray, counts: np.ndarray, title: str, start: str
) -> Finding:
    row = marks.any(axis=1).argmax()
    columns = np.flatnonzero(marks[row])
    detail = f"{start} {_names(history, columns)}. {_spread(history, marks, counts)}"
    return Finding("vanishing", int(history.steps[row]), title, detail, int(columns[0]))


def _bad_loss(run: Run) -> Iterator[Finding]:
    steps = run.history.steps[nonfinite_losses(run)].tolist()
    if steps:
        detail = f"In all, {len(steps):,} steps, the last at step {steps[-1]:,}."
        detail = detail if len(steps) > 1 else "No other step had this."
        yield Finding("nonfinite", steps[0], "NaN or Inf loss", detail)


def _skips(run: Run) -> Iterator[Finding]:
    history = run.history
    steps = history.steps[history.skipped].tolist()
    if not (total := skip_count(run)):
        return
    detail = f"The guard skipped {count_of(total, 'step')}"
    detail += f", of which {len(steps):,} recorded." if total > len(steps) else "."
    streak = int(np.logical_and.accumulate(history.skipped[::-1]).sum())
    streak = run.latest.skip_streak if run.latest else streak
    if streak > 1:
        recorded = "" if run.latest else "recorded "
        detail += f" The run may be stuck: its last {streak:,} {recorded}steps were all skipped."
    yield Finding("skipped", steps[0] if total == len(steps) else None, "Skipped steps", detail)


def _all_clear(history: History) -> Finding:
    finite = np.flatnonzero(np.isfinite(history.global_norm))
    if not len(finite) and history.vanishing_frac is not None:
        return Finding("clear", None, "Nothing was flagged", "The log has element statistics only.")
    if not len(finite):
        return Finding("clear", None, "Nothing was measured", "No update has been recorded yet.")
    norms = history.global_norm[finite]
    return Finding(
        "clear",
        None,
        "Nothing was flagged",
        f"The global norm had a median of {number(float(np.median(norms)))}, and peaked at "
        f"{number(norms.max())} at step {history.steps[finite[norms.argmax()]]:,}.",
    )
