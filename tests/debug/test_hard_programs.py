"""Parts of JAX and of libraries that hide a line. The line at fault ends in `# origin`."""

import contextlib
import functools
import importlib
import sys

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import compute_on, xla_metadata

import optax_gradguard as gg
from optax_gradguard.debug._origins import hints

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

ZERO_ONE = np.array([0.0, 1.0], np.float32)


def in_a_step(loss_fn, *args):
    return gg.find_step_origin(jax.value_and_grad(loss_fn), *args)


@pytest.fixture(params=[gg.find_nan_origin, in_a_step], ids=["loss", "step"])
def find(request):
    def find(loss_fn, *args):
        origin = request.param(loss_fn, *args)
        assert origin is not None and origin.source.endswith("# origin"), str(origin)
        return origin

    return find


def root(x):
    return jnp.sqrt(x)  # origin


def test_names_the_line_in_a_backward_rule(find):
    def backward(x, cotangent):
        half = cotangent / 2
        return (half / jnp.abs(x),)  # origin

    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (double(x), x), backward)
    origin = find(lambda x: double(x).sum(), ZERO_ONE)
    assert (origin.phase, origin.hint) == ("backward", f"{hints.CUSTOM_RULE} {hints.DIVISION}")
    assert [frame.function for frame in origin.frames] == ["<lambda>", "backward"]


def test_follows_an_inf_through_a_function_that_writes_a_fresh_one(find):
    def loss_fn(x):
        large = jnp.exp(100 * x)  # origin
        return jnp.hypot(large, 1).sum()

    assert find(loss_fn, ZERO_ONE).hint == hints.EXP_OVERFLOW


def test_follows_a_nan_that_a_density_turns_into_an_inf(find):
    def loss_fn(x):
        bad = jnp.log(x - 0.5)  # origin
        return jax.scipy.stats.gamma.logpdf(bad + 5, 2.0).sum()

    assert find(loss_fn, ZERO_ONE).hint == hints.LOG


@pytest.mark.parametrize(
    ("top", "bottom", "hint"), [(1.45e37, 0.00316, hints.OVERFLOW), (1e3, 1e-37, hints.DIVISION)]
)
def test_tells_an_overflow_from_a_division_by_almost_zero(top, bottom, hint):
    assert gg.find_nan_origin(jnp.divide, top, np.float32(bottom)).hint == hint


def test_a_gradient_through_adam_needs_an_epsilon_inside_the_root(find):
    def meta_loss(scale, eps_root=0.0):
        tx = optax.adam(0.1, eps_root=eps_root)
        grads = jax.grad(lambda w: jnp.sum(scale * ZERO_ONE * w**2))(jnp.ones(2))
        updates, _ = tx.update(grads, tx.init(grads))  # origin
        return updates.sum()

    origin = find(meta_loss, np.float32(1))
    assert (origin.phase, origin.hint) == ("backward", hints.THROUGH_OPTIMIZER)
    assert "eps_root=1e-8" in origin.hint
    assert np.isfinite(jax.grad(meta_loss)(1.0, 1e-8))


def test_follows_a_nan_through_a_reference(find):
    def loss_fn(x):
        ref = jax.new_ref(jnp.zeros(3))
        ref[2] = jnp.log(-1 - x[0])

        def fill(i, _):
            ref[i] = jnp.log(0.5 - x[i])  # origin

        lax.fori_loop(0, 2, fill, None)
        return ref[1] * x.sum()

    if jax.__version_info__ < (0, 8):
        pytest.skip("This JAX cannot differentiate a loop that writes to a reference.")
    assert find(loss_fn, ZERO_ONE).iterations == (1,)


def test_finds_a_nan_that_only_fused_arithmetic_makes(find):
    def loss_fn(scores):
        scaled = scores * 6**-0.5
        return jax.nn.softmax(scaled)[:, 0].sum()  # origin

    jax.config.update("jax_disable_most_optimizations", False)
    scores = np.float32(1e11 * np.random.default_rng(0).normal(size=(8, 16)))
    if not np.isfinite(loss_fn(scores)) or np.isfinite(jax.jit(loss_fn)(scores)):
        pytest.skip("This compiler does not fuse the product with the difference.")
    assert find(loss_fn, scores).hint == f"{hints.ONLY_WITH_JIT} {hints.HUGE_SCORES}"
    assert np.isfinite(jax.jit(lambda scores: loss_fn(50 * jnp.tanh(scores / 50)))(scores))


def test_looks_past_a_runtime_error_that_a_nan_sets_off(find):
    def loss_fn(x):
        y = jnp.log(x - 0.5)  # origin
        return eqx.error_if(y, jnp.isnan(y), "not a number").sum()

    assert find(loss_fn, ZERO_ONE).hint == hints.LOG


def test_a_runtime_error_with_another_cause_reaches_the_user():
    with pytest.raises(Exception, match="too small"):
        gg.find_nan_origin(lambda x: eqx.error_if(x, x < 1, "too small").sum(), ZERO_ONE)


def test_shows_the_line_of_an_installed_library_beneath_the_users(find, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "physics.py").write_text("def unit(x):\n    return x / x[0]\n")
    monkeypatch.syspath_prepend(folder)
    physics = importlib.import_module("physics")
    del sys.modules["physics"]

    def loss_fn(x):
        return physics.unit(x).sum()  # origin

    origin = find(loss_fn, ZERO_ONE)
    assert origin.library_frames == ((str(folder / "physics.py"), 2, "unit"),)
    assert "inside     physics.py:2 in unit\n             return x / x[0]" in str(origin)
    assert origin.hint == f"{hints.IN_LIBRARY} {hints.DIVISION}"


def test_does_not_blame_a_where_that_the_user_never_wrote(find):
    def loss_fn(x):
        root = jnp.sqrt(x - 0.5)  # origin
        return jnp.nansum(root)

    assert find(loss_fn, ZERO_ONE).hint.startswith(hints.DROPPED_BY_LIBRARY)


def test_a_function_of_jax_that_another_program_traced_first_shows_none_of_its_lines(find):
    # Only this test has arrays of five elements, so these traces are the first.
    x = np.arange(5, dtype=np.float32)
    other = jax.custom_jvp(lambda x: x)
    other.defjvps(lambda tangent, _, x: tangent * jnp.linalg.norm(x) * jnp.nansum(x))
    jax.make_jaxpr(jax.grad(jax.jit(lambda x: other(x).sum())))(x)

    def at_zero(x):
        return jnp.linalg.norm(0 * x)  # origin

    def dropped(x):
        root = jnp.sqrt(x - 0.5)  # origin
        return jnp.nansum(root)

    assert find(at_zero, x).hint == hints.NORM_AT_ZERO
    assert find(dropped, x).hint.startswith(hints.DROPPED_BY_LIBRARY)


def test_a_loop_inside_a_function_of_jax_is_not_the_users(find):
    def loss_fn(x):
        return jax.scipy.linalg.expm(200 * jnp.diag(x)).sum()  # origin

    assert find(loss_fn, ZERO_ONE).iterations == ()


def on_host(function):
    if "out_memory_spaces" not in compute_on.compute_on.__code__.co_varnames:
        pytest.skip("In this JAX, compute_on is no operation.")
    space = jax.memory.Space.Device
    return compute_on.compute_on(function, compute_type="device", out_memory_spaces=space)


def with_metadata(function):
    if not hasattr(xla_metadata, "xla_metadata_call"):
        pytest.skip("This JAX has no xla_metadata_call.")
    return xla_metadata.xla_metadata_call(function, part="root")


def as_custom_root(function):
    return lambda x: lax.custom_root(lambda y: y * y - x, x, lambda *_: function(x), lambda _, y: y)


def as_composite(function):
    call = jax.custom_jvp(lax.composite(function, "my.root"))
    call.defjvps(lambda tangent, *_: tangent)
    return call


@pytest.mark.parametrize("wrap", [as_custom_root, as_composite, on_host, with_metadata])
def test_looks_inside_a_call(find, wrap):
    call = wrap(root)
    assert find(lambda x: call(x - 1).sum(), ZERO_ONE).hint == hints.NEGATIVE_ROOT


@contextlib.contextmanager
def setting(name):
    if name not in jax.config.values:
        pytest.skip(f"This JAX has no {name}.")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize(
    ("shift", "hint"), [(1, hints.NEGATIVE_ROOT), (0, hints.ROOT_AT_ZERO)], ids=["value", "slope"]
)
def test_looks_inside_the_next_checkpoint(find, shift, hint):
    with setting("jax_remat3"):
        block = jax.checkpoint(lambda x: jnp.tanh(root(2 * x - shift)))
        assert find(lambda x: block(x).sum(), ZERO_ONE).hint == hint


def test_looks_inside_the_next_custom_jvp(find):
    with setting("jax_custom_jvp3"):
        call = jax.custom_jvp(functools.partial(root))
        call.defjvps(lambda tangent, *_: tangent)
        assert find(lambda x: call(x - 1).sum(), ZERO_ONE).hint == hints.NEGATIVE_ROOT


def strange(lowering):
    primitive = jax.extend.core.Primitive("strange")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        primitive, jax.interpreters.mlir.lower_fun(lowering, multiple_results=False)
    )
    return primitive


def test_an_unknown_primitive_gets_its_line_and_no_guess():
    primitive = strange(jnp.log)
    primitive.def_impl(functools.partial(jax.jit(primitive.bind)))
    origin = gg.find_step_origin(lambda x: primitive.bind(x), ZERO_ONE)
    assert "primitive.bind(x)" in origin.source
    assert (origin.primitive, origin.hint) == ("strange", hints.UNKNOWN_OPERATION)


def test_a_primitive_that_cannot_be_replayed_is_no_crash_and_no_all_clear():
    primitive = strange(jnp.log)
    origin = gg.find_nan_origin(lambda w, x: w * primitive.bind(x).sum(), 1.0, ZERO_ONE)
    assert origin.line is None and origin.hint.startswith(hints.NOT_SEARCHED)
    assert "strange" in origin.hint
