"""One process of a two-process run, with two devices. `test_processes.py` starts both."""

import importlib.util
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg

jax.config.update("jax_disable_most_optimizations", True)
rank, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", Path(sys.argv[3], sys.argv[1])
# Made before `initialize`, which fails if a backend has been started.
writers = [gg.writers.JsonlWriter(folder / "written.jsonl")]
if importlib.util.find_spec("tensorboardX"):
    writers.append(gg.writers.TensorBoardWriter(folder / "events"))
streams = {x: gg.writers.JsonlWriter(folder / f"{x}.jsonl") for x in ("local", "jit", "shard_map")}
tracker = gg.track_grad_norms(history=2)
streamed = {name: gg.writers.stream(tracker, x, every=2) for name, x in streams.items()}
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

for name, tx in streamed.items():
    # The first device of a mesh over both processes is one of process 1.
    mesh = Mesh(jax.local_devices() if name == "local" else jax.devices()[::-1], ["data"])
    values = np.float32([1, 2, 2, 4])
    grads = jax.make_array_from_callback((4,), NamedSharding(mesh, P("data")), values.__getitem__)

    def run(grads, tx=tx):
        return jax.lax.scan(lambda s, _: (tx.update(grads, s)[1], None), tx.init(grads), length=4)

    if name == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P())
    with streams[name]:
        state, _ = jax.jit(run)(grads)

for writer in writers:
    with writer:
        writer.write(gg.read_report(state), loss=0.5)
