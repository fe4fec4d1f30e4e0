"""Equinox: guard a model of which one layer is frozen."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg

model = eqx.nn.MLP(3, "scalar", 16, depth=2, key=jax.random.key(0))
trainable = jax.tree.map(eqx.is_inexact_array, model)
trainable = eqx.tree_at(lambda m: m.layers[0], trainable, replace=False)
params, frozen = eqx.partition(model, trainable)

tx = gg.guard_anomalous_norms(optax.adamw(1e-2))
# `init` must see the tree that is differentiated: without the frozen leaves.
opt_state = tx.init(params)


def loss_fn(model: Any, x: jax.Array) -> jax.Array:
    return jnp.mean((jax.vmap(model)(x) - x.sum(1)) ** 2)


@eqx.filter_jit
def train_step(params: Any, opt_state: Any, x: jax.Array) -> Any:
    grads = jax.grad(lambda p: loss_fn(eqx.combine(p, frozen), x))(params)
    updates, opt_state = tx.update(grads, opt_state, params)
    return eqx.apply_updates(params, updates), opt_state


batches = jax.random.normal(jax.random.key(1), (20, 32, 3))
for x in batches.at[9, 0, 0].set(jnp.nan):  # One bad value, injected at step 10.
    params, opt_state = train_step(params, opt_state, x)

print(gg.read_report(opt_state))
silent = gg.compute_grad_report(loss_fn, model, batches[0], filter_spec=trainable)
print("No gradient:", silent)
