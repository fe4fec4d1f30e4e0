"""Fine-tunes pretrained distilgpt2 on Python's reference manual, at a rate that is too high.

Needs `pip install huggingface_hub safetensors "tokenizers>=1"`, and downloads about 350 MB.
"""

import argparse
import functools
import statistics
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


METHODS = {
    "rollback": lambda adamw: gg.stabilize(adamw, rollback=True, stacked="['h']*"),
    "limit": lambda adamw: gg.stabilize(adamw, stacked="['h']*"),
    "clipping": lambda adamw: optax.chain(
        gg.track_grad_norms(stacked="['h']*"), optax.clip_by_global_norm(1.0), adamw
    ),
}


def load_batches(steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Batches of 4 windows of 32 tokens: one for each step, and 16 that are held out."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()

    def windows(text: np.ndarray, count: int, seed: int) -> np.ndarray:
        tokens = np.array(tokenizer.encode(text.astype(np.uint8).tobytes().decode()).ids)
        starts = np.random.default_rng(seed).integers(len(tokens) - 32, size=(count, 4, 1))
        return tokens[starts + np.arange(33)]

    text, held_out_text = load_text()
    return windows(text, steps, seed), windows(held_out_text, 16, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 at a high rate.")
    parser.add_argument("--rate", type=float, default=1e-3, help="a good one is 1e-4")
    parser.add_argument("--method", choices=METHODS, default="rollback")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=102, help="for the order of the batches")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the page")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    log = args.out / "distilgpt2.jsonl"
    args.out.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)

    tx = METHODS[args.method](optax.adamw(optax.linear_schedule(args.rate / 10, args.rate, 10)))
    params = jax.tree.map(jnp.array, load_params())
    opt_state = tx.init(params)
    batches, held_out = load_batches(args.steps, args.seed)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, tokens: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params, value=loss)
        return optax.apply_updates(params, updates), opt_state, loss

    def held_out_loss(params: Any) -> float:
        return statistics.mean(float(jax.jit(loss_fn)(params, batch)) for batch in held_out)

    before = held_out_loss(params)
    with (
        gg.metrics.create_progress_bar(args.steps, "distilgpt2") as bar,
        gg.writers.JsonlWriter(log) as writer,
    ):
        for batch in batches:
            params, opt_state, loss = step(params, opt_state, batch)
            writer.write(opt_state, loss=loss)
            bar.update()
            bar.set_postfix(loss=float(loss))

    print(f"Held-out loss: {before:.3f} before, {held_out_loss(params):.3f} after")
    raise SystemExit(command_line(["show", str(log)]) or command_line(["report", str(log)]))


if __name__ == "__main__":
    main()
