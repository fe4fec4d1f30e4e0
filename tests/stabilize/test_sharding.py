from pathlib import Path

import pytest

from tests.support import finish, start_python


@pytest.mark.parametrize("cases", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_on_four_simulated_devices(cases):
    tests = Path(__file__).with_name("on_devices.py")
    finish(start_python("-m", "pytest", "-q", "--tb=short", "-m", cases, tests, cpu_devices=4))
