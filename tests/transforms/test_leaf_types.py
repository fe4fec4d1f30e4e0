"""Leaves that are more than plain arrays: refs, hijax variables, and reduced or unreduced ones."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_gradguard as gg
from tests.support import finish, import_nnx, start_python

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


def test_a_ref_is_measured_as_the_array_that_it_holds():
    assert gg.grad_norms({"w": jax.new_ref(jnp.array([3.0, 4.0]))}) == {"['w']": 5}


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_nnx_variables_of_every_kind_are_read(kind):
    nnx = import_nnx()
    if kind not in inspect.signature(getattr(nnx, "var_defaults", lambda: None)).parameters:
        pytest.skip(f"this Flax has no `{kind}` variables")

    def make():
        return nnx.Linear(4, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    grads = nnx.state(make())
    with nnx.var_defaults(**{kind: True}):
        model = make()
        optimizer = nnx.Optimizer(model, gg.guard_anomalous_norms(optax.sgd(3.0)), wrt=nnx.Param)
        optimizer.update(model, grads)
        assert gg.read_report(optimizer).norms == {"['kernel']": 2}
        assert gg.grad_norms(nnx.state(model)) == {"['kernel']": 4}
        assert list(jax.jit(gg.grad_norms)(model).values()) == [4]
        assert gg.metrics.compute_weight_stats(nnx.state(model))["kernel/histogram"].mean == -2


REDUCED = """
import jax, jax.numpy as jnp, optax, pytest, optax_gradguard as gg
from jax.sharding import PartitionSpec as P

with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
    reduced = jax.device_put(jnp.ones((2, 2)), P(reduced={"x"}))
    x = jax.device_put(jnp.array([[1.0, 1.0], [2.0, 2.0]]), P("x"))
    unreduced = jax.jit(jax.grad(lambda w: (x @ w).sum()))(reduced)
    for leaf, element in [(reduced, 1), (unreduced, 3)]:
        tree = {"w": leaf}
        assert gg.grad_norms(tree) == {"['w']": 2 * element}
        assert gg.metrics.compute_weight_stats(tree)["w/histogram"].mean == element
        tx = gg.track_grad_norms()
        assert gg.read_norms(jax.jit(tx.update)(tree, tx.init(tree))[1]) == {"['w']": 2 * element}
        tx = gg.guard_anomalous_norms(optax.sgd(0.1))
        with pytest.raises(TypeError, match="reshard"):
            jax.jit(tx.update)(tree, tx.init(tree))
"""


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older JAX cannot make such arrays")
def test_reduced_and_unreduced_leaves_are_measured_and_the_guard_says_what_to_do():
    finish(start_python("-c", REDUCED, cpu_devices=2))
