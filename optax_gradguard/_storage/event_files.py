"""A folder of TensorBoard's event files: appending to it, and reading back what a resume needs."""

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optax_gradguard._extras import import_extra

_FLUSH_SECONDS = 5
# An event starts with its time in nine bytes, and then its step, after this byte.
_STEP_FIELD = b"\x10"
_SHORT_EVENT = 32


def require_tensorboard() -> tuple[Any, Any, Any]:
    """Imports tensorboardX and its messages, or says how to install it."""
    names = ("tensorboardX", "tensorboardX.proto.summary_pb2", "tensorboardX.proto.event_pb2")
    library, summaries, events = (import_extra(name, "tensorboard") for name in names)
    return library, summaries, events


class EventFolder:
    """What TensorBoard shows as one run."""

    def __init__(self, path: str) -> None:
        library, self._summaries, self._events = require_tensorboard()
        self.path = path
        self.is_started = False
        self._earlier = sorted(Path(path).glob("*tfevents*")) if os.path.isdir(path) else []
        # The library names a file by the second, and overwrites one of the same name.
        self._file = library.FileWriter(
            path, flush_secs=_FLUSH_SECONDS, filename_suffix=f".{time.time_ns()}"
        )

    def add(self, step: int, values: list[dict[str, Any]]) -> None:
        # One event for a whole step: one for each tag would cost far more.
        if values:
            self._file.add_summary(self._summaries.Summary(value=values), step)

    def hide_from(self, step: int) -> None:
        """Marks a start or a restart, at which TensorBoard drops what it has from there on."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._file.add_event(self._events.Event(session_log=start), step)
        self.is_started = True

    def stored(self, tag: str, first_step: int) -> dict[int, float]:
        """What earlier writers left visible of one tag, from a step on."""
        values: dict[int, float] = {}
        for file in self._earlier:
            for data in _events_from(file, first_step):
                try:
                    event = self._events.Event.FromString(data)
                except Exception:  # A killed process may leave its last event damaged.
                    break
                if event.session_log.status == self._events.SessionLog.START:
                    values = {step: x for step, x in values.items() if step < event.step}
                values.update(
                    (event.step, x.simple_value) for x in event.summary.value if x.tag == tag
                )
        return values

    def close(self) -> None:
        self._file.close()


def _events_from(path: Path, first_step: int) -> Iterator[bytes]:
    """The events from a step on, and the short ones, which may be restarts. Others are not read."""
    with path.open("rb") as file:
        end = path.stat().st_size
        # Each event has its length and a checksum in front, and a checksum behind.
        while len(head := file.read(12)) == 12:
            (size,), start = struct.unpack("<Q", head[:8]), file.tell()
            if start + size > end:
                return
            data = file.read(min(size, _SHORT_EVENT))
            if size <= _SHORT_EVENT or _step_of(data) >= first_step:
                yield data + file.read(size - len(data))
            file.seek(start + size + 4)


def _step_of(event: bytes) -> int:
    step = 0
    for i, byte in enumerate(event[10:] if event[9:10] == _STEP_FIELD else b""):
        step |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            break
    return step
