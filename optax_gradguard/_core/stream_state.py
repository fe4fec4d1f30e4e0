"""The state of `stream`. It is a stored format: see docs/formats.md before changing a field."""

from typing import Any, NamedTuple

import jax


class StreamState(NamedTuple):
    """State of `writers.stream`. Every reader and writer looks through it, to `inner_state`.

    Attributes:
        manifest: Private: the name of the source, and the format version.
        loss_steps: Private: the step of each kept loss, or 0. Step `s` is in slot `s % every`.
        losses: Private: the `value=` of the steps since the last write.
        inner_state: The state of the transformation that is logged.
    """

    manifest: jax.Array
    loss_steps: jax.Array
    losses: jax.Array
    inner_state: Any
