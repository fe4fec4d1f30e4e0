"""Flax nnx: keep bad batches out of the running statistics of `nnx.BatchNorm`."""

from typing import Any

import jax
import optax
from digits import HELD_OUT, batches_with_two_faults
from flax import nnx

import optax_gradguard as gg

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(64, 64, rngs=rngs),
    nnx.BatchNorm(64, momentum=0.9, rngs=rngs),
    nnx.relu,
    nnx.Linear(64, 10, rngs=rngs),
)
optimizer = nnx.Optimizer(model, gg.stabilize(optax.adamw(1e-2)), wrt=nnx.Param)
guard = gg.guard_model_state()
guard_state = guard.init(nnx.state(model, nnx.BatchStat))
# For comparison, a model that gets the same weights, and statistics that nothing guards.
unguarded = nnx.clone(model)


@nnx.jit
def train_step(model: Any, optimizer: Any, guard_state: Any, x: jax.Array, y: jax.Array) -> Any:
    # The model changes its variables in place, so the old values must be copied first.
    old = nnx.clone(nnx.state(model, nnx.BatchStat))
    loss, grads = nnx.value_and_grad(
        lambda model: optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
    )(model)
    optimizer.update(model, grads, value=loss)
    stats, guard_state = guard.update(nnx.state(model, nnx.BatchStat), guard_state, old)
    nnx.update(model, stats)
    return guard_state


@nnx.jit
def follow(unguarded: Any, model: Any, x: jax.Array) -> None:
    nnx.update(unguarded, nnx.state(model, nnx.Param))
    unguarded(x)


for x, y in batches_with_two_faults():
    guard_state = train_step(model, optimizer, guard_state, x, y)
    follow(unguarded, model, x)

model.eval()
unguarded.eval()
accuracy, unguarded_accuracy = (
    (net(HELD_OUT[0]).argmax(1) == HELD_OUT[1]).mean() for net in (model, unguarded)
)
print(f"Accuracy: {accuracy:.0%} with guarded statistics, {unguarded_accuracy:.0%} without")
print(gg.diagnose(guard_state))
