"""`stabilize` in the guard's contract suite, and what it adds: errors, cost and checkpoints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from benchmarks.harness import OptimizerStep, gpt_tree
from tests import test_checkpoints as checkpoints
from tests.stabilize.runs import PARAMS, jump, trainer
from tests.support import assert_same_bits, import_nnx, scan_updates
from tests.transforms import test_contract as contract
from tests.transforms.test_cost import one_cpu

pytestmark = pytest.mark.usefixtures("quick_compiles")

SGD = optax.sgd(0.5, momentum=0.5)


def subject(wrap):
    return wrap(gg.stabilize)(SGD, history=2, rollback=True)


MAKE = functools.partial(subject, wrap=lambda factory: factory)


@pytest.mark.parametrize(
    "check",
    [
        contract.test_donation_compiles_once_and_never_syncs,
        pytest.param(contract.test_eager, marks=pytest.mark.sweep),
        pytest.param(contract.test_vmap_keeps_members_apart, marks=pytest.mark.sweep),
        pytest.param(contract.test_partition_with_an_empty_group, marks=pytest.mark.sweep),
        contract.test_zeros_are_a_fresh_state,
        contract.test_optax_tree_tools_see_only_the_inner_state,
    ],
)
def test_the_contract(check):
    check(MAKE)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.sweep
def test_inside_multi_steps():
    contract.test_inside_multi_steps(MAKE)


@pytest.mark.sweep
def test_inside_all_the_wrappers_at_once():
    static = ("history", "rollback", "dry_run")
    inject = functools.partial(optax.inject_hyperparams, static_args=static, hyperparam_dtype="f4")
    tx = optax.masked(subject(inject), {"a": True, "b": True})
    tx = optax.chain(optax.identity(), optax.named_chain(("ours", tx)))
    contract.assert_as_alone(MAKE, *scan_updates(tx, contract.PARAMS, contract.GRADS)[:2])


@pytest.mark.usefixtures("standard_promotion")
def test_an_nnx_optimizer_is_upgraded_and_resumed():
    nnx = import_nnx()
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    tx = gg.stabilize(optax.adam(0.1), rollback=True)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    fresh = optimizer.opt_state
    optimizer.opt_state = gg.upgrade_state(gg.state_as_of(fresh, "0.2.0"), fresh)
    saved = nnx.clone(optimizer)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: 100 + model(jnp.ones(2)).sum())(model)
        optimizer.update(model, grads, value=loss)

    step(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], 0.9, rtol=1e-5)
    optimizer.opt_state = gg.resume_gently(saved.opt_state, optimizer.opt_state)
    step(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], 0.9 - 0.1 / 5, rtol=1e-5)
    assert gg.read_report(optimizer).rollbacks == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_ratio": 0}, ValueError, "`max_ratio` must be positive, or None"),
        ({"max_ratio": -0.1}, ValueError, "`max_ratio` must be positive"),
        ({"max_ratio": np.nan}, ValueError, "`max_ratio` must be positive"),
        ({"max_ratio": {"*w*": 0.0}}, ValueError, r"max_ratio\['\*w\*'\]` must be positive"),
        ({"max_ratio": {"*nothing*": 0.1}}, ValueError, "nothing.*max_ratio"),
        ({"max_ratio": gg.adaptive()}, TypeError, "`max_ratio` must be 'auto', None, a number"),
        ({"max_ratio": gg.adaptive}, TypeError, "`max_ratio` must be 'auto', None, a number"),
        ({"max_ratio": "automatic"}, TypeError, "`max_ratio` must be 'auto', None, a number"),
        ({"rollback": 100}, TypeError, "`rollback` must be True or False"),
        ({"dry_run": True, "action": "stop"}, ValueError, "`action` must be one of"),
        ({"max_ration": 0.1}, TypeError, "stabilize.*'max_ration'"),
        ({"inner": None}, TypeError, "`inner` must be the optimizer"),
        ({"inner": optax.adam}, TypeError, "note the call"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gg.stabilize(**{"inner": SGD} | arguments).init(PARAMS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"params": None}, ValueError, "needs `params`"),
        ({"params": {"b": PARAMS["b"]}}, ValueError, r"`params` has no leaf.*\['w'\]"),
        ({"value": np.ones(8)}, ValueError, r"`value`.*scalar.*\(8,\)"),
        ({"value": (1.0, {})}, TypeError, "`value`.*has_aux"),
        ({"state": lambda: SGD}, TypeError, "not what the `init` of `stabilize` made"),
        ({"state": lambda: gg.guard_anomalous_norms(SGD)}, TypeError, "is a GuardState"),
        ({"state": lambda: gg.stabilize(SGD, history=3)}, ValueError, "history=3"),
        ({"state": lambda: gg.stabilize(SGD, rollback=True)}, ValueError, "another `rollback`"),
    ],
)
def test_bad_updates(arguments, error, message):
    tx = gg.stabilize(SGD)
    state = arguments.get("state", lambda: tx)().init(PARAMS)
    with pytest.raises(error, match=message):
        tx.update(PARAMS, **{"params": PARAMS} | arguments | {"state": state})


@one_cpu
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older XLA stores the squares it sums")
@pytest.mark.parametrize("rollback", [False, True])
def test_neither_the_update_nor_a_snapshot_is_copied(rollback):
    grads = gpt_tree(blocks=1, width=256, vocabulary=4096)
    grads = {"embedding": grads["embedding"], "up": grads["blocks"][0]["up"]}
    step = OptimizerStep(gg.stabilize(optax.adamw(1e-3), rollback=rollback), grads)
    size = sum(x.nbytes for x in jax.tree.leaves(grads))
    assert step.extra_bytes < size / 3  # Three eighths of the largest leaf.
    assert sum(x.nbytes for x in jax.tree.leaves(step.state)) < (2.01 + 2 * rollback) * size


def one_step_at_a_time(carry, start, stop):
    run = trainer(rollback=True, history=4)[1]
    for i in range(start, stop):
        carry = run(carry, jump().part(i, i + 1))[0]
    return carry


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "through", [checkpoints.through_orbax, checkpoints.through_flax, checkpoints.through_equinox]
)
def test_a_run_resumes_bit_for_bit_in_the_middle_of_a_rollback(through, tmp_path):
    fresh = trainer(rollback=True, history=4)[0]
    carry = one_step_at_a_time(fresh, 0, 108)
    expected, phases = one_step_at_a_time(carry, 108, 130), set()
    for i in range(108, 130):
        phase = np.sign(int(carry[1].memory.rollback.probe_step)), int(carry[1].totals.rollbacks)
        if phase not in phases or i == 115:
            carry = through(tmp_path / str(i), carry, fresh)
        phases.add(phase)
        carry = one_step_at_a_time(carry, i, i + 1)
    assert phases == {(0, 0), (1, 0), (-1, 1), (0, 1)}
    assert_same_bits(carry, expected)
