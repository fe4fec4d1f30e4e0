"""Faults of a whole step: the optimizer, a schedule or the model's state makes them."""
# ruff: noqa: ANN001, ANN201, ANN202

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm

from benchmarks.reports.report import Reports, init_mlp, integers, mlp, normal

STEPS = Reports()


def regression_loss(params, x, y):
    return jnp.sqrt(jnp.mean((mlp(params, x) - y) ** 2))


def regression_problem():
    return init_mlp(4, 8, 1), normal(0, 16, 4), normal(1, 16, 1)


@STEPS("https://github.com/google-deepmind/optax/issues/1754", whole_step=True)
def epsilon_in_float16(cured):
    """Adam's epsilon rounds to zero in float16, so an unused embedding's update is 0 / 0."""
    # optax 0.2.9 refuses its default epsilon in float16, so this is what the default rounds to.
    tx = optax.adam(1e-3, eps=1e-3 if cured else 0.0)

    def loss(params, tokens, labels):
        logits = jnp.mean(params["embed"][tokens], axis=1) @ params["out"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)
        return 128 * jnp.mean(losses)

    def step(params, state, tokens, labels):
        value, grads = jax.value_and_grad(loss)(params, tokens, labels)
        grads = jax.tree.map(lambda g: g / 128, grads)
        updates, state = tx.update(grads, state, params)  # origin
        return optax.apply_updates(params, updates), state, jnp.exp(value / 128)

    params = optax.tree.cast({"embed": normal(0, 30, 8), "out": normal(1, 8, 3)}, jnp.float16)
    return step, (params, tx.init(params), integers(2, 30, 4, 5), integers(3, 3, 4))


@STEPS("https://github.com/google-deepmind/optax/pull/1791", whole_step=True)
def adafactor_offset(cured):
    """With a fresh state and a `decay_offset`, Adafactor takes a power of a negative step."""
    adafactor = optax.adafactor(1e-3, decay_offset=0 if cured else 1000)
    tx = optax.chain(optax.clip_by_global_norm(1.0), adafactor)

    def step(params, average, state, x, y):
        value, grads = jax.value_and_grad(regression_loss)(params, x, y)
        updates, state = tx.update(grads, state, params)  # origin
        params = optax.apply_updates(params, updates)
        average = optax.incremental_update(params, average, 0.01)
        ratio = optax.tree.norm(updates) / optax.tree.norm(params)
        return params, average, state, {"loss": value, "log_ratio": jnp.log10(ratio)}

    params, x, y = regression_problem()
    return step, (params, params, tx.init(params), x, y)


@STEPS("https://github.com/google-deepmind/optax/pull/1752", whole_step=True)
def clipping_to_zero(cured):
    """A scheduled clipping norm reaches zero when the gradient is zero too, which is 0 / 0."""
    max_norm = optax.linear_schedule(1.0, 1e-6 if cured else 0.0, 12)
    clip = optax.inject_hyperparams(optax.clip_by_global_norm)(max_norm)
    tx = optax.chain(clip, optax.sgd(0.5))

    def hinge(w, x, labels):
        x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        return jnp.mean(jax.nn.relu(0.1 - labels * (x @ w)))

    def train(w, x, labels):
        def step(carry, _):
            w, state = carry
            value, grads = jax.value_and_grad(hinge)(w, x, labels)
            updates, state = tx.update(grads, state)  # origin
            return (optax.apply_updates(w, updates), state), value

        return jax.lax.scan(step, (w, tx.init(w)), length=16)

    labels = jnp.sign(normal(0, 12))
    return train, (normal(1, 3, scale=0.1), normal(2, 12, 3) + 3 * labels[:, None], labels)


@STEPS("https://github.com/google-deepmind/optax/issues/1403", whole_step=True)
def one_cycle_of_three_steps(cured):
    """A short run's warm-up rounds to no steps, and the schedule divides by that length."""
    total = 3
    bounds = jnp.array([0, max(int(0.2 * total), int(cured)), total])
    rates = jnp.array([1e-3, 3e-2, 1e-6])

    def schedule(count):
        current = jnp.where((bounds[:-1] <= count) & (count < bounds[1:]), 1.0, 0.0)
        progress = (count - bounds[:-1]) / (bounds[1:] - bounds[:-1])  # origin
        blend = (1 + jnp.cos(jnp.pi * progress)) / 2
        return jnp.dot(current, rates[1:] + (rates[:-1] - rates[1:]) * blend)

    tx = optax.adamw(schedule)

    def step(params, state, x, y):
        value, grads = jax.value_and_grad(regression_loss)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, x, y = regression_problem()
    return step, (params, tx.init(params), x, y)


@STEPS("https://github.com/huggingface/transformers/pull/10796", whole_step=True)
def no_warm_up(cured):
    """Our analysis: `min` for `max` leaves a warm-up of 0 steps, and step 0 is divided by it."""
    warm_up = max(0, 1) if cured else min(0, 1)
    tx = optax.scale_by_adam()

    def learning_rate(count):
        rate = 1e-3 * jnp.minimum(1.0, count / warm_up)  # origin
        return rate / jnp.sqrt(jnp.maximum(count, 1.0))

    def step(params, state, x, y):
        value, grads = jax.value_and_grad(regression_loss)(params, x, y)
        rate = learning_rate(state.count)
        directions, state = tx.update(grads, state)
        params = jax.tree.map(lambda p, d: p - rate * (d + 0.01 * p), params, directions)
        return params, state, {"loss": value, "rate": rate}

    params, x, y = regression_problem()
    return step, (params, tx.init(params), x, y)


@STEPS("https://github.com/google-deepmind/optax/issues/1499", whole_step=True)
def swapped_arguments(cured):
    """An optimizer maps over its trees in the wrong order, and takes the root of a gradient."""

    def scaled(grad, distance, squares):
        return -distance / jnp.sqrt(squares + 1e-8) * grad  # origin

    def further(distance, now, start):
        return jnp.maximum(distance, jnp.sqrt(jnp.sum((now - start) ** 2)))

    def step(params, state, x, y):
        grads = jax.grad(regression_loss)(params, x, y)
        distances = jax.tree.map(further, state["distances"], params, state["start"])
        squares = jax.tree.map(lambda s, g: s + jnp.sum(g**2), state["squares"], grads)
        trees = (grads, distances, squares) if cured else (distances, squares, grads)
        params = optax.apply_updates(params, jax.tree.map(scaled, *trees))
        return params, state | {"distances": distances, "squares": squares}

    params, x, y = regression_problem()
    state = {
        "start": params,
        "distances": jax.tree.map(lambda _: jnp.float32(1e-4), params),
        "squares": jax.tree.map(lambda _: jnp.float32(0), params),
    }
    return step, (params, state, x, y)


@STEPS("https://github.com/probml/dynamax/issues/290", whole_step=True)
def sparse_transitions(cured):
    """Our analysis: an HMM's smoother divides by the probability of a state out of reach."""

    def em_step(model, observations):
        transitions = model["transitions"]
        fits = norm.logpdf(observations[:, None], model["means"], 0.05)

        def forward(predicted, fit):
            joint = predicted * jnp.exp(fit - jnp.max(fit))
            filtered = joint / jnp.sum(joint)
            return filtered @ transitions, (filtered, filtered @ transitions)

        def backward(later, beliefs):
            filtered, predicted = beliefs
            predicted = jnp.where(predicted > 0, predicted, 1.0) if cured else predicted
            ratio = later / predicted  # origin
            smoothed = filtered * (transitions @ ratio)
            smoothed = smoothed / jnp.sum(smoothed)
            return smoothed, smoothed

        _, (filtered, predicted) = jax.lax.scan(forward, jnp.full(4, 0.25), fits)
        beliefs = filtered[:-1], predicted[:-1]
        _, smoothed = jax.lax.scan(backward, filtered[-1], beliefs, reverse=True)
        means = observations[:-1] @ smoothed / jnp.sum(smoothed, axis=0)
        return model | {"means": means}

    transitions = 0.8 * jnp.eye(4) + 0.2 * jnp.roll(jnp.eye(4), 1, axis=1)
    observations = jnp.repeat(jnp.arange(4.0), 4) + normal(0, 16, scale=0.05)
    return em_step, ({"transitions": transitions, "means": jnp.arange(4.0)}, observations)


@STEPS("https://github.com/jax-ml/jax/issues/9092", whole_step=True)
def unscaled_inputs(cured):
    """Our analysis: on inputs in the millions, gradient descent grows until the slope overflows."""

    def loss(line, x, y):
        predicted = line["slope"] * x + line["offset"]  # origin
        error = predicted - y
        return jnp.mean(error**2)

    def train(line, x, y):
        if cured:
            x, y = x / jnp.max(x), y / jnp.max(y)

        def step(_, line):
            grads = jax.grad(loss)(line, x, y)
            return jax.tree.map(lambda p, g: p - 0.1 * g, line, grads)

        return jax.lax.fori_loop(0, 10, step, line)

    x = jnp.linspace(0, 2e7, 200)
    return train, ({"slope": jnp.float32(1), "offset": jnp.float32(1)}, x, x + 2e7)
