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
    tx=gg.stabilize(optax.adamw(1e-2), stacked="['blocks']*"),
)


@jax.jit
def train_step(state: TrainState, x: jax.Array) -> TrainState:
    def loss_fn(params: Any) -> jax.Array:
        return jnp.mean((state.apply_fn({"params": params}, x) - x.sum(1)) ** 2)

    # `state.apply_gradients` cannot pass the loss on, so its three lines are written out.
    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params, value=loss)
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state)


for x in batches.at[9, 0, 0].set(jnp.nan):  # One bad value, injected at step 10.
    state = train_step(state, x)

print(gg.read_report(state))
