"""`find_zero_origin`, on losses whose line at fault is marked."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_gradguard as gg
from tests.debug.cases_zero import CASES, straight_round
from tests.support import ROOT, import_nnx, python_blocks

pytestmark = pytest.mark.usefixtures("quick_compiles")

W = np.full((3, 3), 0.25, np.float32)
X = np.random.default_rng(0).uniform(0.5, 1.5, (4, 3)).astype(np.float32)

WITH_OTHER_PATHS = {"two_paths", "truncated_through_time", "dead_after_straight_through"}


def marked_line(function):
    lines, start = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if line.endswith("# dies\n"))
    return start + offset


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if CASES[x][2] else pytest.mark.sweep) for x in CASES]
)
def test_names_the_line_and_the_reason(name):
    function, words, _ = CASES[name]
    origins = gg.find_zero_origin(lambda p, x: function(p["w"], x) + p["b"], {"w": W, "b": 0.0}, X)
    assert list(origins) == ["['w']"]
    origin = origins["['w']"]
    assert (origin.file, origin.line) == (inspect.getfile(function), marked_line(function)), origin
    assert origin.source.endswith("# dies")
    assert words in origin.hint
    assert ("Other paths" in origin.hint) == (name in WITH_OTHER_PATHS), origin.hint


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w: jnp.sum(w * lax.stop_gradient(w)),
        lambda w: jnp.sum(straight_round(w)),
        lambda w: jnp.sum(jnp.sqrt(w - 0.25) * 0),
        lambda w: jnp.sum(jnp.tanh(w)) * 1e-30,
        lambda w: w[0, 0],
    ],
    ids=["a live path beside a stopped one", "a custom rule", "NaN", "small", "one element"],
)
def test_a_leaf_with_a_gradient_is_no_finding(loss_fn):
    assert gg.find_zero_origin(loss_fn, W) == {}


def test_a_leaf_that_is_unused_or_only_logged_has_no_line():
    def loss_fn(params, x):
        def step(total, row):
            return total + row @ params["w"] @ row, row * params["logged"]

        return lax.scan(step, 0.0, x)

    params = {"w": W, "logged": 1.0, "spare": W, "empty": np.zeros(0, np.float32), "count": 3}
    origins = gg.find_zero_origin(loss_fn, params, X, has_aux=True)
    assert list(origins) == ["['logged']", "['spare']"]
    for origin in origins.values():
        assert (origin.file, origin.line, origin.source) == (None, None, "")
        assert "never uses" in origin.hint


def test_the_first_step_of_lora_names_the_factor_of_zeros():
    def loss_fn(params, x):
        low = x @ params["a"]
        return jnp.sum(x + low @ params["b"])  # dies

    (origin,) = gg.find_zero_origin(loss_fn, {"a": W, "b": 0 * W}, X).values()
    assert origin.line == marked_line(loss_fn)
    assert "The zeros come from params['b']" in origin.hint


def test_every_leaf_that_a_dead_layer_starves_names_its_line():
    def loss_fn(layers, x):
        x = jnp.tanh(x @ layers[0]["w"] + layers[0]["b"])
        x = jax.nn.relu(x @ layers[1]["w"] + layers[1]["b"])  # dies
        x = jax.nn.relu(x @ layers[2]["w"] + layers[2]["b"])
        return jnp.sum(x @ layers[3]["w"] + layers[3]["b"])

    layers = [{"w": W, "b": np.full((1, 3), b, np.float32)} for b in (0, -9, 0, 0)]
    origins = gg.find_zero_origin(loss_fn, layers, X)
    assert len(origins) == 7
    assert {origin.line for origin in origins.values()} == {marked_line(loss_fn)}


def test_a_gradient_that_underflows_in_a_cast_to_half_precision():
    def loss_fn(w):
        h = jnp.sin(w)
        return 1e-9 * jnp.sum(h.astype(jnp.float32))  # dies

    origin = gg.find_zero_origin(loss_fn, W.astype(np.float16))[""]
    assert origin.line == marked_line(loss_fn)
    assert "at most 1e-09 here, and underflows to 0 in float16" in origin.hint


class Eqx(eqx.Module):
    first: eqx.nn.Linear
    head: eqx.nn.Linear

    def __call__(self, x, shift):
        h = jax.nn.relu(self.first(x) + shift)  # dies
        return self.head(h)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, shift):
        h = nn.relu(nn.Dense(3)(x) + shift)  # dies
        return nn.Dense(3)(h)


def nnx_model():
    nnx = import_nnx()

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.first, self.head = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
            self.unread = nnx.BatchStat(jnp.ones(3))

        def __call__(self, x, shift):
            h = nnx.relu(self.first(x) + shift)  # dies
            return self.head(h)

    return Nnx(nnx.Rngs(0))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "kind", [*(pytest.param(x, marks=pytest.mark.sweep) for x in (Eqx, Linen)), nnx_model]
)
def test_models_of_each_library(kind):
    key = jax.random.key(0)
    if kind is Eqx:
        params = Eqx(eqx.nn.Linear(3, 3, key=key), eqx.nn.Linear(3, 3, key=key))
        apply, paths = lambda m, s: jax.vmap(m, (0, None))(X, s), ".first.weight .head.weight"
    elif kind is Linen:
        params, apply = Linen().init(key, X, 0.0), lambda p, s: Linen().apply(p, X, s)
        paths = "['params']['Dense_0']['kernel'] ['params']['Dense_1']['kernel']"
    else:
        params, apply = nnx_model(), lambda m, s: m(X, s)
        paths = "['first']['kernel'] ['head']['kernel']"

    def loss_fn(params, shift):
        return jnp.sum(apply(params, shift))

    assert gg.find_zero_origin(loss_fn, params, 9.0) == {}
    origins = gg.find_zero_origin(loss_fn, params, -9.0)
    assert (len(origins), set(paths.split()) <= set(origins)) == (3, True)
    assert {(x.file, x.line) for x in origins.values()} == {(__file__, marked_line(kind))}
    if kind is nnx_model:
        statistic = import_nnx().BatchStat
        assert list(gg.find_zero_origin(loss_fn, params, 9.0, wrt=statistic)) == ["['unread']"]


def test_a_mutable_array_gets_no_guess():
    def loss_fn(w):
        ref = jax.new_ref(w)
        return jnp.sum(jnp.round(ref[...]))

    assert gg.find_zero_origin(loss_fn, W)[""].hint.startswith("Cannot tell where")


def test_printing_groups_the_leaves_and_escapes_their_names(capsys):
    class Key:
        def __repr__(self):
            return "\x1b[2Jkey"

    def loss_fn(params):
        jax.debug.print("once")
        return sum(jnp.sum(jnp.round(x)) for x in jax.tree.leaves(params))  # dies

    origins = gg.find_zero_origin(loss_fn, [{Key(): W}, W])
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"
    text = str(origins)
    assert text.startswith(
        f"The gradient dies at tests/debug/test_zero_origin.py:{marked_line(loss_fn)}"
    )
    assert (text.count("hint"), "\x1b" in text) == (1, False)
    assert r"[0][\x1b[2Jkey], [1]" in text
    assert f"> {marked_line(loss_fn):>4} |" in str(origins["[1]"])


def test_bad_calls_name_the_function():
    with pytest.raises(TypeError, match=r"find_zero_origin\(loss_fn"):
        gg.find_zero_origin(W, jnp.sum)
    with pytest.raises(TypeError, match="has_aux=True"):
        gg.find_zero_origin(lambda w: (w.sum(), w), W)
    with pytest.raises(TypeError, match="find_zero_origin needs the values"):
        jax.jit(lambda w: gg.find_zero_origin(jnp.sum, w))(W)


@pytest.mark.sweep
def test_a_linear_solve_is_not_blamed_for_the_stop_gradient_inside_it():
    def loss_fn(w):
        solution = jnp.linalg.solve(w + jnp.eye(3), X[0])
        return jnp.sum(jnp.round(solution))  # dies

    origin = gg.find_zero_origin(loss_fn, W)[""]
    assert (origin.line, "Other paths" in origin.hint) == (marked_line(loss_fn), False)


@pytest.mark.usefixtures("standard_promotion")
def test_the_manual_shows_what_its_code_prints(capsys):
    exec(python_blocks("docs/causes.md"), {})
    page = " ".join((ROOT / "docs/causes.md").read_text(encoding="utf-8").split())
    lines = capsys.readouterr().out.splitlines()
    # The page shows a script's name and its lines, which code that is run from a page lacks.
    shown = [" ".join(x.split()) for x in lines if x.startswith(("example", "  leaves", "  hint"))]
    assert len(shown) == 6
    assert [line for line in shown if line not in page] == []
