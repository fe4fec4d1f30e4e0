import pathlib

from tests.support import finish, start_python


def test_sharded_leaves_stay_in_place_and_share_their_all_reduces():
    finish(start_python(pathlib.Path(__file__).with_name("sharded_checks.py"), cpu_devices=4))
