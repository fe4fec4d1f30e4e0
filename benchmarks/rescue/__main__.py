"""Trains every model under every method, and writes the tables and the plot."""

import argparse
import json
import sys
import time
from pathlib import Path

import jax

from benchmarks.harness import machine
from benchmarks.rescue.peers import CLIPPING, METHODS, QK_NORM, TUNED_APART
from benchmarks.rescue.summary import Results, plot, tables
from benchmarks.rescue.sweep import best_rate, cases, run_cases
from benchmarks.rescue.training import Trainer
from benchmarks.rescue.workloads import WORKLOADS, with_qk_norm

_IN_THE_README = ("transformer", "digits, SGD", "VAE", "LoRA")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Our rules and the best rates are tuned on seeds below 100, never on these.
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=METHODS,
        default=list(METHODS),
        help="those to run; the results of the others are read from --out, if they are there",
    )
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    folder = args.out / "rescue" / "-".join(map(str, args.seeds))
    folder.mkdir(parents=True, exist_ok=True)

    runs = []
    for model in args.models:
        workload, usual_rate = WORKLOADS[model](), None
        for method, protect in METHODS.items():
            path = folder / f"{model}; {method}.json"
            is_wanted = method in args.methods or (method == CLIPPING and not path.exists())
            if is_wanted and any(cases(model, method)):
                start = time.process_time()
                trainer = Trainer(with_qk_norm() if method == QK_NORM else workload, protect)
                rate = best_rate(trainer) if method in TUNED_APART or not usual_rate else usual_rate
                path.write_text(json.dumps(run_cases(trainer, model, method, rate, args.seeds)))
                seconds = time.process_time() - start
                print(f"{model}; {method}: rate {rate:.2g}, {seconds:.0f} s", file=sys.stderr)
            if path.exists():
                runs += json.loads(path.read_text())
                # Clipping comes first, and its best rate is the others' too.
                usual_rate = usual_rate or runs[-1]["best_rate"]
        jax.clear_caches()

    results = Results(runs)
    text = f"{machine()}, seeds {args.seeds}\n\n{tables(results)}"
    print(text)
    (args.out / "rescue.md").write_text(text, encoding="utf-8")
    for name, models in (
        ("rescue", results.swept),
        ("rates", [x for x in _IN_THE_README if x in results.swept]),
    ):
        if models:
            plot(results, models, args.out / f"{name}.png")


if __name__ == "__main__":
    main()
