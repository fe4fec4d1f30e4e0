"""Flax linen: keep bad batches out of the `batch_stats` collection."""

from typing import Any

import flax.linen as nn
import jax
import optax
from digits import HELD_OUT, batches_with_two_faults

import optax_gradguard as gg


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(64)(x))
        return nn.Dense(10)(nn.relu(x))


variables = Model().init(jax.random.key(0), HELD_OUT[0], training=False)
params, stats = variables["params"], variables["batch_stats"]
tx, guard = gg.stabilize(optax.adamw(1e-2)), gg.guard_model_state()
opt_state, guard_state = tx.init(params), guard.init(stats)


def loss_fn(params: Any, stats: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
    variables = {"params": params, "batch_stats": stats}
    logits, changed = Model().apply(variables, x, training=True, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed["batch_stats"]


@jax.jit
def train_step(params: Any, stats: Any, opt_state: Any, guard_state: Any, batch: Any) -> Any:
    (loss, new_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, stats, *batch)
    updates, opt_state = tx.update(grads, opt_state, params, value=loss)
    stats, guard_state = guard.update(new_stats, guard_state, stats)
    return optax.apply_updates(params, updates), stats, opt_state, guard_state


for batch in batches_with_two_faults():
    params, stats, opt_state, guard_state = train_step(params, stats, opt_state, guard_state, batch)

logits = Model().apply({"params": params, "batch_stats": stats}, HELD_OUT[0], training=False)
accuracy = (logits.argmax(1) == HELD_OUT[1]).mean()
print(f"Accuracy: {accuracy:.0%}")
print(gg.diagnose(guard_state))
