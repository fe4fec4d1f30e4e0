"""A small character transformer, and real text to train it on: Python's own reference manual."""

from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY = 128
CONTEXT = 32


class Block(eqx.Module):
    """Causal self-attention, then a feed-forward layer."""

    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, width: int, key: jax.Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.attention_norm = eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(2, width, key=attention_key)
        self.mlp_norm = eqx.nn.LayerNorm(width)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, depth=1, key=mlp_key)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(normed, normed, normed, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x))


class CharTransformer(eqx.Module):
    """Predicts each next character."""

    characters: jax.Array
    positions: jax.Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, width: int = 64, depth: int = 2) -> None:
        keys = jax.random.split(key, depth + 3)
        self.characters = 0.1 * jax.random.normal(keys[0], (VOCABULARY, width))
        self.positions = 0.1 * jax.random.normal(keys[1], (CONTEXT, width))
        self.blocks = [Block(width, key) for key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(width)
        self.head = eqx.nn.Linear(width, VOCABULARY, key=keys[2])

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.characters[text] + self.positions[: len(text)]
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def with_small_weights(model: CharTransformer, key: jax.Array) -> CharTransformer:
    """GPT-2's start: matrices with a deviation of 0.02."""
    leaves, structure = jax.tree.flatten(model)
    return structure.unflatten(
        0.02 * jax.random.normal(key, x.shape) if eqx.is_array(x) and x.ndim == 2 else x
        for key, x in zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    )


def loss_fn(model: CharTransformer, batch: jax.Array) -> jax.Array:
    """The mean cross-entropy of a batch of windows, in nats for each character."""
    logits = jax.vmap(model)(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """The training text, and every tenth stretch of it held out."""
    # Several topics repeat whole paragraphs, which would leak into the held-out text.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    held_out = np.arange(len(text)) // 2000 % 10 == 0
    return text[~held_out], text[held_out]


def sample_windows(text: np.ndarray, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Random windows of the text, each with one more character than the model's context."""
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=shape)
    return text[starts[..., None] + np.arange(CONTEXT + 1)]
