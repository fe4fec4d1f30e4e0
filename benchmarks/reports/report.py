"""What a reduced report is, and what the reductions share."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Build = Callable[[bool], tuple[Callable[..., Any], tuple[Any, ...]]]


@dataclasses.dataclass(frozen=True)
class Report:
    """`build(cured)` gives a function and its arguments. Its docstring is the cause."""

    build: Build
    url: str
    whole_step: bool
    """The function is a training step. Otherwise it is a loss of its first argument."""

    @property
    def name(self) -> str:
        return self.build.__name__

    @property
    def file(self) -> str:
        return self.build.__code__.co_filename

    @property
    def lines(self) -> set[int]:
        lines, start = inspect.getsourcelines(self.build)
        return {start + i for i, text in enumerate(lines) if text.rstrip().endswith("# origin")}

    def program(self, *, cured: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """What the reporter ran: the step, or the loss with its gradient."""
        fn, args = self.build(cured)
        return fn if self.whole_step else jax.value_and_grad(fn), args

    def is_finite(self, *, cured: bool) -> bool:
        fn, args = self.program(cured=cured)
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(fn)(*args)))


class Reports(list[Report]):
    """Calling it with a thread's address gives a decorator that adds that thread's reduction."""

    def __call__(self, url: str, *, whole_step: bool = False) -> Callable[[Build], Build]:
        def add(build: Build) -> Build:
            self.append(Report(build, url, whole_step))
            return build

        return add


def normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    """Seeded by NumPy, so that the numbers are the same on every JAX and backend."""
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def integers(seed: int, high: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).integers(high, size=shape), jnp.int32)


def init_mlp(*sizes: int) -> list[dict[str, jax.Array]]:
    return [
        {"w": normal(100 + i, m, n, scale=m**-0.5), "b": jnp.zeros(n)}
        for i, (m, n) in enumerate(itertools.pairwise(sizes))
    ]


def mlp(params: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]
