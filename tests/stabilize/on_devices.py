"""`stabilize` and `guard_model_state` on four devices. `test_sharding.py` simulates them."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg
from benchmarks.sharding import LAYOUTS, TrainingStep, collectives, make_mesh, shard
from tests.scale.on_devices import ADAM, GRID, PARAMS, assert_matches, each_step, state_specs

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


def make_tx(**arguments):
    return gg.stabilize(ADAM, max_ratio=0.01, rollback=True, history=4, **arguments)


def make_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, value=1.0)
        return optax.apply_updates(params, updates), state

    return step


def run(step, params, state, place=lambda grads: grads):
    for grads in each_step():
        params, state = step(params, state, place(grads))
    return params, state


@functools.cache
def on_one_device(**arguments):
    tx = make_tx(**arguments)
    return run(jax.jit(make_step(tx)), PARAMS, tx.init(PARAMS))


@pytest.mark.sweep
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_a_mesh_gives_the_single_device_result_with_sharded_snapshots(explicit):
    mesh, tx = make_mesh(GRID, explicit), make_tx(stacked="*down*")
    expected = on_one_device(stacked="*down*")
    assert expected[1].totals.limited.all()
    with jax.set_mesh(mesh):
        place = functools.partial(shard, layout=GRID, mesh=mesh)
        start = place(PARAMS)
        params, state = run(jax.jit(make_step(tx)), start, tx.init(start), place)
    assert_matches((params, state), expected)
    assert all(x.is_fully_replicated for x in jax.tree.leaves((state.latest, state.ring)))
    for snapshot in state.memory.rollback.snapshots:
        for key, x in snapshot[0].items():
            assert x.sharding.is_equivalent_to(start[0][key].sharding, x.ndim)


def test_shard_map_joins_shards_in_one_more_all_reduce():
    tx = make_tx(axis_name=("data", "model"), stacked="*down*")
    specs = [{"up": P("data", "model"), "bias": P(), "down": P(None, "model")}]
    carry = specs, state_specs(tx, specs)
    step = jax.shard_map(
        make_step(tx), mesh=make_mesh(GRID), in_specs=(*carry, specs), out_specs=carry
    )
    step = jax.jit(step).lower(PARAMS, tx.init(PARAMS), each_step()[0]).compile()
    assert_matches(run(step, PARAMS, tx.init(PARAMS)), on_one_device(stacked="*down*"))
    # The third is made only during a probe.
    assert collectives(step) == {"all-reduce": 3}


@pytest.mark.parametrize(
    ("layout", "most"),
    [
        ("FSDP", 1),
        pytest.param("data-parallel", 0, marks=pytest.mark.sweep),
        # As for the guard, there is one for each group of devices over which a leaf is split.
        pytest.param(GRID, 3, marks=pytest.mark.sweep),
    ],
)
def test_a_whole_step_gains_few_all_reduces_over_the_guard_and_nothing_else(layout, most):
    guard, ours = (
        collectives(TrainingStep(tx, layout, blocks=2, width=8).compiled)
        for tx in (gg.guard_anomalous_norms(ADAM), gg.stabilize(ADAM, history=4))
    )
    more = ours - guard
    assert more.pop("all-reduce", 0) <= most
    assert not more


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_model_state_keeps_its_shards_and_all_of_them_hold_together(explicit):
    guard, mesh = gg.guard_model_state(), make_mesh("FSDP", explicit)
    with jax.set_mesh(mesh):
        old, new = (shard(x, "FSDP", mesh) for x in (PARAMS, each_step()[2]))
        step = jax.jit(guard.update).lower(new, guard.init(old), old).compile()
        kept, _ = step(new, guard.init(old), old)
    # One is for the changes, and one for the size of the old values, which bounds a first change.
    assert collectives(step) == {"all-reduce": 2}
    for key in LAYOUTS["FSDP"]:
        np.testing.assert_array_equal(kept[0][key], PARAMS[0][key])
        assert kept[0][key].sharding.is_equivalent_to(old[0][key].sharding, old[0][key].ndim)
