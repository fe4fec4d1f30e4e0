"""Training one problem under one method."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_gradguard as gg
from benchmarks.rescue.peers import Method
from benchmarks.rescue.ppo import Ppo
from benchmarks.rescue.problem import Problem
from benchmarks.rescue.scenarios import INJECTED, Schedule, make_faults, make_schedule
from optax_gradguard._transforms.wrapping import as_transformation


class Outcome(NamedTuple):
    """One run."""

    first_loss: float
    loss: float
    """The held-out loss at the end, or Inf if it is not finite."""
    rate_factor: float = 1.0
    """With several optimizers, their geometric mean."""
    advised_fold: float = 1.0
    """What `diagnose` says to divide the rate by. With several optimizers, the larger number."""
    rollbacks: int = 0
    faults: int = 0
    caught: int = 0
    """The faults for which each leaf that was hit was scaled down or kept from the optimizer."""


class Witness(NamedTuple):
    """Sits in front of the optimizer, so that every method's actions are counted in one way."""

    arrivals: jax.Array
    received: jax.Array


def _leaf_norms(tree: Any) -> jax.Array:
    return jnp.stack([jnp.sqrt(jnp.sum(x * x)) for x in jax.tree.leaves(tree)])


def _witnessed(optimizer: Callable[[Any], Any], rate: Any) -> Any:
    witness = optax.GradientTransformation(
        lambda params: Witness(jnp.zeros((), int), jnp.zeros(len(jax.tree.leaves(params)))),
        lambda grads, state, params=None: (grads, Witness(state.arrivals + 1, _leaf_norms(grads))),
    )
    return optax.chain(witness, optimizer(rate))


def _advised_fold(state: Any) -> float:
    advice = " ".join(x.advice for x in gg.diagnose(state).findings if x.code == "rate_too_high")
    found = re.search(r"Lower the rate about ([\d,.]+)-fold", advice)
    return float(found[1].replace(",", "")) if found else 1.0


def _compiled(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """A jitted function that takes its data as arguments, as XLA is slow on large constants."""
    closed = eqx.filter_closure_convert(function, *args)
    data, rest = eqx.partition(closed, eqx.is_array)
    call = jax.jit(lambda data, *args: eqx.combine(data, rest)(*args))
    return functools.partial(call, jax.device_put(data))


class Model:
    """A problem's gradients and score, compiled once for all methods."""

    def __init__(self, problem: Problem) -> None:
        self.problem, key = problem, jax.random.key(0)
        example = self.start(0)
        self.score = _compiled(lambda players: problem.held_out_loss(self._whole(players)), example)
        self.gradients = [
            _compiled(functools.partial(self._gradient, i), example, key, jnp.int32(0))
            for i in range(len(example))
        ]

    def start(self, seed: int) -> list[Any]:
        """The first params of each player."""
        model = self.problem.make_model(jax.random.key(seed))
        players = [model] if len(self.problem.losses) == 1 else list(model)
        players, self._static = eqx.partition(players, eqx.is_inexact_array)
        return players

    def loss_fn(self, i: int, players: list[Any], key: jax.Array, step: jax.Array) -> Any:
        """The loss of one step's batch, as a function of player `i` alone."""
        key = jax.random.fold_in(key, len(players) * step + i + 1)
        return lambda own: self.problem.losses[i](
            self._whole([*players[:i], own, *players[i + 1 :]]), key, step
        )

    def _gradient(self, i: int, players: list[Any], key: jax.Array, step: jax.Array) -> Any:
        return jax.value_and_grad(self.loss_fn(i, players, key, step))(players[i])

    def _whole(self, players: list[Any]) -> Any:
        models = eqx.combine(players, self._static)
        return models[0] if len(models) == 1 else models


class Trainer:
    """Compiles once, for all rates, seeds and settings."""

    def __init__(self, model: Model | Ppo, method: Method) -> None:
        self.model, self.method = model, method
        self.problem: Any = model if isinstance(model, Ppo) else model.problem
        self._step = jax.jit(self._update, static_argnums=0, donate_argnums=(3, 4))
        self._play = jax.jit(lambda rate, setting, key: model.train(self._tx(rate, setting), key))

    def __call__(
        self, scenario: str, rate: float, times: float, seed: int, setting: float = 0.0
    ) -> Outcome:
        schedule = make_schedule(scenario, self.problem, rate, times)
        if isinstance(self.model, Ppo):
            first, last, states = self._play(schedule, setting, jax.random.key(seed))
            counts = ()
        else:
            first, last, states, *counts = self._train(scenario, schedule, seed, setting)
        reports = [gg.read_report(x) for x in states if isinstance(x, gg.StabilizeState)]
        return Outcome(
            float(first),
            float(last) if np.isfinite(last) else np.inf,
            float(np.exp(np.mean([np.log(x.rate_factor) for x in reports] or [0]))),
            max((_advised_fold(x) for x in states if isinstance(x, gg.StabilizeState)), default=1),
            sum(x.rollbacks for x in reports),
            *counts,
        )

    def _tx(self, schedule: Schedule, setting: Any, is_watched: bool = False) -> Any:
        optimizer = self.problem.optimizer
        optimizer = functools.partial(_witnessed, optimizer) if is_watched else optimizer
        return self.method(optimizer, schedule, setting)

    def _update(self, i: int, plan: Any, batch: Any, params: Any, state: Any) -> Any:
        (schedule, setting, scales), (loss, grads, key, step) = plan, batch
        if scales is not None:
            leaves, structure = jax.tree.flatten(grads)
            grads = structure.unflatten([x * scales[n] for n, x in enumerate(leaves)])
        extra = {"value": loss} if self.problem.passes_loss else {}
        if self.problem.extra_args:
            extra |= self.problem.extra_args(self.model.loss_fn(i, [params], key, step), grads)
        tx = self._tx(schedule, setting, scales is not None)
        updates, new_state = as_transformation(tx).update(grads, state, params, **extra)
        caught = False
        if scales is not None:
            before, after = (optax.tree.get(x, "Witness") for x in (state, new_state))
            smaller = after.received < 0.9999 * _leaf_norms(grads)
            caught = (after.arrivals == before.arrivals) | (smaller | (scales == 1)).all()
        return optax.apply_updates(params, updates), new_state, caught

    def _train(self, scenario: str, schedule: Schedule, seed: int, setting: float) -> Any:
        model, steps, is_watched = self.model, schedule.steps, scenario in INJECTED
        players, key = model.start(seed), jax.random.key(seed)
        tx, first = self._tx(schedule, setting, is_watched), model.score(players)
        # Some optimizers keep the params themselves, which then could not be donated.
        states = [jax.tree.map(jnp.array, tx.init(params)) for params in players]
        faults = make_faults(scenario, seed, steps, len(jax.tree.leaves(players[0])))
        schedule, caught = jax.device_put(schedule), []
        for step in map(np.int32, range(steps)):
            for i, gradient in enumerate(model.gradients):
                plan = schedule, setting, faults[step] if is_watched else None
                batch = *gradient(players, key, step), key, step
                players[i], states[i], found = self._step(i, plan, batch, players[i], states[i])
            caught += [bool(found)] if (faults[step] != 1).any() else []
        if self.problem.evaluated:
            players = list(map(self.problem.evaluated, states, players))
        return first, model.score(players), states, len(caught), sum(caught)
