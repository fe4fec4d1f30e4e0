import importlib.util
import socket

import pytest

import optax_gradguard as gg
from tests.support import finish, start_python

DISTRIBUTED = """
import sys, jax, optax_gradguard as gg

address, rank, folder, has_tensorboard = sys.argv[1:]
# Made before `initialize`, which fails if a backend has been started.
writers = [gg.writers.JsonlWriter(f"{folder}/{rank}/run.jsonl")]
if has_tensorboard == "True":
    writers.append(gg.writers.TensorBoardWriter(f"{folder}/{rank}/events"))
jax.distributed.initialize(
    address, num_processes=2, process_id=int(rank), coordinator_bind_address=address
)
tx = gg.track_grad_norms()
_, state = jax.jit(lambda grads: tx.update(grads, tx.init(grads)))({"w": 3.0})
for writer in writers:
    with writer:
        writer.write(gg.read_report(state), loss=0.5)
"""

ENDLESS = """
import itertools, sys, optax_gradguard as gg
from tests.writers.runs import history_of

writer = gg.writers.JsonlWriter(sys.argv[1])
for step in itertools.count(1):
    writer.write(history_of([[1.5] * 3000], first_step=step))
    print("wrote", step, flush=True)
"""


def test_only_the_leading_process_writes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    has_tensorboard = importlib.util.find_spec("tensorboardX") is not None
    processes = [
        start_python("-c", DISTRIBUTED, address, rank, tmp_path, has_tensorboard, cpu_devices=1)
        for rank in range(2)
    ]
    try:
        for process in processes:
            finish(process)
    finally:
        for process in processes:
            process.kill()
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]
    assert gg.load_history(tmp_path / "0/run.jsonl").norms.tolist() == [[3]]
    assert len(list(tmp_path.glob("0/events/*"))) == has_tensorboard


@pytest.mark.filterwarnings("ignore:.*was cut off")
def test_a_killed_process_keeps_every_write_that_returned(log):
    with start_python("-c", ENDLESS, log, cpu_devices=1) as process:
        try:
            assert "wrote 20\n" in process.stdout
        finally:
            process.kill()
        last = 20 + process.stdout.read().count("\n")
    assert gg.load_history(log).steps[:last].tolist() == list(range(1, last + 1))
