"""Trains every problem under every method, and writes the tables and the plot.

Outcomes are kept in the folder `rescue` under --out, and a run that is there is not made again.
"""

import argparse
from pathlib import Path

import jax

from benchmarks.harness import machine
from benchmarks.rescue.peers import METHODS
from benchmarks.rescue.summary import TABLES, plot
from benchmarks.rescue.sweep import CASES, REAL, Runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="groups, or parts of names")
    parser.add_argument("--again", nargs="+", choices=METHODS, default=[], help="methods to rerun")
    parser.add_argument("--tuning", action="store_true", help="leave out the problems set aside")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    folder = args.out / "rescue"
    folder.mkdir(parents=True, exist_ok=True)
    names = [
        name
        for name, case in CASES.items()
        if any(x == case.group or x in name for x in args.only)
        and not (args.tuning and case.is_set_aside)
    ]
    # One problem at a time makes all its runs, so that only one model is in memory.
    for name in names:
        runs = Runs(name, folder)
        for method in args.again:
            runs.forget(method)
        for table, groups in TABLES.values():
            if runs.case.group in groups:
                table([runs])
        jax.clear_caches()

    text, problems = f"{machine()}\n", [Runs(name, folder) for name in names]
    for title, (table, groups) in TABLES.items():
        if chosen := [runs for runs in problems if runs.case.group in groups]:
            text += f"\n### {title}\n\n{table(chosen)}"
    print(text)
    (args.out / "rescue.md").write_text(text, encoding="utf-8")
    if real := [runs for runs in problems if runs.case.group == REAL]:
        plot(real, args.out / "rates.png")


if __name__ == "__main__":
    main()
