"""Run by `test_sharding.py`, on four simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg

GOOD, BAD = np.arange(1, 9, dtype=np.float32), np.float32([1, 2, 3, 4, 5, -6, 7, 8])


def step(state, x):
    w, key = state
    return (w + jnp.sqrt(x), jax.random.fold_in(key, 1)), jnp.sum(w)


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("data",), axis_types=(axis_type,))


def donating(function):
    return jax.jit(function, donate_argnums=0)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("inside", [True, False])
def test_sharded_arrays_are_saved_whole(axis_type, inside, tmp_path):
    mesh = mesh_of(axis_type)
    split = NamedSharding(mesh, P("data"))
    captured = gg.capture(donating(step) if inside else step, tmp_path)
    step_fn = captured if inside else donating(captured)
    with jax.set_mesh(mesh):
        first = state = jax.device_put(np.zeros(8, np.float32), split), jax.random.key(0)
        for x in (GOOD, BAD, GOOD):
            state, _ = step_fn(state, jax.device_put(x, split))
        assert state[0].sharding.is_equivalent_to(split, 1)
        assert len(captured.paths) == 1
        (w, _), x = gg.load_capture(tmp_path, (first, GOOD))
        assert w.sharding.is_equivalent_to(split, 1)
        np.testing.assert_allclose([w, x], [np.sqrt(GOOD), BAD], rtol=1e-6)
        origin = captured.explain()
    assert (origin.primitive, origin.index) == ("sqrt", (5,))


def test_a_healthy_step_gathers_nothing(tmp_path):
    x = jax.device_put(GOOD, NamedSharding(mesh_of(AxisType.Auto), P("data")))
    captured = gg.capture(lambda w, x: w + jnp.sqrt(x), tmp_path)
    compiled = jax.jit(lambda x: captured(2 * x, x)).lower(x).compile()
    gathering = [part for part in compiled.as_text().split("\n\n") if " all-gather(" in part]
    assert gathering
    assert not any(part.startswith("ENTRY") for part in gathering)
    assert compiled.output_shardings.is_equivalent_to(x.sharding, 1)


def test_the_shardings_of_a_jit_are_kept(tmp_path):
    split = NamedSharding(mesh_of(AxisType.Auto), P("data"))
    captured = gg.capture(jax.jit(jnp.sqrt, in_shardings=split, out_shardings=split), tmp_path)
    assert captured(BAD).sharding == split
    assert len(captured.paths) == 1


def test_arguments_on_different_devices(tmp_path):
    a, b = (jax.device_put(x, d) for x, d in zip((GOOD, BAD), jax.devices()[1:], strict=False))
    captured = gg.capture(lambda a, b: (jnp.sqrt(a), jnp.sqrt(b)), tmp_path)
    captured(a, b)
    np.testing.assert_array_equal(gg.load_capture(tmp_path, (a, b)), [GOOD, BAD])


def mapped(function, **options):
    return jax.shard_map(
        function, mesh=mesh_of(AxisType.Auto), in_specs=P("data"), out_specs=P("data"), **options
    )


def centred_root(x):
    return jnp.sqrt(x) - lax.pmean(x, "data")


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit])
def test_around_shard_map(outside, tmp_path):
    captured = gg.capture(jax.jit(mapped(centred_root)), tmp_path)
    outside(captured)(BAD)
    np.testing.assert_array_equal(gg.load_capture(tmp_path, (GOOD,)), [BAD])
    assert captured.explain().operands == (-6,)


@pytest.mark.parametrize(
    "run",
    [
        lambda f: jax.jit(mapped(f))(BAD),
        lambda f: jax.jit(mapped(f, check_vma=False))(BAD),
        pytest.param(
            lambda f: jax.pmap(f, "data")(BAD.reshape(4, 2)),
            marks=pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="`pmap` has no mesh."),
        ),
    ],
)
def test_inside_shard_map_a_block_is_never_taken_for_the_whole(run, tmp_path):
    captured = gg.capture(centred_root, tmp_path)
    run(captured)
    assert len(captured.paths) == 1
    with pytest.warns(UserWarning, match=r"only what device \[2\] saw"):
        assert gg.load_capture(tmp_path, (GOOD[:2],))[0].tolist() == [5, -6]
    with pytest.raises(ValueError, match="blocks of one device"):
        gg.load_capture(tmp_path, (GOOD,))
    assert "around the mapped function" in captured.explain().hint


def test_of_a_streams_replicas_one_writes(tmp_path):
    with gg.writers.JsonlWriter(tmp_path / "run.jsonl") as writer:
        tx = gg.writers.stream(gg.track_grad_norms(), writer)
        jax.jit(mapped(lambda x: tx.update(x, tx.init(x))[0]))(np.full(4, 2, np.float32))
    assert gg.load_history(writer.path).norms.tolist() == [[4]]
