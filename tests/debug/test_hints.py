"""Each fault gets its hint, and doing what the hint says gives a finite loss and gradient."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import stats

import optax_gradguard as gg
from optax_gradguard.debug._origins import hints
from tests.support import ROOT, all_finite

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

NAN, INF = np.nan, np.inf
F16, F32 = jnp.float16, jnp.float32
LOWEST = np.finfo(np.float32).min
CAPTURED = np.array([1.0, NAN], np.float32)


def amplify(x, factor):
    return lax.scan(lambda x, _: (x * factor, None), x, length=20)[0]


def eigenvector(matrix):
    return jnp.linalg.eigh(matrix)[1][0] ** 2


def root_with_rule(epsilon):
    root = jax.custom_jvp(lambda x: jnp.sqrt(x))
    root.defjvps(lambda t, _, x: t * 0.5 / jnp.sqrt(x + epsilon))
    return root


def on_host(function):
    def call(x):
        return x * jax.pure_callback(function, x, lax.stop_gradient(x))

    return call


# The hint, the input, the fault, and then each cure by the words that the hint has for it.
KINDS = [
    ("NORM_AT_ZERO", [0, 0], lambda x: x / jnp.maximum(jnp.linalg.norm(x), 1.0), {
        "optax.safe_norm(x, min_norm=1e-6)": lambda x: x / optax.safe_norm(x, min_norm=1e-6),
    }),
    ("NO_SPREAD", [2, 2], jnp.std, {
        "jnp.sqrt(jnp.var(x) + 1e-6)": lambda x: jnp.sqrt(jnp.var(x) + 1e-6),
    }),
    ("ROOT_AT_ZERO", [0, 1], jnp.sqrt, {"jnp.sqrt(x + 1e-12)": lambda x: jnp.sqrt(x + 1e-12)}),
    ("NEGATIVE_ROOT", [-1, 1], lambda x: x**1.5, {
        "jnp.maximum(x, 1e-12)": lambda x: jnp.maximum(x, 1e-12) ** 1.5,
        "jnp.sign(x) * jnp.abs(x) ** p": lambda x: jnp.sign(x) * jnp.abs(x) ** 1.5,
    }),
    ("POWER_BASE", [-1, 2], lambda x: x ** x[1], {
        "jnp.maximum(x, 1e-12)": lambda x: jnp.maximum(x, 1e-12) ** x[1],
    }),
    ("LOG", [0, -200], lambda x: jnp.log(jax.nn.softmax(x)), {
        "jax.nn.log_softmax": jax.nn.log_softmax,
        "jnp.maximum(x, 1e-12)": lambda x: jnp.log(jnp.maximum(jax.nn.softmax(x), 1e-12)),
    }),
    ("LOG", [0, -200], lambda x: jnp.log(jax.nn.sigmoid(x)), {
        "jax.nn.log_sigmoid": jax.nn.log_sigmoid,
    }),
    ("DIVISION", [0, 0], lambda x: x / jnp.sum(x > 0), {
        "jnp.maximum(count, 1)": lambda x: x / jnp.maximum(jnp.sum(x > 0), 1),
    }),
    ("EMPTY_MEAN", [0, 0], lambda x: jnp.mean(x, where=x > 0), {
        "jnp.maximum(count, 1)": lambda x: jnp.sum(x, where=x > 0) / jnp.maximum((x > 0).sum(), 1),
    }),
    ("NO_ODE_STEP", [0, 0], lambda x: odeint(lambda y, t: -y, 1.0, x), {
        "strictly increasing": lambda x: odeint(lambda y, t: -y, 1.0, x + jnp.arange(2.0)),
    }),
    ("TOO_FEW", [1], lambda x: jnp.var(x, ddof=1), {"ddof=0": jnp.var}),
    ("EMPTY_SEGMENT", [1, 2], lambda x: jax.ops.segment_max(x, np.int32([0, 0]), 2), {
        "jnp.where(counts > 0, result, 0.0)": lambda x: jnp.where(
            np.array([2, 0]) > 0, jax.ops.segment_max(x, np.int32([0, 0]), 2), 0.0
        ),
    }),
    ("NO_SUPPORT", [-1, 1], stats.expon.logpdf, {
        "Clip the value": lambda x: stats.expon.logpdf(jnp.maximum(x, 0)),
    }),
    ("EXTREME_QUANTILE", [0, 0.5], stats.norm.ppf, {
        "jnp.clip(p, 1e-6, 1 - 1e-6)": lambda p: stats.norm.ppf(jnp.clip(p, 1e-6, 1 - 1e-6)),
    }),
    ("EDGE_OF_DOMAIN", [1, 0], jnp.arccos, {
        "jnp.clip(x, -1 + 1e-6, 1 - 1e-6)": lambda x: jnp.arccos(jnp.clip(x, -1 + 1e-6, 1 - 1e-6)),
    }),
    ("ARCCOSH", [1, 2], jnp.arccosh, {
        "jnp.maximum(x, 1 + 1e-6)": lambda x: jnp.arccosh(jnp.maximum(x, 1 + 1e-6)),
    }),
    ("ANGLE_AT_ORIGIN", [0, 1], lambda x: jnp.arctan2(x, x), {
        "(x == 0) & (y == 0), 1.0, x)": lambda x: jnp.arctan2(x, jnp.where(x == 0, 1.0, x)),
    }),
    ("HALF_OVERFLOW", [50, 1], lambda x: x.astype(F16) ** 3, {
        "float32": lambda x: x.astype(F16).astype(F32) ** 3,
        "bfloat16": lambda x: x.astype(jnp.bfloat16) ** 3,
    }),
    ("HALF_GRADIENT_OVERFLOW", [0, 1], lambda x: jnp.sin(x.astype(F16)).astype(F32) * 2.0**17, {
        "Lower the loss scale": lambda x: jnp.sin(x.astype(F16)).astype(F32) * 2.0**15,
    }),
    ("HALF_EPSILON", [0, 1], lambda x: jnp.sqrt(x.astype(F16) + 1e-12), {
        "float32": lambda x: jnp.sqrt(x + 1e-12),
    }),
    ("NARROW_CAST", [1000, 1], lambda x: x.astype(jnp.float8_e4m3fn), {
        "clip": lambda x: jnp.clip(x, -448, 448).astype(jnp.float8_e4m3fn),
    }),
    ("EXP_OVERFLOW", [100, 1], lambda x: jnp.log(1 + jnp.exp(x)), {
        "jax.nn.softplus": jax.nn.softplus,
        "clip the exponent": lambda x: jnp.log(1 + jnp.exp(jnp.minimum(x, 80))),
    }),
    ("OVERFLOW", [1, 1], lambda x: amplify(x, 1e3), {"smaller step": lambda x: amplify(x, 2.0)}),
    ("EXPLODING_GRADIENT", [0, 0], lambda x: amplify(x, 1e3), {
        "smaller weights": lambda x: amplify(x, 2.0),
        "jax.lax.stop_gradient": lambda x: x + lax.stop_gradient(amplify(x, 1e3)),
    }),
    ("MASKED_SOFTMAX", [0, 0], lambda x: jax.nn.softmax(x + jnp.where(x > 0, 0, -INF)), {
        "jnp.finfo(dtype).min / 2": lambda x: jax.nn.softmax(x + jnp.where(x > 0, 0, LOWEST / 2)),
    }),
    ("CONSTANT_INF", [0, 1], lambda x: x * jnp.where(x > 0, x, -INF), {
        "large finite number": lambda x: x * jnp.where(x > 0, x, -1e9),
    }),
    ("REPEATED_EIGENVALUES", np.eye(2), eigenvector, {
        "jnp.linalg.eigvalsh": jnp.linalg.eigvalsh,
        "uneven diagonal": lambda x: eigenvector(x + np.diag([1e-4, 2e-4])),
    }),
    ("CHOLESKY", np.ones((2, 2)), jnp.linalg.cholesky, {
        "matrix + 1e-4 * jnp.eye(n)": lambda x: jnp.linalg.cholesky(x + 1e-4 * jnp.eye(2)),
    }),
    ("SINGULAR", np.ones((2, 2)), jnp.linalg.inv, {
        "matrix + 1e-4 * jnp.eye(n)": lambda x: jnp.linalg.inv(x + 1e-4 * jnp.eye(2)),
        "jnp.linalg.pinv": jnp.linalg.pinv,
    }),
    ("SINGULAR", np.ones((2, 2)), lambda x: jnp.linalg.slogdet(x)[1], {
        "ridge": lambda x: jnp.linalg.slogdet(x + 1e-4 * jnp.eye(2))[1],
    }),
    ("OUT_OF_BOUNDS", [1, 5], lambda x: jnp.take(x, x.astype(int)), {
        "jnp.where(valid, ids, 0)": lambda x: jnp.take(x, jnp.where(x < 2, x.astype(int), 0)),
    }),
    ("CUSTOM_RULE", [0, 1], root_with_rule(0.0), {"guards": root_with_rule(1e-12)}),
    ("UNSAFE_BRANCH", [0, 1], lambda x: jnp.where(x > 0, jnp.log(x), 0.0), {
        "double where": lambda x: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1.0)), 0.0),
    }),
    ("OUTSIDE_DOMAIN", [0, 1], lax.lgamma, {
        "double where": lambda x: jnp.where(x > 0, lax.lgamma(jnp.where(x > 0, x, 1.0)), 0.0),
    }),
    ("FOREIGN_CODE", [0, 1], on_host(lambda x: np.full_like(x, NAN)), {
        "callback": on_host(np.ones_like),
    }),
    ("BAD_CAPTURED_ARRAY", [0, 1], lambda x: x * CAPTURED, {
        "jnp.nan_to_num": lambda x: x * jnp.nan_to_num(CAPTURED, posinf=0.0, neginf=0.0),
    }),
    ("WRITTEN_NAN", [0, 1], lambda x: jnp.where(x > 0, x, NAN), {
        "finite number": lambda x: jnp.where(x > 0, x, 0.0),
    }),
    ("WRITTEN_INF", [0, 1], lambda x: jnp.where(x > 0, x, -INF), {
        "finite number": lambda x: jnp.where(x > 0, x, -1e9),
    }),
]  # fmt: skip


def as_loss(function):
    return lambda x: function(x).astype(x.dtype).sum()


def is_cured(loss_fn, *args):
    return all_finite(jax.jit(jax.value_and_grad(loss_fn))(*args))


@pytest.mark.parametrize(("name", "x", "fault", "cures"), KINDS, ids=[kind[0] for kind in KINDS])
def test_each_cure_works(name, x, fault, cures):
    x = np.asarray(x, np.float32)
    hint = gg.find_nan_origin(as_loss(fault), x).hint
    assert getattr(hints, name) in hint
    for words, cure in cures.items():
        assert words in hint
        assert is_cured(as_loss(cure), x), words


def test_cleaning_bad_data_works():
    data = np.array([1.0, NAN, INF], np.float32)
    assert gg.find_nan_origin(lambda w, x: jnp.sum(w * x), 2.0, data).hint == hints.BAD_INPUT
    clean = jnp.nan_to_num(data, posinf=0.0, neginf=0.0)
    assert is_cured(lambda w, x: jnp.sum(w * x), 2.0, clean)


def test_the_guard_keeps_parameters_from_turning_bad():
    def after_a_step(tx):
        params = jnp.zeros(2)
        updates, _ = jax.jit(tx.update)(jax.grad(jnp.linalg.norm)(params), tx.init(params))
        return gg.find_nan_origin(jnp.linalg.norm, params + updates)

    assert after_a_step(optax.sgd(0.1)).hint == hints.BAD_STATE
    assert after_a_step(gg.guard_anomalous_norms(optax.sgd(0.1))).hint == hints.NORM_AT_ZERO


@pytest.mark.parametrize(
    ("x", "fault"),
    [
        ([100.0], jnp.exp),
        ([1e30], jnp.square),
        ([[1.0, 1.0], [1.0, 1.0 + 1e-9]], jnp.linalg.cholesky),
    ],
)
def test_float64_works_where_a_hint_names_it(x, fault, x64):
    assert "float64" in gg.find_nan_origin(as_loss(fault), np.array(x, np.float32)).hint
    assert gg.find_nan_origin(as_loss(fault), np.array(x, np.float64)) is None


def test_every_hint_is_tried():
    tests = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/*/test_*.py"))
    tried = {kind[0] for kind in KINDS} | set(re.findall(r"hints\.([A-Z_]+)", tests))
    written = {n for n, text in vars(hints).items() if isinstance(text, str) and n[0] != "_"}
    assert written - tried == {"BAD_DATA", "NOT_REPRODUCED", "ONLY_WITHOUT_JIT"}
