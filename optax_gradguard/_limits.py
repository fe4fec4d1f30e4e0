"""The largest input that is taken. Below each limit, time and memory grow in step with it."""

from typing import NamedTuple


class LimitError(ValueError):
    """An input that is sound, but too large. Its message is whole sentences."""


class Limit(NamedTuple):
    """The most that there may be of something, and what to do about more."""

    most: int
    what: str
    remedy: str

    def check(self, count: float) -> None:
        if count > self.most:
            raise LimitError(f"That is over the limit of {self.most:,} {self.what}. {self.remedy}")


# The largest published models have about 100,000 arrays, counting each expert of each layer.
ROWS = Limit(
    1_000_000,
    "leaves, counting each stacked layer",
    "Narrow `stacked`, or track a part of the model.",
)
# Long runs have a few million steps, and reading takes about 400 bytes for each beside its norms.
STEPS = Limit(100_000_000, "recorded steps of one state", "Record fewer, or split the log.")
# Sums and differences of steps must fit in 64 bits. A time in nanoseconds still passes for a step.
STEP_NUMBER = Limit(2**62, "for the number of a step", "Number the steps from 1.")
# A scalar for each leaf needs some thousands, and a name for each batch one for each step.
SCALAR_NAMES = Limit(
    1_000_000,
    "names of scalars or events of one state",
    "Log each value under the same name at every step.",
)
# Each takes a table of steps by leaves. Fewer than 20 are declared.
SIGNAL_NAMES = Limit(
    256, "names of signals and marks of one state", "Use the same names at every step."
)
# A history is a table of steps by all the leaves that ever were, so its size can be the square of
# the log's. Real logs fill a tenth of it or more.
CELLS_FOR_EACH_VALUE = Limit(
    64,
    "cells of steps by leaves for each value that a large log holds",
    "Its leaves change too often: give each model a name or a log of its own.",
)
# Sweeps on one accelerator have up to a few thousand seeds.
SOURCES = Limit(100_000, "states and members of a sweep", "Write or read a part of the sweep.")
# An optimizer is about 10 levels deep, and Python's stack ends at about 1,000.
TREE_DEPTH = Limit(200, "levels of nesting in a tree of states", "Pass the optimizer's state only.")

LONGEST_LINE = 32 * 2**20
"""In characters. That holds a step of `stabilize` with 300,000 leaves."""
DEEPEST_LINE = 32
"""The levels of nesting in a line of a log, which needs 4. Python's parser recurses for each."""
