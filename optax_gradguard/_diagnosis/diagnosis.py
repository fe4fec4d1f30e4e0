"""From a run to a verdict and its findings, causes first."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._diagnosis.actions import sum_up
from optax_gradguard._diagnosis.case import LASTING_CODES, LEAST_STEPS, Case
from optax_gradguard._diagnosis.finding import Finding, as_dict, finding_lines, when
from optax_gradguard._diagnosis.rules import all_rules
from optax_gradguard._run.branching import branches_of
from optax_gradguard._run.find.finder import find_states
from optax_gradguard._run.model.history import History
from optax_gradguard._run.model.sources import Run, Source
from optax_gradguard._run.read.readings import run_of
from optax_gradguard._run.views.report import Report, as_history
from optax_gradguard._storage.opening import open_run
from optax_gradguard._text.numbers import count_of, number
from optax_gradguard._text.table import Styled, Table, as_rich

_VERDICTS = {
    "failing": "bold red",
    "rescued": "bold yellow",
    "unknown": "bold",
    "healthy": "bold green",
}
# Findings are dated by stretches, so a cause may show this share of the run after its symptom.
_SLACK = 0.1
# A few returns are all shown, and thousands still fit on one screen.
_BRANCHES_AT_EACH_END = 3


class SourceVerdict(NamedTuple):
    """The diagnosis of one source."""

    verdict: str
    findings: list[Finding]
    notes: list[str]
    unchecked: list[str]
    blind_spots: list[str]
    reason: str
    """For a source with no finding, what the verdict rests on."""


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What is wrong with a run, and what to do. Made by `diagnose`; print it to read it.

    Attributes:
        verdict: `"healthy"`; `"rescued"` if there were faults and they are over; `"failing"` if
            the run ends with one; or `"unknown"` if too little was recorded to say. Of several
            sources, the worst counts.
        findings: What went wrong: first what the run still suffers from, and each cause before
            its symptoms. A healthy run has none.
        notes: What was done, and what was seen that is no fault, in sentences.
        unchecked: What the record could not show, and what to record for that.
    """

    verdict: str
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    unchecked: tuple[str, ...]
    _sources: tuple[SourceVerdict, ...] = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return f"<Diagnosis: {self.verdict}, {count_of(len(self.findings), 'finding')}>"

    def __str__(self) -> str:
        return "\n".join(text for text, _ in diagnosis_lines(self, self.findings))

    def __rich__(self) -> Any:
        return as_rich(diagnosis_lines(self, self.findings))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def diagnose(source: Any) -> Diagnosis:
    """Reads the whole record of a run, and says what is wrong with it and what to do.

    The rules use whatever was recorded: the gradients alone, the loss, or all that `stabilize`
    keeps. A state holds its counts and the last `history` steps, and a log holds every step.

    Args:
        source: Any tree that holds states of ours, a `History`, the path of a log, or that of an
            Orbax checkpoint.

    Examples:
        >>> tx = gg.guard_anomalous_norms(optax.sgd(0.1))
        >>> _, opt_state = tx.update({"w": jnp.array(jnp.nan)}, tx.init({"w": 1.0}))
        >>> diagnosis = gg.diagnose(opt_state)
        >>> diagnosis.verdict, [(x.code, x.step, x.paths) for x in diagnosis.findings]
        ('rescued', [('nonfinite', 1, ("['w']",))])
    """
    if isinstance(source, str | os.PathLike):
        return diagnose_run(open_run(source, "source"))
    if isinstance(source, Report | History):
        history = as_history(source) if isinstance(source, Report) else source
        return diagnose_run(Run((Source(history.source or "", (), branches_of(history), 0),)))
    if not (states := find_states(source)):
        raise TypeError(
            "`source` must hold the state of `stabilize`, a guard or a tracker, or be a History or "
            f"the path of a log or a checkpoint; got a {type(source).__name__} with no such state."
        )
    return diagnose_run(run_of(states))


def diagnose_run(run: Run) -> Diagnosis:
    # A record may hold any NaN or Inf, and the rules count on comparisons with NaN being false.
    with np.errstate(all="ignore"):
        sources = [_diagnose_source(run, number) for number in range(len(run.sources))]
    vouching = [found for i, found in enumerate(sources) if _can_vouch(run, i)] or sources
    judged = [*vouching, *(found for found in sources if found.findings)]
    # What one source lacks, another may have: the loss goes with the main one.
    unchecked = [
        x for x in vouching[0].unchecked if all(x in found.unchecked for found in vouching)
    ]
    unchecked += [text for found in vouching for text in found.blind_spots]
    verdict = next(name for name in _VERDICTS if any(found.verdict == name for found in judged))
    ranked = sorted(sources, key=lambda found: list(_VERDICTS).index(found.verdict))
    notes = [
        f"{source.label}: {note}" if source.label and len(sources) > 1 else note
        for found, source in zip(sources, run.sources, strict=True)
        for note in found.notes
    ]
    return Diagnosis(
        verdict=verdict,
        findings=tuple(finding for found in ranked for finding in found.findings),
        notes=(*run.notes, *notes),
        unchecked=tuple(dict.fromkeys(unchecked)),
        _sources=tuple(sources),
    )


def _can_vouch(run: Run, number: int) -> bool:
    """Whether a source can show that a run learns. A second look at the same gradients cannot."""
    source = run.sources[number]
    if source.history.signal != "gradient":
        return False
    is_second_look = any(
        run.sources[other].history.paths == source.history.paths
        for other in itertools.takewhile(lambda i: i < number, run.by_member[source.member])
    )
    if not is_second_look or source.history.losses is not None:
        return True
    return Case(run, number, len(source.branches) - 1).is_guarded


def _diagnose_source(run: Run, number: int) -> SourceVerdict:
    cases = [Case(run, number, branch) for branch in range(len(run.sources[number].branches))]
    findings = _each_once([_causes_first(case) for case in cases])
    # What the run still suffers from is on the last branch, and leads.
    findings.sort(key=lambda found: not found[1])
    last = cases[-1]
    unchecked = [rule.unchecked(last) for rule in all_rules() if hasattr(rule, "unchecked")]
    unchecked = [text for text in unchecked if text]
    verdict, reason = _without_findings(last)
    if findings:
        verdict = "failing" if findings[0][1] else "rescued"
    notes = [note for note in [sum_up(cases), *last.notes] if note]
    ordered = [found for found, _ in findings]
    return SourceVerdict(verdict, ordered, notes, unchecked, [*_blind_spots(last)], reason)


def _each_once(branches: Sequence[list[tuple[Finding, bool]]]) -> list[tuple[Finding, bool]]:
    """Leaves out the findings that a later branch has too, as when a resume repeats its steps."""

    def key(x: Finding) -> tuple[Any, ...]:
        # A turn's message names its branch, so two returns to one step stay two.
        message = x.message if x.code in ("restarted", "rolled_back") else ""
        return x.code, x._title, x.paths, message, None if x.code in LASTING_CODES else x._span

    last = {key(x): number for number, found in enumerate(branches) for x, _ in found}
    return [pair for i, found in enumerate(branches) for pair in found if last[key(pair[0])] == i]


def _causes_first(case: Case) -> list[tuple[Finding, bool]]:
    """The findings in order, each with whether it is, or explains, a fault that has not passed."""
    found = [(finding, rule.EXPLAINS) for rule in all_rules() for finding in rule.find(case)]
    slack = _SLACK * float(np.ptp(case.history.steps)) + 1 if len(case.history) else 0

    def is_cause(one: int, other: int) -> bool:
        (cause, explains), (symptom, own) = found[one], found[other]
        if symptom.code not in explains or one == other:
            return False
        if cause.code in own:
            return cause._span[0] < symptom._span[0]
        if not cause._is_failing and cause.code in (
            "nonfinite",
            "spike",
            "restarted",
            "rolled_back",
        ):
            # A fault that passed explains only what began right with it.
            return 0 <= symptom._span[0] - cause._span[0] <= slack
        return cause._span[0] <= symptom._span[1] + slack

    numbers = range(len(found))
    symptoms = [[other for other in numbers if is_cause(one, other)] for one in numbers]
    matters = [any(found[i][0]._is_failing for i in [one, *symptoms[one]]) for one in numbers]
    left = sorted(
        numbers, key=lambda i: (not matters[i], found[i][0]._span[0], not found[i][0].paths)
    )
    order = []
    while left:
        first, seen = left[0], set()
        while causes := [i for i in left if first in symptoms[i] and i not in seen]:
            seen.add(first)
            first = causes[0]
        order.append(first)
        left.remove(first)
    results = []
    for place, i in enumerate(order):
        finding = found[i][0]
        causes = [
            found[j][0] for j in order[:place] if i in symptoms[j] and found[j][0]._is_failing
        ]
        if causes and finding.advice:
            # Its own advice would compete with that for its cause.
            advice = f"This may follow from a finding above ({causes[0].code}). Mend that first."
            finding = dataclasses.replace(finding, advice=advice)
        results.append((finding, matters[i]))
    return results


def _without_findings(case: Case) -> tuple[str, str]:
    """A run is called healthy only on evidence that it learns."""
    if not len(case.indices):
        only_statistics = case.history.vanishing_frac is not None
        return (
            "unknown",
            "There are element statistics only." if only_statistics else "Nothing was measured.",
        )
    if (norm := case.log_norm) is None:
        return (
            "unknown",
            f"With {count_of(len(case.indices), 'step')} recorded, it is too early to say.",
        )
    if (loss := case.loss) is not None:
        course = f"from {number(loss.start)} to {number(loss.end)}"
        if case.has_learned:
            return "healthy", f"The loss fell {course}."
        if (best := loss.levels.min()) < min(loss.start, loss.end) - 2 * loss.noise:
            back = f"it fell to {number(best)} and is back at {number(loss.end)}"
            return "unknown", f"No fault was found, but the loss is not at its best: {back}."
        is_level = loss.end - loss.levels.min() <= 2 * loss.noise
        if is_level and case.has_updates and case.history.steps[0] > len(case.history):
            return "healthy", f"The loss is level, {course}, and the updates are sound."
        return "unknown", f"No fault was found, but the loss has not clearly fallen: {course}."
    start, end = np.exp([max(norm.start, norm.levels[0]), norm.end])
    course = f"from {number(start)} to {number(end)}"
    if np.log(start / end) > max(2 * norm.noise, np.log(1.5)):
        return "healthy", f"The global norm fell {course}."
    return (
        "unknown",
        f"No fault was found, but nothing shows learning: the global norm went {course}.",
    )


def _blind_spots(case: Case) -> Iterator[str]:
    steps = case.history.steps[case.indices]
    if not case.is_long:
        yield (
            f"Trends, which take {LEAST_STEPS} recorded steps or more. Keep a ring with history=K, "
            "or write a log."
        )
    counted = case.branch.totals.step if case.branch.totals else 0
    later = steps[steps > counted]
    if len(later) and (missing := int(later[-1]) - counted - len(later)) > 0:
        yield (
            f"{count_of(missing, 'step')} that were neither recorded nor counted. "
            "writer.write(opt_state) also writes the state's counts."
        )


def headline(diagnosis: Diagnosis) -> str:
    """The verdict and its first cause, in one line."""
    if diagnosis.findings:
        first = diagnosis.findings[0]
        return f"{diagnosis.verdict.capitalize()}: {first._title}, {when(first)}."
    reason = next(x.reason for x in diagnosis._sources if x.verdict == diagnosis.verdict)
    return f"{diagnosis.verdict.capitalize()}: {reason}"


def shortened(findings: Sequence[Finding]) -> tuple[list[Finding], list[str]]:
    """The findings to show, and notes on the rest: of many branches, only the first and last."""
    branches: dict[tuple[int, str], dict[int, int]] = {}
    for x in findings:
        numbers = branches.setdefault((x._source_number, x.code), {})
        numbers.setdefault(x._branch, len(numbers))
    shown, hidden = [], {}
    for x in findings:
        numbers = branches[key := (x._source_number, x.code)]
        is_inner = (
            _BRANCHES_AT_EACH_END <= numbers[x._branch] < len(numbers) - _BRANCHES_AT_EACH_END
        )
        (hidden.setdefault(key, []) if is_inner else shown).append(x)
    return shown, [
        f"{count_of(len(rest), 'more finding')} of {rest[0].code} on other branches, the first at "
        f"{when(rest[0])} and the last at {when(rest[-1])}. `show --json` lists all."
        for rest in hidden.values()
    ]


def diagnosis_lines(
    diagnosis: Diagnosis, findings: Sequence[Finding], sweep: Sequence[Table] = ()
) -> list[Styled]:
    """A diagnosis for a terminal, with some of its findings."""
    lines = [(headline(diagnosis), _VERDICTS[diagnosis.verdict])]
    for table in sweep:
        lines += [("", ""), *table.styled()]
    findings, left_out = shortened(findings)
    lines += [("", "")] if findings else []
    lines += [line for finding in findings for line in finding_lines(finding)]
    closing = [(f"Note: {note}", "") for note in [*left_out, *diagnosis.notes]]
    closing += [(f"Not checked: {text}", "dim") for text in diagnosis.unchecked]
    return [*lines, ("", ""), *closing] if closing else lines


def as_json(diagnosis: Diagnosis, run: Run) -> dict[str, Any]:
    """A diagnosis for scripts."""
    return {
        "verdict": diagnosis.verdict,
        "findings": list(map(as_dict, diagnosis.findings)),
        "notes": diagnosis.notes,
        "unchecked": diagnosis.unchecked,
        "sources": [
            {"name": source.name, "member": source.member, "verdict": found.verdict}
            for source, found in zip(run.sources, diagnosis._sources, strict=True)
        ],
    }
