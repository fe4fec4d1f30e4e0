"""`find_bad_examples`, on batches with planted faults and on healthy ones that look alarming."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from optax_gradguard.debug._examples.batch import Examples
from optax_gradguard.debug._examples.search import Search
from tests.support import import_nnx

pytestmark = pytest.mark.usefixtures("quick_compiles")

W = np.array([0.5, -1.0, 0.0, 2.0], np.float32)
NAN, INF = math.nan, math.inf


def regression(size, faults=None, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 4)).astype(np.float32)
    y = x.sum(1)
    for example, value in (faults or {}).items():
        x[example], y[example] = 1, value
    return {"x": x, "y": y}


def squared_error(w, batch):
    return jnp.mean((batch["x"] @ w - batch["y"]) ** 2)


def norm_in_numpy(batch, w=W):
    x, y = batch["x"].astype(float), batch["y"].astype(float)
    norm = np.linalg.norm(2 * (x @ w - y) @ x / len(x))
    return norm if np.isfinite(norm) else INF


def search(batch, norm=norm_in_numpy):
    """The search alone, on a gradient that needs no compilation."""
    examples = Examples(batch, 0)
    return Search(examples, lambda arrays: norm(examples.rebuild(arrays))).run()


@pytest.mark.parametrize(("size", "most", "value"), [(256, 25, 1e6), (2560, 35, NAN)])
def test_one_bad_example_takes_few_gradients_and_one_trace(size, most, value):
    traces, runs = [], []

    def loss_fn(w, batch):
        traces.append(batch["x"].shape)
        jax.debug.callback(lambda: runs.append(None))
        return squared_error(w, batch)

    assert list(gg.find_bad_examples(loss_fn, W, regression(size, {77: value}))) == [77]
    jax.effects_barrier()
    assert traces == [(size, 4)]
    assert math.log2(size) < len(runs) <= most


@pytest.mark.parametrize("value", [NAN, 1e6])
@pytest.mark.parametrize("size", [2, 3, 5, 8, 33])
def test_a_bad_example_is_found_in_every_place(size, value):
    for example in range(size):
        assert list(search(regression(size, {example: value}, seed=example))) == [example]


@pytest.mark.parametrize(
    "faults",
    [
        {63: 1e12, 0: 1e8, 40: 1e4},
        {5: NAN, 50: INF, 6: 1e9, 33: 1e4},
        dict.fromkeys([3, 35], 1e5),
        dict.fromkeys(range(1, 64, 8), 1e5),
        dict.fromkeys(range(0, 64, 2), NAN),
        dict.fromkeys(set(range(64)) - {41}, NAN),
    ],
    ids=["sizes", "NaN and spike", "each half", "each eighth", "every other", "all but one"],
)
def test_several_bad_examples_come_worst_first(faults):
    found = search(regression(64, faults))
    assert found.keys() == faults.keys()
    sizes = [np.nan_to_num(faults[example], nan=INF, posinf=INF) for example in found]
    assert sizes == sorted(sizes, reverse=True)


def test_many_mild_examples_that_make_a_spike_together():
    assert search(regression(256, dict.fromkeys(range(96, 128), 1000))).keys() == {*range(96, 128)}


@pytest.mark.parametrize("value", [1e4, 1e25])
def test_the_ratio_is_of_the_norm_with_the_example_to_that_without(value):
    batch = regression(64, {9: value})
    without = norm_in_numpy({name: np.delete(x, 9, 0) for name, x in batch.items()})
    # The loss is linear, so that only the squares of the gradient would overflow.
    found = gg.find_bad_examples(
        lambda w, b: jnp.mean(jax.lax.stop_gradient(b["x"] @ w - b["y"]) * (b["x"] @ w)), W, batch
    )
    assert found == {9: pytest.approx(norm_in_numpy(batch) / without, rel=0.1)}


@pytest.mark.parametrize("size", [2, 3, 8, 64])
@pytest.mark.parametrize("w", [W, np.ones(4)], ids=["early", "fitted"])
def test_healthy_batches_with_heavy_tails_have_no_bad_example(size, w):
    rng = np.random.default_rng(size)
    for _ in range(40):
        x = rng.laplace(size=(size, 4))
        batch = {"x": x, "y": x.sum(1) + rng.standard_t(3, size)}
        assert search(batch, lambda batch: norm_in_numpy(batch, w)) == {}


@pytest.mark.parametrize("share", [0.5, 0], ids=["balanced", "rare class"])
@pytest.mark.parametrize("layout", ["pytree", "one array"])
def test_one_mistake_of_a_fitted_classifier_is_no_spike_but_an_outlier_is(share, layout):
    def norm(batch):
        x, y = batch if layout == "pytree" else (batch[:, :-1], batch[:, -1])
        return np.linalg.norm((0.5 + 0.5 * np.tanh(10 * x[:, 0]) - y) @ x)

    def pack(x, y):
        return (x, y) if layout == "pytree" else np.column_stack([x, y])

    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(64, 5)), (rng.random(64) < share).astype(int)
        x[:, 0] = (2 * y - 1) * rng.uniform(1, 2, 64)
        fitted = norm(pack(x, y))
        y[7] = 1 - y[7]
        assert norm(pack(x, y)) > 1e6 * fitted
        assert search(pack(x, y), norm) == {}
        x[7] *= 1000
        assert list(search(pack(x, y), norm)) == [7]


def test_one_mistake_in_a_batch_of_one_class_is_no_spike():
    x = np.where(np.arange(8) == 5, 1.0, -1.0)[:, None] * np.ones(3)

    def norm(batch):
        return np.linalg.norm((0.5 + 0.5 * np.tanh(5 * batch[0][:, 0]) - batch[1]) @ batch[0])

    assert search((x, np.zeros(8, int)), norm) == {}


@pytest.mark.parametrize("real", [3, 20, 40])
def test_examples_among_padding_are_not_blamed(real):
    def norm(batch):
        return norm_in_numpy({"x": batch["x"] * batch["mask"][:, None], "y": batch["y"]})

    mask = {"mask": np.arange(64) < real}
    assert search(regression(64) | mask, norm) == {}
    assert list(search(regression(64, {1: 1e6}) | mask, norm)) == [1]


@pytest.mark.parametrize("axis", [pytest.param(1, marks=pytest.mark.sweep), -1])
def test_tokens_on_another_axis_beside_leaves_that_lack_it(axis):
    def loss_fn(table, batch, smoothing):
        logits = table[batch["tokens"][:-1]] * batch["temperature"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][1:])
        return losses.mean() * smoothing, batch["key"]

    rng = np.random.default_rng(0)
    table, tokens = rng.normal(size=(9, 9)).astype(np.float32), rng.integers(9, size=(5, 12))
    batch = {"tokens": tokens, "temperature": 2.0, "key": jax.random.PRNGKey(0), "name": "text"}
    assert gg.find_bad_examples(loss_fn, table, batch, 0.9, has_aux=True, axis=axis) == {}
    # A target outside the vocabulary makes the loss NaN, and leaves the gradient finite.
    tokens[-1, 10] = 99
    assert np.isfinite(jax.grad(loss_fn, has_aux=True)(jnp.asarray(table), batch, 0.9)[0]).all()
    assert gg.find_bad_examples(loss_fn, table, batch, 0.9, has_aux=True, axis=axis) == {10: INF}


@pytest.mark.sweep
def test_each_example_keeps_its_own_key():
    def loss_fn(w, keys):
        return w * jnp.log(jax.vmap(jax.random.uniform)(keys) - 0.1).mean()

    keys = jax.random.split(jax.random.key(0), 24)
    low = np.flatnonzero(jax.vmap(jax.random.uniform)(keys) < 0.1).tolist()
    assert list(gg.find_bad_examples(loss_fn, 1.0, keys)) == low != []


@pytest.mark.usefixtures("standard_promotion")
def test_an_nnx_model_with_batch_normalisation_is_left_as_it_was():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Linear(4, 1, rngs=rngs))
    batch = regression(32, {30: 1e6})
    batch["x"][2, 1] = NAN
    found = gg.find_bad_examples(
        lambda m, b: jnp.mean((m(b["x"])[:, 0] - b["y"]) ** 2), model, batch
    )
    assert list(found) == [2, 30]
    assert not np.any(norm.mean[...])


@pytest.mark.parametrize(
    ("w", "faults", "words"),
    [
        (W * np.float32(NAN), {}, "There is a NaN or Inf in params"),
        (W, dict.fromkeys(range(8), NAN), "every example that was tried fails"),
    ],
)
def test_a_nan_that_no_example_explains_is_an_error(w, faults, words):
    with pytest.raises(ValueError, match=f"no example can be singled out.*{words}"):
        gg.find_bad_examples(squared_error, w, regression(8, faults))


def test_examples_that_read_a_bad_parameter_come_with_a_warning():
    with pytest.warns(UserWarning, match=r"NaN or Inf in params\['table'\]"):
        found = gg.find_bad_examples(
            lambda p, ids: p["table"][ids].sum(),
            {"table": np.array([1, NAN])},
            np.eye(6, dtype=int)[4],
        )
    assert found == {4: INF}


def test_a_batch_of_one():
    assert gg.find_bad_examples(squared_error, W, regression(1, {0: NAN})) == {0: INF}
    with pytest.warns(UserWarning, match="single example"):
        assert gg.find_bad_examples(squared_error, W, regression(1)) == {}
    with pytest.raises(ValueError, match="no example can be singled out"):
        gg.find_bad_examples(lambda w, b: jnp.log(-squared_error(w, b)), W, regression(1))


def test_labels_beside_the_batch_get_no_all_clear():
    batch = regression(16, {3: 1e6})
    with pytest.warns(UserWarning, match=r"args\[0\] is as long as the batch"):
        gg.find_bad_examples(lambda w, x, y: jnp.mean((x @ w - y) ** 2), W, *batch.values())


def test_a_loss_that_cannot_take_an_example_twice_gets_no_all_clear():
    def loss_fn(w, x):
        return jnp.sqrt((w * (x[:, None] - x[None])) ** 2 + jnp.eye(len(x))).sum()

    with pytest.raises(ValueError, match="appears twice"):
        gg.find_bad_examples(loss_fn, 1.0, jnp.arange(8.0))


def test_such_a_loss_still_names_the_examples_whose_own_nan_it_reads():
    def loss_fn(w, x):
        points = w * x[:, :2]
        squares = ((points[:, None] - points[None]) ** 2).sum(-1)
        return jnp.sqrt(squares + jnp.eye(len(x))).sum()

    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    x[4, 0], x[9, :2], x[11, 2] = np.nan, np.inf, np.nan
    assert gg.find_bad_examples(loss_fn, 1.0, x) == {4: np.inf, 9: np.inf}


@pytest.mark.parametrize(
    ("batch", "axis", "error", "words"),
    [
        (
            {"x": np.ones((8, 4)), "y": np.ones(7)},
            0,
            ValueError,
            r"8 in batch\['x'\]; 7 in batch\['y",
        ),
        ({"x": np.ones((4, 8)), "y": np.ones(8)}, 1, ValueError, r"batch\['y'\] has no axis 1"),
        (np.ones((8, 4)), -3, ValueError, "no array with an axis -3"),
        ([1.0, 2.0], 0, ValueError, "stacked in arrays"),
        (np.ones((0, 4)), 0, ValueError, "no examples"),
        (np.ones((8, 4)), None, TypeError, "`axis` must be a whole number"),
    ],
)
def test_a_bad_batch_is_refused_early(batch, axis, error, words):
    with pytest.raises(error, match=words):
        gg.find_bad_examples(squared_error, W, batch, axis=axis)
