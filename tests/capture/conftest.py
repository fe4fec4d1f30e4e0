import pytest


@pytest.fixture(autouse=True)
def _quick(quick_compiles):
    """Nothing here depends on rounding."""


@pytest.fixture(autouse=True)
def _every_step_is_watched(recwarn):
    """An error of the check becomes a warning, which must not pass unseen."""
    yield
    assert not [str(x.message) for x in recwarn if "cannot watch" in str(x.message)]
