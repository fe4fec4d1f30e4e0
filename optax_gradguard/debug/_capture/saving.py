"""The host's part: which faults deserve a capture, and saving one without stopping the run."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._jax.callbacks import warn_and_go_on
from optax_gradguard._storage.captures import Capture, CaptureFiles
from optax_gradguard._text.escaping import printable
from optax_gradguard.debug._capture.faults import HELD, NEW, SKIPS, UPDATES, VALUES, FaultCheck

# Each try copies all arguments to the host, which would slow a run on a full disk for good.
_MOST_FAILED_SAVES = 10
# A step may return hundreds of metrics that fail one by one, and a capture holds a whole model.
_MOST_OVER_LIMIT = 10


class SavedCall(NamedTuple):
    """What is remembered of one file."""

    call: Any
    """What `explain` needs to make that call again."""
    is_harm: bool
    """Whether the step was skipped, raised or spoiled the state."""
    is_repeat: bool
    """Whether an earlier capture has the same kind of failure."""


class Saver:
    """Keeps the captures of one wrapped step.

    Some failures are routine, as a loss scale's overflows are, or a mean return of NaN before an
    episode ends. So that they cannot use up the limit, a new kind of failure takes the place of the
    latest repeat. With no repeat to replace, it goes over the limit.

    Attributes:
        first_failure: Why the first save failed, if one did.
        why_unwatched: Why a call could not be checked, if one could not.
    """

    def __init__(self, directory: Path, limit: int) -> None:
        self.files, self.limit = CaptureFiles(directory), limit
        self.saved: list[SavedCall] = []
        self.first_failure: str | None = None
        self.why_unwatched: str | None = None
        self._failures = 0
        self._kinds: set[Hashable] = set()
        self._spoiled: dict[Any, set[Any]] = {}
        self._lock = threading.Lock()

    def index_for(self, kinds: frozenset[Hashable]) -> int | None:
        """The file that a failure would be saved in, if any."""
        count = len(self.saved)
        if self._failures >= _MOST_FAILED_SAVES or (count >= self.limit and kinds <= self._kinds):
            return None
        repeats = [i for i, x in enumerate(self.saved) if x.is_repeat and count >= self.limit]
        return repeats[-1] if repeats else min(count, self.limit + _MOST_OVER_LIMIT - 1)

    def faults(self, check: FaultCheck, codes: np.ndarray, member: Any = ()) -> list[int]:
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

    def save(
        self, make: Callable[[], tuple[Capture, Any]], kinds: frozenset[Hashable], is_harm: bool
    ) -> None:
        """Saves the capture that `make` gives, if there is room, or warns that it could not."""
        with self._lock:
            if (index := self.index_for(kinds)) is None:
                return
            try:
                capture, call = make()
                self.files.write(capture, index)
            except Exception as error:
                self._failures += 1
                cause = _cause(error)
                self.first_failure = self.first_failure or cause
                if self._failures in (1, _MOST_FAILED_SAVES):
                    then = " It will not try again." if self._failures > 1 else ""
                    message = f"capture could not save a failed step, and trains on ({cause})."
                    warn_and_go_on(message + then)
            else:
                self.saved[index : index + 1] = [SavedCall(call, is_harm, kinds <= self._kinds)]
                self._kinds |= kinds

    @contextlib.contextmanager
    def training_on(self) -> Iterator[None]:
        """Turns an error of our own check into one warning."""
        try:
            yield
        except Exception as error:
            if self.why_unwatched is None:
                self.why_unwatched = _cause(error)
                warn_and_go_on(f"capture cannot watch this step, and trains on. {_cause(error)}")


def summarise(reasons: Sequence[str]) -> str:
    """The first few reasons, as part of a sentence."""
    more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
    return "; ".join(reasons[:3]) + more


def _cause(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}")
