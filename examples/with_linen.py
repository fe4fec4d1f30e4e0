"""Flax linen: a `TrainState`, partitioned parameters, and layers built with `nn.scan`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import optax_gradguard as gg


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return x + nn.tanh(nn.Dense(8, kernel_init=init)(x)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return nn.Dense(1, name="head")(blocks(name="blocks")(x, None)[0])[:, 0]


batches = jax.random.normal(jax.random.key(1), (20, 32, 8))
state = TrainState.create(
    apply_fn=Model().apply,
    params=Model().init(jax.random.key(0), batches[0])["params"],
    # Each of the three layers is measured, named and clipped alone.
    tx=gg.guard_anomalous_norms(optax.adamw(1e-2), stacked="['blocks']*"),
)


@jax.jit
def train_step(state: TrainState, x: jax.Array) -> TrainState:
    def loss_fn(params: Any) -> jax.Array:
        return jnp.mean((state.apply_fn({"params": params}, x) - x.sum(1)) ** 2)

    return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))


for x in batches.at[9, 0, 0].set(jnp.nan):  # One bad value, injected at step 10.
    state = train_step(state, x)

print(gg.read_report(state))
