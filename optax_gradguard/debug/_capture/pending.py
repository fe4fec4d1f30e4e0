"""Steps that a Python loop has started, and whose verdict the host has not read yet."""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax

# How late the last step of a loop may be saved. Much less would take time from the loop.
_POLL_SECONDS = 0.05
_ALL: "weakref.WeakSet[PendingSteps]" = weakref.WeakSet()


class PendingSteps:
    """Hands each step's codes to a function once they are ready, in the order of the steps."""

    def __init__(self) -> None:
        self._steps: collections.deque[tuple[Any, Callable[..., None]]] = collections.deque()
        self._lock = threading.RLock()
        self._is_watched = False
        _ALL.add(self)

    def add(self, codes: jax.Array, judge: Callable[[jax.Array], None]) -> None:
        with self._lock:
            self._steps.append((codes, judge))
            self.settle(leave=len(self._steps))
            if self._steps and not self._is_watched:
                # The loop may end here. Python waits for this thread before it exits.
                threading.Thread(target=self._watch, name="gradguard capture", daemon=False).start()
                self._is_watched = True

    def settle(self, leave: int = 0) -> None:
        """Judges the steps that have finished, and waits until at most `leave` have not."""
        with self._lock:
            while self._steps and (len(self._steps) > leave or self._steps[0][0].is_ready()):
                codes, judge = self._steps.popleft()
                judge(codes)

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self.settle(leave=len(self._steps))
                if not self._steps:
                    self._is_watched = False
                    return


def settle_all() -> None:
    """Waits for the steps of every wrapper in this process."""
    for pending in list(_ALL):
        pending.settle()
