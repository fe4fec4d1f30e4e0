"""Logs of a run: JSON Lines for the report page, and TensorBoard."""

from optax_gradguard._core.stream_state import StreamState
from optax_gradguard._storage.loading import load_history
from optax_gradguard.writers._jsonl import JsonlWriter
from optax_gradguard.writers._stream import stream
from optax_gradguard.writers._tensorboard import TensorBoardWriter

__all__ = ["JsonlWriter", "StreamState", "TensorBoardWriter", "load_history", "stream"]
