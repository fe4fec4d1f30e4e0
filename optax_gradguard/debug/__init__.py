"""Finding out why: the origin of a NaN, a probe for bad values, and the profiler."""

from optax_gradguard.debug._capture.wrapper import capture, load_capture
from optax_gradguard.debug._examples.find import find_bad_examples
from optax_gradguard.debug._observe import observe_nonfinite
from optax_gradguard.debug._origins.find import find_nan_origin
from optax_gradguard.debug._origins.origin import NanOrigin
from optax_gradguard.debug._origins.step import find_step_origin
from optax_gradguard.debug._profile import profile_call
from optax_gradguard.debug._zeros.find import find_zero_origin
from optax_gradguard.debug._zeros.origin import ZeroOrigin

__all__ = [
    "NanOrigin",
    "ZeroOrigin",
    "capture",
    "find_bad_examples",
    "find_nan_origin",
    "find_step_origin",
    "find_zero_origin",
    "load_capture",
    "observe_nonfinite",
    "profile_call",
]
