"""Faults in real layers: attention, normalisation, recurrent cells and ODE solvers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental.ode import odeint

from tests.debug.cases import Cases
from tests.support import import_nnx

LAYERS = case = Cases()


def key(seed=0):
    return jax.random.key(seed)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def random_params(model, *inputs):
    """Quicker than the model's own initialisers, each of which is compiled."""
    return jax.tree.map(lambda x: normal(*x.shape), jax.eval_shape(model.init, key(), *inputs))


def attention_inputs(lengths):
    return normal(3, 4, 4), normal(2, 5, 4, seed=1), jnp.arange(5) < jnp.array(lengths)[:, None]


@case("forward")
def attention_over_an_empty_sequence():
    def fn(weights, x, valid):
        q, k, v = jnp.einsum("btd,nde->nbte", x, weights)
        scores = jnp.einsum("bqd,bkd->bqk", q, k) / 2
        scores = jnp.where(valid[:, None], scores, -jnp.inf)
        attention = jax.nn.softmax(scores)  # origin
        return jnp.mean((attention @ v) ** 2)

    return fn, attention_inputs([3, 0])


@case("forward")
def attention_with_the_mask_as_an_argument():
    def fn(weights, x, bias):
        q, k, v = jnp.einsum("btd,nde->nbte", x, weights)
        scores = q @ k.mT + bias[:, None]
        attention = jax.nn.softmax(scores)  # origin
        return jnp.mean((attention @ v) ** 2)

    weights, x, valid = attention_inputs([0, 3])
    return fn, (weights, x, jnp.where(valid, 0.0, -jnp.inf))


@case("forward")
def attention_scores_overflow_beside_a_mask():
    def fn(weights, x, valid):
        q, k, v = jnp.einsum("btd,nde->nbte", x, weights).astype(jnp.float16)
        scores = q @ k.mT  # origin
        scores = jnp.where(valid[:, None], scores, -jnp.inf)
        return jnp.mean((jax.nn.softmax(scores) @ v).astype(jnp.float32))

    weights, x, valid = attention_inputs([3, 4])
    return fn, (weights, x.at[1].mul(500.0), valid)


@case(None)
def clean_masked_attention():
    def fn(weights, x, valid):
        q, k, v = jnp.einsum("btd,nde->nbte", x, weights)
        scores = jnp.where(valid[:, None], q @ k.mT, -jnp.inf)
        return jnp.mean((jax.nn.softmax(scores) @ v) ** 2)

    return fn, attention_inputs([3, 1])


@case("forward")
def linen_layer_norm_without_epsilon():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(4)(x)
            x = nn.LayerNorm(epsilon=0.0)(x)  # origin
            return nn.Dense(1)(x)

    x = normal(3, 4).at[1].set(0.0)
    return lambda params, x: Model().apply(params, x).sum(), (Model().init(key(), x), x)


@case("backward")
def layer_norm_with_epsilon_outside_the_root():
    def fn(gain, x):
        x = x * gain
        centred = x - x.mean(-1, keepdims=True)
        spread = x.std(-1, keepdims=True)  # origin
        return jnp.sum(jnp.tanh(centred / (spread + 1e-5)))

    return fn, (jnp.ones(4), normal(3, 4).at[2].set(0.0))


@case("backward", (1,))
def checkpointed_stack_of_blocks():
    """The second block's weights start at zero."""

    def fn(weights, x):
        @jax.checkpoint
        def block(x, w):
            branch = jax.nn.gelu(x @ w)
            size = jnp.sqrt(jnp.mean(branch**2, -1, keepdims=True))  # origin
            return x + branch / (size + 1e-6), None

        return lax.scan(block, x, weights)[0].mean()

    return fn, (normal(3, 4, 4).at[1].set(0.0), normal(2, 4))


@case("input", (6,))
def equinox_lstm_on_a_gap_in_the_data():
    def fn(cell, series):
        def step(state, x):
            return cell(x, state), None  # origin

        def last_state(xs):
            return lax.scan(step, (jnp.zeros(4), jnp.zeros(4)), xs)[0][0]

        return jax.vmap(last_state)(series).sum()

    return fn, (eqx.nn.LSTMCell(3, 4, key=key()), normal(2, 9, 3).at[1, 6, 2].set(jnp.nan))


@case("forward", (5,))
def lstm_with_exponential_gates():
    def fn(weights, xs):
        def step(state, x):
            hidden, cell, total = state
            i, f, z, o = jnp.split(jnp.concatenate([x, hidden]) @ weights, 4)
            admit = jnp.exp(i)  # origin
            cell = jax.nn.sigmoid(f) * cell + admit * jnp.tanh(z)
            total = jax.nn.sigmoid(f) * total + admit
            hidden = jax.nn.sigmoid(o) * cell / total
            return (hidden, cell, total), hidden

        return lax.scan(step, (jnp.zeros(3),) * 3, xs)[1][-1].sum()

    return fn, (jnp.abs(normal(5, 12)), normal(12, 2).at[5].set(1e4))


@case("forward", (4,))
def linen_rnn_with_a_log_feature():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, state, x):
            features = jnp.log1p(x)  # origin
            return nn.OptimizedLSTMCell(3)(state, features)

    model = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
    state, xs = (jnp.zeros(3), jnp.zeros(3)), jnp.ones((8, 2)).at[4, 1].set(-2.0)

    def fn(params, xs):
        return model.apply(params, state, xs)[0][1].sum()

    return fn, (random_params(model, state, xs), xs)


@case("backward")
def nnx_embedding_of_a_dead_unit():
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(3, 4, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)

        def __call__(self, x):
            hidden = self.dropout(self.linear(x))
            length = jnp.linalg.norm(hidden, axis=-1, keepdims=True)  # origin
            return self.norm(hidden / jnp.maximum(length, 1e-6))

    def fn(model, x):
        return jnp.sum(model(x) ** 3)

    return fn, (Model(nnx.Rngs(0)), normal(4, 3).at[2].set(0.0))


@case("forward", (7,))
def runge_kutta_drains_a_tank():
    """The root of the level falls by 0.125 a step, from 0.95: the eighth step overshoots."""

    def fn(outflow, level):
        def rate(h):
            return -outflow * jnp.sqrt(h)  # origin

        def step(_, h, dt=0.25):
            k1 = rate(h)
            k2 = rate(h + dt / 2 * k1)
            k3 = rate(h + dt / 2 * k2)
            k4 = rate(h + dt * k3)
            return h + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        return lax.fori_loop(0, 20, step, level).sum()

    return fn, (jnp.array(1.0), jnp.array([9.0, 0.95**2]))


@case("backward", (0, 0))
def leapfrog_with_drag_from_rest():
    def fn(drag, pushes):
        def frame(state, push):
            def substep(_, state):
                position, velocity = state
                speed = jnp.linalg.norm(velocity)  # origin
                velocity = velocity + 0.1 * (push - drag * speed * velocity)
                return position + 0.1 * velocity, velocity

            return lax.fori_loop(0, 3, substep, state), None

        return lax.scan(frame, (jnp.zeros(2), drag * jnp.zeros(2)), pushes)[0][0].sum()

    return fn, (jnp.array(0.3), jnp.ones((4, 2)))


@case("forward")
def adaptive_solver_feeds_a_log():
    def fn(rate, times):
        stock = odeint(lambda y, t, rate: -rate * jnp.ones_like(y), jnp.ones(1), times, rate)
        return jnp.log(stock).sum()  # origin

    return fn, (jnp.array(1.0), jnp.array([0.0, 0.5, 2.0]))


@case(None)
def clean_padded_gru():
    """Padding is NaN, and is replaced before the cell sees it."""

    def fn(cell, xs):
        def step(hidden, x):
            valid = ~jnp.isnan(x).any()
            return jnp.where(valid, cell(jnp.where(valid, x, 0.0), hidden), hidden), None

        return lax.scan(step, jnp.zeros(3), xs)[0].sum()

    return fn, (eqx.nn.GRUCell(2, 3, key=key()), normal(6, 2).at[4:].set(jnp.nan))


@case("forward")
def convolution_after_a_log_spectrogram():
    def fn(kernel, audio):
        power = jnp.abs(jnp.fft.rfft(audio)) ** 2
        image = jnp.log(power)[None, :, :, None]  # origin
        hidden = lax.conv_general_dilated(
            image, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return nn.max_pool(jax.nn.relu(hidden), (2, 2), (2, 2)).mean()

    return fn, (normal(3, 3, 1, 2), normal(6, 10).at[4].set(0.0))


@case("forward")
def token_outside_the_vocabulary():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(7, 4)(tokens)  # origin
            return nn.Dense(7)(x + nn.MultiHeadDotProductAttention(2)(x))

    def fn(params, tokens):
        logits = Model().apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens % 7).mean()

    tokens = jnp.array([[1, 2, 3], [4, 9, 0]])
    return fn, (random_params(Model(), tokens), tokens)


@case("forward")
def optax_loss_on_a_zero_embedding():
    def fn(w, x):
        embedded = x @ w
        return optax.cosine_distance(embedded, embedded[::-1]).sum()  # origin

    return fn, (normal(3, 4), normal(4, 3).at[1].set(0.0))


@case("forward")
def variational_layer_with_a_raw_variance():
    def fn(model, x, key, activation, name):
        mean, variance = jnp.split(jax.vmap(model)(x), 2, axis=-1)
        noise = jax.random.normal(jax.random.fold_in(key, len(name)), mean.shape)
        sample = mean + jnp.sqrt(variance) * noise  # origin
        return jnp.median(activation(sample))

    return fn, (eqx.nn.MLP(3, 4, 8, 1, key=key()), 9 * normal(8, 3), key(), jnp.tanh, "encoder")


@case("forward", (3,))
def kalman_filter_with_a_singular_innovation():
    def fn(noise, sensors, readings):
        def step(state, inputs):
            (mean, covariance), (sensor, reading) = state, inputs
            innovation = sensor @ covariance @ sensor.T
            gain = jnp.linalg.solve(innovation, sensor @ covariance).T  # origin
            mean = mean + gain @ (reading - sensor @ mean)
            return (mean, covariance - gain @ sensor @ covariance + noise * jnp.eye(2)), mean

        return lax.scan(step, (jnp.zeros(2), jnp.eye(2)), (sensors, readings))[1].sum()

    sensors = jnp.tile(jnp.eye(2), (6, 1, 1)).at[3, 1].set(0.0)
    return fn, (jnp.array(0.1), sensors, normal(6, 2))


@case("forward")
def expert_that_gets_no_tokens():
    def fn(router, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router + jnp.array([0.0, 0.0, -50.0])), 1)
        load = jax.ops.segment_sum(gates[:, 0], chosen[:, 0], 3)
        count = jnp.bincount(chosen[:, 0], length=3).astype(load.dtype)
        mean_gate = load / count  # origin
        return jnp.sort(mean_gate).cumsum()[-1]

    return fn, (normal(4, 3), normal(16, 4))


@case("forward", (0,))
def hidden_markov_model_in_log_space():
    """Only the first state can start, so the third is out of reach for a step."""

    def fn(emissions):
        def step(alpha, emission):
            moved = jnp.concatenate([jnp.array([-jnp.inf]), alpha[:-1]])
            stacked = jnp.stack([alpha, moved])
            shifted = stacked - stacked.max(0)  # origin
            return emission + stacked.max(0) + jnp.log(jnp.exp(shifted).sum(0)), None

        return lax.scan(step, jnp.array([0.0, -jnp.inf, -jnp.inf]), emissions)[0][-1]

    return fn, (normal(5, 3),)


@case(None)
def clean_ctc_loss():
    def fn(logits, labels):
        return optax.ctc_loss(logits, jnp.zeros((1, 6)), labels, jnp.zeros((1, 2))).sum()

    return fn, (normal(1, 6, 4), jnp.array([[1, 2]]))
