from pathlib import Path

import pytest

import optax_gradguard as gg
from tests.support import finish, run_two_processes, start_python

HERE = Path(__file__).parent


@pytest.mark.parametrize("part", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_on_four_simulated_devices(part):
    tests = "-m", "pytest", "-q", "--tb=short", "-m", part, HERE / "on_devices.py"
    finish(start_python(*tests, cpu_devices=4))


def test_two_processes_skip_together_and_one_writes(tmp_path):
    run_two_processes(HERE / "one_of_two_processes.py", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["0.jsonl"]
    assert gg.load_history(tmp_path / "0.jsonl").skipped.tolist() == [False, True, False]
