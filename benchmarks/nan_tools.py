"""`find_nan_origin`, `jax_debug_nans` and `checkify` on the same faults and clean programs.

Run it with `python -m benchmarks.nan_tools`. JAX's tools get credit if the line at fault is the
user's innermost one in any traceback that they give. They are not asked for phase or iteration.
"""

import argparse
import contextlib
import functools
import io
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.experimental import checkify

from benchmarks.harness import machine, markdown_table
from optax_gradguard import find_nan_origin
from tests.debug.cases import Case
from tests.debug.cases_control import CONTROL
from tests.debug.cases_layers import LAYERS
from tests.debug.cases_small import SMALL

GROUPS = {"Small": SMALL, "Layers": LAYERS, "Control flow": CONTROL}

Stack = list[tuple[str, int]]
"""Files and lines, outermost first."""


def stacks_of(error: BaseException | None) -> Iterator[Stack]:
    """An error's traceback, and those of its causes, where JAX puts the forward pass's line."""
    while error is not None:
        yield [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        error = error.__cause__ or error.__context__


def debug_nans(fn: Callable[..., Any], args: Sequence[Any], *, jit: bool) -> list[Stack]:
    gradient = eqx.filter_value_and_grad(fn)
    arrays, rest = eqx.partition(args, eqx.is_array)
    try:
        with jax.debug_nans(True), jax.disable_jit(not jit):
            jax.block_until_ready(jax.jit(lambda x: gradient(*eqx.combine(x, rest)))(arrays))
    except FloatingPointError as error:
        return list(stacks_of(error))
    return []


def checked(fn: Callable[..., Any], args: Sequence[Any]) -> list[Stack]:
    gradient = eqx.filter_value_and_grad(fn)
    arrays, rest = eqx.partition(args, eqx.is_array)
    check = checkify.checkify(lambda x: gradient(*eqx.combine(x, rest)), checkify.float_checks)
    failure: Any = jax.jit(check)(arrays)[0].get_exception()
    if failure is None:
        return []
    return [[(f.file_name, f.line_num) for f in reversed(failure.traceback_info.frames)]]


RIVALS = {
    "`jax_debug_nans`, under jit": functools.partial(debug_nans, jit=True),
    "`jax_debug_nans`, jit disabled": functools.partial(debug_nans, jit=False),
    "`checkify`, float checks": checked,
}


def innermost_lines(stacks: Iterable[Stack], file: str) -> set[int]:
    return {line for stack in stacks for _, line in [f for f in stack if f[0] == file][-1:]}


def judge(tool: str, case: Case) -> str:
    """One of "right", "wrong" (a false alarm, on a clean program), "silent" and "failed"."""
    fn, args = case.build()
    if tool not in RIVALS:
        origin = find_nan_origin(fn, *args)
        return "right" if case.is_answered_by(origin) else "wrong" if origin else "silent"
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            stacks = RIVALS[tool](fn, args)
    except Exception:
        return "failed"
    if not stacks:
        return "right" if case.phase is None else "silent"
    return "right" if innermost_lines(stacks, case.file) & case.lines else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="list every miss")
    parser.add_argument("--only", default="", help="run the tools with this in their name")
    options = parser.parse_args()
    cases = [(group, *item) for group, members in GROUPS.items() for item in members.items()]
    sizes = Counter(group if case.phase else "clean" for group, _, case in cases)
    rows = []
    for tool in filter(lambda tool: options.only in tool, ["`find_nan_origin`", *RIVALS]):
        counts: Counter[tuple[str, str]] = Counter()
        for group, name, case in cases:
            outcome = judge(tool, case)
            counts[group if case.phase else "clean", outcome] += 1
            if options.verbose and outcome != "right":
                print(f"{tool}: {outcome} on {name}", flush=True)
        right = [counts[group, "right"] for group in GROUPS]
        failed = sum(counts[group, "failed"] for group in sizes)
        rows.append([tool, *right, sum(right), counts["clean", "wrong"], failed])
        jax.clear_caches()
    header = [f"{group} ({sizes[group]})" for group in GROUPS]
    header += [f"All faults ({len(cases) - sizes['clean']})", f"False alarms ({sizes['clean']})"]
    print(f"{machine()}\n\n{markdown_table(['Tool', *header, 'Could not run'], rows)}")


if __name__ == "__main__":
    main()
