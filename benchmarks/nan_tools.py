"""Our search, `jax_debug_nans` and `checkify` on public reports of NaN, and on their cures.

Run it with `python -m benchmarks.nan_tools`. `benchmarks/reports/` has the cases, and how they were
chosen. We get one answer, which must be a marked line. JAX's tools get credit if a marked line is
the case's innermost one in any traceback that they give.
"""

import argparse
import contextlib
import functools
import io
import linecache
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import checkify

import optax_gradguard as gg
from benchmarks.harness import machine, markdown_table
from benchmarks.reports import REPORTS
from benchmarks.reports.dropped import DROPPED
from benchmarks.reports.report import Report

Stack = list[tuple[str | None, int | None]]
"""Files and lines, outermost first."""

Tool = Callable[[Report, bool], list[Stack]]
"""From a report, and whether to cure it, to the places that a tool blames. No alarm gives none."""


def ours(report: Report, cured: bool) -> list[Stack]:
    fn, args = report.build(cured)
    origin = (gg.find_step_origin if report.whole_step else gg.find_nan_origin)(fn, *args)
    return [] if origin is None else [[(origin.file, origin.line)]]


def stacks_of(error: BaseException | None) -> Iterator[Stack]:
    """An error's traceback, and those of its causes, where JAX puts the forward pass's line."""
    while error is not None:
        yield [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        error = error.__cause__ or error.__context__


def debug_nans(report: Report, cured: bool, *, mode: str, infs: bool) -> list[Stack]:
    fn, args = report.program(cured=cured)
    try:
        with jax.debug_nans(True), jax.debug_infs(infs), jax.disable_jit(mode == "jit disabled"):
            jax.block_until_ready((jax.jit(fn) if mode == "under jit" else fn)(*args))
    except Exception as error:
        # JAX's own class of this error sometimes gets out, and is no FloatingPointError.
        if not type(error).__name__.endswith("FloatingPointError"):
            raise
        return list(stacks_of(error))
    return []


def checked(report: Report, cured: bool, *, checks: Any) -> list[Stack]:
    fn, args = report.program(cured=cured)
    failure: Any = jax.jit(checkify.checkify(fn, checks))(*args)[0].get_exception()
    if failure is None:
        return []
    return [[(f.file_name, f.line_num) for f in reversed(failure.traceback_info.frames)]]


OURS = "`find_nan_origin`, `find_step_origin`"
PEERS: dict[str, Tool] = {
    **{
        f"{flags}, {mode}": functools.partial(debug_nans, mode=mode, infs=infs)
        for flags, infs in [("`jax_debug_nans`", False), ("with `jax_debug_infs`", True)]
        for mode in ("under jit", "outer jit removed", "jit disabled")
    },
    "`checkify`, NaN checks": functools.partial(checked, checks=checkify.nan_checks),
    # Index checks add no hit, and raise an error on every case that has a `take_along_axis`.
    "`checkify`, float checks": functools.partial(checked, checks=checkify.float_checks),
}


def judge(tool: Tool, report: Report, *, cured: bool) -> str:
    """The word "right", or else what the tool did."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            stacks = tool(report, cured)
    except Exception as error:
        return f"raised {type(error).__name__}"
    if cured:
        return "false alarm" if stacks else "right"
    if not stacks:
        return "found nothing"
    inside = [[line for file, line in stack if file == report.file] for stack in stacks]
    named = [lines[-1] for lines in inside if lines and lines[-1]]
    if report.lines.intersection(named):
        return "right"
    if not named:
        return "named no line of the case"
    return f"named `{linecache.getline(report.file, named[-1]).strip()}`"


Outcomes = Mapping[Report, tuple[str, str]]
"""For each report, the outcome on its fault and on its cure."""


def best_of(tools: Sequence[Outcomes]) -> Outcomes:
    """Right wherever one tool is right, with a false alarm wherever one gives it."""
    return {
        report: (
            "right" if any(tool[report][0] == "right" for tool in tools) else "missed",
            "false alarm" if any(tool[report][1] == "false alarm" for tool in tools) else "right",
        )
        for report in tools[0]
    }


def score(outcomes: Outcomes) -> list[int]:
    hits = [report for report, (fault, _) in outcomes.items() if fault == "right"]
    steps = sum(report.whole_step for report in hits)
    alarms = sum(cure == "false alarm" for _, cure in outcomes.values())
    crashes = sum(outcome.startswith("raised") for both in outcomes.values() for outcome in both)
    return [len(hits) - steps, steps, len(hits), alarms, crashes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="list the misses of every tool")
    parser.add_argument("--only", default="", help="run the tools with this in their name")
    options = parser.parse_args()
    tools = {name: tool for name, tool in {OURS: ours, **PEERS}.items() if options.only in name}
    results: dict[str, Any] = {name: {} for name in tools}
    reports = []
    for report in REPORTS:
        # Another backend or version may round differently, or may have mended the fault.
        if report.is_finite(cured=False) or not report.is_finite(cured=True):
            print(f"Left out, as it does not reproduce here: {report.name}")
            continue
        reports.append(report)
        for name, tool in tools.items():
            results[name][report] = tuple(judge(tool, report, cured=c) for c in (False, True))
    misses = [
        [name, f"[{report.name}]({report.url})", outcome]
        for name, outcomes in results.items()
        for report, both in outcomes.items()
        for outcome in both
        if outcome != "right" and (options.verbose or name == OURS)
    ]
    if PEERS.keys() <= results.keys():
        results["any of JAX's tools"] = best_of([results[name] for name in PEERS])
    total, steps = len(reports), sum(report.whole_step for report in reports)
    header = ["Tool", f"Losses ({total - steps})", f"Steps ({steps})", f"All ({total})"]
    header += [f"False alarms ({total})", f"Crashes ({2 * total})"]
    print(f"{machine()}\n")
    print(markdown_table(header, [[name, *score(outcomes)] for name, outcomes in results.items()]))
    print(markdown_table(["Tool", "Miss", "What it did"], misses))
    for reason, threads in DROPPED.items():
        print(f"Dropped, {reason}: {sum(map(len, threads.values()))}")


if __name__ == "__main__":
    main()
