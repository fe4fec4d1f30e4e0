"""One process of a two-process run. `test_sharding.py` starts both."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg

rank, port, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


def from_own_half(value):
    half = np.full(2, value, np.float32)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), half)


def step(w, x):
    return w + 1, jnp.sqrt(x).sum()


for name in ("inside", "outside"):
    inner = jax.jit(step, donate_argnums=0) if name == "inside" else step
    captured = gg.capture(inner, folder / name, limit=1)
    step_fn = captured if name == "inside" else jax.jit(captured, donate_argnums=0)
    w = from_own_half(rank)
    # Only process 1 has bad data, and it goes on after the limit is reached.
    for x in (1, -2, -3, -4):
        w, loss = step_fn(w, from_own_half(x if rank else 5))
    assert np.isnan(loss)
    assert len(captured.paths) == 1 - rank
    if rank == 0:
        assert "In a single process" in captured.explain().hint
