"""`find_step_origin` on steps as people write them. The line at fault ends in `# origin`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_gradguard as gg
from optax_gradguard.debug._origins import hints
from tests.debug import ppo
from tests.support import assert_same_bits, import_nnx

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

ONES, ZERO_ONE = np.ones(2, np.float32), np.array([0.0, 1.0], np.float32)


def loss_fn(params, x):
    return jnp.sqrt(params * x).sum()  # origin


def step_with(tx, loss_fn=loss_fn):
    def step(params, opt_state, x):
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        updates, opt_state = optax.with_extra_args_support(tx).update(
            grads, opt_state, params, value=loss
        )
        return optax.apply_updates(params, updates), opt_state

    return step


def is_marked(origin):
    return origin is not None and origin.source.endswith("# origin")


OPTIMIZERS = {
    "plain": optax.sgd(0.1),
    "guard": gg.guard_anomalous_norms(optax.sgd(0.1), history=3),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(0.1), 5),
    "stabilize": gg.stabilize(optax.sgd(0.1), rollback=True, history=3),
}


@pytest.mark.parametrize(
    "name", [*list(OPTIMIZERS)[:3], pytest.param("stabilize", marks=pytest.mark.sweep)]
)
def test_finds_a_bad_gradient_that_a_guard_holds_back_and_no_old_one(name):
    tx = OPTIMIZERS[name]
    step = jax.jit(step_with(tx))
    origin = gg.find_step_origin(step, ONES, tx.init(ONES), ZERO_ONE)
    assert is_marked(origin), origin
    assert (origin.phase, origin.primitive, origin.operands) == ("backward", "sqrt", (0.0,))
    assert origin.affected == (("result[0]",) if name == "plain" else ())
    _, with_old_fault = step(ONES, tx.init(ONES), ZERO_ONE)
    assert gg.find_step_origin(step, ONES, with_old_fault, ONES) is None


def test_finds_a_bad_loss_that_only_the_guard_sees():
    def loss_fn(params, x):
        return params.sum() + jnp.log(x).sum()  # origin

    tx = OPTIMIZERS["guard"]
    origin = gg.find_step_origin(step_with(tx, loss_fn), ONES, tx.init(ONES), ZERO_ONE)
    assert is_marked(origin) and origin.phase == "forward", origin


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, gg.guard_anomalous_norms, pytest.param(gg.stabilize, marks=pytest.mark.sweep)],
)
def test_what_the_optimizer_makes_has_the_phase_update(wrap):
    def step(tx, params, opt_state):
        grads = jax.grad(jnp.vdot)(params, ZERO_ONE)
        updates, opt_state = tx.update(grads, opt_state, params)  # origin
        return optax.apply_updates(params, updates), opt_state

    tx, cured = wrap(optax.adam(0.1, eps=0.0)), optax.adam(0.1)
    origin = gg.find_step_origin(functools.partial(step, tx), ONES, tx.init(ONES))
    assert is_marked(origin), origin
    assert (origin.phase, origin.hint) == ("update", hints.OPTIMIZER_DIVISION)
    assert "optax" in origin.library_frames[-1].file
    assert "born in the optimizer's update" in str(origin)
    assert gg.find_step_origin(functools.partial(step, cured), ONES, cured.init(ONES)) is None


def test_finds_a_moment_that_overflows_while_the_params_stay_finite():
    tx = optax.adam(0.1)
    origin = gg.find_step_origin(step_with(tx, jnp.vdot), ONES, tx.init(ONES), 1e30 * ONES)
    assert (origin.phase, origin.hint) == ("update", hints.OPTIMIZER_OVERFLOW)
    assert origin.affected == ("result[1][0].nu",)


def test_an_update_rule_written_by_hand_counts_as_the_optimizer():
    def step(params):
        grads = jax.grad(jnp.vdot)(params, ZERO_ONE)
        return params - grads / jnp.abs(grads)  # origin

    origin = gg.find_step_origin(step, ONES)
    assert is_marked(origin) and (origin.phase, origin.hint) == ("update", hints.DIVISION)


@pytest.mark.parametrize("guarded", [False, True])
def test_finds_a_running_variance_that_is_returned_as_aux(guarded):
    guard = gg.guard_model_state()

    def loss_fn(params, var, x):
        n = len(x)
        new = 0.9 * var + 0.1 * x.var(0) * n / (n - 1)  # origin
        return jnp.sum(x @ params), new

    def step(params, var, guard_state, x):
        grads, new = jax.grad(loss_fn, has_aux=True)(params, var, x)
        return params - grads, guard.update(new, guard_state, var) if guarded else new

    origin = gg.find_step_origin(step, ONES, ONES, guard.init(ONES), np.ones((1, 2), np.float32))
    assert is_marked(origin) and origin.phase == "forward", origin


def test_takes_an_nnx_step_that_changes_its_arguments_and_leaves_them_as_they_were():
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(2, rngs=rngs)
            self.linear = nnx.Linear(2, 1, rngs=rngs)

        def __call__(self, x):
            return self.linear(self.norm(x))  # origin

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZERS["guard"], wrt=nnx.Param)
    before = jax.tree.map(np.array, nnx.state((model, optimizer)))
    origin = gg.find_step_origin(step, model, optimizer, np.float32([[3e19, 0], [-3e19, 1]]))
    assert is_marked(origin) and "normalization.py" in origin.library_frames[-1].file
    assert "model['norm']['var']" in origin.affected
    assert_same_bits(nnx.state((model, optimizer)), before)


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("plain", "all"),
        pytest.param("plain", "params", marks=pytest.mark.sweep),
        pytest.param("guard", "params", marks=pytest.mark.sweep),
        pytest.param("stabilize", "all", marks=pytest.mark.sweep),
    ],
)
def test_names_the_seed_iteration_and_line_of_the_first_fault_in_a_whole_run(name, results):
    def run(key, empty_at):
        out = ppo.train(OPTIMIZERS[name], 90, key, empty_at)
        return out if results == "all" else out["params"]

    # There are as many seeds as environments, so no size tells the two apart.
    keys, empty_at = jax.random.split(jax.random.key(0), ppo.ENVS), np.full(ppo.ENVS, -1)
    empty_at[[1, 5]] = 80, 70
    origin = gg.find_step_origin(jax.vmap(run), keys, empty_at)
    assert is_marked(origin), origin
    assert (origin.member, origin.iterations) == ((5,), (70, 0))
    assert "member     5" in str(origin)


def test_finds_a_skipped_step_in_the_middle_of_a_run_that_ends_well():
    tx = gg.guard_anomalous_norms(optax.sgd(0.01))

    def run(xs):
        return lax.scan(lambda s, x: (step_with(tx)(*s, x), None), (ONES, tx.init(ONES)), xs)[0][0]

    xs = np.ones((3, 9, 2), np.float32)
    xs[2, 4, 1] = xs[0, 6, 0] = 0
    origin = gg.find_step_origin(jax.vmap(run), xs)
    assert is_marked(origin) and (origin.member, origin.iterations) == ((2,), (4,))


def carrying_step(state, x):
    loss = jnp.log(x).sum()  # origin
    return {
        "ring": jnp.roll(state["ring"], 1).at[0].set(loss),
        "bounds": jnp.minimum(state["bounds"], jnp.array([loss, jnp.inf])),
        "evaluation": lax.cond(x[1] > 5, lambda: loss, lambda: jnp.nan),
        "fresh": -jnp.inf * jnp.ones(2),
    }


def test_what_is_only_carried_is_no_fault_and_hides_none():
    state = {"ring": np.float32([np.nan, 1, np.nan]), "bounds": np.float32([np.inf, np.inf])}
    assert gg.find_step_origin(carrying_step, state, ONES) is None
    origin = gg.find_step_origin(carrying_step, state, -ONES)
    assert is_marked(origin) and origin.affected == ("result['bounds']", "result['ring']")


@pytest.mark.parametrize("least", [jnp.minimum, lambda *xs: jnp.stack(xs).min()])
def test_a_nan_that_takes_the_place_of_a_bound_is_a_fault(least):
    def step(best, ring, x):
        rolled = jnp.roll(ring, 1)
        return rolled, least(best, jnp.log(x))  # origin

    best, ring = np.float32(np.inf), np.full(2, np.nan, np.float32)
    origin = gg.find_step_origin(step, best, ring, np.float32(-1))
    assert is_marked(origin) and origin.affected == ("result[1]",)


def test_placeholders_in_a_run_are_no_fault_and_hide_none():
    def run(xs):
        def step(state, x):
            new = carrying_step(state, x)
            return {name: new[name] for name in state}, new["evaluation"]

        return lax.scan(step, {"ring": jnp.full(9, jnp.nan), "bounds": jnp.full(2, jnp.inf)}, xs)

    xs = np.ones((5, 2), np.float32)
    assert gg.find_step_origin(run, xs) is None
    xs[3] = -1
    origin = gg.find_step_origin(run, xs)
    assert is_marked(origin) and origin.iterations == (3,)
    assert origin.affected == ("result[0]['bounds']", "result[0]['ring']")


def test_an_old_nan_that_is_used_is_named_unless_there_is_a_new_one():
    def step(mean, x):
        loss = jnp.log(x).sum()  # origin
        return 0.9 * mean + 0.1, loss

    origin = gg.find_step_origin(step, np.float32(np.nan), ONES)
    assert (origin.phase, origin.argument, origin.hint) == ("input", "mean", hints.BAD_INPUT)
    assert is_marked(gg.find_step_origin(step, np.float32(np.nan), -ONES))


def test_a_nan_that_a_function_of_jax_writes_is_no_placeholder():
    assert "var" in gg.find_step_origin(lambda x: jnp.var(x, ddof=2), ONES).source


def test_changes_no_reference_and_sees_what_is_written_to_one():
    total, last = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(2))

    def step(last, x):
        last[...] = x
        total[...] += jnp.log(x).sum()  # origin

    assert gg.find_step_origin(step, last, ONES) is None
    assert is_marked(gg.find_step_origin(step, last, ZERO_ONE))
    assert total[...] == 0 and not last[...].any()


def test_does_not_log_print_or_donate(tmp_path):
    printed, params = [], jnp.ones(2)
    with gg.writers.JsonlWriter(tmp_path / "log.jsonl") as writer:
        tx = gg.writers.stream(OPTIMIZERS["guard"], writer)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(params, opt_state, x):
            jax.debug.callback(printed.append, x)
            return step_with(tx)(params, opt_state, x)

        assert is_marked(gg.find_step_origin(step, params, tx.init(params), ZERO_ONE))
    assert not printed and not params.is_deleted()
    assert all('"step"' not in file.read_text() for file in tmp_path.iterdir())


def donated():
    x = jnp.ones(2)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gg.find_step_origin(ONES, loss_fn), TypeError, "`step_fn` must be callable"),
        (lambda: gg.find_step_origin(loss_fn, donated(), ONES), ValueError, "`params` was donated"),
        (lambda: gg.find_step_origin(lambda x: None, ONES), ValueError, "nothing to check"),
        (lambda: jax.jit(lambda x: gg.find_step_origin(abs, x))(1.0), TypeError, "outside jit"),
    ],
)
def test_a_wrong_call_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
