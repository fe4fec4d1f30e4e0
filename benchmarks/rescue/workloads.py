"""Each model with its data and its optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes, load_digits

from benchmarks.rescue import models
from benchmarks.rescue.models import forward, mlp
from examples import char_transformer as chars

STEPS = 400
_FIXED = 0

Loss = Callable[[Any, jax.Array, jax.Array], jax.Array]
"""Takes the model, a key from which to draw a batch, and the step."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and how it is trained. With several losses, the model is a tuple of players."""

    make_model: Callable[[jax.Array], Any]
    losses: tuple[Loss, ...]
    held_out_loss: Callable[[Any], jax.Array]
    optimizer: Callable[[float], optax.GradientTransformation] = optax.adamw


def _split(examples: np.ndarray) -> tuple[jax.Array, jax.Array]:
    shuffled = np.random.default_rng(0).permutation(examples.astype(np.float32))
    cut = len(shuffled) * 3 // 4
    return jnp.asarray(shuffled[:cut]), jnp.asarray(shuffled[cut:])


def _draw(examples: jax.Array, key: jax.Array) -> jax.Array:
    return examples[jax.random.randint(key, (32,), 0, len(examples))]


def _supervised(make_model: Any, loss: Any, examples: np.ndarray, **options: Any) -> Workload:
    train, held_out = _split(examples)
    return Workload(
        make_model,
        (lambda model, key, step: loss(model, _draw(train, key)),),
        lambda model: loss(model, held_out),
        **options,
    )


def _on_text(make_model: Any) -> Workload:
    train, held_out = chars.load_text()
    text, windows = jnp.asarray(train), chars.sample_windows(held_out, (128,), seed=0)

    def loss(model: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (8, 1), 0, len(text) - chars.CONTEXT)
        return chars.loss_fn(model, text[starts + jnp.arange(chars.CONTEXT + 1)])

    return Workload(make_model, (loss,), lambda model: chars.loss_fn(model, windows))


def _digits() -> np.ndarray:
    """Each example is its 64 pixels, then its label."""
    pixels, labels = load_digits(return_X_y=True)
    return np.column_stack([pixels / 16, labels])


def _components(count: int) -> np.ndarray:
    """The digits' first principal components, each with a variance of about 1."""
    pixels = _digits()[:, :-1]
    directions = np.linalg.svd(pixels - pixels.mean(0), full_matrices=False)[0]
    return directions[:, :count] * len(pixels) ** 0.5


def _classify(net: Any, batch: jax.Array) -> jax.Array:
    logits, labels = forward(net, batch[:, :-1]), batch[:, -1].astype(int)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _transposed(batch: jax.Array) -> jax.Array:
    return batch[:, np.append(np.arange(64).reshape(8, 8).T, 64)]


def _classifier(optimizer: Any = optax.adamw) -> Workload:
    return _supervised(
        lambda key: mlp(key, 64, 48, 48, 10), _classify, _digits(), optimizer=optimizer
    )


def _new_data() -> Workload:
    """Halfway through, the images are transposed for good."""
    train, held_out = _split(_digits())

    def loss(net: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        batch = _draw(train, key)
        return _classify(net, jnp.where(step < STEPS // 2, batch, _transposed(batch)))

    return Workload(
        _classifier().make_model, (loss,), lambda net: _classify(net, _transposed(held_out))
    )


def _lora() -> Workload:
    """Adapts a trained classifier to transposed images, through factors of rank 4."""
    base, adam = _classifier(), optax.adam(3e-3)

    def pretrain(carry: Any, key: jax.Array) -> Any:
        updates, state = adam.update(jax.grad(base.losses[0])(carry[0], key, 0), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    net = base.make_model(jax.random.key(_FIXED))
    keys = jax.random.split(jax.random.key(_FIXED), STEPS)
    net = jax.lax.scan(pretrain, (net, adam.init(net)), keys)[0][0]
    frozen = [*net["hidden"], net["head"]]

    def make_factors(key: jax.Array) -> Any:
        shapes = [layer["w"].shape for layer in frozen]
        return [
            {"a": jax.random.normal(key, (m, 4)) / m**0.5, "b": jnp.zeros((4, n))}
            for key, (m, n) in zip(jax.random.split(key, 3), shapes, strict=True)
        ]

    def loss(factors: Any, batch: jax.Array) -> jax.Array:
        layers = [x | {"w": x["w"] + f["a"] @ f["b"]} for x, f in zip(frozen, factors, strict=True)]
        return _classify({"hidden": layers[:-1], "head": layers[-1]}, _transposed(batch))

    return _supervised(make_factors, loss, _digits())


def _vae() -> Workload:
    # Noise of one grey level keeps the variance of a blank pixel above zero.
    pixels = _digits()[:, :-1]
    train, held_out = _split(pixels + np.random.default_rng(0).random(pixels.shape) / 16)

    def make_model(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return {"encoder": mlp(first, 64, 32, 16), "decoder": mlp(second, 8, 32, 128)}

    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        return models.vae_loss(params, _draw(train, first), second)

    return Workload(
        make_model,
        (loss,),
        lambda params: models.vae_loss(params, held_out, jax.random.key(_FIXED)),
    )


def _flow() -> Workload:
    def make_model(key: jax.Array) -> Any:
        return [mlp(key, 4, 32, 8, head_scale=0.01) for key in jax.random.split(key, 4)]

    return _supervised(make_model, models.flow_loss, _components(8))


def _regression(*hidden: int, offset: float = 0) -> Workload:
    """The features have a norm of 1 and the targets are raw, so linear weights reach hundreds."""
    features, targets = load_diabetes(return_X_y=True)
    if hidden:
        features = features / features.std(0)

    def loss(net: Any, batch: jax.Array) -> jax.Array:
        return jnp.mean((forward(net, batch[:, :-1])[:, 0] - batch[:, -1]) ** 2)

    examples = np.column_stack([features, targets + offset])
    return _supervised(lambda key: mlp(key, 10, *hidden, 1), loss, examples)


def _policy_gradient() -> Workload:
    def ticks_lost(policy: Any) -> jax.Array:
        return 100 - models.play_cart_pole(policy, jax.random.key(_FIXED), 128)[2].sum(0).mean()

    return Workload(
        lambda key: mlp(key, 4, 16, 1, head_scale=0.01),
        (lambda policy, key, step: models.reinforce_loss(policy, key),),
        ticks_lost,
    )


def _gan() -> Workload:
    """A generator and a critic, each with its own optimizer. Scored by the energy distance."""
    train, held_out = _split(_components(2) + 2)

    def make_model(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return mlp(first, 4, 32, 2), mlp(second, 2, 32, 1)

    def fakes(generator: Any, key: jax.Array, count: int = 32) -> jax.Array:
        return forward(generator, jax.random.normal(key, (count, 4)))

    def generator_loss(players: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        return jax.nn.softplus(-forward(players[1], fakes(players[0], key))).mean()

    def critic_loss(players: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        real = jax.nn.softplus(-forward(players[1], _draw(train, first)))
        return (real + jax.nn.softplus(forward(players[1], fakes(players[0], second)))).mean()

    def energy_distance(players: Any) -> jax.Array:
        def apart(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.linalg.norm(a[:, None] - b[None], axis=-1).mean()

        made = fakes(players[0], jax.random.key(_FIXED), len(held_out))
        return 2 * apart(made, held_out) - apart(made, made) - apart(held_out, held_out)

    adamw = functools.partial(optax.adamw, b1=0.5)
    return Workload(make_model, (generator_loss, critic_loss), energy_distance, adamw)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "digits": _classifier,
    "digits, SGD": lambda: _classifier(functools.partial(optax.sgd, momentum=0.9)),
    "digits, Lion": lambda: _classifier(optax.lion),
    "VAE": _vae,
    "flow": _flow,
    "linear regression": _regression,
    "MLP regression": lambda: _regression(32, 32, offset=350),
    "recurrent": lambda: _on_text(models.Elman),
    "transformer": lambda: _on_text(models.transformer),
    "digits, Muon": lambda: _classifier(optax.contrib.muon),
    "LoRA": _lora,
    "policy gradient": _policy_gradient,
    "new data": _new_data,
    "GAN": _gan,
}
NEVER_TUNED_ON = ("digits, Muon", "LoRA", "policy gradient")
RISING = ("new data", "policy gradient", "GAN")
"""Those whose training loss rises for good reasons."""
SWEPT = tuple(name for name in WORKLOADS if name not in ("new data", "GAN"))


def with_qk_norm() -> Workload:
    return _on_text(functools.partial(models.transformer, qk_norm=True))
