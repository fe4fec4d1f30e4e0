"""Training one model under one method."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.rescue.peers import Method, leaf_norms, scale_leaves
from benchmarks.rescue.scenarios import Plan, make_plan
from benchmarks.rescue.workloads import STEPS, Workload


class Outcome(NamedTuple):
    """One run."""

    first_loss: float
    loss: float
    """The held-out loss at the end, or Inf if it is not finite."""
    faults: int
    caught: int
    """The faults for which each leaf that was hit was scaled down or kept from the optimizer."""
    rollbacks: int


class Witness(NamedTuple):
    """Sits in front of the optimizer, so that every method's actions are counted in one way."""

    arrivals: jax.Array
    received: jax.Array


def _witness() -> optax.GradientTransformation:
    return optax.GradientTransformation(
        lambda params: Witness(jnp.zeros((), int), jnp.zeros(len(jax.tree.leaves(params)))),
        lambda grads, state, params=None: (grads, Witness(state.arrivals + 1, leaf_norms(grads))),
    )


def train(workload: Workload, method: Method, plan: Plan) -> tuple[jax.Array, ...]:
    """Returns the fields of an `Outcome`."""
    model_key, data_key = jax.random.split(jax.random.key(plan.seed))
    model, alone = workload.make_model(model_key), len(workload.losses) == 1
    players, static = eqx.partition((model,) if alone else model, eqx.is_inexact_array)
    inner = optax.chain(_witness(), workload.optimizer(1.0))
    tx = method(inner, optax.scale_by_schedule(lambda count: plan.rates[count]))

    def whole(players: Any) -> Any:
        models = eqx.combine(tuple(players), static)
        return models[0] if alone else models

    def step(count: jax.Array, carry: Any) -> Any:
        players, states, faults, caught = list(carry[0]), list(carry[1]), *carry[2:]
        for i, loss_fn in enumerate(workload.losses):

            def own_loss(params: Any, i: int = i, loss_fn: Any = loss_fn) -> jax.Array:
                key = jax.random.fold_in(data_key, len(players) * count + i)
                return loss_fn(whole([*players[:i], params, *players[i + 1 :]]), key, count)

            loss, grads = jax.value_and_grad(own_loss)(players[i])
            scales = plan.scales[count % STEPS, : len(jax.tree.leaves(grads))]
            grads, before = scale_leaves(grads, scales), optax.tree.get(states[i], "Witness")
            updates, states[i] = tx.update(grads, states[i], players[i], value=loss)
            players[i] = optax.apply_updates(players[i], updates)

            after, hit = optax.tree.get(states[i], "Witness"), scales != 1
            smaller = after.received < 0.9999 * leaf_norms(grads)
            faults += hit.any()
            caught += hit.any() & ((after.arrivals == before.arrivals) | (smaller | ~hit).all())
        return tuple(players), tuple(states), faults, caught

    start = players, tuple(map(tx.init, players)), 0, 0
    trained, states, faults, caught = jax.lax.fori_loop(0, plan.steps, step, start)
    rollbacks = sum(optax.tree.get(state, "rollbacks", 0) for state in states)
    first, last = (workload.held_out_loss(whole(x)) for x in (players, trained))
    return first, jnp.where(jnp.isfinite(last), last, jnp.inf), faults, caught, rollbacks


class Trainer:
    """Compiles once, for all rates, seeds and scenarios."""

    def __init__(self, workload: Workload, method: Method) -> None:
        self._train = jax.jit(lambda plan: train(workload, method, plan))
        shapes = eqx.filter_eval_shape(workload.make_model, jax.random.key(0))
        self._leaves = sum(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(shapes))

    def __call__(self, scenario: str, best_rate: float, multiple: float, seed: int) -> Outcome:
        plan = make_plan(scenario, best_rate, multiple, seed, self._leaves)
        return Outcome(*(np.asarray(x).item() for x in self._train(plan)))
