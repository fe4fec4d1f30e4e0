"""One process of a two-process run. `test_sharding.py` starts both."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg

rank, port, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
tx = gg.guard_anomalous_norms(optax.adam(0.1), history=4)


def from_own_half(value):
    half = np.full(4, value, np.float32)
    return {"w": jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), half)}


def own_half(params):
    return np.concatenate([shard.data for shard in params["w"].addressable_shards])


@jax.jit
def step(params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


params = from_own_half(1)
params, state = step(params, jax.jit(tx.init)(params), from_own_half([3, 4][rank]))
before = own_half(params)
np.testing.assert_allclose(before, 0.9, rtol=1e-5)
# Each process reads at a step at which the other does not: a collective would hang.
if rank == 0:
    assert gg.read_norms(state) == {"['w']": 10}

params, state = step(params, state, from_own_half([1, np.nan][rank]))
np.testing.assert_array_equal(own_half(params), before)
if rank == 1:
    assert gg.read_report(state).skipped

params, state = step(params, state, from_own_half(1))
assert gg.read_history(state).skipped.tolist() == [False, True, False]
with gg.writers.JsonlWriter(folder / f"{rank}.jsonl") as writer:
    writer.write(gg.read_history(state))
bar = gg.metrics.create_progress_bar(1)
assert isinstance(bar, gg.metrics.NullProgressBar) == (rank == 1)
