"""What the compiled step holds. Times are for the benchmarks."""

import re

import jax
import optax
import pytest

import optax_gradguard as gg
from benchmarks.harness import OptimizerStep, gpt_tree
from tests.support import ACTIONS

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAMW = optax.adamw(1e-3)
one_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="reads the CPU compiler's plan"
)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older XLA stores the squares it sums")
@pytest.mark.parametrize("action", [None, *ACTIONS])
def test_no_copy_of_the_gradient_is_made(action):
    grads = gpt_tree(blocks=1, width=256, vocabulary=4096)
    tx = optax.chain(gg.track_grad_norms(), ADAMW)
    if action:
        tx = gg.guard_anomalous_norms(ADAMW, action=action, history=128, max_global_norm=1.0)
    assert OptimizerStep(tx, grads).extra_bytes < sum(x.nbytes for x in jax.tree.leaves(grads)) / 8


@one_cpu
def test_reductions_and_judging_do_not_grow_with_the_leaves():
    def counts(blocks):
        step = OptimizerStep(gg.guard_anomalous_norms(ADAMW), gpt_tree(blocks, 8, 16))
        text = step.compiled.as_text()
        # A slice at a constant row would give each leaf a kernel of its own.
        return [len(re.findall(rf" {op}\(", text)) for op in ("log", "slice")], text.count(
            " reduce("
        )

    (judging, reductions), (more_judging, more_reductions) = counts(3), counts(6)
    assert more_judging == judging
    assert more_reductions <= reductions + 2
