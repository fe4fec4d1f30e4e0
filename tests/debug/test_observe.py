import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_gradguard as gg
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAN, INF = np.nan, np.inf
ROWS = np.array([[1, 2, 3], [NAN, 2, INF], [1, 2, 3], [1, -INF, 3]], np.float32)
BY_ROW = [(1, [1, -1]), (2, [0, 2])]


class Probe:
    def __init__(self, max_indices=2):
        self.max_indices, self._calls = max_indices, []

    def __call__(self, x):
        return gg.observe_nonfinite(x, callback=self._note, max_indices=self.max_indices)

    def _note(self, count, indices):
        self._calls.append((int(count), indices.tolist()))

    @property
    def calls(self):
        jax.effects_barrier()
        return sorted(self._calls)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("size", "indices"), [(0, []), (2, [3, 5]), (14, [3, 5, 10] + [-1] * 11)])
def test_reports_the_count_and_the_first_flat_indices(wrap, size, indices):
    probe = Probe(size)
    assert_same_bits(wrap(probe)(jnp.asarray(ROWS)), jnp.asarray(ROWS))
    assert probe.calls == [(3, indices)]


@pytest.mark.parametrize(("length", "size"), [(20_001, 5), (3000, 40)])
def test_agrees_with_numpy_on_long_arrays(length, size):
    rng, probe, expected = np.random.default_rng(0), Probe(size), []
    rows = np.ones((5, length), np.float32)
    rows[0, -1] = rows[1, :] = rows[2, 125:135] = NAN
    rows[3, rng.integers(length, size=4)] = rows[4, rng.integers(length, size=300)] = INF
    for row in rows:
        bad = np.flatnonzero(~np.isfinite(row)).tolist()
        expected.append((len(bad), (bad + [-1] * size)[:size]))
    jax.jit(jax.vmap(probe))(rows)
    assert probe.calls == sorted(expected)


def test_sets_little_memory_aside():
    values = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
    memory = jax.jit(Probe(8)).lower(values).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * values.size


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.complex64, jnp.float8_e4m3fn])
def test_takes_scalars_of_any_inexact_dtype(dtype):
    probe = Probe()
    assert jax.jit(probe)(jnp.asarray(NAN, dtype)).dtype == dtype
    assert probe.calls == [(1, [0, -1])]


@pytest.mark.parametrize(
    "values",
    [np.full(4, 3e38, np.float32), np.zeros((0, 2), np.float32), np.arange(3), np.ones(2, bool)],
)
def test_is_silent_on_finite_values(values):
    probe, values = Probe(), jnp.asarray(values)
    assert probe(values) is values
    assert_same_bits(jax.jit(probe)(values), values)
    assert probe.calls == []


@pytest.mark.parametrize(
    "over_rows",
    [
        lambda f: jax.vmap(f),
        lambda f: jax.vmap(jax.jit(f)),
        lambda f: lambda x: jax.vmap(f, 1)(x.T),
        lambda f: lambda x: jax.vmap(jax.vmap(f))(x.reshape(2, 2, 3)),
        lambda f: lambda x: lax.map(f, x),
        lambda f: lambda x: jax.vmap(lambda x: lax.map(f, x))(x.reshape(2, 2, 3)),
        lambda f: jax.vmap(jax.grad(lambda x: f(x).sum())),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.grad(lambda x: lax.map(f, x).sum()),
    ],
)
def test_reports_each_bad_member_once_and_no_clean_one(over_rows):
    probe = Probe()
    jax.jit(over_rows(probe))(ROWS)
    assert probe.calls == BY_ROW


def test_leaves_derivatives_alone():
    probe, x = Probe(), jnp.array([1.0, 2.0])
    hessian = jax.jit(jax.hessian(lambda x: jnp.sum(probe(x) ** 3)))(x)
    np.testing.assert_array_equal(hessian, np.diag([6.0, 12.0]))
    assert probe.calls == []


def test_a_clean_batch_never_calls_the_host(monkeypatch):
    calls, callback = [], jax.debug.callback
    monkeypatch.setattr(jax.debug, "callback", lambda _, *args: callback(calls.append, 0))
    step = jax.jit(jax.vmap(Probe()))
    for rows, expected in (np.ones_like(ROWS), 0), (np.full_like(ROWS, 3e38), 0), (ROWS, 1):
        jax.block_until_ready(step(rows))
        jax.effects_barrier()
        assert len(calls) == expected


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("callback", None, TypeError),
        ("max_indices", True, TypeError),
        ("max_indices", 2.0, TypeError),
        ("max_indices", -1, ValueError),
        ("values", ROWS, TypeError),
        ("values", [1.0], TypeError),
    ],
)
def test_a_wrong_argument_is_named(name, value, error):
    arguments = {"values": jnp.ones(2), "callback": print, "max_indices": np.int64(1)}
    with pytest.raises(error, match=f"`{name}`"):
        gg.observe_nonfinite(**arguments | {name: value})
