"""`find_zero_origin` on four devices. Simulated devices need a process of their own."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg
from tests.debug.cases_sharded import ROWS, make_mesh, place
from tests.debug.cases_zero import straight_round

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


def layers(params, x, shift):
    hidden = jax.nn.relu(x @ params["dead"] + shift)
    rounded = jnp.round(x @ params["rounded"])
    return jnp.mean(hidden + rounded + straight_round(x @ params["live"]))


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_leaf_gets_its_own_line(kind, is_mapped):
    mesh = make_mesh(kind)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), ROWS, P()), out_specs=P())
    def mapped(*args):
        return lax.pmean(layers(*args), ("a", "b"))

    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        w, x = place(mesh)
        params = dict.fromkeys(["dead", "live", "rounded"], w)
        origins = gg.find_zero_origin(mapped if is_mapped else layers, params, x, jnp.float32(-9))
    assert list(origins) == ["['dead']", "['rounded']"]
    dead, rounded = origins.values()
    assert "relu" in dead.source and "ReLU is dead" in dead.hint, dead
    assert "jnp.round" in rounded.source and "round is flat" in rounded.hint, rounded
