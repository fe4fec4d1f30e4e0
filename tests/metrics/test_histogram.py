import json

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_gradguard._jax import reductions
from optax_gradguard.metrics import MetricsHistogram, compute_weight_stats
from tests.support import import_nnx

pytestmark = pytest.mark.usefixtures("quick_compiles")

LARGEST = float(np.finfo(np.float32).max)
NORMAL = np.random.default_rng(0).standard_normal(70_001).astype(np.float32)


@pytest.fixture(scope="module", params=["cpu_code", "accelerator_code"])
def either_code(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "on_one_cpu", lambda: request.param == "cpu_code")
        patch.setattr(jax, "default_backend", lambda: "cpu" if "cpu" in request.param else "gpu")
        jax.clear_caches()
        yield
    jax.clear_caches()


def assert_describes(histogram, values):
    values = np.asarray(values).astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    counts, edges = histogram.numpy_histogram()
    assert np.isfinite(edges).all() and (np.diff(edges) > 0).all()
    assert histogram.bin_counts.dtype == jnp.int32
    np.testing.assert_array_equal(counts, np.histogram(finite, edges)[0])
    assert counts.sum() == histogram.size == finite.size
    assert histogram.nonfinite == values.size - finite.size
    if finite.size:
        assert (float(histogram.min), float(histogram.max)) == (finite.min(), finite.max())
        slack = 2e-6 * np.abs(finite).mean() + 2e-38
        assert float(histogram.mean) == pytest.approx(finite.mean(), abs=slack)
        assert float(histogram.std) == pytest.approx(finite.std(), rel=1e-4, abs=2e-38)


CASES = {
    "normal": NORMAL,
    "large mean": 1e4 + 0.01 * NORMAL,
    "finer than the floats": 1e6 + 0.1 * NORMAL,
    "outlier": np.append(NORMAL[1:], np.float32(1e6)),
    "tiny": 1e-30 * NORMAL,
    "huge": 1e37 * np.abs(NORMAL),
    "whole range": np.where(NORMAL > 0, LARGEST, -LARGEST).astype(np.float32),
    "on the edges": (np.arange(70_001) % 65 * 0.1).astype(np.float32),
    "zeros": 0 * NORMAL,
    "large constant": np.full_like(NORMAL, -1e20),
    "largest constant": np.full_like(NORMAL, LARGEST),
    "some bad": np.select(
        [NORMAL > 2, NORMAL < -2, abs(NORMAL) < 0.1], [np.inf, -np.inf, np.nan], NORMAL
    ).astype(np.float32),
    "all bad": NORMAL * np.nan,
    "bfloat16": jnp.asarray(NORMAL[:60_000], jnp.bfloat16).reshape(30, 20, 100),
    "float16": np.full(5000, 6e4, np.float16),
    "integers": np.arange(-5, 300),
    "wide integers": np.arange(-5, 300) * 2**40,
    "scalar": 3.5,
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.mark.usefixtures("either_code")
class TestAgainstNumpy:
    @pytest.fixture
    def quick_compiles(self):
        """Rounding is tested on the machine code that users get."""

    @pytest.mark.parametrize("case", CASES)
    def test_hard_cases(self, case):
        assert_describes(MetricsHistogram.from_array(CASES[case]), CASES[case])

    @hypothesis.given(
        st.lists(st.floats(width=32, allow_subnormal=False), min_size=5, max_size=5),
        st.sampled_from([1, 7]),
    )
    def test_any_floats(self, values, bins):
        assert_describes(MetricsHistogram.from_array(values, bins), values)

    def test_under_jit_and_vmap(self):
        rows = NORMAL[:300].reshape(3, 100) * np.float32([[1], [1e3], [0]])
        batch = jax.jit(jax.vmap(MetricsHistogram.from_array))(rows)
        np.testing.assert_allclose(batch.std, rows.std(1), rtol=1e-5)
        for i, row in enumerate(rows):
            assert_describes(jax.tree.map(lambda x, i=i: x[i], batch), row)


@pytest.mark.parametrize("case", ["normal", "zeros", "empty"])
def test_edges_and_sums_are_those_of_numpy(case):
    values, histogram = CASES[case].astype(np.float64), MetricsHistogram.from_array(CASES[case])
    np.testing.assert_allclose(histogram.bin_edges, np.histogram(values, 64)[1], atol=2e-6)
    assert float(histogram.sum) == pytest.approx(values.sum(), abs=1e-2)
    assert float(histogram.sum_squares) == pytest.approx((values**2).sum(), rel=1e-5)
    assert float(histogram.variance) == pytest.approx(values.var() if values.size else 0, rel=1e-5)


def test_counts_stay_exact_where_float32_would_round():
    size = 2**24 + 1
    assert MetricsHistogram.from_array(jnp.ones(size, jnp.bfloat16), 1).bin_counts[0] == size


def test_complex_numbers_count_as_magnitudes():
    assert_describes(MetricsHistogram.from_array(jnp.array([3 + 4j, -1j]), 4), [5, 1])


@pytest.mark.usefixtures("x64")
def test_float64_keeps_its_digits():
    values = 1e200 + 1e190 * NORMAL[:500].astype(np.float64)
    histogram = MetricsHistogram.from_array(values)
    assert float(histogram.std) == pytest.approx(1e190 * NORMAL[:500].std(dtype=float), rel=1e-5)
    counts, edges = histogram.numpy_histogram()
    np.testing.assert_array_equal(counts, np.histogram(values, edges)[0])


@pytest.mark.parametrize("case", ["large mean", "huge", "some bad", "empty"])
def test_strict_json_round_trip(case):
    histogram = MetricsHistogram.from_array(CASES[case])
    text = histogram.to_json()
    json.loads(text, parse_constant=pytest.fail)
    for copy in (MetricsHistogram.from_json(text), MetricsHistogram.from_dict(histogram.to_dict())):
        assert copy.to_dict() == histogram.to_dict()
        assert copy.std == histogram.std


def test_moments_follow_the_sums_when_those_are_given():
    histogram = MetricsHistogram(jnp.array([2]), jnp.array([1.0, 3.0]), 2, 1.0, 3.0, 4.0, 10.0)
    assert (histogram.mean, histogram.variance, histogram.std) == (2, 1, 1)
    assert MetricsHistogram.from_json(histogram.to_json()).std == 1
    measured = MetricsHistogram.from_array([1.0, 3.0])
    changed = measured.replace(sum=0.0, sum_squares=8.0)
    assert (changed.mean, changed.std, measured.mean) == (0, 2, 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"sum": None}, "lacks.*sum"),
        ({"colour": 1}, "unknown.*colour"),
        ({"bin_edges": [0.0, 1.0]}, "`bin_edges` must have shape"),
        ({"bin_counts": 3}, "`bin_counts` must have shape"),
        ({"size": 1.5}, "`size` must hold whole numbers"),
        ({"min": "low"}, "`min` must hold numbers"),
    ],
)
def test_a_damaged_dict_is_refused(damage, message):
    with pytest.raises(ValueError, match=message):
        MetricsHistogram.from_dict(MetricsHistogram.from_array([1.0, 3.0]).to_dict() | damage)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`bins`"):
        MetricsHistogram.from_array(NORMAL, 0)
    with pytest.raises(TypeError, match=r"`arr`.*compute_weight_stats"):
        MetricsHistogram.from_array({"w": NORMAL})
    with pytest.raises(ValueError, match="counts up to"):
        jax.eval_shape(MetricsHistogram.from_array, jax.ShapeDtypeStruct((2**16, 2**15), "float32"))
    with pytest.raises(ValueError, match="`repattern`"):
        compute_weight_stats({}, "*kernel")


def test_weight_stats_match_from_the_start_of_the_dotted_path():
    params = {"a": [{"w": NORMAL[:9], "n": jnp.arange(9)}], "ba": {"w": NORMAL[9:18]}}
    stats = jax.jit(compute_weight_stats, static_argnums=1)(params, r"a\.")
    assert list(stats) == ["a/0/w/histogram"]
    assert_describes(stats["a/0/w/histogram"], NORMAL[:9])
    assert compute_weight_stats(params, "w") == {}


def test_weight_stats_keep_leaves_of_one_shape_apart():
    params = [NORMAL[:9], NORMAL[9:11], 100 * NORMAL[11:20], np.nan * NORMAL[:9]]
    for histogram, leaf in zip(compute_weight_stats(params).values(), params, strict=True):
        assert_describes(histogram, leaf)


def test_weight_stats_of_parameters_that_a_jitted_function_closes_over():
    params = {"w": jnp.asarray(NORMAL[:9])}
    assert_describes(jax.jit(lambda: compute_weight_stats(params))()["w/histogram"], NORMAL[:9])


def test_weight_stats_name_the_leaves_of_any_library():
    nnx = import_nnx()
    mlp = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0))
    assert list(compute_weight_stats(mlp, r".*1\.bias")) == ["layers/1/bias/histogram"]
    linear = nnx.state(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
    assert list(compute_weight_stats(linear, "bias$")) == ["bias/histogram"]
    assert list(compute_weight_stats({("a", 0): jnp.ones(3)}, r"a\.0")) == ["a/0/histogram"]


def test_weight_stats_never_overwrite_one_leaf_with_another():
    with pytest.raises(ValueError, match="share the key 'a/b/histogram'"):
        compute_weight_stats({"a": {"b": jnp.ones(3)}, "a/b": jnp.ones(3)}, ".*")
