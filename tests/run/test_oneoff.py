import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from tests.support import arrays

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_grad_norms_under_jit_and_vmap():
    norms = jax.jit(jax.vmap(gg.grad_norms))(arrays(w=[[3, 4], [3e20, 4e20]]))
    np.testing.assert_allclose(norms["['w']"], [5, 5e20], rtol=1e-6)
    assert gg.grad_norms({}) == {}


def test_only_anomalous_leaves_are_flagged():
    grads = arrays(big=[3, 4], dead=0, empty=[], fine=1, inf=np.inf)
    flagged = gg.flag_anomalous_norms(grads, max_norm={"*i*": 1})
    assert flagged == {"['big']": 5, "['dead']": 0, "['inf']": np.inf}
    assert {type(norm) for norm in flagged.values()} == {float}


def test_flagging_under_jit_or_over_time_points_to_the_tracker():
    with pytest.raises(TypeError, match="track_grad_norms"):
        jax.jit(gg.flag_anomalous_norms)(arrays(a=1))
    with pytest.raises(TypeError, match="track_grad_norms"):
        gg.flag_anomalous_norms(arrays(a=1), max_norm=gg.adaptive())


class Layer(eqx.Module):
    weight: jax.Array
    gain: np.ndarray = eqx.field(static=True)
    sizes: tuple = eqx.field(static=True, default=(1, 0.5))


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
def test_arrays_that_can_get_no_gradient_are_listed():
    model = {"layer": Layer(jnp.ones(2), np.ones(2, np.float32)), "frozen": jnp.ones(2), "f": abs}
    calls = []

    def loss(model, x):
        calls.append(None)
        return jnp.sum(model["layer"].weight * model["layer"].gain * model["frozen"] * x), "aux"

    spec = {"layer": True, "frozen": False, "f": False}
    x = jnp.array([3.0, 4.0])
    report = gg.compute_grad_report(loss, model, x, filter_spec=spec, has_aux=True, max_norm=1)
    assert report == {"['layer'].weight": 5, "['layer'].gain": 0, "['frozen']": 0}
    assert len(calls) == 1
