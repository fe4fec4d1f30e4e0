"""What went wrong in a run, in words and by leaf: the source of both the page and `show`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optax_gradguard._core.patterns import list_paths
from optax_gradguard._report.history import History
from optax_gradguard.writers._run import VERDICTS, Run

_COLUMNS_AT_ONCE = 16


class Finding(NamedTuple):
    """One kind of trouble, told from its first step (None if only its count is known)."""

    kind: str
    step: int | None
    title: str
    detail: str


class Leaf(NamedTuple):
    """One leaf over the whole run. Its median and peak are over finite norms."""

    column: int
    path: str
    last: float
    median: float
    peak: float
    peak_step: int | None
    nonfinite: int
    exploding: int
    vanishing: int
    first_flagged: int | None


@dataclasses.dataclass(frozen=True)
class Summary:
    """A run in short: findings in the order in which they began, and leaves worst first."""

    extent: str
    findings: Sequence[Finding]
    leaves: Sequence[Leaf]
    notes: Sequence[str]


def summarize(run: Run) -> Summary:
    history = run.history
    counts = {kind: _counts(run, kind) for kind in VERDICTS}
    first_nonfinite = _first_nonfinite(run)
    findings = [
        *_nonfinite(run, counts["nonfinite"], first_nonfinite),
        *_exploding(history, counts["exploding"]),
        *_vanishing(history, counts["vanishing"]),
        *_bad_loss(run),
        *_skips(run),
    ]
    findings.sort(key=lambda finding: math.inf if finding.step is None else finding.step)
    leaves = sorted(
        _leaves(history, counts, first_nonfinite),
        key=lambda leaf: (-leaf.nonfinite, -leaf.exploding, -leaf.vanishing, leaf.column),
    )
    notes = [*run.notes, *_blind_spots(run)]
    return Summary(_extent(history), findings or [_all_clear(history)], leaves, notes)


def number(value: float) -> str:
    """A norm, as summaries show it."""
    return "-" if math.isnan(value) else f"{value:.3g}".replace("inf", "Inf")


def _count(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _extent(history: History) -> str:
    leaves = _count(len(history.paths), "leaf", "leaves")
    if len(history) < 2:
        return f"{f'step {history.steps[0]:,}' if len(history) else 'no steps'}, {leaves}"
    first, last = history.steps[[0, -1]].tolist()
    recorded = f" ({len(history):,} recorded)" if len(history) <= last - first else ""
    return f"steps {first:,} to {last:,}{recorded}, {leaves}"


def _rows_after_totals(run: Run) -> slice:
    step = run.totals.step if run.totals else -math.inf
    return slice(int(np.searchsorted(run.history.steps, step, side="right")), None)


def _counts(run: Run, kind: str) -> np.ndarray:
    """How often each leaf had a verdict, in the recorded steps or by the state's own count."""
    marks = getattr(run.history, kind)
    counts = np.count_nonzero(marks, axis=0)
    if run.totals is None:
        return counts
    earlier = np.array([run.totals.counts[kind].get(path, 0) for path in run.history.paths], int)
    # A state that was made anew on a resume has counted less than the log holds.
    return np.maximum(counts, earlier + np.count_nonzero(marks[_rows_after_totals(run)], axis=0))


def _first_steps(history: History, marks: np.ndarray) -> dict[int, int]:
    """The first marked step of each column that has one."""
    columns = np.flatnonzero(marks.any(axis=0)).tolist()
    return {column: int(history.steps[marks[:, column].argmax()]) for column in columns}


def _first_nonfinite(run: Run) -> dict[int, int]:
    first = _first_steps(run.history, run.history.nonfinite)
    for column, path in enumerate(run.history.paths):
        if step := run.totals and run.totals.first_nonfinite.get(path):
            first[column] = min(step, first.get(column, step))
    return first


def _names(history: History, columns: Sequence[int] | np.ndarray) -> str:
    if len(columns) == len(history.paths) > 1:
        return f"all {len(columns):,} leaves"
    return list_paths([history.paths[column] for column in columns], 3)


def _spread(history: History, marks: np.ndarray, counts: np.ndarray) -> str:
    """How many steps and leaves had a verdict."""
    rows = np.flatnonzero(marks.any(axis=1))
    leaves = _count(int(np.count_nonzero(counts)), "leaf", "leaves")
    unrecorded = counts - np.count_nonzero(marks, axis=0)
    if unrecorded.any():
        steps = _count(max(len(rows), int(counts.max())), "step")
        return f"In all, at least {steps} and {leaves}, counting steps that were not recorded."
    if len(rows) == 1:
        return "No other step had this."
    last = history.steps[rows[-1]]
    return f"In all, {_count(len(rows), 'step')} and {leaves}, the last at step {last:,}."


def _nonfinite(run: Run, counts: np.ndarray, first: dict[int, int]) -> Iterator[Finding]:
    if not first:
        return
    history, step = run.history, min(first.values())
    names = _names(history, sorted(column for column in first if first[column] == step))
    outcome = ""
    if (row := history.steps == step).any():
        outcome = " The step was skipped." if history.skipped[row].any() else " It was not skipped."
    yield Finding(
        "nonfinite",
        step,
        "NaN or Inf gradient",
        f"In {names}.{outcome} {_spread(history, history.nonfinite, counts)} "
        "To find the line that made it, replay that step's batch with find_nan_origin.",
    )


def _only_counted(history: History, kind: str, counts: np.ndarray) -> Finding:
    columns = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return Finding(
        kind,
        None,
        f"{kind.capitalize()} gradient",
        f"In {_names(history, columns)}, up to {_count(int(counts.max()), 'time')}. The state "
        "counted these, but their steps were not recorded.",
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

    def describe(row: int) -> str:
        column = int(excess(np.array([row])).argmax())
        bound = math.nan if history.bounds is None else float(history.bounds[row, column])
        against = f" against a bound of {number(bound)}" if math.isfinite(bound) else ""
        norm = number(history.norms[row, column])
        return f"{list_paths([history.paths[column]])} had norm {norm}{against}"

    blocks = np.array_split(rows, len(rows) // 4096 + 1)
    worst = rows[np.concatenate([excess(block).max(axis=1) for block in blocks]).argmax()]
    others = int(np.count_nonzero(marks[rows[0]])) - 1
    detail = describe(rows[0])
    detail += f", and {_count(others, 'more leaf', 'more leaves')} exploded too." if others else "."
    if worst != rows[0]:
        detail += f" The worst was step {history.steps[worst]:,}, where {describe(worst)}."
    detail += f" {_spread(history, marks, counts)}"
    yield Finding("exploding", int(history.steps[rows[0]]), "Exploding gradient", detail)


def _vanishing(history: History, counts: np.ndarray) -> Iterator[Finding]:
    marks = history.vanishing
    rows = np.flatnonzero(marks.any(axis=1))
    if len(rows):
        detail = f"In {_names(history, np.flatnonzero(marks[rows[0]]))}. "
        detail += _spread(history, marks, counts)
        yield Finding("vanishing", int(history.steps[rows[0]]), "Vanishing gradient", detail)
    elif counts.any():
        yield _only_counted(history, "vanishing", counts)


def nonfinite_losses(run: Run) -> np.ndarray:
    """Marks the steps whose loss was NaN or Inf."""
    history = run.history
    marks = np.isin(history.steps, run.nan_losses)
    return marks if history.losses is None else marks | np.isinf(history.losses)


def _bad_loss(run: Run) -> Iterator[Finding]:
    steps = run.history.steps[nonfinite_losses(run)].tolist()
    if steps:
        detail = f"In all, {len(steps):,} steps, the last at step {steps[-1]:,}."
        detail = detail if len(steps) > 1 else "No other recorded loss was."
        yield Finding("nonfinite", steps[0], "NaN or Inf loss", detail)


def _skips(run: Run) -> Iterator[Finding]:
    history = run.history
    steps = history.steps[history.skipped].tolist()
    total = len(steps)
    if run.totals:
        total = max(total, run.totals.skips + int(history.skipped[_rows_after_totals(run)].sum()))
    if not total:
        return
    detail = f"The guard skipped {_count(total, 'step')}"
    detail += f", of which {len(steps):,} recorded." if total > len(steps) else "."
    streak = int(np.logical_and.accumulate(history.skipped[::-1]).sum())
    streak = run.latest.skip_streak if run.latest else streak
    if streak > 1:
        recorded = "" if run.latest else "recorded "
        detail += f" The run may be stuck: its last {streak:,} {recorded}steps were all skipped."
    yield Finding("skipped", steps[0] if total == len(steps) else None, "Skipped steps", detail)


def _all_clear(history: History) -> Finding:
    finite = np.flatnonzero(np.isfinite(history.global_norm))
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


def _blind_spots(run: Run) -> Iterator[str]:
    history = run.history
    if not np.isfinite(history.global_norm).any():
        return
    if history.bounds is not None and not np.isfinite(history.bounds).any():
        yield "No leaf had an upper bound, so none could count as exploding. Set `max_norm`."


def _leaves(
    history: History, counts: dict[str, np.ndarray], first_nonfinite: dict[int, int]
) -> Iterator[Leaf]:
    first = _first_steps(history, history.verdicts != 0)
    first |= {
        column: min(step, first.get(column, step)) for column, step in first_nonfinite.items()
    }
    for start in range(0, len(history.paths), _COLUMNS_AT_ONCE):
        block = np.ascontiguousarray(history.norms[:, start : start + _COLUMNS_AT_ONCE].T)
        for column, norms in enumerate(block, start):
            rows = np.flatnonzero(np.isfinite(norms))
            finite = norms[rows].astype(np.float64)
            yield Leaf(
                column=column,
                path=history.paths[column],
                last=float(norms[-1]) if len(norms) else math.nan,
                median=float(np.median(finite)) if len(rows) else math.nan,
                peak=float(finite.max()) if len(rows) else math.nan,
                peak_step=int(history.steps[rows[finite.argmax()]]) if len(rows) else None,
                first_flagged=first.get(column),
                **{kind: int(counts[kind][column]) for kind in VERDICTS},
            )


LEAF_HEADINGS = (
    *("leaf", "last", "median", "peak", "at step"),
    *("NaN/Inf", "exploding", "vanishing", "first flagged"),
)


def leaf_cells(leaf: Leaf, history: History) -> tuple[str, ...]:
    """A leaf's row of the table, under `LEAF_HEADINGS`."""
    is_nan = math.isnan(leaf.last) and len(history) and history.verdicts[-1, leaf.column]
    steps = ("-" if step is None else f"{step:,}" for step in (leaf.peak_step, leaf.first_flagged))
    return (
        list_paths([leaf.path]),
        "NaN" if is_nan else number(leaf.last),
        number(leaf.median),
        number(leaf.peak),
        next(steps),
        *(f"{count:,}" for count in (leaf.nonfinite, leaf.exploding, leaf.vanishing)),
        next(steps),
    )
