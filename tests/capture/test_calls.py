"""The wrapper does what the step does, and saves what went in, however it is called."""

import functools
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_gradguard as gg
from optax_gradguard._jax.jaxprs import walk
from optax_gradguard.debug._capture.faults import FaultCheck
from tests.capture.steps import batches, loop, saved_steps, start, step_of, without_cpu_backend
from tests.support import assert_same_bits, import_nnx

TX = optax.apply_if_finite(optax.sgd(0.01, momentum=0.9), 10)
STEP = step_of(TX)
donating = functools.partial(jax.jit, donate_argnums=0)


def hidden(step):
    """A Python function around a jitted one, which could not be traced."""

    def with_python(state, x):
        state, loss = step(state, x)
        return state, float(loss)

    return with_python


def same(step):
    return step


@pytest.mark.parametrize(
    ("inside", "outside", "donates"),
    [
        pytest.param(same, same, False, marks=pytest.mark.sweep),
        (jax.jit, same, False),
        (donating, same, True),
        pytest.param(eqx.filter_jit, same, False, marks=pytest.mark.sweep),
        (lambda f: eqx.filter_jit(f, donate="all"), same, True),
        (lambda f: hidden(donating(f)), same, True),
        pytest.param(same, jax.jit, False, marks=pytest.mark.sweep),
        (same, donating, True),
    ],
)
def test_a_loop_trains_the_same_and_saves_what_went_in(inside, outside, donates, tmp_path):
    plain, captured = outside(inside(STEP)), gg.capture(inside(STEP), tmp_path)
    step, first = outside(captured), start(TX)
    assert_same_bits(loop(step, first, batches(3)), loop(plain, start(TX), batches(3)))
    assert first[0]["w"].is_deleted() == donates
    assert len(captured.paths) == 1
    before = loop(plain, start(TX), batches(3)[:3])
    assert_same_bits(gg.load_capture(tmp_path, (first, jnp.zeros(2))), (before, batches(3)[3]))


@pytest.mark.parametrize("keep", [lambda out: out[0][0]["w"], lambda out: out[1]])
def test_a_scan_saves_whichever_result_is_kept(keep, tmp_path):
    captured = gg.capture(STEP, tmp_path)

    def run(body):
        return jax.jit(lambda: keep(lax.scan(body, start(TX), batches(1, 4))))()

    np.testing.assert_array_equal(run(captured), run(STEP))
    assert saved_steps(captured, (start(TX), jnp.zeros(2))) == [1, 4]


def test_nested_vmaps_save_the_member_that_failed(tmp_path):
    captured = gg.capture(lambda w, scale, shared: w * jnp.sqrt(scale) + shared, tmp_path)
    w, scales = jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), jnp.array([1.0, -1.0])
    w = w.at[1, :2].set(jnp.nan)  # These two members only carry a NaN.
    inner = jax.vmap(captured, (0, None, None))
    jax.jit(jax.vmap(inner, (0, 0, None)))(w, scales, jnp.float32(7))
    assert len(captured.paths) == 1
    assert [*map(float, gg.load_capture(tmp_path, (0.0, 0.0, 0.0)))] == [6, -1, 7]
    with pytest.raises(ValueError, match="one member of a `vmap`"):
        gg.load_capture(tmp_path, (w, scales, 0.0))


@pytest.mark.sweep
def test_a_vmap_outside_jit_donates_and_is_traced_once(tmp_path):
    captured = gg.capture(donating(lambda w, x: w + jnp.log(x)), tmp_path)
    w = jnp.zeros(2)
    for x in [[1.0, 1.0], [1.0, np.e], [1.0, -1.0]]:
        w = jax.vmap(captured)(w, jnp.array(x))
    np.testing.assert_allclose(gg.load_capture(tmp_path, (0.0, 0.0)), [1, -1], rtol=1e-6)
    assert [len(layout.offers) for _, layout in captured._caller._layouts] == [1]


@pytest.mark.sweep
def test_a_gradient_passes_through(tmp_path):
    captured = gg.capture(lambda w: w**3, tmp_path)
    assert jax.grad(captured)(2.0) == jax.jit(jax.grad(captured))(2.0) == 12


@pytest.mark.sweep
def test_keywords_and_static_arguments(tmp_path):
    def step(w, mode, act, *, rate, repeats):
        assert mode == "train"
        return act(jnp.tile(w, repeats))[:2] * rate

    names = ("mode", "act", "repeats")
    jit = functools.partial(jax.jit, static_argnames=names)
    for i, (inside, outside) in enumerate([(same, jit), (jit, same), (eqx.filter_jit, same)]):
        step_fn = outside(gg.capture(inside(step), tmp_path))
        step_fn(jnp.ones(2), "train", jnp.log, rate=0.5, repeats=2)
        step_fn(-jnp.ones(2), "train", jnp.log, rate=0.25, repeats=3)
        like = jnp.ones(2), "", jnp.log, {"rate": 0.0, "repeats": 0}
        w, mode, act, keywords = gg.load_capture(tmp_path, like)
        assert (w.tolist(), mode, act) == ([-1, -1], "train", jnp.log)
        assert keywords == {"rate": 0.25, "repeats": 3}
        assert len(list(tmp_path.iterdir())) == i + 1


def test_a_python_number_that_changes_is_not_compiled_anew(tmp_path):
    traces = []
    captured = gg.capture(jax.jit(lambda w, i: traces.append(i) or w / (3 - i) * 1.0), tmp_path)
    with jax.numpy_dtype_promotion("standard"):
        for i in range(5):
            captured(jnp.ones(()), i)
    assert len(traces) == 1
    assert gg.load_capture(tmp_path, (0.0, 0)) == (1, 3)


@pytest.mark.parametrize("outside", [pytest.param(same, marks=pytest.mark.sweep), jax.jit])
def test_every_type_of_leaf_comes_back(outside, tmp_path):
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float16, jnp.complex64, jnp.int8, bool]
    tree = {jnp.dtype(d).name: jnp.array([0, 1]).astype(d) for d in dtypes}
    tree |= {"empty": jnp.zeros((0, 2)), "weak": jnp.asarray(2.0), "none": None}
    keys = jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))

    def step(tree, keys):
        spoiled = {name: tree[name] * jnp.nan for name in ("float8_e4m3fn", "complex64")}
        return tree | spoiled, (jax.random.fold_in(keys[0], 1), keys[1])

    _, (key, _) = outside(gg.capture(step, tmp_path))(tree, keys)
    assert key == jax.random.fold_in(keys[0], 1)
    saved, saved_keys = gg.load_capture(tmp_path, jax.eval_shape(lambda: (tree, keys)))
    assert_same_bits(saved, tree)
    assert saved["weak"].weak_type
    assert all((a == b).all() for a, b in zip(saved_keys, keys, strict=True))


def test_a_batch_that_the_loader_overwrites_is_saved_as_it_was(tmp_path):
    def step(x):
        result = np.where(x > 0, x, np.nan).sum()
        x[:] = 9
        return result

    gg.capture(step, tmp_path)(np.array([1.0, -1.0]))
    (x,) = gg.load_capture(tmp_path, (np.zeros(2),))
    assert (x.tolist(), x.dtype) == ([1, -1], np.float64)


@pytest.mark.sweep
def test_a_step_that_begins_to_donate_trains_on(tmp_path):
    def add(w, x):
        return w + jnp.log(x)

    steps = [jax.jit(add), donating(add)]
    captured = gg.capture(lambda w, x, which: steps[which](w, x), tmp_path)
    w = captured(captured(jnp.zeros(()), 1.0, 0), 1.0, 0)
    with pytest.warns(RuntimeWarning, match="could not save"):
        captured(w, -1.0, 1)
        assert not captured.paths
    captured(jnp.ones(()), -2.0, 1)
    assert gg.load_capture(tmp_path, (0.0, 0.0, 0)) == (1, -2, 1)


@pytest.mark.sweep
def test_a_ref_is_saved_as_it_went_in(tmp_path):
    def step(ref, x):
        ref[...] += jnp.log(x)

    for outside in (same, jax.jit):
        ref, captured = jax.new_ref(jnp.ones(())), gg.capture(jax.jit(step), tmp_path)
        for x in (1.0, -1.0, 1.0):
            outside(captured)(ref, x)
        assert len(captured.paths) == 1
        saved, x = gg.load_capture(tmp_path, (ref, 0.0))
        assert (saved[...], x) == (1, -1)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("inside", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_an_nnx_step_that_changes_its_arguments(inside, tmp_path):
    nnx = import_nnx()

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.sqrt(x)).sum())(model))

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    captured = gg.capture(nnx.jit(step) if inside else step, tmp_path)
    step_fn = captured if inside else nnx.jit(captured)
    for x in batches(2, steps=4):
        step_fn(model, optimizer, x)
    assert optimizer.step[...] == 4
    assert len(captured.paths) == 1
    old, old_optimizer, x = gg.load_capture(tmp_path, (model, optimizer, x))
    assert (old.bias[...].tolist(), old_optimizer.step[...], x[0]) == ([-1], 2, 3)
    assert np.isfinite(old.kernel[...]).all()
    assert np.isnan(model.kernel[...]).any()


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.sweep
def test_a_train_state_loads_like_its_first_value(tmp_path):
    train_state = pytest.importorskip("flax.training.train_state")
    first = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=TX)
    step = jax.jit(lambda state, x: (state.apply_gradients(grads={"w": jnp.sqrt(x)}), None))
    loop(gg.capture(step, tmp_path), first, batches(2))
    state, _ = gg.load_capture(tmp_path, (first, jnp.zeros(2)))
    assert state.step == 2


def test_an_error_of_the_step_passes_through_and_each_kind_is_saved(tmp_path):
    def step(batch):
        return {"x": batch["x"]}[batch["name"]] / int(batch["size"])

    captured, like = gg.capture(step, tmp_path, limit=1), ({"x": 0, "name": "", "size": ""},)
    for name, size, error in [
        ("y", "1", KeyError),
        ("x", "a1", ValueError),
        ("x", "a2", ValueError),
    ]:
        with pytest.raises(error):
            captured({"x": 4, "name": name, "size": size})
    assert captured({"x": 4, "name": "x", "size": "2"}) == 2
    assert [gg.load_capture(path, like)[0]["size"] for path in captured.paths] == ["1", "a1"]
    assert "Call 1 was saved" in (hint := captured.explain().hint) and "(KeyError)" in hint


def solve(w, x):
    """Raises on the device, as a solver of diffrax does at `max_steps`."""
    return eqx.error_if(w + x, x < 0, "The maximum number of solver steps was reached.")


@pytest.mark.parametrize(
    "inside", [eqx.filter_jit, donating, lambda f: eqx.filter_jit(f, donate="all")]
)
def test_a_step_that_raises_on_the_device_is_saved_though_it_donates(inside, tmp_path):
    captured, w = gg.capture(inside(solve), tmp_path), jnp.zeros(())
    with pytest.raises(Exception, match="solver steps"):
        for x in (1.0, 2.0, -5.0):
            w = captured(w, jnp.float32(x))
        w.block_until_ready()
    assert gg.load_capture(tmp_path, (0.0, 0.0)) == (3, -5)
    assert "Call 3 was saved" in captured.explain().hint


def test_a_callback_that_raises_does_not_keep_its_capture_from_being_read(tmp_path):
    def step(x):
        jax.debug.callback(lambda x: 1 // int(x), x)
        return x + 1

    captured = gg.capture(jax.jit(step), tmp_path)
    with pytest.raises(Exception, match="by zero"):
        jax.block_until_ready([captured(jnp.float32(x)) for x in (1, 0)])
    assert gg.load_capture(*captured.paths, (1.0,)) == (0,)


def test_a_step_that_raises_after_it_has_returned_is_saved(tmp_path, monkeypatch):
    class Failed:
        """The result of a step that failed while an accelerator ran it."""

        is_fully_addressable = True
        is_ready = staticmethod(lambda: True)

        def __array__(self, *_, **__):
            raise jax.errors.JaxRuntimeError("INTERNAL: CpuCallback error")

    monkeypatch.setattr(FaultCheck, "codes", lambda *_: Failed())
    gg.capture(lambda x: x, tmp_path)(jnp.float32(7))
    assert gg.load_capture(tmp_path, (0.0,)) == (7,)


def test_an_error_while_tracing_passes_through_with_nothing_to_save(tmp_path):
    with pytest.raises(KeyError, match="missing"):
        jax.jit(gg.capture(lambda state: state["missing"], tmp_path))({"w": 1.0})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("inside", "outside"), [(donating, same), (same, jax.jit)])
def test_an_argument_in_the_hosts_memory(inside, outside, tmp_path):
    def step(moment, x):
        moment = jax.device_put(moment, jax.memory.Space.Device) + jnp.sqrt(x)
        return jax.device_put(moment, jax.memory.Space.Host)

    host = jnp.ones(2).sharding.with_memory_kind("pinned_host")
    captured, moment = gg.capture(inside(step), tmp_path), jax.device_put(jnp.ones(2), host)
    step_fn = outside(captured)
    for x in (4.0, 9.0, -1.0):
        moment = step_fn(moment, jnp.float32(x))
    saved, x = gg.load_capture(tmp_path, (jax.ShapeDtypeStruct((2,), "f4", sharding=host), 0.0))
    assert (np.asarray(saved).tolist(), x, saved.sharding) == ([6, 6], -1, host)


def test_without_a_cpu_backend_a_loop_is_watched_and_a_trace_warns(tmp_path, monkeypatch):
    without_cpu_backend(monkeypatch)
    looped, traced = (gg.capture(jnp.log, tmp_path) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="cannot watch.*JAX_PLATFORMS=cuda,cpu"):
        assert np.isnan(jax.jit(traced)(jnp.float32(-2)))
    assert "JAX_PLATFORMS" in traced.explain().hint
    looped(jnp.float32(-1))
    assert gg.load_capture(tmp_path, (0.0,)) == (-1,)


def test_inside_a_partly_manual_shard_map_it_warns_and_trains_on(tmp_path):
    mesh = jax.make_mesh((1, 1), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    spec, captured = jax.P("a"), gg.capture(jnp.sqrt, tmp_path)
    mapped = jax.shard_map(captured, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"a"})
    with pytest.warns(RuntimeWarning, match="cannot watch.*around the mapped function"):
        assert jax.jit(mapped)(jnp.array([4.0])) == 2


@pytest.mark.sweep
def test_the_last_step_of_a_loop_is_saved_without_another_call(tmp_path):
    slow = jax.jit(lambda x: jnp.log(lax.fori_loop(0, 20, lambda _, y: y @ y, x) - x[0, 1]))
    captured = gg.capture(slow, tmp_path)
    captured(jnp.full((256, 256), 1 / 256).at[0, 1].set(0))
    captured(jnp.zeros((256, 256)))
    deadline = time.monotonic() + 60
    while not list(tmp_path.glob("*.npz")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["run1-capture0.npz"]


def test_only_a_branch_calls_the_host_and_dispatch_stays_fast(tmp_path):
    captured = jax.jit(gg.capture(STEP, tmp_path))
    jaxpr = captured.trace(start(TX), jnp.ones(2)).jaxpr
    branches = [
        inner
        for body in walk(jaxpr)
        for eqn in body.eqns
        if eqn.primitive.name == "cond"
        for branch in eqn.params["branches"]
        for inner in walk(branch)
    ]
    callers = [b for b in walk(jaxpr) if any("callback" in e.primitive.name for e in b.eqns)]
    assert len(callers) == 2
    assert all(any(caller is branch for branch in branches) for caller in callers)
    assert bool(jaxpr.effects) == (jax.device_count() > 1)
