"""See every leaf's gradient norm, with one line in the optimizer chain."""

import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg

x = jax.random.normal(jax.random.key(0), (64, 3))
y = x @ jnp.array([1.0, -2.0, 0.5]) + 3
params = {"weight": jnp.zeros(3), "bias": jnp.zeros(()), "forgotten": jnp.ones(2)}
grad_fn = jax.grad(lambda p: jnp.mean((x @ p["weight"] + p["bias"] - y) ** 2))

tx = optax.chain(gg.track_grad_norms(), optax.adam(0.1))
opt_state = tx.init(params)
for _ in range(20):
    updates, opt_state = tx.update(grad_fn(params), opt_state)
    params = optax.apply_updates(params, updates)
print(gg.read_norms(opt_state))
print(gg.read_report(opt_state))
