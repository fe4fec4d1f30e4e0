"""Trains every model under every protection, and writes the tables and the plot."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness import machine
from benchmarks.rescue.peers import METHODS
from benchmarks.rescue.summary import Results, plot, tables
from benchmarks.rescue.training import run_all
from benchmarks.rescue.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # The adaptive rule is tuned on seeds below 100, never on these.
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    results: Results = {model: {} for model in args.models}
    for model in args.models:
        workload = WORKLOADS[model]()
        for method, protect in METHODS.items():
            print(f"{model}: {method}", file=sys.stderr, flush=True)
            results[model][method] = list(run_all(workload, protect, args.seeds))

    text = f"{machine()}, seeds {args.seeds}\n\n{tables(results)}"
    print(text)
    (args.out / "rescue.md").write_text(text, encoding="utf-8")
    (args.out / "rescue.json").write_text(json.dumps(results), encoding="utf-8")
    plot(results, args.out / "rescue.png")


if __name__ == "__main__":
    main()
