"""The protections that are compared. Each takes an optimizer's factory, and a schedule for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg
from benchmarks.rescue.scenarios import Schedule

Method = Callable[[Callable[[Any], Any], Schedule, Any], Any]
"""The third argument is the method's own setting, if it has one."""

BARE, CLIPPING, AGC = "bare", "clipping", "AGC on the update"
MECHANIC, PRODIGY = "mechanize", "Prodigy"
STABILIZE, ROLLBACK = "stabilize", "with rollback"
AGC_THRESHOLDS = (0.003, 0.01, 0.03, 0.1)


def _clipped(*parts: Any) -> Any:
    # It never gives up and lets a NaN through, which can only help a peer.
    chain = optax.chain(optax.clip_by_global_norm(1.0), *parts)
    return optax.apply_if_finite(chain, max_consecutive_errors=10**6)


def _unitwise_clip(threshold: Any) -> optax.GradientTransformation:
    """`optax.adaptive_grad_clip`. Like its paper, it leaves the last layer alone."""

    def all_but_head(tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "head" not in str(path), tree)

    return optax.masked(optax.adaptive_grad_clip(threshold), all_but_head)


def _prodigy(optimizer: Any, rate: Schedule, setting: Any) -> Any:
    """It replaces the optimizer, and keeps only the shape of the schedule."""
    return _clipped(optax.contrib.prodigy(rate._replace(rate=jnp.ones(())), safeguard_warmup=True))


METHODS: dict[str, Method] = {
    BARE: lambda optimizer, rate, _: optimizer(rate),
    CLIPPING: lambda optimizer, rate, _: _clipped(optimizer(rate)),
    AGC: lambda optimizer, rate, threshold: _clipped(optimizer(rate), _unitwise_clip(threshold)),
    MECHANIC: lambda optimizer, rate, _: _clipped(optax.contrib.mechanize(optimizer(rate))),
    PRODIGY: _prodigy,
    STABILIZE: lambda optimizer, rate, _: gg.stabilize(optimizer(rate)),
    ROLLBACK: lambda optimizer, rate, _: gg.stabilize(optimizer(rate), rollback=True),
}
