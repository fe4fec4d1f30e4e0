"""Training one model under one protection, through every scenario."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_gradguard as gg
from benchmarks.rescue.peers import leaf_norms, scale_leaves
from benchmarks.rescue.scenarios import SCENARIOS, Plan, make_plan
from benchmarks.rescue.workloads import STEPS, Workload


class Outcome(NamedTuple):
    """One run."""

    scenario: str
    seed: int
    loss: float
    """Held-out loss at the end; Inf for a run that died."""
    faults: int
    caught: int
    """Faulty steps at which every leaf that was hit was scaled down or kept from AdamW."""
    named: int
    """Faulty steps at which the guard flagged the leaves that were hit, and no other."""
    acted: float
    """The fraction of leaf-steps without a fault that were scaled down or kept from AdamW."""


class Witness(NamedTuple):
    """Sits in front of AdamW, so that every method's actions are counted in the same way."""

    arrivals: jax.Array
    received: jax.Array


def _witness() -> optax.GradientTransformation:
    return optax.GradientTransformation(
        lambda params: Witness(jnp.zeros((), int), leaf_norms(params)),
        lambda grads, state, params=None: (grads, Witness(state.arrivals + 1, leaf_norms(grads))),
    )


def _train(workload: Workload, protect: Callable[..., Any], model: Any, plan: Plan) -> Any:
    params, static = eqx.partition(model, eqx.is_inexact_array)
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 20, STEPS, end_value=0.1)
    tx = protect(optax.chain(_witness(), optax.adamw(lambda i: plan.learning_rate * shape(i))))

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return workload.loss(eqx.combine(params, static), batch)

    def step(carry: Any, inputs: Any) -> Any:
        (params, state), (batch, scales) = carry, inputs
        grads = scale_leaves(jax.grad(loss)(params, batch), scales)
        before = optax.tree.get(state, "Witness")
        updates, state = tx.update(grads, state, params)
        after, sent = optax.tree.get(state, "Witness"), leaf_norms(grads)
        acted = (after.arrivals == before.arrivals) | (after.received < 0.9999 * sent)
        flagged = jnp.zeros_like(acted)
        if hasattr(state, "exploding_mask"):
            found = gg.find_state(state)
            flagged = found.exploding_mask | found.nonfinite_mask
        return (optax.apply_updates(params, updates), state), (acted, flagged)

    (params, _), trace = jax.lax.scan(step, (params, tx.init(params)), (plan.batches, plan.scales))
    return loss(params, workload.held_out), trace


def run_all(
    workload: Workload, protect: Callable[..., Any], seeds: Sequence[int]
) -> Iterator[Outcome]:
    """Trains once for each scenario and seed."""
    train = eqx.filter_jit(lambda model, plan: _train(workload, protect, model, plan))
    for seed in seeds:
        model = workload.make_model(jax.random.key(seed))
        leaves = len(jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array)))
        for scenario in SCENARIOS:
            plan = make_plan(workload, scenario, seed, leaves)
            loss, (acted, flagged) = jax.device_get(train(model, jax.tree.map(jnp.asarray, plan)))
            hit = plan.scales[plan.faulty] != 1
            # Nobody knows which leaves a corrupted batch hits, so there any leaf counts.
            caught = np.where(
                hit.any(1), (acted[plan.faulty] | ~hit).all(1), acted[plan.faulty].any(1)
            )
            yield Outcome(
                scenario=scenario,
                seed=seed,
                loss=float(loss) if np.isfinite(loss) else np.inf,
                faults=int(plan.faulty.sum()),
                caught=int(caught.sum()),
                named=int((flagged[plan.faulty] == hit).all(1).sum()),
                acted=float(acted[~plan.faulty].mean()),
            )
