"""What `find_nan_origin` takes, returns and leaves alone."""

import dataclasses
import functools
import itertools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from tests.support import assert_same_bits, import_nnx

pytestmark = pytest.mark.usefixtures("quick_compiles")

ZERO_ONE = np.array([0.0, 1.0], np.float32)


def root(x):
    return jnp.sqrt(x).sum()


def test_describes_the_operation_and_the_calls_that_led_to_it():
    def loss_fn(params):
        return root(params["bad"] - 3) + params["good"].sum()

    params = {"bad": np.array([[4, 4], [1, 4]], np.float32), "good": ZERO_ONE}
    origin = gg.find_nan_origin(loss_fn, params)

    assert (origin.phase, origin.primitive, origin.dtype) == ("forward", "sqrt", "float32")
    assert (origin.index, origin.operands, origin.iterations) == ((1, 0), (-2.0,), ())
    assert (origin.file, origin.line) == (__file__, root.__code__.co_firstlineno + 1)
    assert origin.source == "return jnp.sqrt(x).sum()"
    assert [frame.function for frame in origin.frames] == ["loss_fn", "root"]
    assert (origin.affected, origin.argument) == (("['bad']",), None)
    assert str(pickle.loads(pickle.dumps(origin))) == str(origin)
    with pytest.raises(dataclasses.FrozenInstanceError):
        origin.line = 1


@pytest.mark.parametrize(
    ("loss_fn", "argument"),
    [
        (lambda w, batch: (w * batch["x"][1]).sum(), "batch['x'][1]"),
        (lambda w, *rest: (w * rest[0]["x"][1]).sum(), "rest[0]['x'][1]"),
        (jax.jit(lambda w, data: (w * data["x"][1]).sum()), "data['x'][1]"),
        (functools.partial(lambda _, w, b: (w * b["x"][1]).sum(), None), "b['x'][1]"),
    ],
)
def test_names_the_bad_input_that_is_read(loss_fn, argument):
    unread, read = np.array([np.nan, 1], np.float32), np.array([1, np.inf], np.float32)
    origin = gg.find_nan_origin(loss_fn, ZERO_ONE + 1, {"x": [unread, read]})
    assert (origin.phase, origin.argument, origin.index) == ("input", argument, (1,))


def test_ignores_aux():
    def loss_fn(x):
        return root(x), {"name": "text", "bad": jnp.log(-x)}

    assert gg.find_nan_origin(loss_fn, ZERO_ONE + 1, has_aux=True) is None
    assert gg.find_nan_origin(loss_fn, ZERO_ONE, has_aux=True).primitive == "sqrt"


def test_passes_what_is_not_an_array_as_it_is():
    given = ("name", None, True, 2, np.int64(2), 0.5, jnp.sqrt, {1, 2}, np.array(["a"]), object())

    def loss_fn(params, *args):
        assert all(a is b for a, b in zip(args, given, strict=True))
        assert params["label"] == "text"
        return root(params["x"].reshape(args[4], -1))

    params = {"x": ZERO_ONE, "label": "text", "count": np.arange(2), "empty": np.zeros(0)}
    assert gg.find_nan_origin(loss_fn, params, *given).affected == ("['x']",)


def test_takes_an_equinox_module_with_settings():
    class Model(eqx.Module):
        weight: jax.Array
        bias: jax.Array
        power: float = 0.5

        def __call__(self):
            assert isinstance(self.power, float)
            return jnp.sum(self.weight**self.power + self.bias)

    origin = gg.find_nan_origin(eqx.filter_jit(lambda model: model()), Model(ZERO_ONE, ZERO_ONE))
    assert (origin.affected, origin.frames[-1].function) == ((".weight",), "__call__")


def test_takes_boxed_linen_parameters():
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            return root(self.param("w", nn.with_partitioning(lambda _: ZERO_ONE, (None,))))

    origin = gg.find_nan_origin(Model().apply, Model().init(jax.random.key(0)))
    assert origin.affected == ("['params']['w']",)
    assert {frame.file for frame in origin.frames} == {__file__}


def test_leaves_the_state_of_an_nnx_model_as_it_was():
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(ZERO_ONE))
            self.calls = nnx.Variable(jnp.zeros((), jnp.int32))

        def __call__(self):
            self.calls[...] += 1
            return root(self.w[...])

    model = Model()
    assert gg.find_nan_origin(lambda model: model(), model).affected == ("['w']",)
    assert_same_bits(jax.tree.leaves(model), jax.tree.leaves(Model()))


def test_differentiates_what_nnx_does_and_spells_it_as_a_report_does():
    nnx = import_nnx()

    class Normalised(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))])
            self.var = nnx.BatchStat(jnp.asarray(ZERO_ONE))

        def __call__(self, x):
            return self.layers[0](x) / (jnp.sqrt(self.var[...]) + 1e-5)

    def loss_fn(model, x):
        return jnp.linalg.norm(model(x))

    model = Normalised()
    assert gg.find_nan_origin(loss_fn, model, ZERO_ONE) is None
    assert gg.find_nan_origin(loss_fn, model, ZERO_ONE, wrt=nnx.BatchStat).affected == ("['var']",)
    origin = gg.find_nan_origin(loss_fn, model, 0 * ZERO_ONE)
    assert "linalg.norm" in origin.source
    assert origin.affected == tuple(gg.grad_norms(nnx.grad(loss_fn)(model, ZERO_ONE)))


def test_differentiates_all_of_an_nnx_model_that_has_no_param():
    nnx = import_nnx()
    model = nnx.Dict(w=nnx.Variable(jnp.asarray(ZERO_ONE)))
    assert gg.find_nan_origin(lambda model: root(model.w[...]), model).affected == ("['w']",)


def test_does_not_donate_its_arguments():
    x = jnp.asarray(ZERO_ONE)
    assert gg.find_nan_origin(jax.jit(lambda x: root(x + 0), donate_argnums=0), x).line
    assert not x.is_deleted()


def test_a_library_loss_is_blamed_on_the_line_that_passes_it():
    origin = gg.find_nan_origin(jnp.linalg.norm, 0 * ZERO_ONE)
    assert origin.source.startswith("origin = gg.find_nan_origin(")


def test_prints_in_the_loss_happen_once():
    seen = []

    def loss_fn(x):
        jax.debug.callback(seen.append, x)
        return root(x)

    gg.find_nan_origin(loss_fn, ZERO_ONE)
    jax.effects_barrier()
    assert len(seen) == 1


def test_says_so_if_the_replay_does_not_reproduce_the_fault():
    values = itertools.chain([np.nan], itertools.repeat(1.0))

    def loss_fn(x):
        return x * jax.pure_callback(lambda: np.float32(next(values)), x)

    origin = gg.find_nan_origin(loss_fn, 1.0)
    assert (origin.file, origin.line, origin.affected) == (None, None, ("",))
    assert "could not be found" in str(origin)
    assert "did not reproduce" in origin.hint


def test_says_so_if_only_the_replay_has_the_fault():
    # Which rewrites XLA makes depends on its version, so a callback stands in for one.
    values = itertools.chain([1.0], itertools.repeat(-1.0))

    def loss_fn(x):
        return x * jnp.log(jax.pure_callback(lambda: np.float32(next(values)), x))

    origin = gg.find_nan_origin(loss_fn, 1.0)
    assert origin.primitive == "log"
    assert "Under jit" in origin.hint


@pytest.mark.parametrize("setting", ["jax_debug_nans", "jax_debug_infs", "jax_disable_jit"])
def test_works_under_debugging_settings_and_keeps_them(setting):
    jax.config.update(setting, True)
    try:
        before = dict(jax.config.values)
        assert gg.find_nan_origin(lambda x: root(x) * 0, ZERO_ONE).primitive == "sqrt"
        assert jax.config.values == before
        with pytest.raises(ZeroDivisionError):
            gg.find_nan_origin(lambda x: 1 / 0, ZERO_ONE)
        assert jax.config.values == before
    finally:
        jax.config.update(setting, False)


def test_an_error_in_the_loss_arrives_as_it_is():
    error = KeyError("mine")

    def loss_fn(x):
        raise error

    with pytest.raises(KeyError) as caught:
        gg.find_nan_origin(loss_fn, ZERO_ONE)
    assert caught.value is error


def test_a_loss_that_jit_cannot_trace_gets_advice():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"functools\.partial"):
        gg.find_nan_origin(lambda x, flag: root(x) if flag else 0.0, ZERO_ONE, np.array(True))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gg.find_nan_origin(ZERO_ONE, root), TypeError, "`loss_fn` must be callable"),
        (lambda: gg.find_nan_origin(root, 1.0, wrt="kernel"), TypeError, "holds no nnx model"),
        (lambda: gg.find_nan_origin(root, {"n": 1}), ValueError, "`params` holds no"),
        (lambda: gg.find_nan_origin(lambda x: (root(x), x), 1.0), TypeError, "pass has_aux=True"),
        (lambda: gg.find_nan_origin(root, 1.0, has_aux=True), TypeError, "must return a pair"),
        (lambda: gg.find_nan_origin(jnp.sqrt, ZERO_ONE), TypeError, "scalar"),
        (lambda: jax.jit(lambda x: gg.find_nan_origin(root, x))(1.0), TypeError, "outside jit"),
    ],
)
def test_a_wrong_call_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
