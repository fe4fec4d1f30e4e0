"""A noisy quadratic whose troubles are data, so that many tests share one compiled run."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_gradguard as gg

STEPS = 240
PARAMS = {"b": jnp.ones(2), "w": jnp.ones(3)}


class Plan(NamedTuple):
    """What happens at each step."""

    rates: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray
    """Added to the loss. A NaN here spoils the gradient too."""
    cliffs: np.ndarray
    """The loss is NaN where a weight is larger than this."""

    def part(self, start, stop):
        return Plan(*(x[start:stop] for x in self))

    def change(self, field, value, start, stop=None):
        values = getattr(self, field).copy()
        values[start:stop] = value
        return self._replace(**{field: values})


def healthy(steps=STEPS):
    """Momentum at this rate is stable, and from a rate of 1.5 on it is not."""
    noise = np.random.default_rng(0).standard_normal((steps, 3), np.float32)
    ones = np.ones(steps, np.float32)
    return Plan(0.05 * ones, 2 + 0.1 * noise, 0 * ones, np.inf * ones)


def jump(plan=None, rate=2.0):
    return (plan or healthy()).change("rates", rate, 100)


def optimizer():
    def at_rate(updates, count, params=None, *, rate, **_):
        return jax.tree.map(lambda x: -rate * x, updates), count + 1

    scale = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros((), jnp.int32), at_rate)
    return optax.chain(optax.trace(0.5), scale)


def loss_fn(params, now):
    loss = jnp.sum((params["w"] - now.targets) ** 2) + jnp.sum(params["b"] ** 2)
    loss *= jnp.where(jnp.abs(params["w"]).max() > now.cliffs, jnp.nan, 1)
    return loss * (1 + 0 * now.offsets) + now.offsets


@functools.cache
def trainer(*, with_loss=True, **options):
    """Returns the first carry, and a function from a carry and a plan to a carry and its trace."""
    tx = gg.stabilize(optimizer(), **{"max_ratio": None, "max_norm": None} | options)

    def step(carry, now):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_fn)(params, now)
        value = loss if with_loss else None
        updates, state = tx.update(grads, state, params, value=value, rate=now.rates)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, state.latest)

    return (PARAMS, tx.init(PARAMS)), jax.jit(functools.partial(jax.lax.scan, step))


def train(plan, **options):
    """Returns the state, and the params and the record after each step."""
    start, run = trainer(**options)
    (_, state), (params, records) = jax.device_get(run(start, plan))
    return state, params, records


def final_error(params):
    return np.abs(params["w"][-1] - 2).max()
