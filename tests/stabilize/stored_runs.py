"""The runs whose states are kept in `tests/fixtures`, and the ways in which they are saved.

Run as a script, it writes one folder of such fixtures with the installed release.
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import optax

import optax_gradguard as gg
from tests.stabilize.runs import PARAMS, healthy, jump, loss_fn, optimizer


def adam(learning_rate=0.05, b1=0.9):
    return optax.adam(learning_rate, b1)


def injected(learning_rate, max_ratio):
    return gg.stabilize(adam(learning_rate), max_ratio=max_ratio, history=4)


def with_rollback():
    return gg.stabilize(optimizer(), max_ratio=None, max_norm=None, rollback=True, history=4)


RUNS = {
    "default": (lambda: gg.stabilize(adam()), healthy(), 30),
    "probe": (with_rollback, jump(), 112),
    "rolled_back": (with_rollback, jump(), 140),
    "injected": (lambda: optax.inject_hyperparams(injected)(0.05, 0.5), healthy(), 30),
}
"""For each, the optimizer, the plan, and the steps after which it was saved."""


def fresh(name):
    return PARAMS, RUNS[name][0]().init(PARAMS)


def train(name, carry, start, stop):
    make, plan, _ = RUNS[name]

    def step(carry, now):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_fn)(params, now)
        updates, state = make().update(grads, state, params, value=loss, rate=now.rates)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, carry, plan.part(start, stop))[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, (_, _, steps) in RUNS.items():
        carry = train(name, fresh(name), 0, steps)
        (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(carry))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(carry), protocol=4))
        eqx.tree_serialise_leaves(folder / f"{name}.eqx", carry)
