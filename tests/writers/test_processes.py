import importlib.util
from pathlib import Path

import pytest

import optax_gradguard as gg
from tests.support import run_two_processes, start_python

ENDLESS = """
import itertools, sys, optax_gradguard as gg
from tests.writers.runs import history_of

writer = gg.writers.JsonlWriter(sys.argv[1])
for step in itertools.count(1):
    writer.write(history_of([[1.5] * 3000], first_step=step))
    print("wrote", step, flush=True)
"""


def test_the_first_process_writes_one_log_wherever_the_mesh_begins(tmp_path):
    run_two_processes(Path(__file__).with_name("one_of_two_processes.py"), tmp_path)
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]
    for name, steps in {"written": 1, "local": 4, "jit": 4, "shard_map": 4}.items():
        log = tmp_path / f"0/{name}.jsonl"
        assert gg.load_history(log).norms.tolist() == [[5]] * steps
        assert log.read_text().count('"norms"') == steps
    assert len(list(tmp_path.glob("0/events/*"))) == bool(importlib.util.find_spec("tensorboardX"))


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*was cut off")
def test_a_killed_process_keeps_every_write_that_returned(log):
    with start_python("-c", ENDLESS, log, cpu_devices=1) as process:
        try:
            assert "wrote 20\n" in process.stdout
        finally:
            process.kill()
        last = 20 + process.stdout.read().count("\n")
    assert gg.load_history(log).steps[:last].tolist() == list(range(1, last + 1))
