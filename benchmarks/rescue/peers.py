"""The protections that are compared. Each wraps an optimizer, with its published defaults."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg

Transformation = optax.GradientTransformation
Method = Callable[[Transformation, Transformation], Any]
"""Joins an optimizer whose rate is 1, and the scaling by the run's rate, with a protection."""


def leaf_norms(tree: Any) -> jax.Array:
    return jnp.stack([jnp.sqrt(jnp.sum(x * x)) for x in jax.tree.leaves(tree)])


def scale_leaves(tree: Any, factors: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    factors = jnp.broadcast_to(factors, len(leaves))
    return jax.tree.unflatten(structure, [x * f for x, f in zip(leaves, factors, strict=True)])


def _down_to(bound: jax.Array | float, norm: jax.Array) -> jax.Array:
    return jnp.where(norm > bound, bound / norm, 1.0)


def _outlier_bound(recent: jax.Array, sigmas: float, ddof: int) -> jax.Array:
    """The mean plus some deviations of a window, or Inf until half of it is filled."""
    bound = jnp.nanmean(recent, -1) + sigmas * jnp.nanstd(recent, -1, ddof=ddof)
    return jnp.where(jnp.isfinite(recent).sum(-1) >= recent.shape[-1] // 2, bound, jnp.inf)


def _push(recent: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.concatenate([value[..., None], recent[..., :-1]], -1)


def six_sigma_skip(inner: Transformation, window: int = 128, sigmas: float = 6.0) -> Transformation:
    """Skips a step whose loss or global norm is far above the last 128, as Levanter does."""

    def init(params: Any) -> Any:
        return jnp.full((2, window), jnp.nan), inner.init(params)

    def update(grads: Any, state: Any, params: Any, *, value: jax.Array) -> Any:
        recent, inner_state = state
        seen = jnp.stack([value, jnp.linalg.norm(leaf_norms(grads))])
        updates, inner_state = jax.lax.cond(
            jnp.all(seen <= _outlier_bound(recent, sigmas, ddof=1)),
            lambda: inner.update(grads, inner_state, params),
            lambda: (optax.tree.zeros_like(grads), inner_state),
        )
        return updates, (_push(recent, seen), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def clip_update_norm(window: int = 128, sigmas: float = 3.0) -> Transformation:
    """Levanter's clip of the update's norm to its own past, which comes before the rate."""

    def update(updates: Any, recent: jax.Array, params: Any = None) -> Any:
        norm = jnp.linalg.norm(leaf_norms(updates))
        bound = _outlier_bound(recent, sigmas, ddof=0)
        return scale_leaves(updates, _down_to(bound, norm)), _push(recent, norm)

    return Transformation(lambda params: jnp.full(window, jnp.nan), update)


def stable_updates(inner: Transformation, decay: float = 0.999) -> Transformation:
    """StableAdamW (Wortsman et al., 2023): a leaf slows down when its second moment is stale.

    It keeps that moment itself, so that it can serve the other optimizers too.
    """
    moment = optax.scale_by_rms(decay, eps=1e-8, eps_in_sqrt=False, bias_correction=True)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        relative, moments = moment.update(grads, state[0])
        sizes = jnp.array([x.size for x in jax.tree.leaves(grads)])
        updates, inner_state = inner.update(grads, state[1], params)
        factors = _down_to(1.0, leaf_norms(relative) / jnp.sqrt(sizes))
        return scale_leaves(updates, factors), (moments, inner_state)

    return Transformation(lambda params: (moment.init(params), inner.init(params)), update)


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
    decay: float = 0.99, headroom: float = 1.04, warmup: int = 100, cap: float = 1.0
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


def unitwise_clip() -> Transformation:
    """`optax.adaptive_grad_clip` at 0.01. Like its paper, it leaves the last layer alone."""

    def all_but_head(tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "head" not in str(path), tree)

    return optax.masked(optax.adaptive_grad_clip(0.01), all_but_head)


def _if_finite(*parts: Transformation) -> Transformation:
    # It never gives up and lets a NaN through, which can only help a peer.
    return optax.apply_if_finite(optax.chain(*parts), max_consecutive_errors=10**6)


_CLIP = optax.clip_by_global_norm(1.0)
CLIPPING = "clipping"
QK_NORM = "QK-norm"
PEERS: dict[str, Method] = {
    CLIPPING: lambda inner, rate: _if_finite(_CLIP, inner, rate),
    "6 sigma": lambda inner, rate: _if_finite(six_sigma_skip(optax.chain(_CLIP, inner, rate))),
    "ZClip": lambda inner, rate: _if_finite(zclip(), inner, rate),
    "AdaGC": lambda inner, rate: _if_finite(adagc(), inner, rate),
    "AGC": lambda inner, rate: _if_finite(unitwise_clip(), inner, rate),
    "StableAdamW": lambda inner, rate: _if_finite(_CLIP, stable_updates(inner), rate),
    "update clip": lambda inner, rate: _if_finite(_CLIP, inner, clip_update_norm(), rate),
    "LAMB": lambda inner, rate: _if_finite(_CLIP, inner, optax.scale_by_trust_ratio(), rate),
}
TUNED_APART = ("AGC", "LAMB", QK_NORM)
"""These change what a rate means, so each is run at multiples of its own best rate."""

STABILIZE = "stabilize"
ROLLBACK = "with rollback"
ROLLBACK_ALONE = "rollback, no limit"
GUARD = "guard"
OURS: dict[str, Method] = {
    STABILIZE: lambda *parts: gg.stabilize(optax.chain(*parts)),
    ROLLBACK: lambda *parts: gg.stabilize(optax.chain(*parts), rollback=True),
    ROLLBACK_ALONE: lambda *parts: gg.stabilize(optax.chain(*parts), rollback=True, max_ratio=None),
    GUARD: lambda *parts: gg.guard_anomalous_norms(optax.chain(*parts)),
}
METHODS = PEERS | {QK_NORM: PEERS[CLIPPING]} | OURS
