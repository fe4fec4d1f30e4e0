"""Small models on real data, each with the slips that people make when they write it.

Every function takes the name of one slip, or None for the code as it was meant.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes, load_digits

from benchmarks.rescue import healthy, problem, small
from benchmarks.rescue.models import forward, mlp
from benchmarks.rescue.problem import Problem
from examples import char_transformer as chars

STEPS = 400
DRIFT_BEGINS = {"drifting inputs": 160, "drifting labels": 120, "growing penalty": 200}

Loss = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes the params, the inputs, the targets and the step, which is 0 on held-out data."""


def _workload(make_model: Any, loss: Loss, x: np.ndarray, y: np.ndarray) -> Problem:
    order = np.random.default_rng(0).permutation(len(x))
    x, y, cut = jnp.asarray(x[order], jnp.float32), jnp.asarray(y[order]), len(x) * 3 // 4

    def train_loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        batch = jax.random.randint(key, (32,), 0, cut)
        return loss(params, x[batch], y[batch], step + 1)

    return Problem(make_model, (train_loss,), lambda p: loss(p, x[cut:], y[cut:], jnp.int32(0)))


def _since(slip: str, step: jax.Array) -> jax.Array:
    return jnp.maximum(step - DRIFT_BEGINS[slip], 0)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def classifier(slip: str | None) -> Problem:
    """A ReLU network on the digits."""
    pixels, labels = load_digits(return_X_y=True)

    def make_model(key: jax.Array) -> Any:
        net = mlp(key, 64, 32, 32, 32, 10)
        if slip == "negative biases":
            net["hidden"][1]["b"] -= 10
        return jax.tree.map(jnp.zeros_like, net) if slip == "zero weights" else net

    def loss(net: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        x = 8 * x if slip == "log of softmax" else x / 16
        if slip == "unscaled shard":
            x = jnp.where(step % 130 == 90, 255 * 16 * x[::-1], x)
        if slip == "drifting labels":
            y = jnp.where(jnp.arange(len(y)) < _since(slip, step) / 8, jnp.roll(y, 1), y)
        if slip == "constant feature":
            x = (x - x.mean(0)) / x.std(0)
        logits = forward(net, x)
        if slip == "sampled class":
            chosen = jax.random.categorical(jax.random.key(step), logits)
            return jnp.mean(chosen != y, dtype=jnp.float32)
        if slip == "log of softmax":
            return -jnp.mean(jnp.sum(jax.nn.one_hot(y, 10) * jnp.log(jax.nn.softmax(logits)), -1))
        if slip == "label out of range":
            y = jnp.where((step % 170 == 110) & (jnp.arange(len(y)) == 0), 10, y)
        losses = _cross_entropy(logits, y)
        if slip == "empty mask":
            counts = y < 1
            return losses.mean() + 0.1 * (losses * counts).sum() / counts.sum()
        return losses.sum() if slip == "summed loss" else losses.mean()

    return _workload(make_model, loss, pixels, labels)


def regressor(slip: str | None) -> Problem:
    """A ReLU network on the diabetes data, standardised."""
    x, y = load_diabetes(return_X_y=True)

    def loss(net: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        if slip == "missing value code":
            y = jnp.where((step % 150 == 70) & (jnp.arange(len(y)) == 0), -9999.0, y)
        if slip == "drifting inputs":
            x = x + 0.1 * _since(slip, step) * jnp.sin(step + jnp.arange(x.size)).reshape(x.shape)
        guess = forward(net, x)[:, 0]
        errors = (jnp.round(guess) if slip == "rounded output" else guess) - y
        if slip == "root of a square":
            # Every fiftieth batch ends in padding, which has a weight of 0.
            weights = jnp.minimum(31.0 + step % 50 - jnp.arange(len(y)), 1)
            return jnp.sqrt((errors * weights) ** 2).mean()
        return jnp.sum(errors**2) if slip == "summed loss" else jnp.mean(errors**2)

    y = ((y - y.mean()) / y.std()).astype(np.float32)
    return _workload(lambda key: mlp(key, 10, 16, 16, 1), loss, x / x.std(0), y)


def autoencoder(slip: str | None) -> Problem:
    """Compresses the digits to 8 numbers."""
    pixels = load_digits().data / 16

    def make_model(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return {"encoder": mlp(first, 64, 32, 8), "decoder": mlp(second, 8, 32, 64)}

    def loss(nets: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        if slip == "padded example":
            x = x * (jnp.arange(len(x)) < 31 + step % 60)[:, None]
        if slip == "drifting inputs":
            x = x * 1.015 ** _since(slip, step)
        if slip == "unscaled shard":
            x = jnp.where(step % 200 == 150, 255 * x, x)
        code = forward(nets["encoder"], x)
        if slip == "rounded code":
            code = jnp.round(4 * code) / 4
        if slip == "stopped gradient":
            code = jax.lax.stop_gradient(code)
        errors = forward(nets["decoder"], code) - x
        if slip == "padded example":
            return jnp.linalg.norm(errors * jnp.sign(x), axis=-1).mean()
        penalty = 0.0
        if slip == "growing penalty":
            penalty = 1e-3 * (1.05 ** _since(slip, step) - 1) * jnp.mean((code - x[:, 20:28]) ** 2)
        return jnp.mean(errors**2) + penalty

    return _workload(make_model, loss, pixels, np.zeros(len(pixels)))


def attention(slip: str | None) -> Problem:
    """One attention layer over the rows of a digit. Two of its biases can get no gradient."""
    pixels, labels = load_digits(return_X_y=True)
    shapes = {"embed": (8, 24), "query": (24, 24), "key": (24, 24), "value": (24, 24)}
    shapes |= {"mix": (24, 24), "head": (24, 10)}

    def make_model(key: jax.Array) -> Any:
        keys = jax.random.split(key, len(shapes) + 1)
        net = {name: mlp(k, *shape)["head"] for k, (name, shape) in zip(keys, shapes.items())}  # noqa: B905
        return net | {"positions": 0.3 * jax.random.normal(keys[-1], (8, 24))}

    def loss(net: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ net[name]["w"] + net[name]["b"]

        x = dense("embed", x.reshape(-1, 8, 8) / 16) + (
            0 if slip == "unused leaf" else net["positions"]
        )
        scores = dense("query", x) @ dense("key", x).mT / 24**0.5
        if slip == "hard attention":
            scores = 1e4 * jax.nn.one_hot(scores.argmax(-1), 8)
        if slip == "fully masked row":
            is_padding = (step % 90 == 45) & (jnp.arange(len(x)) == 0)
            scores = scores + jnp.where(is_padding[:, None, None], -jnp.inf, 0)
        x = (x + jax.nn.softmax(scores) @ dense("value", x)).mean(1)
        x = jax.nn.relu(jax.nn.standardize(dense("mix", x), axis=0))
        if slip == "drifting labels":
            y = jnp.where(jnp.arange(len(y)) < _since(slip, step) / 8, jnp.roll(y, 1), y)
        return _cross_entropy(dense("head", x), y).mean()

    return _workload(make_model, loss, pixels, labels)


def embeddings(slip: str | None) -> Problem:
    """Predicts a character from the two before it. A batch touches few of the table's rows."""
    windows = chars.sample_windows(chars.load_text()[0], (8000,), seed=0)[:, :3]

    def make_model(key: jax.Array) -> Any:
        table = 0.3 * jax.random.normal(key, (chars.VOCABULARY * 40, 16))
        return {"table": table, "head": mlp(key, 16, chars.VOCABULARY)["head"]}

    def loss(net: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        pairs = x[:, 1].astype(int) * 40 + x[:, 0].astype(int) % 40
        return _cross_entropy(net["table"][pairs] @ net["head"]["w"] + net["head"]["b"], y).mean()

    return _workload(make_model, loss, windows[:, :2], windows[:, 2])


def density(slip: str | None) -> Problem:
    """A Gaussian for one pixel, given the others, in units that make its loss negative."""
    pixels = load_digits().data / 16

    def loss(net: Any, x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
        mean, log_scale = forward(net, x).T
        return jnp.mean(0.5 * ((y - 0.1 * mean) / jnp.exp(log_scale)) ** 2 + log_scale)

    target = (pixels[:, 28] / 10).astype(np.float32)
    return _workload(
        lambda key: mlp(key, 63, 32, 2, head_scale=0.1), loss, np.delete(pixels, 28, 1), target
    )


_OURS = (classifier, regressor, autoencoder, attention, embeddings, density)


def _lora() -> Problem:
    """Adapts a trained classifier to transposed images, through factors of rank 4."""
    base, adam = problem.classifier(), optax.adam(3e-3)

    def pretrain(carry: Any, key: jax.Array) -> Any:
        updates, state = adam.update(jax.grad(base.losses[0])(carry[0], key, 0), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    net = base.make_model(jax.random.key(0))
    keys = jax.random.split(jax.random.key(0), STEPS)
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
        return problem.classify(
            {"hidden": layers[:-1], "head": layers[-1]}, healthy.transposed(batch)
        )

    return problem.supervised(make_factors, loss, problem.digits())


_SHARED = small.TUNING | small.SET_ASIDE | healthy.TUNING
_SHARED |= {
    "LoRA": _lora,
    "new data": healthy.TUNING["new data halfway"],
    "linear regression": healthy.regression,
    "MLP regression": lambda: healthy.regression(32, 32, offset=350),
    "transformer": lambda: small.on_characters(
        lambda key: chars.CharTransformer(key, 32), chars.loss_fn, batch=8
    ),
}


@functools.cache
def build(model: str, slip: str | None) -> Problem:
    """One of the models above, or one of the rescue benchmark's."""
    ours = {function.__name__: function for function in _OURS}
    return ours[model](slip) if model in ours else _SHARED[model]()
