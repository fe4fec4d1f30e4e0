import re

import flax.serialization
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_gradguard as gg
from optax_gradguard._jax import reductions
from tests.support import assert_same_bits, import_nnx

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
GRADS = {"b": jnp.array([0.0, -3.0]), "w": jnp.array([[1e-7, 2.0], [-1.0, 1.0]])}


def draw(*shape, dtype=jnp.float32):
    return jnp.asarray(RNG.standard_normal(shape) * 10.0 ** RNG.integers(-9, 2, shape), dtype)


def expected(leaf, threshold=1e-6):
    x = np.abs(np.asarray(leaf).astype(np.complex128))
    values = {
        "mean_abs_grad": x.mean(),
        "max_abs_grad": x.max(),
        "vanishing_frac": (x < threshold).mean(),
    }
    return pytest.approx(values, rel=2e-6, abs=0, nan_ok=True)


def assert_describes(stats, grads, threshold=1e-6):
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(grads)}
    assert list(stats) == list(leaves)
    for path, leaf in leaves.items():
        numbers = {name: x for name, x in stats[path].items() if name != "histogram"}
        assert numbers == expected(leaf, threshold), path


def stats_of(grads, **options):
    tx = gg.track_grad_stats(**options)
    return gg.read_stats(tx.update(grads, tx.init(grads))[1])


# Rounding is tested on the machine code that users get.
@pytest.mark.parametrize("quick_compiles", ["off"])
@pytest.mark.parametrize("cpu_code", [True, False])
def test_every_kind_of_leaf_agrees_with_numpy(cpu_code, monkeypatch):
    monkeypatch.setattr(reductions, "on_one_cpu", lambda: cpu_code)
    jax.clear_caches()
    grads = {
        "a": draw(7),
        "big": draw(1009, 1013),
        "c": draw(7),
        "bfloat16": draw(300, 70, dtype=jnp.bfloat16),
        "float16": jnp.full(7, 6e4, jnp.float16),
        "complex": jnp.array([3 + 4j, 1e-8j]),
        "scalar": jnp.array(-2.0),
        "huge": jnp.full(1000, -3e38),
        "tiny": jnp.full(1000, 1e-36),
        "zeros": jnp.zeros(49),
        "nan": draw(1000).at[3].set(-jnp.nan).at[900].set(jnp.inf),
        "inf": draw(1000).at[999].set(-jnp.inf),
    }
    stats = stats_of(grads)
    jax.clear_caches()
    assert_describes(stats, grads)
    assert stats["['zeros']"]["vanishing_frac"] == 1
    assert (stats.step, stats.threshold) == (1, 1e-6)


@hypothesis.given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=3, max_size=3))
def test_any_floats(values):
    hypothesis.assume(not 0 < sum(map(abs, values)) < 1e-36)
    assert_describes(stats_of(jnp.array(values), threshold=0.5), jnp.array(values), 0.5)


def test_the_threshold_is_strict():
    assert stats_of(jnp.array([0.5, 0.25]), threshold=0.5)[""]["vanishing_frac"] == 0.5


@pytest.mark.usefixtures("x64")
def test_float64_leaves_are_measured_in_float64():
    grads = {"narrow": draw(5), "wide": jnp.array([1e-200, 3e-200])}
    assert_describes(stats_of(grads, threshold=2e-200, histogram_bins=2), grads, 2e-200)


def test_updates_pass_through_and_leaves_without_a_norm_are_left_out():
    grads = {"empty": jnp.zeros((0, 2)), "int": jnp.arange(2), "none": None, "w": jnp.ones(2)}
    tx = gg.track_grad_stats(histogram_bins=2)
    updates, state = tx.update(grads, tx.init(grads), value=1.0)
    assert all(updates[name] is grads[name] for name in grads)
    stats = gg.read_stats(state)
    assert list(stats) == ["['empty']", "['w']"]
    assert stats["['empty']"].pop("histogram").size == 0
    assert set(stats["['empty']"].values()) == {0}


def test_stacked_layers_have_their_own_statistics_and_histograms():
    grads = {"blocks": draw(3, 50).at[1, 0].set(jnp.nan), "head": draw(50)}
    stats = stats_of(grads, stacked="*blocks*", histogram_bins=8)
    assert list(stats.select("['blocks']")) == [f"['blocks'][{i}]" for i in range(3)]
    for found, row in zip(stats.values(), [*grads["blocks"], grads["head"]], strict=True):
        histogram, finite = found.pop("histogram"), np.asarray(row)[np.isfinite(row)]
        assert found == expected(row)
        counts, edges = histogram.numpy_histogram()
        np.testing.assert_array_equal(counts, np.histogram(finite, edges)[0])
        assert (edges[0], edges[-1]) == (finite.min(), finite.max())
        assert histogram.nonfinite == 50 - finite.size
        assert histogram.std == pytest.approx(finite.std(), rel=1e-5)


def test_every_holds_the_last_measurement_under_scan():
    tx = gg.track_grad_stats(every=3)
    values = jnp.arange(1, 9, dtype=jnp.bfloat16)
    fresh = tx.init(values[0])
    assert (gg.read_stats(fresh).step, len(gg.read_stats(fresh))) == (0, 0)
    _, states = jax.lax.scan(lambda state, x: (tx.update(x, state)[1],) * 2, fresh, values)
    read = [gg.read_stats(states, index=i) for i in range(8)]
    assert [stats.step for stats in read] == [1, 1, 1, 4, 4, 4, 7, 7]
    assert [stats[""]["max_abs_grad"] for stats in read] == [1, 1, 1, 4, 4, 4, 7, 7]


def test_a_state_of_zeros_is_fresh_and_can_be_donated():
    tx = gg.track_grad_stats(histogram_bins=2, every=2)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(tx.init, GRADS))
    step = jax.jit(lambda state: tx.update(GRADS, state)[1], donate_argnums=0)
    for state in (tx.init(GRADS), zeros):
        assert_describes(gg.read_stats(step(step(state))), GRADS)


def test_vmap_sweeps_the_threshold():
    def run(threshold):
        tx = gg.track_grad_stats(threshold=threshold, every=2, histogram_bins=2)
        return tx.update(GRADS, tx.init(GRADS))[1]

    states = jax.vmap(run)(jnp.array([0.5, 2.5]))
    assert_describes(gg.read_stats(states, index=1), GRADS, 2.5)
    with pytest.raises(ValueError, match="index="):
        gg.read_stats(states)


WRAPPERS = {
    "chain": lambda tx: optax.chain(gg.track_grad_norms(), tx, optax.adam(0.1)),
    "guard": lambda tx: gg.guard_anomalous_norms(optax.chain(tx, optax.adam(0.1))),
    "masked": lambda tx: optax.masked(tx, {"b": True, "w": True}),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "inject_hyperparams": lambda _: optax.inject_hyperparams(
        gg.track_grad_stats, static_args=("histogram_bins", "every")
    )(threshold=optax.constant_schedule(1e-6)),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_other_transformations(wrapper):
    tx = WRAPPERS[wrapper](gg.track_grad_stats())
    update, state = jax.jit(tx.update), tx.init(GRADS)
    for _ in range(2):
        _, state = update(GRADS, state, GRADS)
    assert_describes(gg.read_stats(state), GRADS)


@pytest.mark.usefixtures("standard_promotion")
def test_it_leaves_the_other_readers_alone():
    tx = WRAPPERS["chain"](gg.track_grad_stats())
    state = tx.update(GRADS, tx.init(GRADS))[1]
    assert list(gg.read_reports(state)) == ["[0]"]
    assert optax.tree.get(state, "count") == 1
    marked = optax.tree_map_params(tx, lambda _: "parameter", state)
    assert_describes(gg.read_stats(marked), GRADS)


def test_partition_with_an_empty_group_survives_checkpoints(tmp_path):
    groups = {"all": gg.track_grad_stats(histogram_bins=2), "none": gg.track_grad_stats(every=2)}
    tx = optax.partition(groups, {"b": "all", "w": "all"})
    state = jax.jit(tx.update)(GRADS, tx.init(GRADS))[1]
    with pytest.raises(ValueError, match="holds 2 states"):
        gg.read_stats(state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        resumed = checkpointer.restore(tmp_path / "state", tx.init(GRADS))
        without_model = checkpointer.restore(tmp_path / "state")
    from_flax = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    for restored in (without_model, from_flax):
        assert_describes(gg.read_stats(restored["inner_states"]["all"]), GRADS)
        assert not gg.read_stats(restored["inner_states"]["none"])
    assert gg.read_stats(tx.update(GRADS, resumed)[1].inner_states["all"]).step == 2


def test_a_run_resumes_from_flax_bytes_in_the_middle_of_a_period():
    tx = gg.track_grad_stats(histogram_bins=2, every=2)
    update = jax.jit(tx.update)
    state = update(GRADS, tx.init(GRADS))[1]
    resumed = flax.serialization.from_bytes(tx.init(GRADS), flax.serialization.to_bytes(state))
    for scale in (2, 3):
        grads = {name: scale * np.asarray(x) for name, x in GRADS.items()}
        state, resumed = update(grads, state)[1], update(grads, resumed)[1]
        assert_same_bits(resumed, state)
    assert gg.read_stats(resumed)["['b']"]["histogram"].min == -9


def test_a_newer_format_is_refused_whatever_its_fields():
    state = gg.track_grad_stats().init(GRADS)
    manifest = np.array(state.manifest)
    manifest[4] += 1
    stored = {"steps_seen": np.int32(1), "manifest": manifest, "other": np.zeros(2)}
    restored = flax.serialization.msgpack_restore(flax.serialization.to_bytes(stored))
    for newer in (restored, state._replace(manifest=jnp.asarray(manifest))):
        with pytest.raises(ValueError, match=rf"format version {manifest[4]}.*Upgrade"):
            gg.read_stats(newer)


def test_an_nnx_optimizer():
    nnx = import_nnx()
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gg.track_grad_stats(every=2), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: m(jnp.full(2, 3.0)).sum())(model))
    found = {path: leaf["max_abs_grad"] for path, leaf in gg.read_stats(optimizer).items()}
    assert found == {"['bias']": 1, "['kernel']": 3}


def test_a_gradient_can_be_taken_through_it():
    tx = gg.track_grad_stats(histogram_bins=2, every=2)
    gradient = jax.grad(lambda x: tx.update(x * x, tx.init(x))[0].sum())(jnp.array([0.0, 2.0]))
    assert gradient.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "float32"), ({"every": 100}, "bfloat16"), ({"histogram_bins": 64}, "float32")],
    ids=str,
)
def test_it_stores_no_copy_of_the_gradient(options, dtype):
    grads = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2048, 2048), (4, 1009, 1013)]]
    tx = gg.track_grad_stats(stacked="[1]", **options)
    lowered = jax.jit(lambda g, s: tx.update(g, s)[1]).lower(grads, jax.eval_shape(tx.init, grads))
    size = sum(x.size * x.dtype.itemsize for x in grads)
    limit = size / 8
    if "histogram_bins" in options and jax.default_backend() != "cpu":
        # There a histogram takes room for one copy of the leaf that is being counted.
        limit += max(x.size * x.dtype.itemsize for x in grads)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= limit
    assert "gradguard_stats" in lowered.as_text(debug_info=True)


@pytest.mark.parametrize(
    "bad",
    [
        {"threshold": -1.0},
        {"threshold": float("nan")},
        {"threshold": None},
        {"histogram_bins": 2.5},
        {"every": 0},
        {"stacked": 3},
        {"stacked": "*typo*"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        gg.track_grad_stats(**bad).init(GRADS)


def test_mistakes_say_what_to_do():
    tx = gg.track_grad_stats()
    state = tx.init(GRADS)
    with pytest.raises(TypeError, match=re.escape("static_args=('histogram_bins', 'every')")):
        optax.inject_hyperparams(gg.track_grad_stats)().init(GRADS)
    with pytest.raises(ValueError, match=r"saw 2 leaves.*Missing.*\['b'\]"):
        tx.update({**GRADS, "b": None}, state)
    with pytest.raises(ValueError, match="made with histogram_bins=0"):
        gg.track_grad_stats(histogram_bins=4).update(GRADS, state)
    with pytest.raises(TypeError, match="is a TrackState"):
        tx.update(GRADS, gg.track_grad_norms().init(GRADS))
    with pytest.raises(ValueError, match="no state of `track_grad_stats`"):
        gg.read_stats(gg.track_grad_norms().init(GRADS))
    with pytest.raises(TypeError, match="under `jit`"):
        jax.jit(gg.read_stats)(state)
    with pytest.raises(ValueError, match="names 2 leaves"):
        gg.read_stats(tx.update(GRADS, state)[1]._replace(mean_abs=jnp.zeros(3)))
