"""Tests that need four devices. `test_sharding.py` runs them in a process that simulates them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg
from benchmarks.sharding import LAYOUTS, TrainingStep, collectives, make_mesh, make_model, shard
from tests.support import ACTIONS, assert_same_bits, import_nnx, python_blocks, scan_updates

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")
ADAM = optax.adam(0.1)
GRID = "FSDP and tensor"
PARAMS = make_model(blocks=1, width=8)[0]


def make_tx(name, **arguments):
    if name == "track":
        return optax.chain(gg.track_grad_norms(max_norm=gg.adaptive(), **arguments), ADAM)
    if name.startswith("ord"):
        return gg.guard_anomalous_norms(ADAM, ord=float(name[4:]), **arguments)
    return gg.guard_anomalous_norms(ADAM, action=name, max_global_norm=2, history=4, **arguments)


SWEPT = ["track", *(name for name in ACTIONS if name != "clip"), "ord=inf", "ord=3"]
TRACK_AND_SKIP = [pytest.param(name, marks=pytest.mark.sweep) for name in ("track", "skip_leaf")]


def gradients():
    """A healthy step, a spike that overflows its squares, a NaN, and a healthy step.

    Each fault is in one element, so that only one device holds it.
    """
    steps = jax.tree.map(lambda x: np.stack([x, 0.9 * x, 1.1 * x, -x]), PARAMS)
    steps[0]["up"][1, -1, -1] = 1e25
    steps[0]["down"][2, -1, -1] = np.nan
    return steps


def each_step():
    return [jax.tree.map(lambda x, i=i: x[i], gradients()) for i in range(4)]


@functools.cache
def on_one_device(name, **arguments):
    return scan_updates(make_tx(name, **arguments), PARAMS, gradients())[:2]


def make_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def assert_matches(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    report = gg.read_report(actual[1])
    assert list(report.first_nonfinite.values()) == [3]
    assert sum(counts["exploding"] for counts in report.counts.values()) == 1


def ours(state):
    found = gg.find_state(state)
    return jax.tree.leaves(found._asdict() | {"inner_state": None})


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *(pytest.param(x, "clip", marks=pytest.mark.sweep) for x in LAYOUTS if x != GRID),
        (GRID, "clip"),
        *(pytest.param(GRID, name, marks=pytest.mark.sweep) for name in SWEPT),
    ],
)
def test_a_mesh_gives_the_single_device_result(layout, name, explicit):
    mesh, tx = make_mesh(layout, explicit), make_tx(name)
    expected = on_one_device(name)
    with jax.set_mesh(mesh):
        start = shard(PARAMS, layout, mesh)
        params, state, step = start, tx.init(start), jax.jit(make_step(tx))
        for grads in each_step():
            params, state = step(params, state, shard(grads, layout, mesh))
    assert_matches((params, state), expected)
    for array in ours(state):
        assert array.is_fully_replicated
        assert len({np.asarray(s.data).tobytes() for s in array.addressable_shards}) == 1
    for key, moment in optax.tree.get(state, "mu")[0].items():
        assert moment.sharding.is_equivalent_to(start[0][key].sharding, moment.ndim)


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", [pytest.param("clip", marks=pytest.mark.sweep), "skip_leaf"])
def test_layers_of_a_stacked_leaf_may_lie_on_different_devices(name, explicit):
    mesh, tx = make_mesh(GRID, explicit), make_tx(name, stacked="*down*")
    expected = on_one_device(name, stacked="*down*")
    with jax.set_mesh(mesh):
        params = shard(PARAMS, GRID, mesh)
        state, step = tx.init(params), jax.jit(make_step(tx))
        for grads in each_step():
            params, state = step(params, state, shard(grads, GRID, mesh))
    assert_matches((params, state), expected)
    assert gg.read_report(state).first_nonfinite == {"[0]['down'][31]": 3}
    assert state.leaf_norms.is_fully_replicated


def test_a_state_made_outside_an_explicit_mesh_works_with_it():
    mesh, tx = make_mesh("FSDP", explicit=True), gg.track_grad_norms(history=2)
    grads, state = shard(PARAMS, "FSDP", mesh), tx.init(PARAMS)
    outside = jax.jit(tx.update)(grads, state)[1]
    with jax.set_mesh(mesh):
        inside = jax.jit(tx.update)(grads, state)[1]
    expected = [[np.linalg.norm(x) for x in jax.tree.leaves(PARAMS)]]
    for found in (outside, inside):
        np.testing.assert_allclose(gg.read_history(found).norms, expected, rtol=1e-5)


def state_specs(tx, specs):
    shapes = jax.eval_shape(tx.init, PARAMS)
    return optax.tree_map_params(
        tx, lambda _, spec: spec, shapes, specs, transform_non_params=lambda _: P()
    )


@pytest.mark.parametrize(
    "name",
    [
        "clip",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEPT),
    ],
)
def test_shard_map_joins_shards_and_counts_replicated_leaves_once(name):
    mesh, tx = make_mesh(GRID), make_tx(name, axis_name=("data", "model"))
    specs = [{"up": P("data", "model"), "bias": P(), "down": P("model")}]
    carry = specs, state_specs(tx, specs)
    step = jax.jit(
        jax.shard_map(make_step(tx), mesh=mesh, in_specs=(*carry, specs), out_specs=carry)
    )
    params, state = PARAMS, tx.init(PARAMS)
    for grads in each_step():
        params, state = step(params, state, grads)
    assert_matches((params, state), on_one_device(name))
    found = collectives(step.lower(params, state, grads).compile())
    assert set(found) == {"all-reduce"}
    assert found["all-reduce"] <= (2 if name.startswith("ord") else 1)


def test_in_shard_map_all_devices_skip_for_what_one_of_them_finds():
    def update(grads, state, params, *, weight, **_):
        return grads * weight, state

    tx = gg.guard_anomalous_norms(optax.GradientTransformationExtraArgs(lambda _: (), update))

    @functools.partial(
        jax.shard_map, mesh=make_mesh(GRID), in_specs=P("data"), out_specs=(P("data"), P())
    )
    def step(value, weight):
        updates, state = tx.update(jnp.ones(1), tx.init(jnp.ones(1)), value=value, weight=weight)
        return updates, state.step_skipped

    good, bad = jnp.ones(2), jnp.array([1, np.nan])
    for value, weight, skipped in [(good, good, False), (bad, good, True), (good, bad, True)]:
        updates, found = jax.jit(step)(value, weight)
        assert (updates.tolist(), found) == ([1 - skipped] * 2, skipped)


def one_step(**arguments):
    """From a gradient and a loss to the update of SGD, the norm, and whether it was skipped."""
    tx = gg.guard_anomalous_norms(optax.sgd(1.0), **arguments)

    def step(grads, value):
        updates, state = tx.update(grads, tx.init(np.ones(grads.shape, np.float32)), value=value)
        return updates, state.leaf_norms, state.step_skipped[None]

    return step


ONE_NAN = np.float32([1, 1, np.nan, 1])
needs_mesh = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="`pmap` has no mesh.")


@needs_mesh
@pytest.mark.parametrize("axis", ["batch", None])
def test_the_replicas_of_pmap_all_skip_for_one_bad_loss(axis):
    step = jax.pmap(one_step(), axis)
    for value, skips in [(np.ones(4, np.float32), False), (ONE_NAN, True)]:
        updates, norms, skipped = map(np.asarray, step(np.full((4, 1), 3, np.float32), value))
        assert (updates == (0 if skips else -3)).all() and (skipped == skips).all()
        assert (norms == 3).all()


@needs_mesh
@pytest.mark.parametrize(
    "step",
    [
        jax.pmap(one_step()),
        jax.pmap(one_step(axis_name=()), "member"),
        jax.vmap(one_step(), axis_name="member"),
    ],
    ids=["unnamed pmap", "named pmap", "vmap"],
)
def test_members_with_models_of_their_own_stay_apart(step):
    _, norms, skipped = map(np.ravel, step(np.float32([[1], [2], [3], [4]]), ONE_NAN))
    assert (norms.tolist(), skipped.tolist()) == ([1, 2, 3, 4], [False, False, True, False])


@pytest.mark.parametrize(("check_vma", "norm"), [(True, 6), (False, 3)])
def test_shards_are_judged_together_with_no_axis_name(check_vma, norm):
    spec = P(("data", "model"))
    options = {"in_specs": spec, "out_specs": spec, "check_vma": check_vma}
    step = jax.jit(jax.shard_map(one_step(), mesh=make_mesh(GRID), **options))
    ones = np.ones(4, np.float32)
    assert step(np.float32([1, 1, 3, 5]), ones)[1].tolist() == [norm] * 4
    for grads, value in [(ONE_NAN, ones), (ones, ONE_NAN)]:
        updates, _, skipped = step(grads, value)
        assert skipped.all() and not updates.any()


def test_a_state_for_each_device_needs_an_axis_name():
    tx, grads = gg.guard_anomalous_norms(), jnp.ones((2, 1))
    step = jax.shard_map(
        jax.vmap(tx.update), mesh=make_mesh(GRID), in_specs=P("data"), out_specs=P("data")
    )
    with pytest.raises(ValueError, match=r"axis_name=\('data',\).*axis_name=\(\)"):
        jax.eval_shape(step, grads, jax.vmap(tx.init)(grads))


@pytest.mark.parametrize("name", ["clip", *TRACK_AND_SKIP])
def test_pmap_reads_as_one_state(name):
    tx = make_tx(name)

    def step(params, state, grads):
        return make_step(tx)(params, state, jax.lax.pmean(grads, "batch"))

    def from_last_device(x):
        return np.stack([0 * np.nan_to_num(x)] * 3 + [4 * x])

    step = jax.pmap(step, "batch")
    params, state = jax.tree.map(lambda x: np.stack([x] * 4), (PARAMS, tx.init(PARAMS)))
    for grads in each_step():
        params, state = step(params, state, jax.tree.map(from_last_device, grads))
    assert gg.read_report(state).step == 4
    assert_matches(jax.tree.map(lambda x: np.asarray(x)[0], (params, state)), on_one_device(name))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(x, marks=() if x in ("data-parallel", GRID) else pytest.mark.sweep)
        for x in LAYOUTS
    ],
)
def test_a_whole_step_gains_few_all_reduces_and_nothing_else(layout):
    def count(tx):
        return collectives(TrainingStep(tx, layout, blocks=4, width=8).compiled)

    bare, most = count(ADAM), {"data-parallel": 0, GRID: 3}.get(layout, 1)
    for name in ["track", "clip"]:
        more = count(make_tx(name)) - bare
        assert more.pop("all-reduce", 0) <= most
        assert not more


def test_element_statistics_add_one_all_reduce_for_sums_and_one_for_maxima():
    bare, ours = (
        collectives(TrainingStep(tx, "FSDP", blocks=4, width=8).compiled)
        for tx in (ADAM, optax.chain(gg.track_grad_stats(), ADAM))
    )
    assert ours - bare == {"all-reduce": 2}


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_leaves_split_by_layer_share_one_all_reduce(explicit):
    tx = gg.track_grad_norms(stacked="*")
    with jax.set_mesh(make_mesh("FSDP", explicit)):
        grads = jax.device_put([np.ones((4, 3), np.float32)] * 5, P("data"))
        compiled = jax.jit(tx.update).lower(grads, tx.init(grads)).compile()
    assert collectives(compiled) == {"all-reduce": 1}


def test_the_code_of_the_manual_shards_the_moments():
    names = {}
    exec(python_blocks("docs/sharding.md"), names)
    moment = optax.tree.get(names["opt_state"], "mu")["w"]
    assert moment.addressable_shards[0].data.shape == (16, 4)


def test_a_sharded_nnx_optimizer_keeps_its_layout():
    nnx = import_nnx()
    with jax.set_mesh(make_mesh("tensor-parallel")):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        model = nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, gg.guard_anomalous_norms(ADAM), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

        step(model, optimizer, jnp.ones((2, 4)))
        before = np.asarray(model.kernel[...])
        step(model, optimizer, jnp.full((2, 4), jnp.nan))
    assert_same_bits(model.kernel[...], before)
    assert gg.read_report(optimizer).first_nonfinite == {"['kernel']": 2}
    assert all(array.is_fully_replicated for array in ours(optimizer))
    moment = optimizer.opt_state.inner_state[0].mu["kernel"][...]
    assert moment.addressable_shards[0].data.shape == (4, 2)


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    import orbax.checkpoint as ocp

    tx, steps = make_tx("clip"), each_step()
    step = jax.jit(make_step(tx))

    def places(layout):
        specs = [LAYOUTS[layout]]
        return jax.tree.map(
            lambda spec: NamedSharding(make_mesh(layout), spec), (specs, state_specs(tx, specs))
        )

    carry = jax.device_put((PARAMS, tx.init(PARAMS)), places("FSDP"))
    for grads in steps[:3]:
        carry = step(*carry, grads)
    target = jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), carry, places(GRID)
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", carry)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", target)
    assert_same_bits(restored, carry)
    moved = jax.device_put(carry, places(GRID))
    assert_same_bits(step(*restored, steps[3]), step(*moved, steps[3]))
    assert_matches(step(*restored, steps[3]), on_one_device("clip"))
