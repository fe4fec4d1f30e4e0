"""Flax nnx: an `nnx.Optimizer` over a model that is sharded across all devices."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AxisType

import optax_gradguard as gg


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.hidden = nnx.Linear(3, 16 * jax.device_count(), kernel_init=init, rngs=rngs)
        self.head = nnx.Linear(16 * jax.device_count(), 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.tanh(self.hidden(x)))[:, 0]


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    grads = nnx.grad(lambda model: jnp.mean((model(x) - x.sum(1)) ** 2))(model)
    optimizer.update(model, grads)


mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(AxisType.Auto,))
with jax.set_mesh(mesh):
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gg.guard_anomalous_norms(optax.adamw(1e-2)), wrt=nnx.Param)
    batches = jax.random.normal(jax.random.key(1), (20, 32, 3))
    for x in batches.at[9, 0, 0].set(jnp.nan):  # One bad value, injected at step 10.
        train_step(model, optimizer, x)

print(gg.read_report(optimizer))
