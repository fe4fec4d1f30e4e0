"""The time, memory and compile time of `stabilize`, as ratios to bare AdamW."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg
from benchmarks.harness import (
    BIG,
    MANY,
    OptimizerStep,
    gpt_tree,
    interleave,
    machine,
    markdown_table,
)
from examples import char_transformer

ADAMW = optax.adamw(1e-3)
BARE = "bare AdamW"
VARIANTS = {
    BARE: ADAMW,
    "the guard": gg.guard_anomalous_norms(ADAMW),
    "stabilize": gg.stabilize(ADAMW),
    "with rollback": gg.stabilize(ADAMW, rollback=True),
    "apply_if_finite with clipping": optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(1.0), ADAMW), 10
    ),
}
# Rollback takes a snapshot at every 16th step, which a median of single steps would leave out.
_STEPS_TIMED_TOGETHER = 16


def _with_falling_loss(tx: Any) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any) -> Any:
        if not hasattr(state, "steps_seen"):
            return tx.update(grads, state, params)
        return tx.update(grads, state, params, value=1 / (1 + state.steps_seen))

    return optax.GradientTransformation(tx.init, update)


def _several(step: Callable[[], Any]) -> None:
    for _ in range(_STEPS_TIMED_TOGETHER):
        jax.block_until_ready(step())


def _size(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def optimizer_steps(tree: dict[str, int], rounds: int) -> None:
    """Prints the cost of the optimizer's step alone, with memory in units of the gradient."""
    grads = gpt_tree(**tree)

    def build(tx: Any) -> OptimizerStep:
        jax.clear_caches()
        return OptimizerStep(_with_falling_loss(tx), grads)

    steps = {name: build(tx) for name, tx in VARIANTS.items()}
    # The bare optimizer is the unit of every compile time, so it is taken before and after.
    unit = statistics.mean([steps[BARE].compile_seconds, build(ADAMW).compile_seconds])
    seconds = interleave({k: functools.partial(_several, x) for k, x in steps.items()}, rounds)
    print(f"{BARE}: {seconds[BARE] / _STEPS_TIMED_TOGETHER * 1e3:.1f} ms, compile {unit:.1f} s\n")
    rows = (
        [
            name,
            f"{seconds[name] / seconds[BARE]:.2f}",
            f"{step.extra_bytes / _size(grads):.3f}",
            f"{(_size(step.state) - _size(steps[BARE].state)) / _size(grads):.2f}",
            f"{step.compile_seconds / unit:.1f}",
        ]
        for name, step in steps.items()
        if name != BARE
    )
    print(markdown_table(["", "Step", "Temporary", "State", "Compile"], rows), flush=True)


def many_leaves() -> None:
    """Prints how the time to compile grows with the number of leaves."""
    print(markdown_table(["Leaves", f"Compile, {BARE}", "stabilize, to that"], []), end="")
    for blocks in (42, 125, 417):
        grads, seconds = gpt_tree(blocks, width=8, vocabulary=16), []
        for name in (BARE, "stabilize"):
            jax.clear_caches()
            seconds.append(OptimizerStep(_with_falling_loss(VARIANTS[name]), grads).compile_seconds)
        leaves = len(jax.tree.leaves(grads))
        # The last row takes minutes, so each is shown as it comes.
        print(f"| {leaves} | {seconds[0]:.1f} s | {seconds[1] / seconds[0]:.1f} |", flush=True)


def training_steps(rounds: int) -> None:
    """Prints the time of a whole training step of the demo's model."""
    batch = jnp.asarray(char_transformer.sample_windows(char_transformer.load_text()[0], (32,), 0))

    def stepper(tx: Any) -> Callable[[], Any]:
        model = char_transformer.CharTransformer(jax.random.key(0))
        params, static = eqx.partition(model, eqx.is_inexact_array)
        carry = params, tx.init(params)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def train(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
            model = eqx.combine(params, static)
            loss, grads = eqx.filter_value_and_grad(char_transformer.loss_fn)(model, batch)
            updates, state = tx.update(grads, state, params, value=loss)
            return optax.apply_updates(params, updates), state

        def step() -> Any:
            nonlocal carry
            carry = train(*carry, batch)
            return carry

        return functools.partial(_several, step)

    # The second bare run shows the noise.
    chosen = VARIANTS | {"bare again": ADAMW}
    seconds = interleave({name: stepper(tx) for name, tx in chosen.items()}, rounds)
    print(f"{BARE}: {seconds[BARE] / _STEPS_TIMED_TOGETHER * 1e3:.2f} ms\n")
    rows = ([name, f"{time / seconds[BARE]:.3f}"] for name, time in seconds.items() if name != BARE)
    print(markdown_table(["", "Whole step"], rows))


def main() -> None:
    parts = {
        "big": lambda: optimizer_steps(BIG, rounds=5),
        "many": lambda: optimizer_steps(MANY, rounds=10),
        "leaves": many_leaves,
        "train": lambda: training_steps(rounds=30),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine(), "\n")
    for part in parser.parse_args().parts:
        print(f"## {part}")
        parts[part]()


if __name__ == "__main__":
    main()
