"""The plain skip, which takes over where the fast one meets what it does not know."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import optax_gradguard as gg
from optax_gradguard._jax import jaxprs
from optax_gradguard._transforms import skipping
from tests.support import finish, scan_updates, start_python
from tests.transforms import test_contract as contract

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The whole contract suite is collected here again, with the `make` below.
globals().update({k: v for k, v in vars(contract).items() if k.startswith("test_")})


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(skipping, "_warned", set())


def broken(*args):
    raise AttributeError("'Primitive' object has no attribute 'get_bind_params'")


@pytest.fixture(
    params=["skip_step", *(pytest.param(a, marks=pytest.mark.sweep) for a in ("clip", "skip_leaf"))]
)
def make(request, monkeypatch):
    subject = contract.SUBJECTS[request.param]
    # The expected results are cached, and must be those of the fast skip.
    contract._alone(subject)
    monkeypatch.setattr(jaxprs, "run_equation", broken)
    tx = subject(wrap=lambda factory: factory)
    with pytest.warns(RuntimeWarning, match="get_bind_params.*plain skip"):
        jax.eval_shape(tx.update, contract.PARAMS, tx.init(contract.PARAMS))
    return functools.partial(subject, wrap=lambda factory: factory)


def test_an_unknown_primitive_warns_once_and_is_not_run_on_a_skipped_step():
    double = Primitive("double_it")
    double.def_impl(lambda x: 2 * x)
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    tx = gg.guard_anomalous_norms(
        optax.chain(optax.trace(0.5), optax.stateless(lambda g, _: double.bind(g)))
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert scan_updates(tx, jnp.zeros(()), jnp.array([1, np.nan, 1]))[0] == 2 + 3
        for grad, update in [(np.inf, 0), (1, 2)]:
            assert tx.update(jnp.float32(grad), tx.init(jnp.zeros(())))[0] == update
    (warning,) = caught
    assert "unknown primitive double_it" in str(warning.message)


def test_an_error_in_the_optimizer_is_raised_as_it_is_with_no_warning():
    tx = gg.guard_anomalous_norms(optax.add_decayed_weights(0.1))
    with pytest.raises(ValueError, match="params"):
        jax.jit(tx.update)(jnp.ones(2), tx.init(jnp.ones(2)))
    assert not skipping._warned


WITHOUT_JAX_EXTEND = """
import sys, equinox, jax, jax.numpy as jnp, optax
for name in ["jax.extend", "jax.extend.core", "jax.extend.source_info_util"]:
    sys.modules[name] = None
import optax_gradguard as gg
tx = gg.guard_anomalous_norms(optax.sgd(1.0, momentum=0.5))
state = tx.init(1.0)
for grad in [1.0, jnp.nan, 1.0]:
    update, state = jax.jit(tx.update)(grad, state)
    print(update)
"""


def test_training_needs_nothing_from_jax_extend():
    output = finish(start_python("-c", WITHOUT_JAX_EXTEND))
    assert output.count("cannot use its fast skip") == 1
    assert output.split()[-3:] == ["-1.0", "0.0", "-1.5"]
