import socket
from pathlib import Path

import numpy as np
import pytest

import optax_gradguard as gg
from tests.support import finish, start_python

HERE = Path(__file__).parent
pytestmark = pytest.mark.sweep


def test_on_four_simulated_devices():
    finish(start_python("-m", "pytest", "-q", "--tb=short", HERE / "on_devices.py", cpu_devices=4))


def test_of_two_processes_the_first_saves_whole_arrays(tmp_path):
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
    for name in ("inside", "outside"):
        assert len(list((tmp_path / name).iterdir())) == 1
        w, x = gg.load_capture(tmp_path / name, (np.zeros(4), np.zeros(4)))
        assert (w.tolist(), x.tolist()) == ([1, 1, 2, 2], [5, 5, -2, -2])
