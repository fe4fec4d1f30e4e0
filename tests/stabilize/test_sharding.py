from pathlib import Path

from tests.support import finish, start_python


def test_on_four_simulated_devices():
    tests = Path(__file__).with_name("on_devices.py")
    finish(start_python("-m", "pytest", "-q", "--tb=short", tests, cpu_devices=4))
