"""Losses in which the gradient of `w` dies, at the line that is marked `# dies`.

Each takes `w` and a batch `x` of positive numbers. Its decorator has the words that the hint needs.
"""

import jax
import jax.numpy as jnp
import optax
from jax import lax

CASES = {}


def case(words, quick=False):
    def register(function):
        CASES[function.__name__] = function, words, quick
        return function

    return register


@jax.custom_jvp
def blind(x):
    return 2 * x


blind.defjvp(lambda primals, tangents: (blind(*primals), jnp.zeros_like(tangents[0])))


@jax.custom_vjp
def deaf(x):
    return 2 * x


deaf.defvjp(lambda x: (deaf(x), None), lambda _, g: (0 * g,))


@jax.custom_vjp
def straight_round(x):
    return jnp.round(x)


straight_round.defvjp(lambda x: (straight_round(x), None), lambda _, g: (g,))


@jax.custom_jvp
def gated_round(x):
    return jnp.round(x)


gated_round.defjvp(lambda x, t: (gated_round(*x), jnp.where(abs(x[0]) < 0.01, t[0], 0.0)))


@case("stop_gradient ends it", quick=True)
def stopped(w, x):
    h = jnp.sin(x @ w)
    h = lax.stop_gradient(h)  # dies
    return jnp.sum(h**2)


@case("stop_gradient ends it")
def stopped_tree(w, x):
    frozen = lax.stop_gradient({"w": w})  # dies
    return jnp.sum(jax.nn.relu(x @ frozen["w"] - 100))


@case("round is flat")
def rounded(w, x):
    h = jnp.round(x @ w)  # dies
    return jnp.sum(h**2)


@case("floor is flat")
def floored(w, x):
    h = jnp.floor(x @ w)  # dies
    return jnp.sum(h**2)


@case("sign is flat")
def signed(w, x):
    h = jnp.sign(x @ w)  # dies
    return jnp.sum(h**2)


@case("argmax gives an index")
def hard_choice(w, x):
    chances = jax.nn.softmax(x @ w)
    chosen = jnp.argmax(chances, -1)  # dies
    return jnp.sum(jax.nn.one_hot(chosen, 3) * x)


@case("indices")
def ranked(w, x):
    _, best = lax.top_k(x @ w, 2)  # dies
    return jnp.sum(jnp.take_along_axis(x, best, -1))


@case("comparison")
def compared(w, x):
    fires = x @ w > 1  # dies
    return jnp.sum(jnp.where(fires, x, 0))


@case("cast to int32")
def cast(w, x):
    h = (x @ w).astype(jnp.int32)  # dies
    return jnp.sum(h.astype(jnp.float32))


@case("jax.random.categorical")
def sampled(w, x):
    logits = jax.nn.log_softmax(x @ w)
    action = jax.random.categorical(jax.random.key(0), logits)  # dies
    return jnp.mean((action - 1.0) ** 2)


@case("jax.random.bernoulli")
def tossed(w, x):
    heads = jax.random.bernoulli(jax.random.key(0), jax.nn.sigmoid(x @ w))  # dies
    return jnp.sum(heads * x)


@case("ReLU is dead")
def dead_relu(w, x):
    h = jax.nn.relu(x @ w - 100)  # dies
    return jnp.sum(jax.nn.relu(h))


@case("ReLU is dead")
def dead_maximum(w, x):
    h = jnp.maximum(x @ w - 100, 0)  # dies
    return jnp.sum(h)


@case("ReLU is dead", quick=True)
def dead_half_of_a_live_layer(w, x):
    h = jnp.concatenate([x @ w - 100, x], -1)
    h = jax.nn.relu(h)  # dies
    return jnp.sum(h)


@case("ReLU is dead")
def dead_after_straight_through(w, x):
    h = x @ w
    h = h + lax.stop_gradient(jnp.round(h) - h)
    h = straight_round(h)
    return jnp.sum(jax.nn.relu(-h - 1))  # dies


@case("ReLU is dead")
def fed_by_a_dead_layer(w, x):
    h = jax.nn.relu(x - 100)  # dies
    h = jax.nn.relu(2 * h)
    return jnp.sum(h @ w)


@case("ReLU is dead")
def fed_by_a_dead_layer_in_a_scan(w, x):
    def layer(h, shift):
        return jax.nn.relu(h + shift), None  # dies

    h, _ = lax.scan(layer, x, jnp.array([1.0, -100.0, 0.0]))
    return jnp.sum(h @ w)


@case("tanh is saturated")
def saturated_tanh(w, x):
    h = jnp.tanh(x @ w + 50)  # dies
    return jnp.sum(h)


@case("sigmoid is saturated")
def saturated_sigmoid(w, x):
    h = jax.nn.sigmoid(x @ w + 50)  # dies
    return jnp.sum(h)


@case("not exactly 0", quick=True)
def nearly_saturated_sigmoid(w, x):
    h = jax.nn.sigmoid(x @ w - 50)  # dies
    return jnp.sum(h)


@case("softmax is saturated", quick=True)
def saturated_softmax(w, x):
    chances = jax.nn.softmax(x @ w + jnp.array([0.0, 500.0, 0.0]))  # dies
    return jnp.sum(chances * x)


@case("softmax is saturated")
def saturated_softmax_by_hand(w, x):
    logits = x @ w + jnp.array([0.0, 500.0, 0.0])
    top = lax.stop_gradient(logits.max(-1, keepdims=True))
    chances = (e := jnp.exp(logits - top)) / e.sum(-1, keepdims=True)  # dies
    return jnp.sum(chances * x)


@case("softmax is saturated")
def saturated_cross_entropy(w, x):
    logits, labels = x @ w + jnp.array([0.0, 500.0, 0.0]), jnp.ones(len(x), int)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # dies


@case("single element")
def softmax_of_one(w, x):
    chances = jax.nn.softmax((x @ w)[..., None])  # dies
    return jnp.sum(chances[..., 0] * x)


@case("gelu is saturated")
def saturated_gelu(w, x):
    return jnp.sum(jax.nn.gelu(x @ w - 100))  # dies


@case("softplus is saturated")
def saturated_softplus(w, x):
    return jnp.sum(jax.nn.softplus(x @ w - 60))  # dies


@case("clip is saturated")
def clipped(w, x):
    h = jnp.clip(x @ w + 5, 0, 1)  # dies
    return jnp.sum(h)


@case("clip is saturated")
def clipped_from_below(w, x):
    h = jnp.clip(x @ w - 50, 0, 1)  # dies
    return jnp.sum(h)


@case("a comparison that is false everywhere", quick=True)
def masked(w, x):
    mask = x > 100
    losses = (x @ w) ** 2
    return jnp.sum(losses * mask)  # dies


@case("multiplied by zero")
def weighted_by_zero(w, x):
    return jnp.sum(x) + 0.0 * jnp.sum(w**2)  # dies


@case("not taken")
def where_not_taken(w, x):
    h = x @ w
    h = jnp.where(x > 100, h, x)  # dies
    return jnp.sum(h)


@case("not taken", quick=True)
def cond_not_taken(w, x):
    h = lax.cond(x.sum() > 100, lambda: x @ w, lambda: x)  # dies
    return jnp.sum(h)


@case("not taken")
def cond_under_vmap(w, x):
    def one(x):
        return lax.cond(x.sum() > 100, lambda: x @ w, lambda: x)  # dies

    return jnp.sum(jax.vmap(one)(x))


@case("leaves out")
def sliced_away(w, x):
    h = jnp.concatenate([x, x @ w], -1) ** 2
    return jnp.sum(h[:, :3])  # dies


@case("custom_jvp rule of blind")
def jvp_of_zeros(w, x):
    h = blind(x @ w)  # dies
    return jnp.sum(h)


@case("custom_vjp rule of deaf", quick=True)
def vjp_of_zeros(w, x):
    h = deaf(x @ w)  # dies
    return jnp.sum(h)


@case("custom_jvp rule of gated_round")
def rule_that_should_supply_a_slope(w, x):
    return jnp.sum(gated_round(x @ w + 1))  # dies


@case("tanh is saturated")
def inside_custom_jvp(w, x):
    def squash(h):
        return jnp.tanh(h + 50)  # dies

    custom = jax.custom_jvp(squash)
    custom.defjvp(lambda primals, tangents: jax.jvp(squash, primals, tangents))
    return jnp.sum(custom(x @ w))


@case("underflows to 0 in float16")
def underflow_in_a_product(w, x):
    h = (x @ w).astype(jnp.float16)
    h = h * jnp.float16(1e-4)  # dies
    h = jnp.sin(h) * jnp.float16(1e-4)
    return jnp.sum(jnp.sin(h).astype(jnp.float32)) * 1e-2


@case("underflows to 0 in float32")
def vanishing_through_time(w, x):
    def step(h, _):
        return 0.1 * h, None  # dies

    return jnp.sum(lax.scan(step, x @ w, length=60)[0])


@case("add up to exactly 0", quick=True)
def cancelled(w, x):
    h = x @ w
    return jnp.sum(h - h)  # dies


@case("derivative of x ** 2 is 0")
def at_a_minimum(w, x):
    return jnp.sum((w - 0.25) ** 2)  # dies


@case("round is flat", quick=True)
def in_scan_beside_a_metric(w, x):
    def step(h, row):
        h = jnp.tanh(h @ w + row)
        code = jnp.round(h)  # dies
        return h, (code, jnp.argmax(h))

    return jnp.sum(lax.scan(step, jnp.ones(3), x)[1][0])


@case("ReLU is dead", quick=True)
def at_one_layer_of_a_stack(w, x):
    def layer(h, shift):
        h = jnp.sin(h)
        return jax.nn.relu(h + shift), None  # dies

    return jnp.sum(lax.scan(layer, x @ w, jnp.array([2.0, -9.0, 2.0, 2.0]), reverse=True)[0])


@case("stop_gradient ends it")
def truncated_through_time(w, x):
    def step(h, row):
        following = jnp.tanh(lax.stop_gradient(h) + row)  # dies
        return following, 2 * h

    return jnp.sum(lax.scan(step, w[0], x)[1][-1])


@case("argsort")
def sorted_by(w, x):
    order = jnp.argsort(x @ w)  # dies
    return jnp.sum(jnp.take_along_axis(x, order, -1) * x)


@case("underflow in a cast to float16")
def input_underflows(w, x):
    tiny = (1e-9 * x).astype(jnp.float16)
    return jnp.sum(tiny @ w.astype(jnp.float16), dtype=jnp.float32)  # dies


@case("stop_gradient ends it")
def in_nested_loops(w, x):
    def inner(h, _):
        return h + lax.stop_gradient(h @ w), None  # dies

    return jnp.sum(lax.fori_loop(0, 2, lambda _, h: lax.scan(inner, h, length=2)[0], x))


@case("stop_gradient ends it")
def after_a_while_loop(w, x):
    h = lax.while_loop(lambda h: h.sum() < 100, lambda h: h + h @ w, x)
    return jnp.sum(lax.stop_gradient(h))  # dies


@case("floor is flat", quick=True)
def in_cond_jit_vmap_and_checkpoint(w, x):
    @jax.jit
    @jax.checkpoint
    def quantise(row):
        return jnp.floor(row @ w)  # dies

    return jnp.sum(lax.cond(x.sum() > 0, jax.vmap(quantise), lambda x: x @ w, x))


@case("custom_vjp rule of deaf")
def vjp_of_zeros_in_a_scan(w, x):
    def step(total, row):
        h = straight_round(row @ w)
        return total + deaf(h).sum(), None  # dies

    return lax.scan(step, 0.0, x)[0]


@case("softmax is saturated")
def saturated_softmax_in_a_scan(w, x):
    def step(total, row):
        chances = jax.nn.softmax(row @ w + jnp.array([0.0, 500.0, 0.0]))  # dies
        return total + chances @ row, None

    return lax.scan(step, 0.0, x)[0]


@case("Other paths from the leaf end at")
def two_paths(w, x):
    a = jnp.round(x @ w)
    b = lax.stop_gradient(x @ w)  # dies
    return jnp.sum(a + b)


@case("histogram is flat", quick=True)
def binned(w, x):
    counts, _ = jnp.histogram(x @ w, 4, (0.0, 2.0))  # dies
    return counts.var()


@case("heaviside is flat")
def spiking(w, x):
    return jnp.sum(jnp.heaviside(x @ w - 0.7, 0.5))  # dies


@case("replaces every value")
def cleaned_away(w, x):
    return jnp.sum(jnp.nan_to_num(x @ w + jnp.nan))  # dies
