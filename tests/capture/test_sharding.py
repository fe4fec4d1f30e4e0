from pathlib import Path

import numpy as np
import pytest

import optax_gradguard as gg
from tests.support import finish, run_two_processes, start_python

HERE = Path(__file__).parent
pytestmark = pytest.mark.sweep


def test_on_four_simulated_devices():
    finish(start_python("-m", "pytest", "-q", "--tb=short", HERE / "on_devices.py", cpu_devices=4))


def test_of_two_processes_the_first_saves_whole_arrays(tmp_path):
    run_two_processes(HERE / "one_of_two_processes.py", tmp_path)
    for name in ("inside", "outside"):
        assert len(list((tmp_path / name).iterdir())) == 1
        w, x = gg.load_capture(tmp_path / name, (np.zeros(4), np.zeros(4)))
        assert (w.tolist(), x.tolist()) == ([1, 1, 2, 2], [5, 5, -2, -2])
