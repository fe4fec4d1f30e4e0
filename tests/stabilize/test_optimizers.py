"""At a healthy rate, every optimizer of optax ends where it does without `stabilize`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import optax_gradguard as gg
from optax_gradguard._transforms.wrapping import as_transformation

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 8)).astype(np.float32)
Y = np.tanh(X @ RNG.normal(size=8)).astype(np.float32)
PARAMS = {
    "w1": jnp.asarray(RNG.normal(size=(8, 16)) / 3, jnp.float32),
    "b1": jnp.zeros(16),
    "w2": jnp.asarray(RNG.normal(size=16) / 4, jnp.float32),
}
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.1))
RATES = {
    1.0: "adadelta prodigy dadapt_adamw dog dowg momo cocob",
    0.1: "adagrad sm3 sgd noisy_sgd lars fromage momo_adam madgrad schedule_free_sgd dpsgd",
    0.02: "adafactor lamb muon novograd galore schedule_free_adamw rprop "
    "optimistic_gradient_descent",
    0.01: "adabelief adam adamw adamax adamaxw adan amsgrad nadam nadamw radam yogi acprop "
    "ademamix adopt optimistic_adam_v2",
    0.002: "lion rmsprop sign_sgd signum sophia simplified_ademamix",
}
RATE_OF = {name: rate for rate, names in RATES.items() for name in names.split()}
OTHERS = {
    "lbfgs": optax.lbfgs,
    "polyak_sgd": optax.polyak_sgd,
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
    "sam": lambda: contrib.sam(optax.adam(0.01), ASCENT),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "schedule_free": lambda: contrib.schedule_free(optax.rmsprop(0.01), 0.01),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.01), 4),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, 1e-4, key=0),
    "rprop": lambda: optax.rprop(0.01, max_step_size=0.1),
    "galore": lambda: contrib.galore(0.02, rank=4),
}
IN_CI = ("adagrad", "lbfgs", "sam", "schedule_free_adamw", "prodigy", "MultiSteps")
WHOLE = "lbfgs backtracking sam mechanize schedule_free schedule_free_sgd schedule_free_adamw "
WHOLE += "prodigy dadapt_adamw dog dowg cocob madgrad"
# It takes a gradient for each example, where `stabilize` needs one in the shape of the params.
NOT_WRAPPED = {"dpsgd"}


def loss_fn(params):
    return jnp.mean((jnp.tanh(X @ params["w1"] + params["b1"]) @ params["w2"] - Y) ** 2)


def make(name):
    if name in OTHERS:
        return OTHERS[name]()
    factory = getattr(optax, name, None) or getattr(contrib, name, None)
    if factory is None:
        pytest.skip(f"This optax has no {name}.")
    return factory(learning_rate=RATE_OF[name])


def train(tx, name):
    """The median of the last losses, as some optimizers have bursts; and the state."""
    extra = {"obj_fn": loss_fn} if name == "sophia" else {}

    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_fn)(params)
        searches = {"grad": grads, "value_fn": loss_fn} if name in ("lbfgs", "backtracking") else {}
        updates, state = tx.update(grads, state, params, value=loss, **extra, **searches)
        return (optax.apply_updates(params, updates), state), loss

    (_, state), losses = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), length=300)
    return float(np.median(losses[-100:])), state


@pytest.mark.parametrize(
    "name",
    [
        x if x in IN_CI else pytest.param(x, marks=pytest.mark.sweep)
        for x in sorted({*RATE_OF, *OTHERS} - NOT_WRAPPED)
    ],
)
def test_both_end_at_the_same_loss(name):
    first = float(loss_fn(PARAMS))
    bare, _ = train(as_transformation(make(name)), name)
    ours, state = train(gg.stabilize(make(name)), name)
    assert bare < first / 2
    assert ours - bare < 0.005 * (first - bare)
    assert gg.read_report(state).rate_factor == 1
    assert any("left its updates whole" in x for x in gg.diagnose(state).notes) == (
        name in WHOLE.split()
    )


def test_no_optimizer_is_left_out():
    def takes_a_rate(name, x):
        is_optimizer = inspect.isfunction(x) and not name.startswith(("_", "scale_by"))
        return is_optimizer and "learning_rate" in inspect.signature(x).parameters

    members = [*inspect.getmembers(optax), *inspect.getmembers(contrib)]
    names = {name for name, x in members if takes_a_rate(name, x)}
    assert len(names) > 30
    # The first `optimistic_adam` is deprecated.
    assert names - {*RATE_OF, *OTHERS} <= {"optimistic_adam"}


@pytest.mark.sweep
def test_lookahead_goes_outside():
    def final_loss(fast):
        tx, params = optax.lookahead(fast, 5, 0.5), optax.LookaheadParams.init_synced(PARAMS)

        def step(carry, _):
            updates, state = tx.update(jax.grad(loss_fn)(carry[0].fast), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=200)
        return float(loss_fn(params.slow))

    adam = optax.adam(0.01)
    assert final_loss(gg.stabilize(adam)) == pytest.approx(final_loss(adam), rel=0.01)
