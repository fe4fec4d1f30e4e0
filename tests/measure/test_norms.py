import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_gradguard as gg
from optax_gradguard._jax import reductions
from optax_gradguard._measure import norms
from tests.support import first_update

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128]
# The repeated shape takes the path on which small leaves are stacked.
SHAPES = [(), (0,), (3, 0), (5,), (5,), (3, 700)]


def reference(x, ord):
    x = np.abs(np.asarray(x).astype(np.complex128)).ravel()
    if not x.size or not x.max():
        return 0.0
    if ord == 0:
        return np.count_nonzero(x)
    with np.errstate(divide="ignore"):
        return x.max() * np.linalg.norm(x / x.max(), 2 if ord == "fro" else ord)


@pytest.fixture(params=["one_cpu", "one_accelerator", "many_devices"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(reductions, "on_one_cpu", lambda: request.param == "one_cpu")
    monkeypatch.setattr(reductions, "on_one_device", lambda: request.param != "many_devices")
    norms._row_norms.clear_cache()
    yield
    norms._row_norms.clear_cache()


@pytest.mark.usefixtures("x64", "quick_compiles")
@pytest.mark.parametrize(
    "ord",
    [
        2,
        "fro",
        1,
        np.inf,
        40,
        0,
        -2,
        *(pytest.param(x, marks=pytest.mark.sweep) for x in (1.5, 0.5, -np.inf)),
    ],
)
def test_norms_agree_with_numpy(ord):
    @settings(max_examples=25)
    @given(seed=st.integers(0, 2**32), size=st.floats(0, 1))
    def check(seed, size):
        rng = np.random.default_rng(seed)
        tree = []
        for dtype in DTYPES:
            low, high = {16: (-3, 4), 32: (-14, 30), 64: (-140, 290)}[
                32 if dtype == jnp.bfloat16 else jnp.finfo(dtype).bits
            ]
            for shape in SHAPES:
                x = rng.normal(size=shape) + 1j * rng.normal(size=shape)
                x = x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real
                tree.append(np.asarray(x * 10 ** (low + size * (high - low))).astype(dtype))
        measured = list(gg.grad_norms(tree, ord).values())
        for x, norm in zip(tree, measured, strict=True):
            tolerance = 1e-11 if jnp.finfo(x.dtype).bits == 64 else 3e-5
            np.testing.assert_allclose(norm, reference(x, ord), tolerance, err_msg=str(x.dtype))

    check()


@pytest.mark.parametrize(
    ("leaf", "norm"),
    [(np.float16([300, 400]), 500), (np.complex64([3 + 4j]), 5), (np.float32(-2), 2), (2.0, 2)],
)
def test_norms_are_real_float32(leaf, norm):
    _, state = first_update(gg.track_grad_norms(), [leaf])
    assert state.leaf_norms.dtype == jnp.float32
    assert gg.read_norms(state) == {"[0]": norm}
    assert not gg.read_flagged(state)


@pytest.mark.usefixtures("x64")
def test_the_state_is_float64_only_for_float64_leaves():
    for dtype in (jnp.float32, jnp.float64):
        tx = gg.guard_anomalous_norms(history=2)
        _, state = first_update(tx, [jnp.ones(2, dtype), jnp.ones(2, jnp.bfloat16)])
        assert state.leaf_norms.dtype == state.global_norm.dtype == dtype


@pytest.mark.usefixtures("either_path")
def test_huge_finite_gradients_are_not_taken_for_nonfinite():
    grads = [np.float32([3e20, 4e20]), np.float32(2e38), np.full(70_001, 1e30, np.float32)]
    grads += [np.float32([3e-10, 4e-10]), np.float32([1e30, np.inf]), np.float32([1e30, np.nan])]
    report = gg.read_report(first_update(gg.track_grad_norms(), grads)[1])
    expected = [5e20, 2e38, 1e30 * 70_001**0.5, 5e-10, np.inf, np.nan]
    np.testing.assert_allclose(list(report.norms.values()), expected, rtol=1e-5)
    assert list(report.nonfinite) == ["[4]", "[5]"]


@pytest.mark.parametrize("ord", [1, 2, 3, np.inf])
def test_every_order_sees_nan_and_inf_and_joins_the_leaves(ord):
    tx = gg.track_grad_norms(ord=ord)
    grads = [np.float32([3e30, -1e30]), np.float32([2e30]), np.ones(5000, np.float32)]
    _, state = first_update(tx, grads)
    np.testing.assert_allclose(state.global_norm, reference(np.concatenate(grads), ord), 1e-5)
    grads[0][1], grads[2][1234] = -np.inf, np.nan
    _, state = first_update(tx, grads)
    np.testing.assert_allclose(state.leaf_norms, [np.inf, 2e30, np.nan], 1e-5)
    assert np.isnan(state.global_norm)


def test_a_long_sum_keeps_its_precision():
    norm = gg.grad_norms(jnp.full(4_000_000, 0.1))[""]
    np.testing.assert_allclose(norm, 200, rtol=1e-4)


def test_leaves_without_a_norm_pass_through():
    float0 = np.zeros(2, jax.dtypes.float0)
    grads = {"none": None, "int": jnp.arange(2), "float0": float0, "empty": jnp.zeros((0, 2))}
    tx = gg.guard_anomalous_norms(max_norm=0.1)
    updates, state = tx.update(grads, tx.init(grads))
    assert updates["int"] is grads["int"]
    assert updates["float0"] is float0
    assert gg.read_norms(state) == {"['empty']": 0}
    assert not gg.read_flagged(state)


def test_many_leaves_of_two_shapes_keep_their_order():
    leaves = [np.full((1, 4)[i % 2], i, np.float32) for i in range(140)]
    assert [*gg.grad_norms(leaves).values()] == [i * (1, 2)[i % 2] for i in range(140)]
