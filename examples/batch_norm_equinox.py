"""Equinox: keep bad batches out of an `eqx.nn.State`."""

from typing import Any

import equinox as eqx
import jax
import optax
from digits import HELD_OUT, batches_with_two_faults

import optax_gradguard as gg


def make_model(key: jax.Array) -> eqx.nn.Sequential:
    first, second = jax.random.split(key)
    norm = eqx.nn.BatchNorm(64, "batch", momentum=0.9, mode="batch")
    relu = eqx.nn.Lambda(jax.nn.relu)
    return eqx.nn.Sequential(
        [eqx.nn.Linear(64, 64, key=first), norm, relu, eqx.nn.Linear(64, 10, key=second)]
    )


def predict(model: Any, x: jax.Array, stats: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, stats)


def loss_fn(model: Any, stats: eqx.nn.State, x: jax.Array, y: jax.Array) -> Any:
    logits, stats = predict(model, x, stats)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats


model, stats = eqx.nn.make_with_state(make_model)(jax.random.key(0))
tx, guard = gg.stabilize(optax.adamw(1e-2)), gg.guard_model_state()
opt_state, guard_state = tx.init(eqx.filter(model, eqx.is_inexact_array)), guard.init(stats)


@eqx.filter_jit
def train_step(model: Any, stats: Any, opt_state: Any, guard_state: Any, batch: Any) -> Any:
    # Equinox lets a state be used only once, so the guard gets a copy.
    old = jax.tree.map(lambda x: x, stats)
    (loss, new), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(model, stats, *batch)
    params = eqx.filter(model, eqx.is_inexact_array)
    updates, opt_state = tx.update(grads, opt_state, params, value=loss)
    stats, guard_state = guard.update(new, guard_state, old)
    return eqx.apply_updates(model, updates), stats, opt_state, guard_state


for batch in batches_with_two_faults():
    model, stats, opt_state, guard_state = train_step(model, stats, opt_state, guard_state, batch)

logits, _ = predict(eqx.nn.inference_mode(model), HELD_OUT[0], stats)
accuracy = (logits.argmax(1) == HELD_OUT[1]).mean()
print(f"Accuracy: {accuracy:.0%}")
print(gg.diagnose(guard_state))
