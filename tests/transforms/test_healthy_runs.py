"""Common healthy models raise no alarm, and frozen leaves cost nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


def random_params(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: jnp.float32(rng.normal(size=shape) / shape[0] ** 0.5 * (len(shape) > 1))
        for name, shape in shapes.items()
    }


def attention(params, x):
    keys = x @ params["key"] + params["noise"]
    weights = jax.nn.softmax((x @ params["query"]) @ keys.mT / 4)
    return weights @ x @ params["out"]


def batch_norm(params, x):
    hidden = x @ params["key"] + params["noise"]
    hidden = (hidden - hidden.mean((0, 1))) / jnp.sqrt(hidden.var((0, 1)) + 1e-5)
    return jax.nn.relu(hidden) @ params["query"] @ params["out"]


def lora(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["frozen"] + x @ layer["down"] @ layer["up"])
    return x


def loss(params, model, x):
    return jnp.mean((model(params, x) - jnp.roll(jnp.tanh(x), 1, -1)) ** 2)


def explosions(model, params, tx, steps=300):
    """Trains, and gives the report of the last step and the counts of exploding steps."""

    def step(carry, x):
        updates, state = tx.update(jax.grad(loss)(carry[0], model, x), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    batches = jnp.float32(np.random.default_rng(1).normal(size=(steps, 32, 8, 16)))
    report = gg.read_report(jax.lax.scan(step, (params, tx.init(params)), batches)[0][1])
    return report, {path: counts["exploding"] for path, counts in report.counts.items()}


@pytest.mark.parametrize("model", [attention, batch_norm])
@pytest.mark.parametrize("rate", [0.01, 3.0], ids=["healthy", "diverging"])
def test_a_bias_with_no_gradient_by_mathematics_never_explodes(model, rate):
    params = random_params(key=(16, 16), query=(16, 16), out=(16, 16), noise=(16,))
    report, counts = explosions(model, params, gg.guard_anomalous_norms(optax.adam(rate)))
    assert counts["['noise']"] == 0
    if rate < 1:
        assert 0 < report.norms["['noise']"] < 1e-5 * report.global_norm
        assert not any(counts.values())


def lora_params(width):
    layer = random_params(frozen=(width, width), down=(width, 4))
    return [layer | {"up": jnp.zeros((4, width))}] * 3


def fine_tune(optimizer):
    """The recipe of docs/guard.md."""
    frozen = [{"frozen": True, "down": False, "up": False}] * 3
    return optax.selective_transform(optimizer, freeze_mask=frozen)


def test_lora_raises_no_alarm_as_it_starts_from_zero():
    adamw = optax.adamw(optax.linear_schedule(0, 0.01, 50))
    _, counts = explosions(lora, lora_params(16), fine_tune(gg.guard_anomalous_norms(adamw)))
    assert len(counts) == 6 and not any(counts.values())


def test_a_nan_in_a_frozen_leaf_stops_nothing():
    tx, params = fine_tune(gg.guard_anomalous_norms(optax.sgd(1.0))), lora_params(16)
    grads = [layer | {"frozen": layer["frozen"] * np.nan} for layer in params]
    updates, _ = jax.jit(tx.update)(grads, tx.init(params))
    assert_same_bits(updates[0]["down"], -params[0]["down"])
    assert not updates[0]["frozen"].any()


def test_a_guarded_fine_tune_has_the_flops_and_memory_of_a_bare_one():
    params, x = lora_params(256), jnp.ones((512, 256))

    def cost(optimizer):
        tx = fine_tune(optimizer)

        def step(params, state, x):
            updates, state = tx.update(jax.grad(loss)(params, lora, x), state, params)
            return optax.apply_updates(params, updates), state

        step = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), x).compile()
        memory = step.memory_analysis()
        total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        return np.array([step.cost_analysis()["flops"], total])

    adamw = optax.adamw(1e-3)
    assert (cost(gg.guard_anomalous_norms(adamw)) / cost(adamw) < 1.02).all()
