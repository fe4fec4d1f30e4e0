"""The time, memory and size of the report page for a long run: `python -m benchmarks.report_page`.

The page is built by the command line in a process of its own, so its time includes the imports.
"""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import optax_gradguard as gg
from benchmarks.harness import machine, markdown_table

_STEPS_A_WRITE = 1000
_BY_STEP = ("steps", "norms", "verdicts", "global_norm", "skipped", "bounds", "actions", "scalars")
_KINDS = [
    f"['{layer}']['{name}']"
    for layer in ("norm1", "qkv", "out", "norm2", "up", "down")
    for name in ("bias", "kernel")
]


def write_log(path: Path, steps: int, leaves: int, is_adaptive: bool) -> None:
    """Logs a made-up run, with spikes, NaNs and a leaf that dies."""
    rng = np.random.default_rng(0)
    paths = tuple(f"['blocks'][{i // len(_KINDS)}]{_KINDS[i % len(_KINDS)]}" for i in range(leaves))
    levels = np.resize(rng.normal(-3, 1, len(_KINDS)), leaves) - np.linspace(0, 2, leaves)
    with gg.writers.JsonlWriter(path) as writer:
        for start in range(1, steps + 1, _STEPS_A_WRITE):
            step = np.arange(start, min(start + _STEPS_A_WRITE, steps + 1))
            usual = np.exp(levels - 0.2 * np.log(step[:, None] + 100))
            usual[step > 0.7 * steps, leaves // 2] = 1e-10
            norms = usual * rng.lognormal(0, 0.2, usual.shape)
            norms[rng.random(usual.shape) < 3e-6] *= 1000
            norms[step % 23_456 == 0, : leaves // 3] = np.nan
            bounds = usual * rng.uniform(5.9, 6.1, usual.shape)
            bounds = bounds if is_adaptive else np.ones_like(bounds)
            verdicts = np.select([np.isnan(norms), norms > bounds, norms < 1e-8], [3, 1, 2])
            history = gg.History(
                steps=step,
                paths=paths,
                norms=norms.astype(np.float32),
                verdicts=verdicts.astype(np.uint8),
                global_norm=np.linalg.norm(norms, axis=1).astype(np.float32),
                skipped=np.isnan(norms).any(axis=1),
                bounds=bounds.astype(np.float32),
            )
            loss = 2 + 30 / np.sqrt(step + 15) + rng.normal(0, 0.03, len(step))
            writer.write(history, loss=loss)


def parse_seconds(log: Path) -> float:
    """The time of `json.loads` over the lines, keeping nothing."""
    start = time.perf_counter()
    with log.open(encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
    return time.perf_counter() - start


def build_page(log: Path, page: Path, checkout: Path | None = None) -> tuple[float, int]:
    """The seconds and the peak resident bytes of `optax-gradguard report`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "optax_gradguard", "report", log, "-o", page]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("The page could not be built.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_format_1(log: Path) -> Path:
    """A copy that 0.1.0 can read. This log has one source, and so only its first lines differ."""
    copy = log.with_suffix(".v1.jsonl")
    with log.open(encoding="utf-8") as lines, copy.open("w", encoding="utf-8") as out:
        header, first = json.loads(next(lines)), json.loads(next(lines))
        del first["reached"]
        out.write(f"{json.dumps(header | {'version': 1})}\n{json.dumps(first)}\n")
        shutil.copyfileobj(lines, out)
    return copy


def rule_seconds(log: Path) -> tuple[float, float, float]:
    """The time to read the log, to diagnose it, and to diagnose its first half."""
    start = time.perf_counter()
    history = gg.load_history(log)
    times = [time.perf_counter() - start]
    for length in (len(history), len(history) // 2):
        part = jax.tree.map(
            lambda x, n=length: x[:n], {name: getattr(history, name) for name in _BY_STEP}
        )
        part = dataclasses.replace(history, **part)
        start = time.perf_counter()
        gg.diagnose(part)
        times.append(time.perf_counter() - start)
    return times[0], times[1], times[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--leaves", type=int, default=300)
    parser.add_argument("--bounds", choices=["adaptive", "fixed"], default="adaptive")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the page, and for a log to reuse")
    parser.add_argument("--baseline", type=Path, help="a checkout of 0.1.0 to compare with")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        name = f"{arguments.steps}x{arguments.leaves}-{arguments.bounds}.jsonl"
        log = (arguments.keep or Path(scratch)) / name
        page = log.with_suffix(".html")
        if not log.exists():
            write_log(log, arguments.steps, arguments.leaves, arguments.bounds == "adaptive")
        old_log = arguments.baseline and in_format_1(log.absolute())
        rounds, old_rounds = [], []
        for _ in range(arguments.rounds):
            if old_log:
                old_rounds.append(build_page(old_log, page.absolute(), arguments.baseline))
            rounds.append((parse_seconds(log), *build_page(log, page)))
        parsing, building, memory = zip(*rounds, strict=True)
        ratio = statistics.median(b / p for b, p in zip(building, parsing, strict=True))
        rows = [
            ("Size of the log", f"{log.stat().st_size / 1e6:.0f} MB", ""),
            ("`json.loads` over its lines", f"{statistics.median(parsing):.1f} s", ""),
            ("`optax-gradguard report`", f"{statistics.median(building):.1f} s", ""),
            ("Ratio of the two", f"{ratio:.2f}", "under 3"),
            ("Peak memory", f"{max(memory) / 1e6:.0f} MB", "under 1 GB"),
            ("Size of the page", f"{page.stat().st_size / 1e6:.1f} MB", "under 10 MB"),
        ]
        if old_rounds:
            old_times, old_memory = zip(*old_rounds, strict=True)
            slower = statistics.median(
                new / old for new, old in zip(building, old_times, strict=True)
            )
            rows.append(("Time, to 0.1.0", f"{slower:.2f}", "at most 1.2"))
            rows.append(
                ("Peak memory, to 0.1.0", f"{max(memory) / max(old_memory):.2f}", "at most 1.2")
            )
        reading, whole, half = rule_seconds(log)
        rows.append(("The rules, to reading the log", f"{whole / reading:.2f}", "at most 0.3"))
        rows.append(("The rules, to those on half the steps", f"{whole / half:.2f}", "about 2"))
    print(machine())
    size = f"{arguments.steps:,} steps by {arguments.leaves:,} leaves, {arguments.bounds} bounds"
    print(markdown_table([size, "Measured", "Target"], rows))


if __name__ == "__main__":
    main()
