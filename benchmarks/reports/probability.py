"""Densities, mixtures and hidden Markov models."""
# ruff: noqa: ANN001, ANN201, ANN202

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from benchmarks.reports.report import Reports, init_mlp, integers, mlp, normal

PROBABILITY = Reports()


@PROBABILITY("https://github.com/google-deepmind/distrax/issues/7")
def squashed_gaussian(cured):
    """Our analysis: a sample's `tanh` rounds to 1, and its density takes `arctanh` of that."""

    def loss(params, observations, noise, critic):
        mean, log_std = jnp.split(mlp(params, observations), 2, axis=-1)
        std = jnp.exp(jnp.clip(log_std, -20, 2))
        action = jnp.tanh(mean + std * noise)
        inside = jnp.clip(action, -1 + 1e-6, 1 - 1e-6) if cured else action
        raw = jnp.arctanh(inside)  # origin
        log_slope = 2 * (jnp.log(2.0) - raw - jax.nn.softplus(-2 * raw))
        log_prob = jnp.sum(norm.logpdf(raw, mean, std) - log_slope, axis=-1)
        return jnp.mean(0.2 * log_prob - action @ critic)

    return loss, (init_mlp(6, 8, 4), normal(0, 32, 6, scale=8.0), normal(1, 32, 2), normal(2, 2))


@PROBABILITY("https://github.com/pyro-ppl/numpyro/pull/2224")
def mixture_with_zero_weight(cured):
    """The log of a mixture weight of zero is harmless in the density, but not in its gradient."""

    def loss(params, x):
        weights = jax.nn.relu(params["weights"] * params["gate"]) * params["active"]
        weights = weights / jnp.sum(weights)
        scales = jax.nn.softplus(params["scales"])
        components = -(((x[:, None] - params["means"]) / scales) ** 2) / 2 - jnp.log(scales)
        if cured:
            return -jnp.mean(jnp.log(jnp.exp(components) @ weights))
        log_weights = jnp.log(weights)  # origin
        return -jnp.mean(jax.nn.logsumexp(log_weights + components, axis=-1))

    params = {"weights": jnp.ones(3), "gate": jnp.ones(3), "active": jnp.array([1.0, 0.0, 1.0])}
    return loss, (params | {"means": normal(0, 3), "scales": jnp.ones(3)}, normal(1, 20))


@PROBABILITY("https://github.com/jax-ml/jax/issues/6811")
def alignment_lattice(cured):
    """`logsumexp` has a NaN gradient where no path reaches a state, and all its terms are -inf."""
    impossible = -1e30 if cured else -jnp.inf

    def loss(params, frames, labels):
        log_probs = jax.nn.log_softmax(mlp(params, frames))[:, labels]

        def advance(alpha, emitted):
            moved = jnp.concatenate([jnp.array([impossible]), alpha[:-1]])
            merged = jax.nn.logsumexp(jnp.stack([alpha, moved]), axis=0)  # origin
            return merged + emitted, None

        start = jnp.full(len(labels), impossible).at[0].set(0.0) + log_probs[0]
        alpha, _ = jax.lax.scan(advance, start, log_probs[1:])
        return -alpha[-1] / len(labels)

    return loss, (init_mlp(5, 8, 6), normal(0, 12, 5), integers(1, 6, 4))


@PROBABILITY("https://github.com/infer-actively/pymdp/issues/432")
def rare_observation(cured):
    """A smoother's backward pass takes `exp` of a likelihood ratio without shifting it."""

    def loss(params, observations, states):
        transitions = jax.nn.softmax(params["transitions"]) * jnp.triu(jnp.ones((3, 3)))
        transitions = transitions / jnp.sum(transitions, axis=-1, keepdims=True)
        fits = norm.logpdf(observations[:, None], params["means"], 0.2)

        def forward(prior, fit):
            joint = jnp.log(prior + 1e-30) + jnp.where(prior > 0, fit, -1e4)
            evidence = jax.nn.logsumexp(joint)
            belief = jnp.exp(joint - evidence)
            return belief @ transitions, (belief, evidence)

        def backward(message, ratio):
            earlier = transitions @ (ratio * message)
            return earlier / jnp.sum(earlier), message

        _, (beliefs, evidence) = jax.lax.scan(forward, jnp.array([0.0, 1.0, 0.0]), fits)
        log_ratios = fits - evidence[:, None]
        if cured:
            log_ratios = jnp.minimum(log_ratios, 10.0)
        ratios = jnp.exp(log_ratios)  # origin
        _, messages = jax.lax.scan(backward, jnp.ones(3), ratios, reverse=True)
        smoothed = beliefs * messages / jnp.sum(beliefs * messages, axis=-1, keepdims=True)
        return jnp.mean((smoothed - jax.nn.one_hot(states, 3)) ** 2)

    params = {"transitions": normal(0, 3, 3), "means": jnp.array([-3.0, 0.0, 1.0])}
    observations = jnp.array([0.1, 0.0, -3.0, 0.2, 0.9, 1.1])
    return loss, (params, observations, jnp.array([1, 1, 1, 1, 2, 2]))


@PROBABILITY("https://github.com/Astera-org/simplexity/issues/9")
def signed_transitions(cured):
    """A generalised HMM has negative entries, and its log-space code takes their log."""

    def loss(params, symbols):
        matrices = params["transitions"]
        log_start = jnp.log(params["start"] / jnp.sum(params["start"]))
        if cured:
            log_matrices, signs = jnp.log(jnp.abs(matrices)), jnp.sign(matrices)
        else:
            log_matrices, signs = jnp.log(matrices), jnp.ones_like(matrices)  # origin

        def observe(log_state, symbol):
            terms = log_state[:, None] + log_matrices[symbol]
            log_state = jax.nn.logsumexp(terms, axis=0, b=signs[symbol])
            evidence = jax.nn.logsumexp(log_state)
            return log_state - evidence, evidence

        return -jnp.mean(jax.lax.scan(observe, log_start, symbols)[1])

    transitions = (0.15 + normal(0, 2, 3, 3, scale=0.02)).at[1, 2, 0].set(-0.03)
    return loss, ({"transitions": transitions, "start": jnp.ones(3)}, jnp.array([0, 0, 0, 1, 0, 1]))
