"""Healthy problems of unlike kinds, each with something that could be taken for a fault."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer, load_diabetes

from benchmarks.rescue.models import forward, gaussian_loss, mlp
from benchmarks.rescue.problem import (
    Problem,
    classifier,
    classify,
    components,
    cross_entropy,
    digits,
    draw,
    split,
    supervised,
)
from examples import char_transformer as chars

_FIXED = jax.random.key(0)


def _shifted(offset: Callable[[Any, jax.Array], jax.Array | float]) -> Problem:
    """The classifier, with something added to its training loss that has no gradient."""
    base = classifier()

    def loss(net: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        value = base.losses[0](net, key, step)
        return value + jax.lax.stop_gradient(offset(value, step))

    return dataclasses.replace(base, losses=(loss,))


def _rare_rows() -> Problem:
    targets, chances = jax.random.normal(_FIXED, (2000, 8)), 1 / jnp.arange(1, 2001.0)

    def loss(table: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        rows = jax.random.choice(key, 2000, (32,), p=chances / chances.sum())
        return ((table[rows] - targets[rows]) ** 2).sum(-1).mean()

    return Problem(
        lambda key: 0.02 * jax.random.normal(key, targets.shape),
        (loss,),
        lambda table: jnp.average(((table - targets) ** 2).sum(-1), weights=chances),
        optax.adagrad,
        rate=3.0,
        warms_up=False,
        decays=False,
    )


def _line_search(optimizer: Any, hidden: tuple[int, ...]) -> Problem:
    def loss(net: Any, batch: jax.Array) -> jax.Array:
        return classify(net, batch) + 1e-4 * optax.tree.norm(net, squared=True)

    return classifier(
        loss,
        hidden,
        batch=None,
        optimizer=lambda rate: optimizer,
        is_tuned=False,
        steps=60,
        extra_args=lambda loss_fn, grads: {"grad": grads, "value_fn": loss_fn},
    )


def _sam(rate: Any) -> Any:
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    return optax.contrib.sam(optax.adam(rate), ascent)


def _temporal_difference(make_model: Any, values: Any, **options: Any) -> Problem:
    """A ring of 20 states that are each worth 20. The loss rises as the values grow."""

    def loss(model: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        states, table = jax.random.randint(first, (256,), 0, 20), values(model)
        targets = 1 + jax.random.bernoulli(second, 0.95, (256,)) * table[(states + 1) % 20]
        return jnp.mean((table[states] - jax.lax.stop_gradient(targets)) ** 2)

    def error(model: Any) -> jax.Array:
        return jnp.mean(jnp.abs(values(model) - 20))

    return Problem(make_model, (loss,), error, optax.adam, **options)


def regression(*hidden: int, scale: float = 1, offset: float = 0, **options: Any) -> Problem:
    """The features have a norm of 1 and the targets are raw, so linear weights reach hundreds."""
    features, targets = load_diabetes(return_X_y=True)
    features = features / features.std(0) if hidden else features

    def loss(net: Any, batch: jax.Array) -> jax.Array:
        return jnp.mean((forward(net, batch[:, :-1])[:, 0] - batch[:, -1]) ** 2)

    examples = np.column_stack([features, scale * targets + offset])
    return supervised(lambda key: mlp(key, 10, *hidden, 1), loss, examples, **options)


def _deep_factors() -> Problem:
    """Four small matrices whose product must become one with entries of 100."""
    target = 100 * jax.random.normal(_FIXED, (24, 24))

    def error(factors: list[jax.Array]) -> jax.Array:
        return jnp.mean((functools.reduce(jnp.matmul, factors) - target) ** 2)

    return Problem(
        lambda key: list(0.1 * jax.random.normal(key, (4, 24, 24))),
        (lambda factors, key, step: error(factors),),
        error,
        optax.adam,
        rate=0.3,
    )


def _variational() -> Problem:
    """Bayesian logistic regression. The loss is the negative evidence bound, summed."""
    features, labels = load_breast_cancer(return_X_y=True)
    features = jnp.asarray((features - features.mean(0)) / features.std(0))

    def loss(q: Any, key: jax.Array, draws: int = 1) -> jax.Array:
        weights = q["mean"] + jnp.exp(q["log_scale"]) * jax.random.normal(key, (draws, 30))
        misfit = optax.sigmoid_binary_cross_entropy(weights @ features.T, labels[None]).sum()
        return (misfit + gaussian_loss(weights).sum()) / draws - q["log_scale"].sum()

    return Problem(
        lambda key: {"mean": jnp.zeros(30), "log_scale": jnp.full(30, -2.0)},
        (lambda q, key, step: loss(q, key),),
        lambda q: loss(q, _FIXED, 256),
        optax.adam,
        rate=0.1,
    )


def _gan() -> Problem:
    """A generator and a critic. Scored by the energy distance."""
    train, held_out = split(components(2) + 2)

    def make_model(key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return mlp(first, 4, 32, 2), mlp(second, 2, 32, 1)

    def fakes(generator: Any, key: jax.Array, count: int = 32) -> jax.Array:
        return forward(generator, jax.random.normal(key, (count, 4)))

    def generator_loss(players: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        return jax.nn.softplus(-forward(players[1], fakes(players[0], key))).mean()

    def critic_loss(players: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        real = jax.nn.softplus(-forward(players[1], draw(train, first)))
        return (real + jax.nn.softplus(forward(players[1], fakes(players[0], second)))).mean()

    def energy_distance(players: Any) -> jax.Array:
        def apart(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.linalg.norm(a[:, None] - b[None], axis=-1).mean()

        made = fakes(players[0], _FIXED, len(held_out))
        return 2 * apart(made, held_out) - apart(made, made) - apart(held_out, held_out)

    adamw = functools.partial(optax.adamw, b1=0.5)
    return Problem(make_model, (generator_loss, critic_loss), energy_distance, adamw)


def transposed(batch: jax.Array) -> jax.Array:
    return batch[:, np.append(np.arange(64).reshape(8, 8).T, 64)]


def _new_data() -> Problem:
    """Halfway through, the images are transposed for good."""
    base, (train, held_out) = classifier(), split(digits())

    def loss(net: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        batch = draw(train, key)
        return classify(net, jnp.where(step < base.steps // 2, batch, transposed(batch)))

    return Problem(base.make_model, (loss,), lambda net: classify(net, transposed(held_out)))


def _resume() -> Problem:
    """A fresh optimizer, with no warm-up, on weights that are partly trained."""
    base, adam = classifier(), optax.adam(3e-3)

    def pretrain(carry: Any, key: jax.Array) -> Any:
        updates, state = adam.update(jax.grad(base.losses[0])(carry[0], key, 0), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    def make_model(key: jax.Array) -> Any:
        net = base.make_model(key)
        return jax.lax.scan(pretrain, (net, adam.init(net)), jax.random.split(key, 100))[0][0]

    return dataclasses.replace(base, make_model=make_model, warms_up=False)


def _physics_informed() -> Problem:
    """Solves u'' = -sin(pi x) pi^2, with u = 0 at both ends."""
    grid = jnp.linspace(-1, 1, 64)

    def u(net: Any, x: jax.Array) -> jax.Array:
        return forward(net, x[None], jnp.tanh)[0]

    def loss(net: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(net, grid)
        ends = u(net, grid[0]) ** 2 + u(net, grid[-1]) ** 2
        return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * grid)) ** 2) + 10 * ends

    def error(net: Any) -> jax.Array:
        return jnp.mean((jax.vmap(u, (None, 0))(net, grid) - jnp.sin(jnp.pi * grid)) ** 2)

    return Problem(lambda key: mlp(key, 1, 32, 32, 32, 1), (loss,), error, optax.adam)


def _skip_gram() -> Problem:
    """Two embeddings, whose product gives the next character. One starts at zero."""
    text = chars.load_text()[0]

    def loss(tables: Any, pairs: jax.Array) -> jax.Array:
        return cross_entropy(tables["in"][pairs[:, 0]] @ tables["out"].T, pairs[:, 1])

    def make_model(key: jax.Array) -> Any:
        return {"in": 0.03 * jax.random.normal(key, (128, 16)), "out": jnp.zeros((128, 16))}

    pairs = np.column_stack([text[:-1], text[1:]])
    return supervised(make_model, loss, pairs, optimizer=optax.sgd, rate=3.0)


def _gaussian_process() -> Problem:
    """Three scalars, by the marginal likelihood of raw targets."""
    features, targets = (jnp.asarray(x[:100]) for x in load_diabetes(return_X_y=True))
    distances = jnp.sum((features[:, None] - features[None]) ** 2, -1)

    def loss(logs: Any) -> jax.Array:
        kernel = jnp.exp(logs["scale"] - distances / jnp.exp(logs["length"]))
        kernel += jnp.exp(logs["noise"]) * jnp.eye(100)
        return -jax.scipy.stats.multivariate_normal.logpdf(targets - 150, jnp.zeros(100), kernel)

    return Problem(
        lambda key: {name: jnp.zeros(()) for name in ("scale", "length", "noise")},
        (lambda logs, key, step: loss(logs),),
        loss,
        optax.rmsprop,
        rate=0.3,
        steps=100,
    )


def _contrastive() -> Problem:
    """Matches the upper half of each digit with its lower half."""

    def loss(towers: Any, batch: jax.Array) -> jax.Array:
        codes = (
            forward(net, x) for net, x in zip(towers, jnp.split(batch[:, :64], 2, 1), strict=True)
        )
        upper, lower = (jax.nn.standardize(x) for x in codes)
        return cross_entropy(upper @ lower.T / 4, jnp.arange(len(batch)))

    def make_model(key: jax.Array) -> Any:
        return [mlp(key, 32, 64, 16) for key in jax.random.split(key)]

    return supervised(make_model, loss, digits(), 64, optimizer=optax.lamb, rate=0.03)


TUNING: dict[str, Callable[[], Problem]] = {
    "sparse embedding, Adagrad": _rare_rows,
    "L-BFGS": lambda: _line_search(optax.lbfgs(), (32, 32)),
    "schedule-free AdamW": lambda: classifier(
        optimizer=lambda rate: optax.contrib.schedule_free_adamw(rate(0)),
        warms_up=False,
        decays=False,
        evaluated=lambda state, params: optax.contrib.schedule_free_eval_params(
            optax.tree.get(state, "ScheduleFreeState") or state, params
        ),
    ),
    "SAM": lambda: classifier(optimizer=_sam),
    "Prodigy": lambda: classifier(optimizer=optax.contrib.prodigy, rate=1.0, is_tuned=False),
    "accumulation over 16": lambda: classifier(
        optimizer=lambda rate: optax.MultiSteps(optax.adam(rate), 16),
        batch=8,
        steps=1600,
        warms_up=False,
        decays=False,
    ),
    "tabular TD(0)": lambda: _temporal_difference(
        lambda key: jnp.zeros(20),
        lambda table: table,
        rate=0.1,
        steps=2000,
        warms_up=False,
        decays=False,
    ),
    "a loss plus 10,000": lambda: _shifted(lambda value, step: 1e4),
    "a loss that starts at zero": lambda: _shifted(
        lambda value, step: jnp.where(step == 0, -value, -2.3)
    ),
    "a negative loss": lambda: _shifted(lambda value, step: -5.0),
    "no loss passed": lambda: classifier(passes_loss=False),
    "targets in the thousands": lambda: regression(32, 32, scale=20, rate=0.3),
    "linear weights of hundreds": lambda: regression(rate=3.0),
    "deep factors with far to go": _deep_factors,
    "variational inference": _variational,
    "GAN": _gan,
    "new data halfway": _new_data,
    "a resume": _resume,
}
SET_ASIDE: dict[str, Callable[[], Problem]] = {
    "backtracking line search": lambda: _line_search(
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)), (32,)
    ),
    "Sophia": lambda: classifier(
        optimizer=optax.contrib.sophia, extra_args=lambda loss_fn, grads: {"obj_fn": loss_fn}
    ),
    "Polyak steps": lambda: classifier(
        optimizer=lambda rate: optax.polyak_sgd(1.0), is_tuned=False
    ),
    "DoG": lambda: classifier(optimizer=optax.contrib.dog, rate=1.0, is_tuned=False),
    "a neural critic": lambda: _temporal_difference(
        lambda key: mlp(key, 20, 32, 32, 1), lambda net: forward(net, jnp.eye(20))[:, 0]
    ),
    "physics-informed net": _physics_informed,
    "skip-gram, SGD": _skip_gram,
    "Gaussian process, RMSprop": _gaussian_process,
    "contrastive, LAMB": _contrastive,
}
