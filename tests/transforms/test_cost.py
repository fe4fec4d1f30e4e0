"""What the compiled step holds. Times are for the benchmarks."""

import os
import re

import jax
import optax
import pytest

import optax_gradguard as gg
from benchmarks.harness import gpt_tree
from tests.support import ACTIONS

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAMW = optax.adamw(1e-3)
ACTIONS_OR_NONE = [
    pytest.param(x, marks=() if x in (None, "clip", "skip_leaf") else pytest.mark.sweep)
    for x in (None, *ACTIONS)
]
one_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="reads the CPU compiler's plan"
)


def compiled_step(tx, grads):
    """With the code generator that users have, even if the tests have chosen a quicker one."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    flag = "xla_cpu_use_fusion_emitters"
    options = {flag: True} if flag in os.environ.get("XLA_FLAGS", "") else {}
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        grads, jax.eval_shape(tx.init, grads), grads
    )
    return lowered.compile(options | {"xla_backend_optimization_level": 0})


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older XLA stores the squares it sums")
@pytest.mark.parametrize("action", ACTIONS_OR_NONE)
def test_no_copy_of_the_gradient_is_made(action):
    grads = gpt_tree(blocks=1, width=256, vocabulary=4096)
    tx = optax.chain(gg.track_grad_norms(), ADAMW)
    if action:
        tx = gg.guard_anomalous_norms(ADAMW, action=action, history=128, max_global_norm=1.0)
    extra_bytes = compiled_step(tx, grads).memory_analysis().temp_size_in_bytes
    assert extra_bytes < sum(x.nbytes for x in jax.tree.leaves(grads)) / 8


@one_cpu
def test_reductions_and_judging_do_not_grow_with_the_leaves():
    def counts(blocks):
        text = compiled_step(gg.guard_anomalous_norms(ADAMW), gpt_tree(blocks, 8, 16)).as_text()
        # A slice at a constant row would give each leaf a kernel of its own.
        return [len(re.findall(rf" {op}\(", text)) for op in ("log", "slice")], text.count(
            " reduce("
        )

    (judging, reductions), (more_judging, more_reductions) = counts(3), counts(6)
    assert more_judging == judging
    assert more_reductions <= reductions + 2
