"""One training run, with the slips that people make around the optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg
from benchmarks.diagnose.models import STEPS, build

SCHEDULES = {
    "constant": lambda: optax.constant_schedule(1.0),
    "warm-up": lambda: optax.warmup_cosine_decay_schedule(0.0, 1.0, 100, STEPS),
    "restarts": lambda: optax.sgdr_schedule(
        [{"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 5, "decay_steps": 100}] * 4
    ),
    "past zero": lambda: lambda step: 1 - step / (0.6 * STEPS),
    "held at zero": lambda: optax.linear_schedule(1.0, 0.0, int(0.6 * STEPS)),
    "in epochs": lambda: optax.cosine_decay_schedule(1.0, 10),
    "in steps": lambda: optax.cosine_decay_schedule(1.0, STEPS),
    "growing": lambda: optax.exponential_decay(1.0, 20, 1.5),
}
OPTIMIZERS = {
    "adamw": lambda rate, eps, decay: optax.adamw(rate, eps=eps, weight_decay=decay),
    "sgd": lambda rate, eps, decay: optax.sgd(rate, momentum=0.9),
    "lion": lambda rate, eps, decay: optax.lion(rate, weight_decay=decay),
    "rmsprop": lambda rate, eps, decay: optax.rmsprop(rate, eps=eps),
}
_USUAL_RATES = {"adamw": 3e-3, "sgd": 0.02, "lion": 5e-4, "rmsprop": 2e-3}


@dataclasses.dataclass(frozen=True)
class Setup:
    """A training script. All but the model and the optimizer default to a sound one."""

    model: str
    optimizer: str = "adamw"
    slip: str | None = None
    """A slip in the model's code."""
    rate: float = 1.0
    """As a multiple of the optimizer's usual rate."""
    schedule: str = "constant"
    eps: float = 1e-8
    decay: float = 1e-4
    dtype: str = "float32"
    wiring: str | None = None
    """How the optimizer is put together, if not in the usual way."""
    guard: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"dry_run": True})
    """The arguments of `stabilize`."""

    def as_meant(self) -> "Setup":
        return Setup(self.model, self.optimizer)


def _optimizer(setup: Setup, params: Any) -> Any:
    shape, rate = SCHEDULES[setup.schedule](), setup.rate * _USUAL_RATES[setup.optimizer]
    tx = OPTIMIZERS[setup.optimizer](lambda step: rate * shape(step), setup.eps, setup.decay)
    is_first = jax.tree.unflatten(
        jax.tree.structure(params), [i < 2 for i in range(len(jax.tree.leaves(params)))]
    )
    match setup.wiring:
        case "no minus sign":
            return optax.chain(optax.scale_by_adam(), optax.scale(rate))
        case "masked to freeze":
            return optax.masked(tx, lambda _: jax.tree.map(lambda frozen: not frozen, is_first))
        case "frozen":
            return optax.selective_transform(tx, freeze_mask=is_first)
        case "accumulated":
            return optax.MultiSteps(tx, 4)
    return tx


def train(setup: Setup, seed: int, log: Path | None = None) -> tuple[float, float]:
    """Returns the held-out loss before and after. Without a log, a dry run is left out."""
    workload = build(setup.model, setup.slip)
    params, static = eqx.partition(workload.make_model(jax.random.key(seed)), eqx.is_inexact_array)
    players = list(params) if len(workload.losses) > 1 else [params]
    players = optax.tree.cast(players, setup.dtype)
    txs = [_optimizer(setup, player) for player in players]
    if log or not setup.guard.get("dry_run"):
        txs = [gg.stabilize(tx, history=STEPS if log else 0, **setup.guard) for tx in txs]
    txs = [tx if log else optax.with_extra_args_support(optax.chain(tx)) for tx in txs]

    def model_of(players: Any) -> Any:
        return eqx.combine(tuple(players) if len(players) > 1 else players[0], static)

    def step(carry: Any, number: jax.Array) -> Any:
        players, states, scale = list(carry[0]), list(carry[1]), carry[2]
        key = jax.random.fold_in(jax.random.key(seed), number)
        for i, loss_fn in enumerate(workload.losses):

            def loss(player: Any, i: int = i, loss_fn: Any = loss_fn) -> jax.Array:
                return loss_fn(model_of([*players[:i], player, *players[i + 1 :]]), key, number)

            value, grads = jax.value_and_grad(loss)(players[i])
            if setup.wiring == "loss scaling":
                halves = optax.tree.cast(optax.tree.scale(scale, grads), jnp.float16)
                grads = optax.tree.scale(1 / scale, optax.tree.cast(halves, jnp.float32))
                is_finite = jnp.isfinite(optax.tree.norm(grads))
                scale = jnp.where(is_finite, scale * 2 ** (1 / 25), scale / 2)
            updates, states[i] = txs[i].update(grads, states[i], players[i], value=value)
            if setup.wiring == "subtracted":
                updates = jax.tree.map(jnp.negative, updates)
            players[i] = optax.apply_updates(players[i], updates)
        return (players, states, scale), scale

    as_meant = build(setup.model, None)
    held_out = jax.jit(lambda players: as_meant.held_out_loss(model_of(players)))
    run = jax.jit(functools.partial(jax.lax.scan, step))
    before, scale = float(held_out(players)), jnp.float32(2**16)
    for numbers in jnp.arange(STEPS).reshape(2 if setup.wiring == "state lost" else 1, -1):
        states = [tx.init(player) for tx, player in zip(txs, players, strict=True)]
        (players, states, scale), scales = run((players, states, scale), numbers)
        if log:
            with gg.writers.JsonlWriter(log) as writer:
                writer.write(states, loss_scale=scales if setup.wiring == "loss scaling" else None)
    return before, float(held_out(players))
