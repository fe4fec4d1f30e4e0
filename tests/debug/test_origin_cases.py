import numpy as np
import pytest

from optax_gradguard.debug import find_nan_origin
from tests.debug.cases_control import CONTROL
from tests.debug.cases_layers import LAYERS
from tests.debug.cases_small import SMALL

CASES = SMALL | LAYERS | CONTROL


@pytest.mark.usefixtures("standard_promotion", "quick_compiles")
@pytest.mark.parametrize(
    "name", [*SMALL, *CONTROL, *(pytest.param(name, marks=pytest.mark.sweep) for name in LAYERS)]
)
def test_finds_the_line_phase_and_iteration(name):
    case = CASES[name]
    fn, args = case.build()
    origin = find_nan_origin(fn, *args)
    if case.phase is None:
        assert origin is None
        return
    assert (origin.file, origin.phase) == (case.file, case.phase), str(origin)
    assert origin.line in case.lines, str(origin)
    assert origin.iterations == case.iterations
    assert {frame.file for frame in origin.frames} == {case.file}
    assert not np.isfinite(origin.value)
    assert len(str(origin).splitlines()) <= 24
