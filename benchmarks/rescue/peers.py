"""The protections that are compared. Each wraps an optimizer, with its published defaults."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg

Transformation = optax.GradientTransformation
OURS = "gradguard"
UNPROTECTED = "none"


def leaf_norms(tree: Any) -> jax.Array:
    return jnp.stack([jnp.sqrt(jnp.sum(x * x)) for x in jax.tree.leaves(tree)])


def scale_leaves(tree: Any, factors: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    factors = jnp.broadcast_to(factors, len(leaves))
    return jax.tree.unflatten(structure, [x * f for x, f in zip(leaves, factors, strict=True)])


def _down_to(bound: jax.Array | float, norm: jax.Array) -> jax.Array:
    return jnp.where(norm > bound, bound / norm, 1.0)


def six_sigma_skip(inner: Transformation, window: int = 128, sigmas: float = 6.0) -> Transformation:
    """Skips a step whose global norm is over mean + 6 sigma of the last 128, once 64 are known.

    A norm that is not finite is skipped at any time and kept out of the window, which is the
    reading most favourable to the rule. Its sources also clip the global norm, so `inner` should.
    """

    def init(params: Any) -> Any:
        return jnp.full(window, jnp.nan), inner.init(params)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        recent, inner_state = state
        norm = jnp.linalg.norm(leaf_norms(grads))
        ready = jnp.isfinite(recent).sum() >= window // 2
        spike = ready & (norm > jnp.nanmean(recent) + sigmas * jnp.nanstd(recent, ddof=1))
        updates, inner_state = jax.lax.cond(
            spike | ~jnp.isfinite(norm),
            lambda: (optax.tree.zeros_like(grads), inner_state),
            lambda: inner.update(grads, inner_state, params),
        )
        recent = jnp.where(jnp.isfinite(norm), jnp.roll(recent, 1).at[0].set(norm), recent)
        return updates, (recent, inner_state)

    return Transformation(init, update)


def zclip(
    decay: float = 0.97, threshold: float = 2.5, warmup: int = 25, cap: float = 1.0
) -> Transformation:
    """ZClip (Kumar et al., 2025): the larger the norm's z-score, the nearer the mean it is put.

    As in its authors' implementation, the global norm is also capped at 1.
    """

    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), jnp.zeros(()), jnp.zeros(())

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        seen, mean, variance = state
        norm, sigma = jnp.linalg.norm(leaf_norms(grads)), jnp.sqrt(variance)
        score = (norm - mean) / (sigma + 1e-6)
        warm = seen >= warmup
        kept = jnp.where(warm & (score > threshold), mean + threshold**2 / score * sigma, norm)
        # The warm-up takes a plain mean and variance; after it they are exponential.
        rate = jnp.where(warm, 1 - decay, 1 / (seen + 1))
        new_mean = mean + rate * (kept - mean)
        square = (kept - new_mean) * (kept - jnp.where(warm, new_mean, mean))
        state = seen + 1, new_mean, variance + rate * (square - variance)
        return scale_leaves(grads, _down_to(jnp.minimum(kept, cap), norm)), state

    return Transformation(init, update)


def adagc(
    decay: float = 0.98, headroom: float = 1.05, warmup: int = 100, cap: float = 1.0
) -> Transformation:
    """AdaGC (arXiv:2502.11034): each leaf is clipped just above the mean of its clipped norms.

    The warm-up clips the global norm, and starts each mean at the leaf's smallest norm.
    """

    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), jnp.full(len(jax.tree.leaves(params)), jnp.inf)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        seen, means = state
        norms, warm = leaf_norms(grads), seen >= warmup
        factors = jnp.where(
            warm, _down_to(headroom * means, norms), _down_to(cap, jnp.linalg.norm(norms))
        )
        kept = factors * norms
        means = jnp.where(warm, decay * means + (1 - decay) * kept, jnp.minimum(means, kept))
        return scale_leaves(grads, factors), (seen + 1, means)

    return Transformation(init, update)


def _clip(inner: Transformation) -> Transformation:
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


METHODS: dict[str, Callable[[Transformation], Any]] = {
    UNPROTECTED: lambda inner: inner,
    "clip": _clip,
    "finite+clip": lambda inner: optax.apply_if_finite(_clip(inner), max_consecutive_errors=100),
    "6 sigma": lambda inner: six_sigma_skip(_clip(inner)),
    "ZClip": lambda inner: optax.chain(zclip(), inner),
    "AdaGC": lambda inner: optax.chain(adagc(), inner),
    OURS: gg.guard_anomalous_norms,
    f"{OURS}+clip": lambda inner: gg.guard_anomalous_norms(inner, max_global_norm=1.0),
}
