"""The host's part: which faults deserve a capture, and saving one without stopping the run."""

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optax_gradguard._storage.captures import Capture, CaptureFiles
from optax_gradguard._text.escaping import printable
from optax_gradguard.debug._capture.faults import HELD, NEW, SKIPS, UPDATES, VALUES, Check

_MOST_FAILED_SAVES = 10


class Saver:
    """Keeps the captures of one wrapped step.

    A metric may be NaN at every step of a healthy run, as the mean return is before an episode
    ends. So that it cannot use up the limit, the first step that does harm may take the place of a
    last capture that only repeats earlier ones.

    Attributes:
        calls: For each file of `run`, what `explain` needs to make that call again.
        first_harm: The first file whose step was skipped or spoiled the state.
        first_failure: Why a save failed before any had succeeded.
    """

    def __init__(self, directory: Path, limit: int) -> None:
        self.run, self.limit = CaptureFiles(directory), limit
        self.calls: list[Any] = []
        self.first_harm: int | None = None
        self.first_failure: str | None = None
        self._failures = 0
        self._reasons: set[str] = set()
        self._last_is_spare = False
        self._spoiled: dict[Any, set[Any]] = {}
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return not self.has_room(is_harm=True)

    def has_room(self, is_harm: bool) -> bool:
        has_place = len(self.calls) < self.limit or (is_harm and self._last_is_spare)
        return has_place and self._failures < _MOST_FAILED_SAVES

    def faults(self, check: Check, codes: np.ndarray, member: Any = ()) -> list[int]:
        """The results that are at fault, leaving out what only follows from an earlier fault.

        Once a step has left a NaN in the params, every later loss and gradient is NaN too.
        """
        if not np.count_nonzero(codes & NEW):
            self._spoiled.pop(member, None)
            return []
        results, new = check.results, np.flatnonzero(codes & NEW).tolist()
        held = {results[row].keys for row in np.flatnonzero(codes & HELD).tolist()}
        still_spoiled = self._spoiled.get(member, set()) & held
        in_state = [row for row in new if results[row].measure == VALUES and check.is_state[row]]
        self._spoiled[member] = still_spoiled | {results[row].keys for row in in_state}
        if still_spoiled:
            return in_state + [row for row in new if results[row].measure in (SKIPS, UPDATES)]
        return new

    def save(self, make: Callable[[], tuple[Capture, Any]], is_harm: bool) -> None:
        """Saves the capture that `make` gives, if there is room, or warns that it could not."""
        with self._lock:
            if not self.has_room(is_harm):
                return
            try:
                self._keep(*make(), is_harm)
            except Exception as error:
                self._failures += 1
                cause = printable(f"{type(error).__name__}: {error}")
                if not self.calls:
                    self.first_failure = self.first_failure or cause
                if self._failures == 1 or self.is_full:
                    then = " It will not try again." if self.is_full else ""
                    warn(f"capture could not save a failed step, and trains on ({cause}).{then}")

    def _keep(self, capture: Capture, call: Any, is_harm: bool) -> None:
        if len(self.calls) < self.limit:
            self.run.write(capture, len(self.calls))
            self.calls.append(call)
        else:
            self.run.write(capture, len(self.calls) - 1)
            self.calls[-1] = call
        if is_harm and self.first_harm is None:
            self.first_harm = len(self.calls) - 1
        self._last_is_spare = self.first_harm is None and self._reasons.issuperset(capture.reasons)
        self._reasons.update(capture.reasons)


def summarise(reasons: Sequence[str]) -> str:
    """The first few reasons, as part of a sentence."""
    more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
    return "; ".join(reasons[:3]) + more


def warn(message: str) -> None:
    """Warns, and never raises, even where warnings are errors."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        print(message, file=sys.stderr)
