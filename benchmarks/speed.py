"""What tracking and guarding cost: step time, memory, compile time and reading."""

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
    LARGE,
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
HAND_WRITTEN = "hand-written tree of norms"
COMPILES = 3
ACTIONS = ("flag", "clip", "zero", "skip_leaf", "skip_step")


def tree_of_norms() -> optax.GradientTransformation:
    """What people write by hand: a scalar for each leaf, in a tree like the params."""
    return optax.GradientTransformation(
        lambda params: jax.tree.map(lambda _: jnp.zeros(()), params),
        lambda grads, state, params=None: (
            grads,
            jax.tree.map(lambda g: jnp.sqrt(jnp.sum(g * g)), grads),
        ),
    )


def with_a_loss(tx: Any) -> optax.GradientTransformation:
    """Passes `value=` at every step. An element of the gradient stands in for the loss."""
    return optax.GradientTransformation(
        tx.init,
        lambda grads, state, params=None: tx.update(
            grads, state, params, value=jax.tree.leaves(grads)[0].ravel()[0]
        ),
    )


def variants() -> dict[str, Any]:
    """Every optimizer that is timed, by name."""
    guard = functools.partial(gg.guard_anomalous_norms, ADAMW)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    return {
        BARE: ADAMW,
        "track": optax.chain(gg.track_grad_norms(), ADAMW),
        "track, adaptive, history=128": optax.chain(
            gg.track_grad_norms(max_norm=gg.adaptive(), history=128), ADAMW
        ),
        "guard, defaults": guard(),
        "guard, with the loss": with_a_loss(guard()),
        **{f"{a}, fixed bound": guard(action=a, max_norm=1e3) for a in ACTIONS},
        **{f"{a}, adaptive, history=128": guard(action=a, history=128) for a in ACTIONS},
        "skip_step, max_global_norm": guard(action="skip_step", max_global_norm=1.0),
        HAND_WRITTEN: optax.chain(tree_of_norms(), ADAMW),
        "clip_by_global_norm": clipped,
        "apply_if_finite": optax.apply_if_finite(ADAMW, 10),
        "apply_if_finite(clip_by_global_norm)": optax.apply_if_finite(clipped, 10),
    }


def optimizer_steps(chosen: dict[str, Any], tree: dict[str, int], rounds: int) -> None:
    """Prints step time, extra memory and the median compile time on one tree."""
    grads = gpt_tree(**tree)
    leaves = jax.tree.leaves(grads)
    print(f"{len(leaves)} leaves, {sum(x.nbytes for x in leaves) / 1e6:.0f} MB of gradient")
    steps, compiles = {}, {name: [] for name in chosen}
    for _ in range(COMPILES):
        for name, tx in chosen.items():
            steps[name] = _fresh_step(tx, grads)
            compiles[name].append(steps[name].compile_seconds)
    unit = statistics.median(compiles[BARE])
    seconds = interleave(steps, rounds)
    print(f"{BARE}: step {seconds[BARE] * 1e3:.2f} ms, compile {unit:.1f} s\n")
    rows = (
        [
            name,
            f"{seconds[name] / seconds[BARE]:.2f}",
            f"{step.extra_bytes / 1e6:.2f}",
            f"{statistics.median(compiles[name]) / unit:.2f}",
        ]
        for name, step in steps.items()
        if name != BARE
    )
    print(markdown_table(["", "Step", "Extra MB", "Compile"], rows), flush=True)


def _fresh_step(tx: Any, grads: Any) -> OptimizerStep:
    jax.clear_caches()
    return OptimizerStep(tx, grads)


def reading(rounds: int) -> None:
    """Prints the time of `read_report` beside that of fetching a tree of scalars."""
    grads = gpt_tree(**MANY)
    states = {}
    for name in ("guard, defaults", HAND_WRITTEN):
        step = OptimizerStep(variants()[name], grads)
        # An array remembers its first transfer, so every read needs a state of its own.
        states[name] = [jax.device_put(step()[1], may_alias=False) for _ in range(rounds + 2)]
    unread = {name: iter(jax.block_until_ready(found)) for name, found in states.items()}

    def by_hand() -> int:
        norms = jax.tree.leaves_with_path(jax.device_get(next(unread[HAND_WRITTEN])[0]))
        return len({jax.tree_util.keystr(path): float(norm) for path, norm in norms})

    def ours() -> int:
        return len(gg.read_report(next(unread["guard, defaults"])).norms)

    seconds = interleave({"by hand": by_hand, "ours": ours}, rounds)
    print(
        f"read_report {seconds['ours'] * 1e3:.2f} ms, a tree of scalars "
        f"{seconds['by hand'] * 1e3:.2f} ms: {seconds['by hand'] / seconds['ours']:.1f} times "
        "as fast\n"
    )


def training_steps(chosen: dict[str, Any], rounds: int) -> None:
    """Prints the time of a whole training step of the demo's model."""
    batch = jnp.asarray(char_transformer.sample_windows(char_transformer.load_text()[0], (32,), 0))

    def stepper(tx: Any) -> Callable[[], Any]:
        model = char_transformer.CharTransformer(jax.random.key(0))
        params, static = eqx.partition(model, eqx.is_inexact_array)
        carry = (params, tx.init(params))

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def train(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
            grads = eqx.filter_grad(char_transformer.loss_fn)(eqx.combine(params, static), batch)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        def step() -> Any:
            nonlocal carry
            carry = train(*carry, batch)
            return carry

        return step

    # The second bare run shows the noise.
    seconds = interleave(
        {n: stepper(tx) for n, tx in (chosen | {"bare again": ADAMW}).items()}, rounds
    )
    print(f"{BARE}: {seconds[BARE] * 1e3:.2f} ms\n")
    rows = ([name, f"{time / seconds[BARE]:.3f}"] for name, time in seconds.items() if name != BARE)
    print(markdown_table(["", "Whole step"], rows))


def main() -> None:
    everything = variants()
    headline = (BARE, "track", "skip_step, fixed bound", "clip, adaptive, history=128")

    def pick(names: Any) -> dict[str, Any]:
        return {name: everything[name] for name in (BARE, *(args.only or names))}

    parts: dict[str, Callable[[], None]] = {
        "big": lambda: optimizer_steps(pick(everything), BIG, rounds=30),
        "many": lambda: optimizer_steps(pick(everything), MANY, rounds=200),
        "3000": lambda: optimizer_steps(pick(headline), MANY | {"blocks": 250}, rounds=30),
        "read": lambda: reading(rounds=50),
        "train": lambda: training_steps(pick(headline), rounds=500),
    }
    if jax.default_backend() != "cpu":
        # On an accelerator, the host's dispatch takes longer than a step on the smaller trees.
        peers = ("guard, defaults", "clip_by_global_norm", "apply_if_finite")
        parts["large"] = lambda: optimizer_steps(pick(headline + peers), LARGE, rounds=50)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--only", nargs="+", choices=everything, metavar="VARIANT")
    args = parser.parse_args()
    print(machine(), "\n")
    for part in args.parts:
        print(f"## {part}")
        parts[part]()


if __name__ == "__main__":
    main()
