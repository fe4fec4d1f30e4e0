"""The finders on four devices. Simulated devices need a process of their own."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg
from tests.debug.cases_sharded import ROWS, SHARDED, make_mesh, place
from tests.debug.cases_zero import straight_round

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def kind(request):
    """The type of the mesh's axes. An explicit mesh is set for the whole test."""
    is_set = request.param == AxisType.Explicit
    with jax.set_mesh(make_mesh(request.param)) if is_set else contextlib.nullcontext():
        before = jax.sharding.get_abstract_mesh()
        yield request.param
        assert jax.sharding.get_abstract_mesh() == before


@pytest.mark.parametrize("name", SHARDED)
def test_finds_the_line_of_a_nan(name, kind):
    fn, args = SHARDED[name].build(kind)
    origin = gg.find_nan_origin(fn, *args)
    assert SHARDED[name].is_answered_by(origin), str(origin)


def test_a_probe_counts_over_the_whole_array(kind, capsys):
    observe = functools.partial(gg.observe_nonfinite, callback=print, max_indices=4)
    jax.jit(observe)(1 / place(make_mesh(kind))[1].T)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("3 [ 5 13 21 -1]") == 1


def layers(params, x, shift):
    hidden = jax.nn.relu(x @ params["dead"] + shift)
    rounded = jnp.round(x @ params["rounded"])
    return jnp.mean(hidden + rounded + straight_round(x @ params["live"]))


@pytest.mark.parametrize("is_mapped", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_each_dead_leaf_gets_its_own_line(kind, is_mapped):
    mesh = make_mesh(kind)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), ROWS, P()), out_specs=P())
    def mapped(*args):
        return lax.pmean(layers(*args), ("a", "b"))

    w, x = place(mesh)
    params = dict.fromkeys(["dead", "live", "rounded"], w)
    origins = gg.find_zero_origin(mapped if is_mapped else layers, params, x, jnp.float32(-9))
    assert list(origins) == ["['dead']", "['rounded']"]
    dead, rounded = origins.values()
    assert "relu" in dead.source and "ReLU is dead" in dead.hint, dead
    assert "jnp.round" in rounded.source and "round is flat" in rounded.hint, rounded
