"""Calling a step and checking it: from a Python loop, or inside a compiled one."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.leaves import is_array
from optax_gradguard._jax import scopes
from optax_gradguard._jax.callbacks import after_everywhere, offer_to_host
from optax_gradguard._jax.offloading import is_offloaded
from optax_gradguard._jax.primitives import is_ref
from optax_gradguard._storage.captures import Capture
from optax_gradguard.debug._capture.faults import NEW, FaultCheck
from optax_gradguard.debug._capture.layout import ArgumentLayout, is_traced
from optax_gradguard.debug._capture.leaves import ArgumentTypes, plain_arrays
from optax_gradguard.debug._capture.pending import PendingSteps
from optax_gradguard.debug._capture.saving import Saver

ERROR_REASON = "an error"
# Enough for batches of many lengths. An entry that is dropped costs one more compile.
_MOST_REMEMBERED = 32


class _Call(NamedTuple):
    """One call of the step."""

    number: int
    layout: ArgumentLayout
    leaves: list[Any]
    kept: list[Any]
    """The leaves as they went in, safe from the step."""

    def capture(self, reasons: Sequence[str]) -> tuple[Capture, Any]:
        argument_types = ArgumentTypes.of(self.layout.paths, self.kept)
        entries = argument_types.filled(jax.device_get(plain_arrays(self.kept)))
        return Capture(entries, reasons, self.number), (argument_types, self.layout)


class StepCaller:
    """Calls a step, and gives the arguments of the calls that fail to a `Saver`.

    The device checks each step. In a Python loop, the host reads the answer a step or two later.
    While tracing, a branch of the program calls the host.
    """

    def __init__(self, step_fn: Callable[..., Any], saver: Saver) -> None:
        self.step_fn, self.saver, self.pending = step_fn, saver, PendingSteps()
        self.calls = 0
        self._layouts: list[tuple[Any, ArgumentLayout]] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        # With one step still queued the device stays busy, and old arguments do not pile up.
        self.pending.settle(leave=1)
        tree, call = (*args, kwargs) if kwargs else args, None
        with self.saver.training_on():
            leaves, structure = jax.tree.flatten(tree)
            key = [*map(type, leaves)], structure
            layout = _remember(
                self._layouts, key, lambda: ArgumentLayout(self.step_fn, tree, bool(kwargs))
            )
            call = _Call(self.calls, layout, leaves, layout.keep(leaves))
        if call is None:
            return self.step_fn(*args, **kwargs)

        fused, check, codes = call.layout.fused, None, None
        try:
            if fused:
                result, check, codes = fused(call.leaves, call.kept)
            else:
                result = self.step_fn(*args, **kwargs)
        except Exception as error:
            self.pending.settle()
            self._save_error(call, error)
            raise
        with self.saver.training_on():
            if check is None:
                return self._watch(call, tree, result)
            if codes is not None and not self._read_later(call, check, codes):
                self._offer(call, check, codes, will_wait=False)
        return result

    def _watch(self, call: _Call, tree: Any, result: Any) -> Any:
        """Checks a step that has no check compiled into it. Gives the result to return."""
        _, layout, leaves, kept = call
        if layout.is_changed_in_place is None:
            layout.is_changed_in_place = layout.was_changed(leaves, tree)
        after, shape = jax.tree.flatten((result, tree if layout.is_changed_in_place else None))
        read = [x[...] if is_ref(x) else x for x in after] if layout.refs else after
        key = [*map(type, read)], [getattr(x, "shape", None) for x in kept + read], shape
        check = _remember(layout.checks, key, lambda: layout.check(kept, shape, read))
        if not check.results:
            return result
        with jax.named_scope(scopes.HOST):
            codes = check.codes(*check.operands(layout.readable(kept), read))
        if self._read_later(call, check, codes):
            return result

        # The caller may drop any result, so each one that was checked waits for the host.
        given, can_wait = {*map(id, leaves)}, not any(map(is_offloaded, after))
        checked = check.results if can_wait and not layout.is_changed_in_place else []
        places = [leaf.position for leaf in checked]
        waiting = [i for i in places if is_traced(after[i]) and id(after[i]) not in given]
        done = self._offer(call, check, codes, will_wait=bool(waiting))
        if done is None:
            return result
        for i, x in zip(waiting, after_everywhere(done, [after[i] for i in waiting]), strict=True):
            after[i] = x
        return jax.tree.unflatten(shape, after)[0]

    def _read_later(self, call: _Call, check: FaultCheck, codes: jax.Array) -> bool:
        """Leaves the codes for the host to read, if they are real and this process has them."""
        if call.layout.is_traced or is_traced(codes) or not codes.is_fully_addressable:
            return False
        self.pending.add(codes, functools.partial(self._judge, call._replace(leaves=[]), check))
        if self.calls == 1:  # This call has just waited for the compiler anyway.
            self.pending.settle()
        return True

    def _judge(self, call: _Call, check: FaultCheck, codes: jax.Array) -> None:
        try:
            with jax.transfer_guard_device_to_host("allow"):
                found = np.asarray(codes)
        except Exception as error:  # The step raised late. Its caller hears of it from the results.
            return self._save_error(call, error)
        if rows := self.saver.faults(check, found):
            make = functools.partial(call.capture, call.layout.reasons(check, rows))
            self.saver.save(make, check.kinds(found), check.is_harm(rows))

    def _save_error(self, call: _Call, error: Exception) -> None:
        if any(map(is_traced, call.kept)):
            return
        try:
            jax.block_until_ready(call.layout.readable(call.kept))
        except Exception:
            return  # The error is that of an earlier step, whose results these are.
        name = type(error).__name__
        kind = name, re.sub(r"\d", "", str(error))
        make = functools.partial(call.capture, [f"{ERROR_REASON} ({name})"])
        self.saver.save(make, frozenset([kind]), is_harm=True)

    def _offer(
        self, call: _Call, check: FaultCheck, codes: jax.Array, will_wait: bool
    ) -> jax.Array | None:
        layout, kept = call.layout, call.kept
        settings = [
            (jax.typeof(x) if isinstance(x, jax.Array) else x.dtype)
            if is_array(x)
            else (x if isinstance(x, int | float | complex | str) else id(x))
            for x in kept
        ]
        # Under a `vmap` outside `jit` this runs at every step, and must not be compiled anew.
        offer = _remember(
            layout.offers, (check, settings), lambda: self._sender(layout, check, kept)
        )
        with jax.named_scope(scopes.HOST):
            return offer(codes, plain_arrays(kept), will_wait)

    def _sender(
        self, layout: ArgumentLayout, check: FaultCheck, kept: list[Any]
    ) -> Callable[..., Any]:
        argument_types, saver = ArgumentTypes.of(layout.paths, kept), self.saver

        def wants(member: Any, device: Any, codes: np.ndarray) -> bool:
            rows = saver.faults(check, codes, (member, device))
            return bool(rows) and saver.index_for(check.kinds(codes)) is not None

        def take(member: Any, device: Any, codes: np.ndarray, arrays: list[Any]) -> None:
            rows = np.flatnonzero(codes & NEW).tolist()

            def make() -> tuple[Capture, Any]:
                reasons = layout.reasons(check, rows)
                capture = Capture(argument_types.filled(arrays), reasons, None, member, device)
                return capture, (argument_types, layout)

            saver.save(make, check.kinds(codes), check.is_harm(rows))

        @functools.partial(jax.jit, static_argnums=2)
        def offer(codes: jax.Array, arrays: list[Any], will_wait: bool) -> jax.Array | None:
            is_due = jnp.any(codes & NEW > 0)
            return offer_to_host(is_due, codes, arrays, wants, take, will_wait=will_wait)

        return offer


def _remember(known: list[tuple[Any, Any]], key: Any, make: Callable[[], Any]) -> Any:
    """A small cache, for keys that can be compared but need not have a hash."""
    for other, value in known:
        if other == key:
            return value
    value = make()
    known[:] = [(key, value), *known[: _MOST_REMEMBERED - 1]]
    return value
