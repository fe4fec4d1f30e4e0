"""Losses whose value or gradient is not finite, each with its right answer.

`fn, args = case.build()` gives a loss that is differentiated with respect to `args[0]`. The line at
fault ends in `# origin`; where two do, either is right. A phase of `None` marks a clean program.
The answers are model-labelled, from how each fault was planted.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    build: Callable
    phase: str | None
    iterations: tuple[int, ...]

    @property
    def file(self):
        return self.build.__code__.co_filename

    @property
    def lines(self):
        lines, start = inspect.getsourcelines(self.build)
        return {start + i for i, text in enumerate(lines) if text.rstrip().endswith("# origin")}

    def is_answered_by(self, origin):
        if self.phase is None or origin is None:
            return self.phase is None and origin is None
        found = origin.file, origin.phase, origin.iterations
        return found == (self.file, self.phase, self.iterations) and origin.line in self.lines


class Cases(dict):
    """Cases by name. Calling it gives a decorator that adds one."""

    def __call__(self, phase, iterations=()):
        def add(build):
            self[build.__name__] = Case(build, phase, iterations)
            return build

        return add
