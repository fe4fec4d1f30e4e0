import socket
from pathlib import Path

import pytest

import optax_gradguard as gg
from tests.support import finish, start_python

HERE = Path(__file__).parent


@pytest.mark.parametrize("part", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_on_four_simulated_devices(part):
    tests = "-m", "pytest", "-q", "--tb=short", "-m", part, HERE / "on_devices.py"
    finish(start_python(*tests, cpu_devices=4))


def test_two_processes_skip_together_and_one_writes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    script = HERE / "one_of_two_processes.py"
    processes = [start_python(script, rank, port, tmp_path, cpu_devices=2) for rank in (0, 1)]
    try:
        for process in processes:
            finish(process, timeout=180)
    finally:
        for process in processes:
            process.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["0.jsonl"]
    assert gg.load_history(tmp_path / "0.jsonl").skipped.tolist() == [False, True, False]
