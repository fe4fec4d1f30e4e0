"""Small models, which are cheap enough for several seeds and for long runs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.rescue import models
from benchmarks.rescue.models import mlp
from benchmarks.rescue.problem import (
    Problem,
    classifier,
    components,
    digits,
    draw,
    split,
    supervised,
)
from examples import char_transformer as chars


def on_characters(make_model: Any, loss_fn: Any, batch: int, **options: Any) -> Problem:
    """Predicts the next character of Python's reference manual."""
    train, held_out = chars.load_text()
    text, windows = jnp.asarray(train), chars.sample_windows(held_out, (128,), seed=0)

    def loss(model: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (batch, 1), 0, len(text) - chars.CONTEXT)
        return loss_fn(model, text[starts + jnp.arange(chars.CONTEXT + 1)])

    return Problem(make_model, (loss,), lambda model: loss_fn(model, windows), **options)


def _vae() -> Problem:
    # Noise of one grey level keeps the variance of a blank pixel above zero.
    pixels = digits()[:, :-1]
    train, held_out = split(pixels + np.random.default_rng(0).random(pixels.shape) / 16)

    def make_model(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return {"encoder": mlp(first, 64, 32, 16), "decoder": mlp(second, 8, 32, 128)}

    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        return models.vae_loss(params, draw(train, first), second)

    return Problem(
        make_model, (loss,), lambda params: models.vae_loss(params, held_out, jax.random.key(0))
    )


def _flow() -> Problem:
    def make_model(key: jax.Array) -> Any:
        return [mlp(key, 4, 32, 8, head_scale=0.01) for key in jax.random.split(key, 4)]

    return supervised(make_model, models.flow_loss, components(8))


def _policy_gradient() -> Problem:
    def ticks_lost(policy: Any) -> jax.Array:
        return 100 - models.play_cart_pole(policy, jax.random.key(0), 128)[2].sum(0).mean()

    return Problem(
        lambda key: mlp(key, 4, 16, 1, head_scale=0.01),
        (lambda policy, key, step: models.reinforce_loss(policy, key),),
        ticks_lost,
    )


TUNING: dict[str, Callable[[], Problem]] = {
    "digits": classifier,
    "digits, SGD": lambda: classifier(
        optimizer=functools.partial(optax.sgd, momentum=0.9), rate=0.1
    ),
    "VAE": _vae,
    "recurrent": lambda: on_characters(models.Elman, chars.loss_fn, batch=8),
    "policy gradient": _policy_gradient,
}
SET_ASIDE: dict[str, Callable[[], Problem]] = {"flow": _flow}
