"""Models that start as people's do: pretrained from Hugging Face, or from weights of 0.02.

Layers, vocabularies and steps are cut until a run takes seconds on two cores.
"""

import ast
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.rescue.ppo import Ppo
from benchmarks.rescue.problem import Problem, cross_entropy, digits, supervised
from benchmarks.rescue.small import on_characters
from examples import char_transformer as chars
from examples import gpt2

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
_SGD = functools.partial(optax.sgd, momentum=0.9)
_PACKAGES = ("asyncio", "email", "logging", "tkinter", "unittest", "xml", "http", "importlib")


def _distilgpt2() -> Problem:
    """Trains the top two blocks and the head. What the lower four give is worked out once."""
    texts = [x.astype(np.uint8).tobytes().decode() for x in chars.load_text()]
    windows = []
    for tokens, count in zip(gpt2.tokenize(gpt2.DISTILGPT2, texts), (400, 48), strict=True):
        whole = np.reshape(tokens[: len(tokens) // 33 * 33], (-1, 33))
        windows.append(np.random.default_rng(0).permutation(whole)[:count])
    used, tokens = np.unique(np.concatenate(windows), return_inverse=True)
    tokens, params = jnp.asarray(tokens.reshape(-1, 33)), gpt2.load_distilgpt2()
    params["wte"] = jnp.asarray(params["wte"][used])
    inputs = jax.jit(gpt2.run_blocks)(params["h"][:4], gpt2.embed(params, tokens[:, :-1]))
    top = {"h": params["h"][4:], "ln_f": params["ln_f"], "wte": params["wte"]}

    def loss(params: Any, chosen: jax.Array) -> jax.Array:
        return gpt2.loss_from(params, inputs[chosen], tokens[chosen, 1:])

    return Problem(
        lambda key: jax.tree.map(jnp.array, top),
        (lambda params, key, step: loss(params, jax.random.randint(key, (3,), 0, 400)),),
        lambda params: loss(params, jnp.arange(400, 448)),
        rate=1e-4,
        steps=50,
    )


def _docstrings(model: str) -> np.ndarray:
    """The first 16 tokens of each docstring of eight standard packages, then which it is from."""
    found = {}
    for label, package in enumerate(_PACKAGES):
        paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
        trees = (ast.parse(path.read_bytes()) for path in paths if "test" not in path.parts)
        nodes = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
        texts = [" ".join(text.split()) for x in nodes if (text := ast.get_docstring(x))]
        found |= dict.fromkeys(texts[:300], label)
    tokens = [[*ids, *[0] * 16][:16] for ids in gpt2.tokenize(model, list(found))]
    return np.column_stack([tokens, list(found.values())])


def _encode(p: dict[str, Any], tokens: jax.Array, depth: int, adapters: Any = None) -> jax.Array:
    """BERT, with its mean over the tokens that are no padding."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        return gpt2.layer_norm(
            {k: p[f"{name}.LayerNorm.{k}"] for k in ("weight", "bias")}, x, 1e-12
        )

    def dense(name: str, x: jax.Array) -> jax.Array:
        y = x @ p[f"{name}.weight"] + p[f"{name}.bias"]
        return (
            y + 2 * x @ adapters[name]["a"] @ adapters[name]["b"] if name in (adapters or ()) else y
        )

    x = p["embeddings.word_embeddings.weight"][tokens] + p["embeddings.position_embeddings.weight"]
    x, is_text = norm("embeddings", x), tokens > 0
    for layer in (f"encoder.layer.{i}" for i in range(depth)):
        parts = (dense(f"{layer}.attention.self.{k}", x) for k in ("query", "key", "value"))
        parts = (part.reshape(*x.shape[:2], 12, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(*parts, mask=is_text[:, None, None]).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return x.mean(1, where=is_text[..., None])


def _encoder(model: str, depth: int, batch: int, lora: bool = False, **options: Any) -> Problem:
    """Tells which package a docstring is from, with the first layers of an encoder."""
    examples, stored = _docstrings(model), gpt2.download_weights(model)
    used, tokens = np.unique(examples[:, :-1], return_inverse=True)
    kept = ("embeddings.LayerNorm", *(f"encoder.layer.{i}." for i in range(depth)))
    base = {name: x.T for name, x in stored.items() if name.startswith(kept)}
    words, places, types = (
        f"embeddings.{x}_embeddings.weight" for x in ("word", "position", "token_type")
    )
    base |= {words: stored[words][used], places: stored[places][:16] + stored[types][0]}
    base = jax.tree.map(jnp.asarray, base)
    adapted = [
        f"encoder.layer.{i}.attention.self.{k}" for i in range(depth) for k in ("query", "value")
    ]

    def make_model(key: jax.Array) -> Any:
        first, *keys = jax.random.split(key, len(adapted) + 1)
        head = {"w": 0.02 * jax.random.normal(first, (384, 8)), "b": jnp.zeros(8)}
        if not lora:
            return {"base": jax.tree.map(jnp.array, base), "head": head}
        factors = [
            {"a": jax.random.uniform(key, (384, 8), minval=-1) / 384**0.5, "b": jnp.zeros((8, 384))}
            for key in keys
        ]
        return {"lora": dict(zip(adapted, factors, strict=True)), "head": head}

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        pooled = _encode(params.get("base", base), batch[:, :-1], depth, params.get("lora"))
        return cross_entropy(pooled @ params["head"]["w"] + params["head"]["b"], batch[:, -1])

    examples = np.column_stack([tokens.reshape(len(examples), -1), examples[:, -1]])
    return supervised(make_model, loss, examples, batch, **options)


def _resnet() -> Problem:
    """The first three stages of ResNet-18, on the digits at 32 by 32 pixels."""
    stored = gpt2.download_weights("timm/resnet18.a1_in1k")
    base = {
        name: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
        for name, x in stored.items()
        if name.endswith(("weight", "bias")) and not name.startswith(("layer4", "fc"))
    }

    def make_model(key: jax.Array) -> Any:
        head = {"w": 0.02 * jax.random.normal(key, (256, 10)), "b": jnp.zeros(10)}
        return {"base": jax.tree.map(jnp.array, base), "head": head}

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        def unit(conv: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
            p, layout = params["base"], ("NHWC", "HWIO", "NHWC")
            padding = [(len(p[f"{conv}.weight"]) // 2,) * 2] * 2
            x = jax.lax.conv_general_dilated(
                x, p[f"{conv}.weight"], (stride, stride), padding, dimension_numbers=layout
            )
            return jax.nn.standardize(x, (0, 1, 2)) * p[f"{norm}.weight"] + p[f"{norm}.bias"]

        x = jax.image.resize(batch[:, :-1].reshape(-1, 8, 8, 1), (len(batch), 32, 32, 3), "linear")
        x = jax.nn.relu(unit("conv1", "bn1", x, 2))
        x = x.reshape(len(x), 8, 2, 8, 2, -1).max((2, 4))
        for name in (f"layer{stage}.{i}" for stage in (1, 2, 3) for i in (0, 1)):
            shrinks = f"{name}.downsample.0.weight" in base
            y = jax.nn.relu(unit(f"{name}.conv1", f"{name}.bn1", x, 1 + shrinks))
            x = unit(f"{name}.downsample.0", f"{name}.downsample.1", x, 2) if shrinks else x
            x = jax.nn.relu(x + unit(f"{name}.conv2", f"{name}.bn2", y))
        return cross_entropy(
            x.mean((1, 2)) @ params["head"]["w"] + params["head"]["b"], batch[:, -1]
        )

    return supervised(make_model, loss, digits(), 16, optimizer=_SGD, rate=0.1, steps=60)


def _gpt(width: int, batch: int, **options: Any) -> Problem:
    sizes = {"width": width, "depth": 2, "vocabulary": chars.VOCABULARY, "context": chars.CONTEXT}
    make_model = functools.partial(gpt2.random_params, **sizes)
    return on_characters(make_model, gpt2.loss_fn, batch, steps=300, **options)


TUNING: dict[str, Callable[[], Problem | Ppo]] = {
    "distilgpt2, AdamW": _distilgpt2,
    "MiniLM, AdamW": lambda: _encoder(MINILM, 2, 12, rate=3e-4, steps=80),
    "MiniLM, LoRA": lambda: _encoder(MINILM, 2, 12, lora=True, rate=1e-2, steps=100),
    "GPT of width 128, AdamW": lambda: _gpt(128, 4, rate=3e-3),
    "GPT of width 64, Muon": lambda: _gpt(64, 8, optimizer=optax.contrib.muon),
    "PPO, Adam": Ppo,
    "ResNet-18, SGD": _resnet,
}
SET_ASIDE: dict[str, Callable[[], Problem | Ppo]] = {
    "E5, SGD": lambda: _encoder(E5, 2, 12, optimizer=_SGD, rate=0.1, steps=80),
    "E5, Lion": lambda: _encoder(E5, 2, 16, optimizer=optax.lion, rate=1e-4, steps=80),
    "GPT of width 96, Adafactor": lambda: _gpt(96, 6, optimizer=optax.adafactor, rate=3e-2),
}
