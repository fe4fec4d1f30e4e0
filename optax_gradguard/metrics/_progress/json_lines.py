"""Progress as lines of JSON."""

import json
import time
from typing import Any, TextIO

from optax_gradguard._text.numbers import jsonable
from optax_gradguard.metrics._progress.base import BaseProgressBar

# In seconds: a job does not look hung, and a day adds under 10,000 lines to its log.
_LONGEST_SILENCE = 10.0


class JSONProgressBar(BaseProgressBar):
    """Writes progress for a log, as one strict JSON object a line.

    Each `set_postfix` writes a line, with `desc`, `n`, `total`, `elapsed` and the values. A value
    with one of those four names is written as `metrics/NAME`. NaN and Inf become the strings
    `"NaN"`, `"Infinity"` and `"-Infinity"`, which `float` reads. Steps that no line has covered
    are reported after ten seconds, and by `close`.

    Args:
        desc: What is in progress.
        total: The number of steps, if known.
        file: Where to write; by default, standard output. It is left open.

    Examples:
        >>> with gg.metrics.JSONProgressBar("train") as bar:
        ...     bar.update()
        ...     bar.set_postfix(rate=1e-8)
        {"desc": "train", "n": 1, "total": null, "elapsed": ..., "rate": 1e-08}
    """

    def __init__(
        self, desc: str = "", *, total: int | None = None, file: TextIO | None = None
    ) -> None:
        self.desc = desc
        self.total = total
        self.file = file
        self.reset()

    def update(self, n: int = 1) -> None:
        self.n += n
        if time.monotonic() - self._written_at >= _LONGEST_SILENCE:
            self.set_postfix()

    def set_postfix(self, /, **metrics: Any) -> None:
        self._written_n, self._written_at = self.n, time.monotonic()
        elapsed = round(self._written_at - self._started_at, 3)
        line = {"desc": self.desc, "n": self.n, "total": self.total, "elapsed": elapsed}
        for name, value in metrics.items():
            while name in line:
                name = f"metrics/{name}"
            line[name] = value
        print(json.dumps(jsonable(line), allow_nan=False), file=self.file, flush=True)

    def reset(self) -> None:
        self.n = self._written_n = 0
        self._started_at = self._written_at = time.monotonic()

    def close(self) -> None:
        if self.n != self._written_n:
            self.set_postfix()
