"""The rules. Each module here is one, and is found by its being here.

A rule has `find(case)`, which yields findings, and `EXPLAINS`, the codes of the findings that may
be its symptoms. A rule that needs more than gradients also has `unchecked(case)`, which says what
it could not look for and what to record for that, or returns an empty string.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def all_rules() -> tuple[ModuleType, ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return tuple(importlib.import_module(f"{__name__}.{name}") for name in names)
