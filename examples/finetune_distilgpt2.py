"""Fine-tunes pretrained distilgpt2 on Python's reference manual, under the default guard.

Needs `pip install huggingface_hub safetensors "tokenizers>=1"`, and downloads about 350 MB.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_transformer import load_text
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import optax_gradguard as gg
from optax_gradguard.__main__ import main as command_line

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


def load_params() -> dict[str, Any]:
    """The pretrained weights, with those of the blocks stacked for `lax.scan`."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    stored = {name.removeprefix("transformer."): x for name, x in stored.items()}

    def layer(name: str) -> dict[str, np.ndarray]:
        return {kind: stored[f"{name}.{kind}"] for kind in ("weight", "bias")}

    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    blocks = [{part: layer(f"h.{i}.{part}") for part in parts} for i in range(LAYERS)]
    return {
        "wte": stored["wte.weight"],
        "wpe": stored["wpe.weight"],
        "h": jax.tree.map(lambda *xs: np.stack(xs), *blocks),
        "ln_f": layer("ln_f"),
    }


def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
    def norm(p: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * p["weight"] + p["bias"]

    def dense(p: Any, x: jax.Array) -> jax.Array:
        return x @ p["weight"] + p["bias"]

    def block(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        qkv = dense(p["attn.c_attn"], norm(p["ln_1"], x)).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
        x = x + dense(p["attn.c_proj"], mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense(p["mlp.c_fc"], norm(p["ln_2"], x)))
        return x + dense(p["mlp.c_proj"], hidden), None

    x = params["wte"][tokens[:, :-1]] + params["wpe"][: tokens.shape[1] - 1]
    logits = norm(params["ln_f"], jax.lax.scan(block, x, params["h"])[0]) @ params["wte"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Run:
    """One optimizer's params and state, and the time of each of its steps."""

    def __init__(self, tx: Any) -> None:
        self.params = jax.tree.map(jnp.array, load_params())
        self.opt_state = tx.init(self.params)
        self.seconds: list[float] = []

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, opt_state: Any, tokens: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
            updates, opt_state = tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, loss

        self._step = step

    def step(self, tokens: np.ndarray) -> float:
        start = time.perf_counter()
        result = jax.block_until_ready(self._step(self.params, self.opt_state, tokens))
        self.seconds.append(time.perf_counter() - start)
        self.params, self.opt_state, loss = result
        return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2, guarded and not.")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the page")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2: the first is spent compiling")
    log = args.out / "distilgpt2.jsonl"
    args.out.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    rng = np.random.default_rng(0)

    def windows(text: np.ndarray, count: int) -> np.ndarray:
        tokens = np.array(tokenizer.encode(text.astype(np.uint8).tobytes().decode()).ids)
        return tokens[rng.integers(len(tokens) - 128, size=(count, 2, 1)) + np.arange(129)]

    text, held_out_text = load_text()
    held_out, batches = windows(held_out_text, 8), windows(text, args.steps)

    def held_out_loss(run: Run) -> float:
        return statistics.mean(float(jax.jit(loss_fn)(run.params, batch)) for batch in held_out)

    # The unguarded twin takes turns with the guarded run, to show what the guard costs.
    adamw = optax.adamw(optax.linear_schedule(1e-5, 1e-4, 10))
    plain, guarded = Run(adamw), Run(gg.guard_anomalous_norms(adamw, stacked="['h']*"))
    before = held_out_loss(plain)
    with (
        gg.metrics.create_progress_bar(args.steps, "distilgpt2") as bar,
        gg.writers.JsonlWriter(log) as writer,
    ):
        for step, batch in enumerate(batches):
            order = (plain, guarded) if step % 2 else (guarded, plain)
            loss = {run: run.step(batch) for run in order}[guarded]
            writer.write(gg.read_report(guarded.opt_state), loss=loss)
            bar.update()
            bar.set_postfix(loss=loss)

    bare, ours = (statistics.median(run.seconds[1:]) for run in (plain, guarded))
    print(gg.read_report(guarded.opt_state))
    print(f"Held-out loss: {before:.3f} before, {held_out_loss(plain):.3f} unguarded, ", end="")
    print(f"{held_out_loss(guarded):.3f} guarded")
    print(f"Median step: {bare:.3f} s unguarded, {ours:.3f} s guarded, ratio {ours / bare:.3f}")
    raise SystemExit(command_line(["show", str(log)]) or command_line(["report", str(log)]))


if __name__ == "__main__":
    main()
