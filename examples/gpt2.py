"""GPT-2 in plain JAX, from pretrained distilgpt2 or from random weights.

Only `load_distilgpt2` and `tokenize` need `pip install huggingface_hub safetensors tokenizers`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

DISTILGPT2 = "distilbert/distilgpt2"
_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def download_weights(model: str) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(model, "model.safetensors"))


def tokenize(model: str, texts: list[str]) -> list[list[int]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    return [tokenizer.encode(text).ids for text in texts]


def load_distilgpt2() -> dict[str, Any]:
    """The pretrained weights: 6 blocks of width 768. It downloads about 350 MB."""
    stored = {k.removeprefix("transformer."): x for k, x in download_weights(DISTILGPT2).items()}

    def layer(name: str) -> dict[str, np.ndarray]:
        return {kind: stored[f"{name}.{kind}"] for kind in ("weight", "bias")}

    return {
        "wte": stored["wte.weight"],
        "wpe": stored["wpe.weight"],
        "h": [{part: layer(f"h.{i}.{part}") for part in _PARTS} for i in range(6)],
        "ln_f": layer("ln_f"),
    }


def random_params(key: jax.Array, width: int, depth: int, vocabulary: int, context: int) -> Any:
    """GPT-2's own start: matrices with a deviation of 0.02, and biases of zero."""
    keys = iter(jax.random.split(key, 4 * depth + 2))

    def matrix(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def norm() -> dict[str, jax.Array]:
        return {"weight": jnp.ones(width), "bias": jnp.zeros(width)}

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {
            "weight": matrix(inputs * width, outputs * width),
            "bias": jnp.zeros(outputs * width),
        }

    def block() -> dict[str, Any]:
        layers = norm(), dense(1, 3), dense(1, 1), norm(), dense(1, 4), dense(4, 1)
        return dict(zip(_PARTS, layers, strict=True))

    return {
        "wte": matrix(vocabulary, width),
        "wpe": matrix(context, width),
        "h": [block() for _ in range(depth)],
        "ln_f": norm(),
    }


def layer_norm(p: Any, x: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    return jax.nn.standardize(x, epsilon=epsilon) * p["weight"] + p["bias"]


def run_blocks(blocks: list[Any], x: jax.Array) -> jax.Array:
    def dense(p: Any, x: jax.Array) -> jax.Array:
        return x @ p["weight"] + p["bias"]

    heads = max(x.shape[-1] // 64, 2)
    for p in blocks:
        qkv = dense(p["attn.c_attn"], layer_norm(p["ln_1"], x)).reshape(*x.shape[:2], 3, heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
        x = x + dense(p["attn.c_proj"], mixed.reshape(x.shape))
        x = x + dense(p["mlp.c_proj"], jax.nn.gelu(dense(p["mlp.c_fc"], layer_norm(p["ln_2"], x))))
    return x


def embed(params: Any, tokens: jax.Array) -> jax.Array:
    return params["wte"][tokens] + params["wpe"][: tokens.shape[1]]


def loss_from(params: Any, x: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean cross-entropy, given what enters the first of the blocks."""
    logits = layer_norm(params["ln_f"], run_blocks(params["h"], x)) @ params["wte"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
    return loss_from(params, embed(params, tokens[:, :-1]), tokens[:, 1:])
