"""The cost of `track_grad_stats` and of histograms: `python -m benchmarks.element_stats`."""

import argparse
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import harness
from optax_gradguard import track_grad_stats
from optax_gradguard.metrics import MetricsHistogram

_EVERY = 100


def separate_reductions(threshold: float = 1e-6) -> optax.GradientTransformation:
    """The same three statistics as one would first write them."""

    def measure(tree: Any) -> jax.Array:
        magnitudes = map(jnp.abs, jax.tree.leaves(tree))
        return jnp.array([[x.mean(), x.max(), (x < threshold).mean()] for x in magnitudes])

    return optax.GradientTransformation(measure, lambda grads, *_: (grads, measure(grads)))


def statistics_alone(grads: Any) -> str:
    """Times the statistics with no optimizer around them."""
    calls, memory = {}, {}
    for name, tx in {
        "separate reductions": separate_reductions(),
        "`track_grad_stats`": track_grad_stats(),
    }.items():
        state = tx.init(grads)
        compiled = jax.jit(lambda g, s, tx=tx: tx.update(g, s)[1]).lower(grads, state).compile()
        calls[name] = functools.partial(compiled, grads, state)
        memory[name] = compiled.memory_analysis().temp_size_in_bytes
    return _speedups(harness.interleave(calls, rounds=15), memory)


def with_adamw(grads: Any) -> str:
    """Times whole optimizer steps. That of `every` is the mean over full periods."""
    trackers = {
        "AdamW": optax.identity(),
        "with separate reductions": separate_reductions(),
        "with `track_grad_stats()`": track_grad_stats(),
        "with `histogram_bins=64`": track_grad_stats(histogram_bins=64),
        f"with `every={_EVERY}`": track_grad_stats(every=_EVERY),
    }
    steps = {
        name: harness.OptimizerStep(optax.chain(tracker, optax.adamw(1e-3)), grads)
        for name, tracker in trackers.items()
    }
    bare, *_, sampled = steps
    seconds = harness.interleave({name: steps[name] for name in steps if name != sampled}, 15)
    ratios = {name: time / seconds[bare] for name, time in seconds.items()}
    ratios[sampled] = _ratio_of_totals(steps[sampled], steps[bare], 2 * _EVERY)
    size = sum(x.nbytes for x in jax.tree.leaves(grads))
    return harness.markdown_table(
        ["Step", "Time, to AdamW", "Extra memory, to the gradient", "Compile, to AdamW"],
        [
            [
                name,
                f"{ratios[name]:.2f}",
                f"{step.extra_bytes / size:.3f}",
                f"{step.compile_seconds / steps[bare].compile_seconds:.1f}",
            ]
            for name, step in steps.items()
        ],
    )


def histograms() -> str:
    """Times 64 bins of 17M normal values."""
    values = jnp.asarray(np.random.default_rng(0).standard_normal((4096, 4096), np.float32))
    functions = {
        "`jnp.histogram`": lambda x: jnp.histogram(x, 64),
        "`MetricsHistogram.from_array`": MetricsHistogram.from_array,
    }
    compiled: Any = {name: jax.jit(f).lower(values).compile() for name, f in functions.items()}
    calls = {name: functools.partial(f, values) for name, f in compiled.items()}
    memory = {name: f.memory_analysis().temp_size_in_bytes for name, f in compiled.items()}
    return _speedups(harness.interleave(calls, rounds=9), memory)


def _ratio_of_totals(step: harness.OptimizerStep, bare: harness.OptimizerStep, n: int) -> float:
    # A median would leave out the rare steps that measure.
    totals = {step: 0.0, bare: 0.0}
    jax.block_until_ready(step())
    for _ in range(n):
        for variant in totals:
            start = time.perf_counter()
            jax.block_until_ready(variant())
            totals[variant] += time.perf_counter() - start
    return totals[step] / totals[bare]


def _speedups(seconds: dict[str, float], memory: dict[str, int]) -> str:
    baseline = next(iter(seconds.values()))
    return harness.markdown_table(
        ["", "Time", "Speed-up", "Extra memory"],
        [
            [name, f"{1e3 * t:.3g} ms", f"{baseline / t:.1f}", f"{memory[name] / 1e6:.1f} MB"]
            for name, t in seconds.items()
        ],
    )


def main() -> None:
    tables = {
        "statistics": lambda: statistics_alone(harness.gpt_tree(**harness.BIG)),
        "histogram": histograms,
        "step": lambda: with_adamw(harness.gpt_tree(**harness.BIG)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    names = parser.parse_args().only
    print(harness.machine(), end="\n\n")
    for name in names:
        print(name, tables[name](), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
