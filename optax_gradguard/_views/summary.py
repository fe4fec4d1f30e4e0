"""A run in short, with a line for each leaf: the source of both the page and `show`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optax_gradguard._diagnosis.counting import first_nonfinite_steps, first_steps, verdict_counts
from optax_gradguard._diagnosis.findings import Finding, find_trouble
from optax_gradguard._run.history import History
from optax_gradguard._run.ranking import worst_first
from optax_gradguard._run.run import VERDICTS, Run
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._text.numbers import count_of, number

_COLUMNS_AT_ONCE = 16


class LeafSummary(NamedTuple):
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
    maybe_earlier: bool
    """Whether it also exploded or vanished at steps that were not recorded."""


@dataclasses.dataclass(frozen=True)
class Summary:
    """A run in short: findings in the order in which they began, and leaves worst first."""

    extent: str
    findings: Sequence[Finding]
    leaves: Sequence[LeafSummary]
    notes: Sequence[str]


def summarize(run: Run) -> Summary:
    history = run.history
    counts = {kind: verdict_counts(run, kind) for kind in VERDICTS}
    first_nonfinite = first_nonfinite_steps(run)
    leaves = list(_leaves(history, counts, first_nonfinite))
    leaves = [leaves[i] for i in worst_first(**counts, sizes=[leaf.peak for leaf in leaves])]
    notes = [*run.notes, *_blind_spots(run)]
    return Summary(_extent(history), find_trouble(run, counts, first_nonfinite), leaves, notes)


def _extent(history: History) -> str:
    leaves = count_of(len(history.paths), "leaf", "leaves")
    if len(history) < 2:
        return f"{f'step {history.steps[0]:,}' if len(history) else 'no steps'}, {leaves}"
    first, last = history.steps[[0, -1]].tolist()
    recorded = f" ({len(history):,} recorded)" if len(history) <= last - first else ""
    return f"steps {first:,} to {last:,}{recorded}, {leaves}"


def _blind_spots(run: Run) -> Iterator[str]:
    history = run.history
    if not np.isfinite(history.global_norm).any():
        return
    if history.bounds is not None and not np.isfinite(history.bounds).any():
        yield "No leaf had an upper bound, so none could count as exploding. Set `max_norm`."


def _leaves(
    history: History, counts: dict[str, np.ndarray], first_nonfinite: dict[int, int]
) -> Iterator[LeafSummary]:
    first = first_steps(history, history.verdicts != 0)
    first |= {
        column: min(step, first.get(column, step)) for column, step in first_nonfinite.items()
    }
    unrecorded = sum(
        counts[kind] - np.count_nonzero(getattr(history, kind), axis=0)
        for kind in ("exploding", "vanishing")
    )
    maybe_earlier = np.greater(unrecorded, 0)
    for start in range(0, len(history.paths), _COLUMNS_AT_ONCE):
        block = np.ascontiguousarray(history.norms[:, start : start + _COLUMNS_AT_ONCE].T)
        for column, norms in enumerate(block, start):
            indices = np.flatnonzero(np.isfinite(norms))
            finite = norms[indices].astype(np.float64)
            yield LeafSummary(
                column=column,
                path=history.paths[column],
                last=float(norms[-1]) if len(norms) else math.nan,
                median=float(np.median(finite)) if len(indices) else math.nan,
                peak=float(finite.max()) if len(indices) else math.nan,
                peak_step=int(history.steps[indices[finite.argmax()]]) if len(indices) else None,
                first_flagged=first.get(column),
                maybe_earlier=bool(maybe_earlier[column]),
                **{kind: int(counts[kind][column]) for kind in VERDICTS},
            )


LEAF_HEADINGS = (
    *("leaf", "last", "median", "peak", "at step"),
    *("NaN/Inf", "exploding", "vanishing", "first flagged"),
)


def leaf_cells(leaf: LeafSummary, history: History) -> tuple[str, ...]:
    """A leaf's line of the table, under `LEAF_HEADINGS`."""
    is_nan = math.isnan(leaf.last) and len(history) and history.verdicts[-1, leaf.column]
    peak, first = ("-" if x is None else f"{x:,}" for x in (leaf.peak_step, leaf.first_flagged))
    if leaf.maybe_earlier:
        first = "unknown" if leaf.first_flagged is None else f"by {first}"
    return (
        list_paths([leaf.path]),
        "NaN" if is_nan else number(leaf.last),
        number(leaf.median),
        number(leaf.peak),
        peak,
        *(f"{count:,}" for count in (leaf.nonfinite, leaf.exploding, leaf.vanishing)),
        first,
    )
