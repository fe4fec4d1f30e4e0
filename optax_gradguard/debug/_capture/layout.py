"""What is known of the calls of a step whose arguments have one structure."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.leaves import is_array, is_nnx
from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._jax import scopes
from optax_gradguard._jax.callbacks import warn_and_go_on
from optax_gradguard._jax.jaxprs import walk
from optax_gradguard._jax.jits import donations_of_plain_jit, is_filter_jit
from optax_gradguard._jax.offloading import copies_of, is_offloaded
from optax_gradguard._jax.primitives import is_ref
from optax_gradguard.debug._calls.arguments import argument_names
from optax_gradguard.debug._capture.faults import FaultCheck, scored_leaves
from optax_gradguard.debug._capture.leaves import ties_of


class ArgumentLayout:
    """One structure of arguments. Any keyword arguments are a dict at its end.

    Attributes:
        fused: For a plainly jitted step, one program that runs it and checks it. See `_fuse`.
    """

    def __init__(self, step_fn: Callable[..., Any], tree: Any, has_keywords: bool) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.has_keywords, self.ties = has_keywords, ties_of(tree)
        self.paths = ["".join(keys) for keys, _ in flatten_with_keys(tree)]
        self.refs = [i for i, x in enumerate(leaves) if is_ref(x)]
        self.is_traced = any(map(is_traced, leaves))
        self.is_changed_in_place: bool | None = None
        self.checks: list[tuple[Any, FaultCheck]] = []
        self.offers: list[tuple[Any, Callable[..., Any]]] = []
        self._names = [*argument_names(step_fn, len(tree) - has_keywords), "kwargs"]
        self._arrays = [
            i for i, x in enumerate(leaves) if isinstance(x, jax.Array) and not is_ref(x)
        ]
        self._on_host = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray)]
        self._donated: set[int] = set()
        self._previous: Sequence[Any] | None = None
        self._copy = copies_of
        self.fused: Callable[[list[Any], list[Any]], Any] | None = None
        is_plain = not (self.is_traced or self.refs or any(map(is_offloaded, leaves)))
        if is_plain and jax.process_count() == 1:
            self._fuse(step_fn, tree)
        for path, leaf in zip(self.paths, leaves, strict=True):
            if is_nnx(leaf) and not is_array(leaf):
                warn_and_go_on(
                    f"capture cannot see or save the arrays in args{path}, which is no pytree."
                )

    def _fuse(self, step_fn: Callable[..., Any], tree: Any) -> None:
        """Compiles the check into the step, which spares each call a second dispatch.

        `fused(leaves, kept)` gives the result, the check and its codes. It puts into `kept` the
        buffers that were donated, which come back unchanged in place of a copy.
        """
        donated = donations_of_plain_jit(step_fn, *self._split(tree))
        if donated is None or (donated and _may_raise(step_fn, *self._split(tree))):
            return

        def program(others: list[Any], given_up: list[Any]) -> Any:
            leaves = list(others)
            for i, x in zip(donated, given_up, strict=True):
                leaves[i] = x
            args, kwargs = self._split(self.structure.unflatten(leaves))
            result = step_fn(*args, **kwargs)
            with jax.named_scope(scopes.HOST):
                after, shape = jax.tree.flatten((result, None))
                check = self.check(leaves, shape, after)
                codes = check.codes(*check.operands(leaves, after)) if check.results else None
                # JAX hands a donated buffer to the first result of its shape.
                return [x.copy() for x in given_up], result, check, codes

        if is_filter_jit(step_fn):
            jitted = eqx.filter_jit(program, donate="all-except-first" if donated else "none")
        else:
            jitted = jax.jit(program, donate_argnums=1)

        def fused(leaves: list[Any], kept: list[Any]) -> Any:
            others = list(leaves)
            for i in donated:
                others[i] = None
            old, *rest = jitted(others, [leaves[i] for i in donated])
            for i, x in zip(donated, old, strict=True):
                kept[i] = x
            return rest

        self.fused, self._arrays = fused, sorted({*self._arrays} - {*donated})

    def _split(self, tree: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (tree[:-1], tree[-1]) if self.has_keywords else (tree, {})

    def keep(self, leaves: list[Any]) -> list[Any]:
        """The leaves, safe from the step and from what follows it.

        Nothing tells which arrays any function, or the rest of the loop, donates. So the first
        call copies them all, and later calls copy those whose forerunners were deleted.
        """
        if self._previous is None:
            copied = self._arrays
        else:
            self._donated.update(i for i in self._arrays if self._previous[i].is_deleted())
            copied = sorted(self._donated)
        self._previous = None if self.is_traced else leaves
        kept = list(leaves)
        if copied:
            for i, copy in zip(copied, self._copies([leaves[i] for i in copied]), strict=True):
                kept[i] = copy
        for i in self.refs:
            kept[i] = leaves[i][...]
        for i in self._on_host:  # A loader may write its next batch into the same array.
            if leaves[i].flags.writeable:
                kept[i] = leaves[i].copy()
        return kept

    def readable(self, kept: list[Any]) -> list[Any]:
        """Has zeros for what the step has begun to donate, so that it can still be checked."""
        lost = [i for i in self._arrays if not is_traced(kept[i]) and kept[i].is_deleted()]
        if not lost:
            return kept
        return [jnp.zeros(x.shape, x.dtype) if i in lost else x for i, x in enumerate(kept)]

    def was_changed(self, leaves: list[Any], tree: Any) -> bool:
        """Whether the step changes its arguments in place, as one of Flax nnx does."""
        now = jax.tree.leaves(tree)
        has_variables = any(map(is_nnx, jax.tree.leaves(tree, is_leaf=is_nnx)))
        return bool(self.refs) or has_variables or [*map(id, now)] != [*map(id, leaves)]

    def check(self, kept: list[Any], structure: Any, after: list[Any]) -> FaultCheck:
        returned, again = structure.children()
        results = scored_leaves(structure, after)
        if again != self.structure:
            # Arguments whose structure the step has changed are matched by name.
            return FaultCheck(scored_leaves(self.structure, kept), results, len(after))
        return FaultCheck(scored_leaves(self.structure, kept), results, returned.num_leaves)

    def reasons(self, check: FaultCheck, rows: Sequence[int]) -> list[str]:
        def name(keys: Sequence[str]) -> str:
            if keys[0] == "[0]":
                return "result" + "".join(keys[1:])
            return self._names[int(keys[1][1:-1])] + "".join(keys[2:])

        return [check.words(row, name(check.results[row].keys)) for row in rows]

    def _copies(self, arrays: list[Any]) -> list[Any]:
        try:
            return self._copy(arrays)
        except ValueError:
            # One program cannot read arrays that lie on different sets of devices.
            self._copy = lambda arrays: [copies_of([x])[0] for x in arrays]
            return self._copy(arrays)


def _may_raise(step_fn: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether a jitted step can stop half way, which would lose the arrays that it was donated."""
    program = eqx.filter_make_jaxpr(step_fn)(*args, **kwargs)[0]
    names = (eqn.primitive.name for body in walk(program) for eqn in body.eqns)
    return jax.debug_nans.value or any("callback" in name for name in names)


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)
