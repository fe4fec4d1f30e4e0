"""The trees, the timer and the tables that the benchmarks share."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

BIG = {"blocks": 8, "width": 512, "vocabulary": 16_384}
LARGE = {"blocks": 24, "width": 1024, "vocabulary": 32_768}
MANY = {"blocks": 48, "width": 32, "vocabulary": 256}


def gpt_tree(blocks: int, width: int, vocabulary: int, seed: int = 0) -> dict[str, Any]:
    """Random values shaped like a GPT: an embedding, and 12 leaves for each block."""
    rng = np.random.default_rng(seed)

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(0.01 * rng.standard_normal(shape, np.float32))

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"kernel": draw(inputs, outputs), "bias": draw(outputs)}

    def block() -> dict[str, Any]:
        return {
            "norm1": {"scale": draw(width), "bias": draw(width)},
            "qkv": dense(width, 3 * width),
            "out": dense(width, width),
            "norm2": {"scale": draw(width), "bias": draw(width)},
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width),
        }

    return {"embedding": draw(vocabulary, width), "blocks": [block() for _ in range(blocks)]}


class OptimizerStep:
    """One jitted `update` and `apply_updates`, with params and state donated. Call it to step."""

    def __init__(self, tx: Any, grads: Any) -> None:
        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.grads = grads
        self.params = jax.tree.map(jnp.copy, grads)
        self.state = tx.init(self.params)
        start = time.perf_counter()
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, grads)
        self.compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - start
        self.extra_bytes: int = self.compiled.memory_analysis().temp_size_in_bytes

    def __call__(self) -> Any:
        self.params, self.state = self.compiled(self.params, self.state, self.grads)
        return self.params, self.state


def interleave(variants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median seconds of each variant, taking turns in a shuffled order after a warm-up."""
    rng = np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds + 2):
        for name in rng.permutation(list(variants)).tolist():
            start = time.perf_counter()
            jax.block_until_ready(variants[name]())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def fresh_process_options(description: str | None) -> argparse.Namespace:
    """The options of a benchmark that calls itself, with `--measure`, for each measurement."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the problems with this in their name")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def machine() -> str:
    """One line on what a benchmark ran on."""
    return (
        f"{jax.devices()[0].device_kind} x{jax.device_count()}, {os.cpu_count()} cores, "
        f"jax {jax.__version__}, optax {optax.__version__}"
    )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A table as the docs hold it."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
