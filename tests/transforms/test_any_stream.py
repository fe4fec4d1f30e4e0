"""Every optimizer of optax, on streams of gradients and losses that hold anything.

A few pairs of optimizer and setting run by default, and `make test-sweep` runs all the others.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import optax_gradguard as gg
from tests.support import arrays

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM, SGD = optax.adam(0.01), optax.sgd(0.01)
PARAMS = arrays(b=[1, -1, 0.5], w=np.linspace(-1, 2, 12).reshape(4, 3) ** 3)
STREAMS, STEPS = 64, 12
SETTINGS = {
    "defaults": {},
    "skip_leaf": {"action": "skip_leaf"},
    "skip_step": {"action": "skip_step"},
    "zero": {"action": "zero"},
    "no bound": {"max_norm": None},
}


def made_from_a_rate(module):
    """The factories that need a learning rate and nothing else."""
    found = {}
    for name, factory in inspect.getmembers(module, inspect.isfunction):
        parameters = inspect.signature(factory).parameters
        needed = {key for key, p in parameters.items() if p.default is p.empty} - {"kwargs"}
        if "learning_rate" in parameters and needed <= {"learning_rate"}:
            found[name] = lambda factory=factory: factory(learning_rate=0.01)
    return found


OPTIMIZERS = {
    **made_from_a_rate(optax),
    **made_from_a_rate(contrib),
    "lbfgs": optax.lbfgs,
    "noisy_sgd": lambda: optax.noisy_sgd(0.01, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
    "mechanize": lambda: contrib.mechanize(ADAM),
    "multi_steps": lambda: optax.MultiSteps(ADAM, 3),
    "plateau": lambda: optax.chain(ADAM, contrib.reduce_on_plateau(patience=1)),
    "sam": lambda: contrib.sam(ADAM, SGD),
    "opaque_sam": lambda: contrib.sam(ADAM, SGD, opaque_mode=True),
}


def loss(params):
    return jnp.sum(jnp.sqrt(1 + (params["w"] + params["b"]) ** 2))


def draw_faults(seed):
    """Factors for one element of `b`, all of `b`, all of `w`, the loss, and the callables."""
    choices, odds = [1, 0, 1e30, np.nan, np.inf, -np.inf], np.array([40, 3, 2, 1, 1, 1])
    faults = np.random.default_rng(seed).choice(choices, (STREAMS, STEPS, 5), p=odds / odds.sum())
    # Every kind of fault also comes at the very first step, in every place at once.
    faults[: len(choices), 0] = np.array(choices)[:, None]
    return faults.astype(np.float32)


def run(tx, faults, name):
    def step(carry, fault):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        grads = {"b": grads["b"].at[0].mul(fault[0]) * fault[1], "w": grads["w"] * fault[2]}

        def spoiled(params):
            return loss(params) * fault[4]

        extra = {
            "lbfgs": {"grad": grads, "value_fn": spoiled},
            "backtracking": {"grad": grads, "value_fn": spoiled},
            "sophia": {"obj_fn": spoiled},
            "opaque_sam": {"grad_fn": lambda params, _: jax.grad(spoiled)(params)},
        }.get(name, {})
        updates, state = tx.update(grads, state, params, value=value * fault[3], **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), faults)[0]


QUICK = {
    "adamw": "defaults",
    "adafactor": "skip_leaf",
    "muon": "no bound",
    "momo": "zero",
    "sophia": "skip_step",
    "opaque_sam": "defaults",
    "backtracking": "skip_leaf",
}
# These divide by zero, or nearly, if a first gradient comes as zeros, with a guard or without one.
NEED_A_FIRST_GRADIENT = {"acprop", "dadapt_adamw", "prodigy"}


def cases():
    for name in OPTIMIZERS:
        for setting in SETTINGS:
            marks = () if QUICK.get(name) == setting else pytest.mark.sweep
            yield pytest.param(name, setting, marks=marks)


@pytest.mark.parametrize(("name", "setting"), [*cases()])
def test_each_step_returns_and_no_bad_input_reaches_the_params(name, setting):
    tx = gg.guard_anomalous_norms(OPTIMIZERS[name](), **SETTINGS[setting])
    faults = draw_faults(seed=sum(name.encode()))
    if name in NEED_A_FIRST_GRADIENT:
        faults[:, 0] = 1
    params, state = jax.jit(
        lambda faults: jax.lax.map(lambda stream: run(tx, stream, name), faults),
        compiler_options={"xla_backend_optimization_level": 0},
    )(faults)
    flat = np.concatenate([np.reshape(x, (STREAMS, -1)) for x in params.values()], axis=1)
    broken = ~(np.abs(flat) < 1e6).all(axis=1)
    assert not broken.any(), (broken.sum(), faults[broken][0], flat[broken][0])
    assert (state.steps_seen == STEPS).all()
    assert (params["w"] != PARAMS["w"][None]).any((1, 2)).mean() > 0.8
