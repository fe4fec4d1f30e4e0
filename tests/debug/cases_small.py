"""One small loss for each usual kind of fault."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.debug.cases import Cases

SMALL = case = Cases()


@case("backward")
def where_log():
    def fn(counts):
        logs = jnp.log(counts)  # origin
        kept = jnp.where(counts > 0, logs, 0.0)
        return kept.sum()

    return fn, (jnp.array([0.0, 4.0]),)


@case("backward")
def norm_at_zero():
    def fn(points):
        offsets = points[:, None] - points[None]
        lengths = jnp.linalg.norm(offsets, axis=-1)  # origin
        return lengths.sum()

    return fn, (jnp.array([[0.0, 0.0], [3.0, 4.0]]),)


@case("backward")
def arccos_after_clip():
    """acos makes -inf; the NaN is made one line away, in the slope of clip."""

    def fn(cosines):
        bounded = jnp.clip(cosines, -1.0, 1.0)
        angles = jnp.arccos(bounded)  # origin
        return angles.sum()

    return fn, (jnp.array([0.6, 1.5]),)


@case("forward")
def negative_base_power():
    def fn(x):
        centred = x - x.mean()
        shaped = centred**1.5  # origin
        return jnp.tanh(shaped).sum()

    return fn, (jnp.array([1.0, 3.0]),)


@case("forward")
def softmax_masked_row():
    """The -inf fill is deliberate. The loss is finite, the gradient is not."""

    def fn(scores, visible):
        scores = scores + jnp.where(visible, 0.0, -jnp.inf)
        weights = jax.nn.softmax(scores, axis=-1)  # origin
        return jnp.where(visible.any(-1), weights[:, 0], 0.0).sum()

    return fn, (jnp.zeros((2, 2)), jnp.array([[True, True], [False, False]]))


@case("backward")
def eigh_repeated():
    def fn(moments):
        _, axes = jnp.linalg.eigh(jnp.diag(moments))  # origin
        return axes[2, -1] ** 2

    return fn, (jnp.array([2.0, 2.0, 7.0]),)


@case("forward")
def cholesky_no_jitter():
    def fn(width, sites):
        gram = jnp.exp(-(((sites[:, None] - sites[None]) / width) ** 2))
        factor = jnp.linalg.cholesky(gram)  # origin
        return jnp.log(jnp.diag(factor)).sum()

    return fn, (jnp.array(1.0), jnp.array([0.0, 0.0, 1.0]))


@case("input")
def missing_label():
    """The NaN comes in through `labels`, which is the answer; the marked line first consumes it."""

    def fn(gain, labels):
        residual = gain - labels  # origin
        return jnp.nanmean(residual**2)

    return fn, (jnp.array(1.0), jnp.array([2.0, jnp.nan, 4.0]))


@case("backward", (2,))
def scan_sqrt_backward():
    """Only iteration 2 (from 0) is calm."""

    def fn(drag, winds):
        def step(total, wind):
            squared = jnp.sum((drag * wind) ** 2)
            speed = jnp.sqrt(squared)  # origin
            return total + speed, None

        return lax.scan(step, 0.0, winds)[0]

    return fn, (jnp.array(0.5), jnp.array([[1.0, 0.0], [0.0, 2.0], [0.0, 0.0], [2.0, 0.0]]))


@case("forward", (3,))
def scan_forward():
    """The stock goes negative at iteration 3."""

    def fn(stock, draws):
        def step(level, draw):
            level = level - draw
            utility = jnp.log(level)  # origin
            return level, utility

        return lax.scan(step, stock, draws)[1].sum()

    return fn, (jnp.array(3.5), jnp.ones(5))


@case("backward")
def custom_vjp_unguarded_rule():
    """The primal keeps 0 log 0 = 0, the hand-written rule does not."""

    @jax.custom_vjp
    def plogp(p):
        return p * jnp.log(jnp.where(p > 0, p, 1.0))

    def rule(p, ct):
        return (ct * jnp.sign(p) * (jnp.log(p) + 1.0),)  # origin

    plogp.defvjp(lambda p: (plogp(p), p), rule)

    def fn(p):
        return plogp(p).sum()  # origin

    return fn, (jnp.array([0.0, 1.0]),)


@case("backward")
def decoy_before_real_nan():
    """A harmless, discarded NaN comes first and hides the real one."""

    def fn(x, depth):
        prior = jnp.where(depth > 0, jnp.log(depth), 0.0)
        lengths = jnp.sqrt(jnp.stack([x[0] ** 2 + x[3] ** 2, x[1] ** 2 + x[2] ** 2]))  # origin
        return (lengths + prior).sum()

    return fn, (jnp.array([0.0, 3.0, 4.0, 0.0]), jnp.array([-1.0, 2.0]))


@case("forward", (2,))
def vmap_while_forward():
    """Lane 1 goes negative at iteration 2; lane 0 only after it has finished."""

    def fn(gain, starts, trips):
        def one(start, n):
            def body(s):
                i, level, acc = s
                gained = jnp.sqrt(level)  # origin
                return i + 1, level - 1.0, acc + gained

            return lax.while_loop(lambda s: s[0] < n, body, (0, start, 0.0))[2]

        return gain * jax.vmap(one)(starts, trips).sum()

    return fn, (jnp.array(1.0), jnp.array([0.5, 1.5]), jnp.array([1, 3]))


@case(None)
def clean_vmap_cond():
    def fn(x):
        return jax.vmap(lambda v: lax.cond(v > 0, jnp.sqrt, jnp.zeros_like, v))(x).sum()

    return fn, (jnp.array([-1.0, 4.0]),)


@case(None)
def clean_dead_code():
    def fn(x):
        _ = jnp.log(x)
        return jnp.sum(x * x)

    return fn, (jnp.array([1.0, -2.0]),)


@case(None)
def clean_discarded_branch():
    def fn(x):
        return jnp.where(x > 0, jnp.log(x), 0.0).sum()

    return fn, (jnp.array([-1.0, 2.0]),)
