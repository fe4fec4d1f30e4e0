"""Writing a log as JSON Lines."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from optax_gradguard._run.model.identity import Identity
from optax_gradguard._storage.appending import LogFile, require_log
from optax_gradguard._storage.encoding import fits_float32, header_line, record_line
from optax_gradguard._storage.files import local_path
from optax_gradguard.writers._writer import NewPart, Writer


class JsonlWriter(Writer):
    """Writes a log for `load_history` and for `optax-gradguard report`: one JSON object a line.

    Each `write` reaches the operating system before it returns, so a killed process loses at most
    its last line. Under `jax.distributed`, only the first process writes.

    Args:
        path: The file. The first `write` creates it, with its folders. An existing log is
            appended to. If the run goes back, the steps that it leaves behind stay in the log.

    Raises:
        ValueError: If the file exists and is not a log of ours. The first `write` raises it too,
            if another writer has the file open.

    Examples:
        >>> tx = gg.track_grad_norms()
        >>> opt_state = tx.init({"w": jnp.zeros(())})
        >>> with gg.writers.JsonlWriter("example.jsonl") as writer:
        ...     for norm in [1.0, 2.0]:
        ...         _, opt_state = tx.update({"w": jnp.array(norm)}, opt_state)
        ...         writer.write(opt_state, loss=norm / 4)
        >>> gg.load_history("example.jsonl").losses.tolist()
        [0.25, 0.5]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = local_path(path, "path").absolute()
        self._file: LogFile | None = None
        self._headers: dict[Identity, tuple[int, Any]] = {}
        """For each source, its key in the records and what its latest header said."""
        self._dtypes: dict[int, str] = {}
        require_log(self.path)

    def _write(self, parts: Sequence[NewPart]) -> None:
        self._file = self._file or LogFile(self.path)
        try:
            self._file.append(line for part in parts for line in self._lines(part))
        except BaseException:
            self._headers.clear()
            raise

    def _lines(self, part: NewPart) -> Iterator[bytes]:
        identity, history, _ = part.source
        if self._dtypes.get(part.number) != "float64":
            self._dtypes[part.number] = "float32" if fits_float32(history) else "float64"
        dtype = self._dtypes[part.number]
        key, written = self._headers.get(identity, (len(self._headers), None))
        if (header := (history.paths, history.stacked, dtype)) != written:
            yield header_line(key, identity, history, dtype)
            self._headers[identity] = key, header
        for entry in part.news.entries:
            yield record_line(key, history, entry, dtype)

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
