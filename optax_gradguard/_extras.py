"""Importing the optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Imports a module, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from the `{extra}` extra of optax_gradguard. "
            f'In its source folder, run: pip install ".[{extra}]"'
        ) from error
