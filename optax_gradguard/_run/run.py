"""All that a log or a checkpoint tells about a run."""

import dataclasses
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from optax_gradguard._core.state import Verdict
from optax_gradguard._run.history import History
from optax_gradguard._run.report import Report

VERDICTS = {
    "nonfinite": Verdict.NONFINITE,
    "exploding": Verdict.EXPLODING,
    "vanishing": Verdict.VANISHING,
}
STATISTICS = ("mean_abs", "max_abs", "vanishing_frac")


class Totals(NamedTuple):
    """What a state had counted from `init` up to `step`, whether or not those steps were kept."""

    step: int
    skips: int
    counts: Mapping[str, Mapping[str, int]]
    """By verdict, then by path."""
    first_nonfinite: Mapping[str, int]

    @classmethod
    def of(cls, report: Report) -> "Totals":
        counts = {kind: {path: n[kind] for path, n in report.counts.items()} for kind in VERDICTS}
        return cls(report.step, report.total_skips, counts, report.first_nonfinite)

    def without(self, earlier: Mapping[str, "Totals"]) -> "Totals":
        """For some paths, takes off what had been counted at an earlier time."""
        counts = {kind: dict(by_path) for kind, by_path in self.counts.items()}
        first = dict(self.first_nonfinite)
        for path, then in earlier.items():
            for kind, by_path in counts.items():
                by_path[path] = max(by_path.get(path, 0) - then.counts[kind].get(path, 0), 0)
            if path in then.first_nonfinite:
                first.pop(path, None)
        return self._replace(counts=counts, first_nonfinite=first)

    def with_others(self, earlier: "Totals | None", paths: Container[str]) -> "Totals":
        """Adds what earlier totals say about leaves other than `paths`."""
        if earlier is None:
            return self

        def join(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
            return {path: n for path, n in old.items() if path not in paths} | dict(new)

        counts = {kind: join(earlier.counts[kind], self.counts[kind]) for kind in VERDICTS}
        first = join(earlier.first_nonfinite, self.first_nonfinite)
        return self._replace(counts=counts, first_nonfinite=first)


@dataclasses.dataclass(frozen=True)
class Run:
    """A history, with what its source knows beyond it.

    Attributes:
        history: The steps that were kept.
        totals: The latest counts since `init`, if known.
        nan_losses: The steps whose loss was NaN. In a `History`, so is a loss that nobody logged.
        notes: What the reader should know about the source, in sentences.
        latest: The last step in full, which a checkpoint has.
    """

    history: History
    totals: Totals | None = None
    nan_losses: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    latest: Report | None = None


def one_step(report: Report) -> History:
    """A report as a history. At step 0 nothing has been measured, so its norms are unrecorded."""
    paths = tuple(report.norms)
    verdicts = np.zeros((1, len(paths)), np.uint8)
    for kind, code in VERDICTS.items():
        if flagged := getattr(report, kind):
            verdicts[0, [path in flagged for path in paths]] = code
    unmeasured = 0.0 if report.step else np.nan
    return History(
        steps=np.array([report.step], np.int64),
        paths=paths,
        norms=np.array([list(report.norms.values())], np.float64) + unmeasured,
        verdicts=verdicts,
        global_norm=np.array([report.global_norm + unmeasured]),
        skipped=np.array([report.skipped]),
        bounds=np.array([[report.bounds.get(path, np.inf) for path in paths]]) + unmeasured,
        stacked=report._stacked.intersection(paths),
    )
