"""Three small models, their real data, and what a corrupted batch or a late class is for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from examples import char_transformer as chars

STEPS = 400


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its data. Batches are arrays whose first axis counts steps."""

    make_model: Callable[[jax.Array], Any]
    loss: Callable[[Any, jax.Array], jax.Array]
    batches: Callable[[int], np.ndarray]
    batches_without_class: Callable[[int], np.ndarray]
    corrupt: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    held_out: np.ndarray
    learning_rate: float
    unstable_rate: float


class Elman(eqx.Module):
    """A plain tanh recurrent net over characters, the classic home of exploding gradients."""

    characters: jax.Array
    recurrent: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, width: int = 96) -> None:
        keys = jax.random.split(key, 3)
        self.characters = 0.3 * jax.random.normal(keys[0], (chars.VOCABULARY, width))
        self.recurrent = eqx.nn.Linear(width, width, key=keys[1])
        self.head = eqx.nn.Linear(width, chars.VOCABULARY, key=keys[2])

    def __call__(self, text: jax.Array) -> jax.Array:
        def step(hidden: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            hidden = jnp.tanh(self.recurrent(hidden) + x)
            return hidden, hidden

        inputs = self.characters[text]
        return jax.vmap(self.head)(jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1])


def _on_text(make_model: Any, batch: int, rate: float, unstable_rate: float) -> Workload:
    train, held_out = chars.load_text()
    # The late class is the capital letters.
    lower_case = np.where((train >= ord("A")) & (train <= ord("Z")), train + 32, train)

    def corrupt(batches: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Padding: each batch is one control character, over and over."""
        return np.broadcast_to(rng.integers(8, size=(len(batches), 1, 1)), batches.shape)

    return Workload(
        make_model=make_model,
        loss=chars.loss_fn,
        batches=functools.partial(chars.sample_windows, train, (STEPS, batch)),
        batches_without_class=functools.partial(chars.sample_windows, lower_case, (STEPS, batch)),
        corrupt=corrupt,
        held_out=chars.sample_windows(held_out, (256,), seed=0),
        learning_rate=rate,
        unstable_rate=unstable_rate,
    )


def _digits() -> Workload:
    pixels, labels = load_digits(return_X_y=True)
    # Each example is its 64 pixels, then its label.
    examples = np.column_stack([pixels / 16, labels]).astype(np.float32)
    examples = np.random.default_rng(0).permutation(examples)
    train, held_out = examples[:1297], examples[1297:]

    def loss(model: Any, batch: jax.Array) -> jax.Array:
        logits, labels = jax.vmap(model)(batch[:, :-1]), batch[:, -1].astype(int)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def sample(pool: np.ndarray, seed: int) -> np.ndarray:
        return pool[np.random.default_rng(seed).integers(len(pool), size=(STEPS, 32))]

    def corrupt(batches: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A loader's slip: pixels from 0 to 255, beside the wrong labels."""
        labels = rng.integers(10, size=(*batches.shape[:2], 1))
        return np.concatenate([255 * batches[..., :-1], labels], axis=-1)

    return Workload(
        make_model=lambda key: eqx.nn.MLP(64, 10, 128, depth=2, key=key),
        loss=loss,
        batches=functools.partial(sample, train),
        batches_without_class=functools.partial(sample, train[train[:, -1] != 9]),
        corrupt=corrupt,
        held_out=held_out,
        learning_rate=1e-2,
        unstable_rate=0.3,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer": lambda: _on_text(chars.CharTransformer, 8, rate=3e-3, unstable_rate=0.1),
    "digits": _digits,
    "recurrent": lambda: _on_text(Elman, 16, rate=1e-2, unstable_rate=0.1),
}
