"""Watching the calls of a step: from a Python loop, or inside a compiled one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.leaves import is_array
from optax_gradguard._jax import scopes
from optax_gradguard._jax.callbacks import after_everywhere, offer_to_host
from optax_gradguard._jax.primitives import is_ref
from optax_gradguard._storage.captures import Capture
from optax_gradguard.debug._capture.arguments import Template, plain_arrays
from optax_gradguard.debug._capture.faults import NEW, Check
from optax_gradguard.debug._capture.form import Form, is_traced
from optax_gradguard.debug._capture.pending import Pending
from optax_gradguard.debug._capture.saving import Saver

_MOST_REMEMBERED = 32


class Watcher:
    """Calls a step, and gives the arguments of the calls that fail to a `Saver`.

    The device checks each step. In a Python loop, the host reads the answer a step or two later.
    While tracing, a branch of the program calls the host.
    """

    def __init__(self, step_fn: Callable[..., Any], saver: Saver) -> None:
        self.step_fn, self.saver, self.pending = step_fn, saver, Pending()
        self.calls = 0
        self._forms: list[tuple[Any, Form]] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        # With one step still queued the device stays busy, and old arguments do not pile up.
        self.pending.settle(leave=1)
        tree = (*args, kwargs) if kwargs else args
        leaves, structure = jax.tree.flatten(tree)
        key = [*map(type, leaves)], structure
        form = _remember(self._forms, key, lambda: Form(self.step_fn, tree, bool(kwargs)))
        # Several processes must all run the same programs, and only one knows what was saved.
        if self.saver.is_full and jax.process_count() == 1:
            return form.fused(leaves, [*leaves])[0] if form.fused else self.step_fn(*args, **kwargs)
        kept = form.keep(leaves)
        if form.fused:
            result, check, codes = form.fused(leaves, kept)
            if codes is not None and not self._read_later(form, check, codes, kept):
                self._offer(form, check, codes, kept, will_wait=False)
            return result

        result = self.step_fn(*args, **kwargs)
        if form.is_changed_in_place is None:
            form.is_changed_in_place = form.was_changed(leaves, tree)
        after, shape = jax.tree.flatten((result, tree if form.is_changed_in_place else None))
        read = [x[...] if is_ref(x) else x for x in after] if form.refs else after
        key = [*map(type, read)], [getattr(x, "shape", None) for x in kept + read], shape
        check = _remember(form.checks, key, lambda: form.check(kept, shape, read))
        if not check.results:
            return result
        with jax.named_scope(scopes.HOST):
            codes = check.codes(*check.operands(form.readable(kept), read))
        if self._read_later(form, check, codes, kept):
            return result

        # The caller may drop any result, so each one that was checked waits for the host.
        given = {*map(id, leaves)}
        checked = [] if form.is_changed_in_place else [x.position for x in check.results]
        waiting = [i for i in checked if is_traced(after[i]) and id(after[i]) not in given]
        done = self._offer(form, check, codes, kept, will_wait=bool(waiting))
        if done is None:
            return result
        for i, x in zip(waiting, after_everywhere(done, [after[i] for i in waiting]), strict=True):
            after[i] = x
        return jax.tree.unflatten(shape, after)[0]

    def _read_later(self, form: Form, check: Check, codes: jax.Array, kept: list[Any]) -> bool:
        """Leaves the codes for the host to read, if they are real and this process has them."""
        if form.is_traced or is_traced(codes) or not codes.is_fully_addressable:
            return False
        self.pending.add(codes, functools.partial(self._judge, form, check, kept, self.calls))
        if self.calls == 1:  # This call has just waited for the compiler anyway.
            self.pending.settle()
        return True

    def _judge(
        self, form: Form, check: Check, kept: list[Any], call: int, codes: np.ndarray
    ) -> None:
        def make() -> tuple[Capture, Any]:
            template = Template.of(form.paths, kept)
            entries = template.filled(jax.device_get(plain_arrays(kept)))
            return Capture(entries, form.reasons(check, rows), call), (template, form)

        if rows := self.saver.faults(check, codes):
            self.saver.save(make, check.is_harm(rows))

    def _offer(
        self, form: Form, check: Check, codes: jax.Array, kept: list[Any], will_wait: bool
    ) -> jax.Array | None:
        settings = [
            (jax.typeof(x) if isinstance(x, jax.Array) else x.dtype)
            if is_array(x)
            else (x if isinstance(x, int | float | complex | str) else id(x))
            for x in kept
        ]
        # Under a `vmap` outside `jit` this runs at every step, and must not be compiled anew.
        offer = _remember(form.offers, (check, settings), lambda: self._sender(form, check, kept))
        with jax.named_scope(scopes.HOST):
            return offer(codes, plain_arrays(kept), will_wait)

    def _sender(self, form: Form, check: Check, kept: list[Any]) -> Callable[..., Any]:
        template, saver = Template.of(form.paths, kept), self.saver

        def wants(member: Any, device: Any, codes: np.ndarray) -> bool:
            rows = [] if saver.is_full else saver.faults(check, codes, (member, device))
            return bool(rows) and saver.has_room(check.is_harm(rows))

        def take(member: Any, device: Any, codes: np.ndarray, arrays: list[Any]) -> None:
            rows = np.flatnonzero(codes & NEW).tolist()

            def make() -> tuple[Capture, Any]:
                reasons = form.reasons(check, rows)
                capture = Capture(template.filled(arrays), reasons, None, member, device)
                return capture, (template, form)

            saver.save(make, check.is_harm(rows))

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
