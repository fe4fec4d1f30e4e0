"""PPO on a point that must reach the origin, as one function of a key."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

ENVS, HORIZON, EPOCHS = 8, 6, 2


def policy(params, position):
    hidden = jnp.tanh(position @ params["w"])
    return hidden @ params["mean"], hidden @ params["value"]


def log_prob(params, mean, action):
    return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(params["log_std"])).sum(-1)


def rollout(params, position, key):
    def act(position, key):
        mean, value = policy(params, position)
        action = mean + jnp.exp(params["log_std"]) * jax.random.normal(key, mean.shape)
        reward = -jnp.sum(position**2, -1)
        sample = position, action, log_prob(params, mean, action), value, reward
        return jnp.clip(position + 0.1 * action, -2, 2), sample

    return lax.scan(act, position, jax.random.split(key, HORIZON))


def ppo_loss(params, samples, kept):
    position, action, old, old_value, reward = samples
    mean, value = policy(params, position)
    advantage = (reward - old_value) * kept
    advantage = (advantage - advantage.mean()) / advantage.std()  # origin
    ratio = jnp.exp(log_prob(params, mean, action) - old)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    return jnp.mean((value - reward) ** 2) - gain.mean()


def train(tx, iterations, key, empty_at):
    """At the iteration `empty_at`, every sample is masked out."""
    keys = jax.random.split(key, 5)
    shapes = {"w": (2, 16), "mean": (16, 2), "value": (16,), "log_std": (2,)}
    params = {n: 0.1 * jax.random.normal(keys[i], s) for i, (n, s) in enumerate(shapes.items())}

    def iteration(state, number):
        params, opt_state, position, key = state
        key, subkey, push = jax.random.split(key, 3)
        position += jax.random.normal(push, position.shape)
        position, samples = rollout(params, position, subkey)

        def epoch(state, _):
            params, opt_state = state
            loss, grads = jax.value_and_grad(ppo_loss)(params, samples, number != empty_at)
            updates, opt_state = tx.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss

        (params, opt_state), losses = lax.scan(epoch, (params, opt_state), length=EPOCHS)
        return (params, opt_state, position, key), losses

    state = params, tx.init(params), jnp.ones((ENVS, 2)), keys[4]
    state, losses = lax.scan(iteration, state, jnp.arange(iterations))
    return {"params": state[0], "opt_state": state[1], "losses": losses}
