"""The networks and losses of the small problems."""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from examples import char_transformer as chars


def mlp(key: jax.Array, *widths: int, head_scale: float = 1.0) -> dict[str, Any]:
    """The weights of a ReLU network, with biases that start at zero."""
    layers = [
        {"w": jax.random.normal(jax.random.fold_in(key, i), (m, n)) / m**0.5, "b": jnp.zeros(n)}
        for i, (m, n) in enumerate(itertools.pairwise(widths))
    ]
    return {"hidden": layers[:-1], "head": jax.tree.map(lambda x: head_scale * x, layers[-1])}


def forward(net: dict[str, Any], x: jax.Array, activation: Any = jax.nn.relu) -> jax.Array:
    for layer in net["hidden"]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ net["head"]["w"] + net["head"]["b"]


class Elman(eqx.Module):
    """A plain tanh recurrent net over characters, the classic home of exploding gradients."""

    characters: jax.Array
    recurrent: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, width: int = 48) -> None:
        keys = jax.random.split(key, 3)
        self.characters = 0.3 * jax.random.normal(keys[0], (chars.VOCABULARY, width))
        self.recurrent = eqx.nn.Linear(width, width, key=keys[1])
        self.head = eqx.nn.Linear(width, chars.VOCABULARY, key=keys[2])

    def __call__(self, text: jax.Array) -> jax.Array:
        def step(hidden: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            hidden = jnp.tanh(self.recurrent(hidden) + x)
            return hidden, hidden

        inputs = self.characters[text]
        return jax.vmap(self.head)(jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1])


def gaussian_loss(x: jax.Array, log_variance: jax.Array | float = 0.0) -> jax.Array:
    """The negative log density of each element, under a normal with a mean of zero."""
    return 0.5 * (x**2 * jnp.exp(-log_variance) + log_variance + jnp.log(2 * jnp.pi))


def vae_loss(params: Any, pixels: jax.Array, key: jax.Array) -> jax.Array:
    """The negative evidence bound for each pixel, with a learned variance."""
    mean, log_variance = jnp.split(forward(params["encoder"], pixels), 2, -1)
    code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    guess, log_noise = jnp.split(forward(params["decoder"], code), 2, -1)
    divergence = 0.5 * (mean**2 + jnp.exp(log_variance) - log_variance - 1)
    return (gaussian_loss(pixels - guess, log_noise).sum() + divergence.sum()) / pixels.size


def flow_loss(couplings: list[Any], x: jax.Array) -> jax.Array:
    """The negative log density for each dimension, under affine couplings."""
    kept, moved = jnp.split(x, 2, -1)
    log_volume = 0.0
    for net in couplings:
        shift, log_scale = jnp.split(forward(net, kept), 2, -1)
        kept, moved = moved * jnp.exp(log_scale) + shift, kept
        log_volume += log_scale.sum()
    return (gaussian_loss(kept).sum() + gaussian_loss(moved).sum() - log_volume) / x.size


def play_cart_pole(policy: Any, key: jax.Array, games: int) -> tuple[jax.Array, ...]:
    """Balances poles for 100 ticks. Returns the states, the pushes, and which poles still stood."""

    def tick(carry: Any, chance: jax.Array) -> Any:
        state, upright = carry
        push = chance < jax.nn.sigmoid(forward(policy, state)[:, 0])
        _, speed, angle, spin = state.T
        # The equations of Barto, Sutton and Anderson (1983), without friction.
        force = (jnp.where(push, 10.0, -10.0) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        length = 0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1)
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * force) / length
        change = jnp.stack([speed, force - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], 1)
        new = jnp.where(upright[:, None], state + 0.02 * change, state)
        stands = upright & (jnp.abs(new[:, 0]) < 2.4) & (jnp.abs(new[:, 2]) < 0.21)
        return (new, stands), (state, push, upright)

    first, second = jax.random.split(key)
    start = jax.random.uniform(first, (games, 4), minval=-0.05, maxval=0.05)
    chances = jax.random.uniform(second, (100, games))
    return jax.lax.scan(tick, (start, jnp.ones(games, bool)), chances)[1]


def reinforce_loss(policy: Any, key: jax.Array) -> jax.Array:
    """The usual surrogate, which says little of how well the policy plays."""
    states, pushes, upright = play_cart_pole(jax.lax.stop_gradient(policy), key, games=8)
    returns = (1 - 0.98 ** jnp.cumsum(upright[::-1], 0)[::-1]) / 0.02
    advantages = (returns - returns.mean(where=upright)) / (returns.std(where=upright) + 1e-6)
    log_chances = jax.nn.log_sigmoid(jnp.where(pushes, 1, -1) * forward(policy, states)[..., 0])
    return -jnp.mean(advantages * log_chances, where=upright)
