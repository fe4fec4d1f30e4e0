"""A folder of TensorBoard's event files: appending to it, and reading back what a resume needs."""

import contextlib
import os
import socket
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optax_gradguard._extras import import_extra
from optax_gradguard._storage.files import errors_naming, local_path

# TensorBoard's loader checks a few MB a second. With small files, a resume reads only the last.
_FULL_FILE_BYTES = 16 * 2**20
# A bucket cannot append, so each flush uploads the whole file.
_SECONDS_BETWEEN_UPLOADS = 30


def require_tensorboard() -> types.SimpleNamespace:
    """Imports what reads and writes event files, or says how to install it."""
    modules = {
        "library": "tensorboardX",
        "storage": "tensorboardX.record_writer",
        "events": "tensorboard.compat.proto.event_pb2",
        "records": "tensorboard.summary.writer.record_writer",
        "loaders": "tensorboard.backend.event_processing.event_file_loader",
    }
    return types.SimpleNamespace(**{k: import_extra(x, "tensorboard") for k, x in modules.items()})


def folder_address(logdir: Any) -> str:
    """The absolute path of a local folder, or the address of a bucket that tensorboardX knows."""
    scheme, is_address, _ = str(logdir).partition("://")
    if is_address and scheme in require_tensorboard().storage.REGISTERED_FACTORIES:
        return str(logdir)
    folder = local_path(logdir, "logdir").absolute()
    if folder.is_file():
        raise NotADirectoryError(f"`logdir` must be a folder; {str(folder)!r} is a file.")
    return str(folder)


class EventFolder:
    """What TensorBoard shows as one run.

    It writes in the caller's thread. The libraries' own writers have a thread that dies of a full
    disk, after which they wait for it for good.
    """

    def __init__(self, path: str) -> None:
        self._tensorboard = require_tensorboard()
        self.path = path
        self.is_started = False
        self._is_local = os.path.isabs(path)
        files = Path(path).glob("*tfevents*") if self._is_local else []
        self._earlier = sorted(filter(Path.is_file, files))
        self._file: Any = None
        self._name, self._size, self._next_upload = _new_name(), 0, 0.0

    def add(self, step: int, values: list[dict[str, Any]]) -> None:
        # One event for a whole step: one for each tag would cost far more.
        if values:
            self._write(step=step, summary={"value": values})

    def hide_from(self, step: int) -> None:
        """Marks a start or a restart, at which TensorBoard drops what it has from there on."""
        self.close()  # Within one file the steps never go back, so a reader can stop early.
        self._write(step=step, session_log={"status": "START"})
        self.is_started = True

    def stored(self, tag: str, first_step: int, last_step: int) -> dict[int, float]:
        """What earlier writers left visible of one tag, in a range of steps."""
        values: dict[int, float] = {}
        hidden_from = last_step + 1
        for file in reversed(self._earlier):
            for step, value in reversed(list(self._read(file, tag, last_step))):
                if step < first_step:
                    return values
                if value is None:
                    hidden_from = min(hidden_from, step)
                elif step < hidden_from:
                    values.setdefault(step, value)
        return values

    def close(self) -> None:
        """Ends the current file. A later event begins the next one."""
        file, self._file = self._file, None
        # A file that never took an event is used again, or a full disk would fill with empty ones.
        if self._size:
            self._name, self._size = _new_name(), 0
        if file is not None:
            file.close()

    def _read(self, file: Path, tag: str, last_step: int) -> Iterator[tuple[int, float | None]]:
        """The steps and values of a tag, and with None the restarts. It stops at any damage."""
        for event in self._tensorboard.loaders.LegacyEventFileLoader(str(file)).Load():
            if event.step > last_step:
                return
            if event.session_log.status == event.session_log.START:
                yield event.step, None
            yield from ((event.step, x.simple_value) for x in event.summary.value if x.tag == tag)

    def _write(self, **fields: Any) -> None:
        path, storage = os.path.join(self.path, self._name), self._tensorboard.storage
        try:
            with errors_naming(path):
                if self._file is None:
                    storage.directory_check(self.path)
                    self._file = self._tensorboard.records.RecordWriter(storage.open_file(path))
                    self._file.write(self._encode(file_version="brain.Event:2"))
                self._file.write(event := self._encode(**fields))
                if self._is_local or time.monotonic() >= self._next_upload:
                    self._file.flush()
                    self._next_upload = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
        except BaseException:
            with contextlib.suppress(Exception):  # Nothing can be read after half an event.
                self.close()
            raise
        self._size += len(event)
        if self._size >= _FULL_FILE_BYTES:
            self.close()

    def _encode(self, **fields: Any) -> bytes:
        return self._tensorboard.events.Event(wall_time=time.time(), **fields).SerializeToString()


def _new_name() -> str:
    """TensorBoard reads the files of a folder in the order of their names."""
    now = time.time_ns()
    return f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"
