"""Fine-tunes pretrained distilgpt2 on Python's reference manual, at 100 times a good rate.

Needs `pip install huggingface_hub safetensors "tokenizers>=1"`, and downloads about 350 MB.
"""

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_transformer import load_text

import optax_gradguard as gg
from optax_gradguard.__main__ import main as command_line

TOO_HIGH = 100


def load_batches(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Batches of 4 windows of 32 tokens: one for each step, and 16 that are held out."""

    def windows(tokens: list[int], count: int) -> np.ndarray:
        starts = np.random.default_rng(0).integers(len(tokens) - 32, size=(count, 4, 1))
        return np.array(tokens)[starts + np.arange(33)]

    texts = [text.astype(np.uint8).tobytes().decode() for text in load_text()]
    tokens, held_out = gpt2.tokenize(gpt2.DISTILGPT2, texts)
    return windows(tokens, steps), windows(held_out, 16)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def train_step(tx: Any, params: Any, opt_state: Any, tokens: jax.Array) -> Any:
    loss, grads = jax.value_and_grad(gpt2.loss_fn)(params, tokens)
    updates, opt_state = tx.update(grads, opt_state, params, value=loss)
    return optax.apply_updates(params, updates), opt_state


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 at a rate far too high.")
    parser.add_argument("--rate", type=float, default=1e-4, help="the good rate")
    parser.add_argument("--steps", type=int, default=60, help="for each run; at least 20")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the page")
    args = parser.parse_args()
    if args.steps < 20:
        parser.error("--steps must be at least 20, to leave room for the warm-up")
    log = args.out / "distilgpt2.jsonl"
    args.out.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    pretrained, (batches, held_out) = gpt2.load_distilgpt2(), load_batches(args.steps)

    def adamw(rate: float) -> Any:
        schedule = optax.warmup_cosine_decay_schedule(0, rate, 6, args.steps)
        # With the rate in the state, the advice can name the one to use.
        return optax.inject_hyperparams(optax.adamw)(schedule)

    def clipped(rate: float) -> Any:
        return optax.chain(optax.clip_by_global_norm(1.0), adamw(rate))

    def held_out_loss(params: Any) -> float:
        return statistics.mean(float(jax.jit(gpt2.loss_fn)(params, batch)) for batch in held_out)

    high = TOO_HIGH * args.rate
    runs = {
        f"clipping, rate {args.rate:g}": clipped(args.rate),
        f"clipping, rate {high:g}": clipped(high),
        f"stabilize, rate {high:g}": gg.stabilize(adamw(high), history=args.steps),
    }
    losses, opt_state = {"before training": held_out_loss(jax.device_put(pretrained))}, None
    for name, tx in runs.items():
        params = jax.tree.map(jnp.array, pretrained)
        opt_state = tx.init(params)
        with gg.metrics.create_progress_bar(args.steps, name) as bar:
            for batch in batches:
                params, opt_state = jax.block_until_ready(train_step(tx, params, opt_state, batch))
                bar.update()
        losses[name] = held_out_loss(params)

    print("\nHeld-out loss", *(f"  {name:23} {x:.3f}" for name, x in losses.items()), sep="\n")
    print(f"\n{gg.diagnose(opt_state)}\n")
    with gg.writers.JsonlWriter(log) as writer:
        writer.write(opt_state)
    raise SystemExit(command_line(["report", str(log)]))


if __name__ == "__main__":
    main()
