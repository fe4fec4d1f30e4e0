"""Arrays in the host's memory, as an offloaded optimizer state has. A device cannot read them."""

from typing import Any

import jax


def is_offloaded(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(tree: Any) -> Any:
    """The same traced arrays, with those that are offloaded brought to the device."""
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if is_offloaded(x) else x, tree
    )


@jax.jit
def copies_of(arrays: list[Any]) -> list[Any]:
    """A copy of each array, in the same kind of memory."""
    return [
        jax.device_put(on_device(x).copy(), jax.memory.Space.Host) if is_offloaded(x) else x.copy()
        for x in arrays
    ]
