"""Trains the labelled runs, diagnoses their logs, and follows the advice."""

import argparse
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import optax_gradguard as gg
from benchmarks.diagnose import runs
from benchmarks.diagnose.advice import follow
from benchmarks.diagnose.baseline import first_alarm
from benchmarks.diagnose.models import DRIFT_BEGINS, STEPS
from benchmarks.diagnose.training import Setup, train
from benchmarks.harness import machine, markdown_table

_SEEDS = {"tuning": 1, "reported": 102}
# A run is cured if it makes this share of the progress of the same script without its bug.
_CURED = 0.8

Judge = Callable[[Path], tuple[str, str | None]]
"""From a log to a verdict and the code of the first finding."""


def _ours(source: object) -> tuple[str, str | None]:
    diagnosis = gg.diagnose(source)
    return diagnosis.verdict, diagnosis.findings[0].code if diagnosis.findings else None


def _with_less(log: Path, keeps_loss: bool) -> tuple[str, str | None]:
    """What a tracker or a guard would have recorded of the last phase."""
    history = gg.load_history(log)
    scalars = history.scalars if keeps_loss else {}
    events = history.events if keeps_loss else {}
    return _ours(dataclasses.replace(history, signals={}, scalars=scalars, events=events))


def _fixed(log: Path, watches_loss: bool) -> tuple[str, str | None]:
    code = first_alarm(gg.load_history(log), watches_loss=watches_loss)
    return "failing" if code else "healthy", code


JUDGES: dict[str, Judge] = {
    "`diagnose`": _ours,
    "given gradients and loss": functools.partial(_with_less, keeps_loss=True),
    "given gradients alone": functools.partial(_with_less, keeps_loss=False),
    "fixed thresholds": functools.partial(_fixed, watches_loss=True),
    "without their loss rule": functools.partial(_fixed, watches_loss=False),
}


def _scores(labelled: Sequence[runs.Labelled], logs: Sequence[Path]) -> str:
    lines = []
    for name, judge in JUDGES.items():
        results = [(run.cause, *judge(log)) for run, log in zip(labelled, logs, strict=True)]
        faulty, healthy = [x for x in results if x[0]], [x for x in results if not x[0]]
        counts = [
            (sum(code == cause for cause, _, code in faulty), faulty),
            (sum(verdict == "healthy" for _, verdict, _ in faulty), faulty),
            (sum(verdict == "failing" for _, verdict, _ in healthy), healthy),
            (sum(code is not None for _, _, code in healthy), healthy),
            (sum(verdict == "unknown" for _, verdict, _ in results), results),
        ]
        lines.append([name, *(f"{count} of {len(whole)}" for count, whole in counts)])
    headings = ["First finding is the cause", "Faulty, called healthy", "Healthy, called failing"]
    return markdown_table(["", *headings, "Healthy, with a finding", "Called unknown"], lines)


def _cure(setup: Setup, advice: str, seed: int) -> str:
    if (mended := follow(advice, setup)) is None:
        return "-"
    # The script as meant keeps its rate, unless the rate is the bug.
    meant = dataclasses.replace(setup.as_meant(), rate=min(setup.rate, 1.0))
    if mended.wiring == "frozen":
        meant = dataclasses.replace(meant, wiring="frozen")
    start, best = _train_once(meant.model, meant.optimizer, meant.rate, meant.wiring, seed)
    share = (start - train(mended, seed)[1]) / (start - best)
    return f"{'cured' if share >= _CURED else 'not cured'} ({share:.2f})"


@functools.cache
def _train_once(
    model: str, optimizer: str, rate: float, wiring: str | None, seed: int
) -> tuple[float, float]:
    return train(Setup(model, optimizer, rate=rate, wiring=wiring), seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=_SEEDS, default="reported")
    parser.add_argument(
        "--out", type=Path, default=Path("out/diagnose"), help="logs there are reused"
    )
    parser.add_argument("--no-cures", action="store_true")
    args = parser.parse_args()
    labelled, seed = getattr(runs, args.half.upper()), _SEEDS[args.half]
    logs = [args.out / args.half / f"{i}.jsonl" for i in range(len(labelled))]
    warnings.filterwarnings("ignore", message=".*went back")
    lines = []
    for run, log in zip(labelled, logs, strict=True):
        print(run.name, file=sys.stderr, flush=True)
        if not log.exists():
            train(run.setup, seed, log)
        diagnosis = gg.diagnose(log)
        first = diagnosis.findings[0] if diagnosis.findings else None
        found = f"{first.code} at {first.step}" if first else "-"
        if first and first.step and run.setup.slip in DRIFT_BEGINS:
            found += f" ({(first.step - DRIFT_BEGINS[run.setup.slip]) / STEPS:+.0%} of the run)"
        can_cure = first and run.cause and not args.no_cures
        cure = _cure(run.setup, first.advice, seed) if first and can_cure else "-"
        model = f"{run.setup.model}, {run.setup.optimizer}"
        lines.append([run.name, model, run.cause or "healthy", diagnosis.verdict, found, cure])
    cures = [line[-1] for line in lines if line[-1] != "-"]
    print(f"{machine()}\n\n{_scores(labelled, logs)}")
    print(f"The advice cured {sum(x.startswith('cured') for x in cures)} of {len(cures)}.\n")
    print(markdown_table(["Run", "Model", "Label", "Verdict", "First finding", "Advice"], lines))


if __name__ == "__main__":
    main()
