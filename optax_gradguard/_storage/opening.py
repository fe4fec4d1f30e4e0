"""Opening whatever a path names: a log, or a checkpoint."""

from collections.abc import Callable
from typing import Any

from optax_gradguard._run.model.sources import Run
from optax_gradguard._storage.checkpoint import read_checkpoint
from optax_gradguard._storage.files import local_path
from optax_gradguard._storage.loading import read_log
from optax_gradguard._text.escaping import printable


def open_run(path: Any, argument: str, on_progress: Callable[[int], None] = lambda _: None) -> Run:
    """Reads a run. For a log, `on_progress` is told how many more bytes have been read."""
    path = local_path(path, argument)
    if not path.exists():
        raise FileNotFoundError(f"There is no log or checkpoint at {printable(str(path))}.")
    return read_checkpoint(path) if path.is_dir() else read_log(path, on_progress)
