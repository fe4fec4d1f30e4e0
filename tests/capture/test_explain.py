"""What `explain` says."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optax_gradguard as gg
from optax_gradguard.debug._origins import hints
from tests.capture.steps import batches, loop, start, step_of
from tests.support import import_nnx, python_blocks

TX = optax.apply_if_finite(optax.sgd(0.01), 10)


@pytest.mark.sweep
def test_it_names_the_line_of_each_capture_in_a_donating_loop(tmp_path):
    captured = gg.capture(jax.jit(step_of(TX), donate_argnums=0), tmp_path)
    loop(captured, start(TX), batches(1).at[4, 0].set(jnp.nan))
    first, second = captured.explain(), captured.explain(1)
    assert (first.primitive, first.operands) == ("sqrt", (-2,))
    assert "jnp.sqrt(x)" in first.source
    assert "Call 2 was saved" in first.hint
    assert (second.phase, second.argument) == ("input", "x")
    assert len(captured.paths) == 2
    with pytest.raises(IndexError, match="below 2"):
        captured.explain(2)


def test_it_names_the_seed_of_a_compiled_run_and_a_replay_saves_nothing(tmp_path):
    captured = gg.capture(lambda w, x: (w + jnp.sqrt(x), None), tmp_path)
    run = jax.jit(jax.vmap(lambda xs: lax.scan(captured, jnp.zeros(2), xs)[0]))
    xs = jnp.stack([batches(), batches(), batches(3)])
    run(xs)
    origin = captured.explain()
    assert (origin.member, origin.primitive, origin.index) == ((2,), "sqrt", (1,))
    whole = gg.find_step_origin(run, xs)
    assert (whole.line, whole.iterations) == (origin.line, (3,))
    assert len(captured.paths) == 1


def test_keywords_keep_their_names(tmp_path):
    captured = gg.capture(lambda w, *, scale, batch: w * scale * batch["x"], tmp_path)
    captured(jnp.ones(()), scale=2.0, batch={"x": jnp.float32(jnp.nan)})
    assert captured.explain().argument == "batch['x']"


def test_a_finite_spike_is_no_all_clear(tmp_path):
    tx = gg.guard_anomalous_norms(optax.sgd(0.01), max_norm=100.0, action="skip_step")
    captured = gg.capture(jax.jit(step_of(tx)), tmp_path)
    loop(captured, start(tx), batches().at[2, 1].set(1e6))
    origin = captured.explain()
    assert origin.line is None
    assert all(x in origin.hint for x in ("Call 3", "a skip by", "find_bad_examples"))
    assert str(origin).split() == origin.hint.split()


def test_a_fault_that_does_not_come_back_is_no_all_clear(tmp_path):
    outside = [-1.0]
    captured = gg.capture(lambda x: jnp.log(x * outside[0]), tmp_path)
    captured(jnp.ones(()))
    outside[0] = 1.0
    assert "not among its arguments" in captured.explain().hint


def test_a_bad_batch_is_not_put_down_to_an_earlier_step(tmp_path):
    captured = gg.capture(lambda w, x: w * x.sum(), tmp_path)
    captured(captured(jnp.ones(3), jnp.ones(2)), jnp.array([1.0, jnp.nan]))
    origin = captured.explain()
    assert origin.argument == "x"
    assert hints.FROM_OUTSIDE in origin.hint and "Restart" not in origin.hint


def test_a_method_takes_its_instance(tmp_path):
    class Trainer:
        rate = 2.0

        def plain(self, w, x):
            return w - self.rate * jnp.sqrt(x)

        step = gg.capture(plain, tmp_path)

    trainer = Trainer()
    assert trainer.step(jnp.ones(()), jnp.array(4.0)) == -3
    trainer.step(jnp.ones(()), jnp.array(-4.0))
    assert trainer.step.explain().operands == (-4,)


def test_a_wrapper_that_was_never_called_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never called"):
        assert gg.capture(jnp.log, tmp_path).explain() is None


def test_a_step_that_cannot_be_traced_points_to_its_file(tmp_path):
    captured = gg.capture(lambda x: float(jnp.log(x)), tmp_path)
    captured(-jnp.ones(()))
    with pytest.raises(jax.errors.ConcretizationTypeError) as error:
        captured.explain()
    assert "run1-capture0.npz" in error.value.__notes__[-1]


@pytest.mark.sweep
@pytest.mark.usefixtures("standard_promotion")
def test_an_nnx_model_with_tied_weights_and_a_guard(tmp_path):
    nnx = import_nnx()

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.sqrt(x)).sum())(model))

    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, layer)
    optimizer = nnx.Optimizer(model, gg.guard_anomalous_norms(optax.adam(0.1)), wrt=nnx.Param)
    captured = gg.capture(step, tmp_path)
    for x in batches(2, steps=4):
        captured(model, optimizer, x)
    assert len(captured.paths) == 1
    origin = captured.explain()
    assert (origin.primitive, origin.affected) == ("sqrt", ())
    assert "a skip by optimizer['opt_state']" in origin.hint
    old, old_optimizer, _ = gg.load_capture(tmp_path, (model, optimizer, x))
    assert old.layers[0].kernel is old.layers[1].kernel
    assert (old_optimizer.step[...], optimizer.step[...]) == (2, 4)


@pytest.mark.usefixtures("standard_promotion")
def test_the_manual_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(python_blocks("docs/capture.md"), names)
    assert "Call 4 was saved" in " ".join(capsys.readouterr().out.split())
    assert names["batch"].tolist() == [1, -1]
