"""`find_step_origin`: from a training step, or a whole run, to the line at fault."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optax_gradguard._jax.replay.driver import run_compiled
from optax_gradguard._jax.replay.program import Program
from optax_gradguard._jax.replay.source import calling_frame, is_ours
from optax_gradguard._jax.replay.unsharding import outside_mesh, unshard
from optax_gradguard.debug._calls.arguments import plain_settings
from optax_gradguard.debug._calls.step import StepCall
from optax_gradguard.debug._origins.derivatives import describe_in_step
from optax_gradguard.debug._origins.earliest import earliest
from optax_gradguard.debug._origins.marking import MarkedReplay
from optax_gradguard.debug._origins.origin import NanOrigin
from optax_gradguard.debug._origins.purifying import purify
from optax_gradguard.debug._origins.reporting import locate_or_say_why, report
from optax_gradguard.debug._origins.roles import is_transposed, outer_vmaps
from optax_gradguard.debug._origins.search import Birth, find_birth
from optax_gradguard.debug._origins.taint import inherited, may_be_carried, only_carried


def find_step_origin(step_fn: Callable[..., Any], *args: Any) -> NanOrigin | None:
    """Finds the line at which a training step, or a whole scanned run, stops being finite.

    Replays `step_fn(*args)`, with its key splits, rollouts, optimizer and model state, and follows
    the first bad value that reaches a result back to its birth. A value that a guard or
    `optax.apply_if_finite` holds back counts too. One that the arguments held already and that the
    step only carries, such as a bound of Inf, does not.

    Args:
        step_fn: can be traced by `jax.jit`, and may be jitted already. Its prints, logs and
            captures are left out of the replay, as is an `io_callback` whose result is not needed.
        *args: its arguments as they went into the step that failed. They are neither donated nor
            changed. What the step changes in an nnx model or a `jax.Ref` counts as a result.

    Returns:
        `None` if no bad value reaches a result or a guard, and otherwise a `NanOrigin` to print.

    Raises:
        TypeError: if `step_fn` is not callable, or this is called under `jit`. Errors from
            `step_fn` itself pass through unchanged.
        ValueError: if an argument was donated, or the step has no floating-point result.

    Examples:
        >>> tx = optax.adam(0.1, eps=0.0)
        >>> def step(params, opt_state):
        ...     grads = jax.grad(jnp.vdot)(params, jnp.array([1.0, 0.0]))
        ...     updates, opt_state = tx.update(grads, opt_state)
        ...     return optax.apply_updates(params, updates), opt_state
        >>> origin = gg.find_step_origin(step, jnp.ones(2), tx.init(jnp.ones(2)))
        >>> origin.phase, origin.primitive, origin.operands, origin.affected
        ('update', 'div', (0.0, 0.0), ('result[0]',))
    """
    caller = calling_frame()
    with plain_settings():
        call = StepCall(step_fn, args)
        with outside_mesh():
            jaxpr, inputs = unshard(call.jaxpr, call.arrays)
            program = Program(purify(jaxpr, inputs, alarm=True))
            call.require_results(program)
            # The replay takes its loops from this run, so that a long one is not repeated.
            loops = [slot for op in program.ops if op.loop for slot in op.inputs + op.outputs]
            known = run_compiled(program, inputs, [*program.outputs, *loops])
            faults = _Faults(program, inputs, known)
            if not any(map(np.any, faults.bad)):
                return None

            def locate(fused: bool) -> NanOrigin | None:
                replay = MarkedReplay(
                    program, inputs, given={s: known[s] for s in loops}, fused=fused
                )
                if (found := faults.first(replay, call.is_mask)) is None:
                    return None
                birth, masks = found
                operation = birth.result and describe_in_step(birth.result)
                in_gradient = any(is_transposed(e.producer) for e in birth.computed)
                return dataclasses.replace(
                    report(birth, operation, call, caller, loss_is_finite=in_gradient),
                    member=member_of(birth, program),
                    affected=faults.names(call.result_names, masks),
                    _of_step=True,
                )

            affected = faults.names(call.result_names, faults.bad)
            unknown = NanOrigin(phase="forward", affected=affected, hint="", _of_step=True)
            return locate_or_say_why(locate, unknown)


class _Faults:
    """The bad elements in the results of a step, of which the last is the alarm."""

    def __init__(self, program: Program, inputs: Sequence[Any], known: dict[int, Any]) -> None:
        self._program, self._inputs = program, inputs
        self.bad = [~np.isfinite(np.asarray(known[slot])) for slot in program.outputs]

    def first(
        self, replay: MarkedReplay, is_mask: Callable[[int], bool]
    ) -> tuple[Birth, list[np.ndarray]] | None:
        """The birth of the first one that is a fault, and all that may be."""

        def search(masks: list[np.ndarray]) -> tuple[Birth, list[np.ndarray]]:
            pairs = zip(self._program.outputs, masks, strict=True)
            wanted = {slot: mask for slot, mask in pairs if mask.any()}
            return find_birth(earliest(replay, wanted), is_mask), masks

        birth, _ = found = search(self.bad)
        is_fault = birth.given is None and birth.result and not is_ours(birth.result.producer.path)
        doubtful = itertools.compress(self.bad[:-1], may_be_carried(self._program, self._inputs))
        if is_fault and not any(map(np.any, doubtful)):
            return found
        # Telling what is only carried takes one more run, so it waits until there is a doubt.
        carried = [*only_carried(self._program, self._inputs)[:-1], np.False_]
        used = [bad & ~mask for bad, mask in zip(self.bad, carried, strict=True)]
        if is_fault:
            return birth, used
        if not any(map(np.any, used)):
            return None
        birth, _ = found = search(used)
        if birth.given is None or birth.given.slot in birth.given.replay.program.constants:
            return found
        # An old NaN, as in a running mean of the loss, must not hide a new one.
        old = inherited(self._program, self._inputs)
        new = [bad & ~mask for bad, mask in zip(used, old, strict=True)]
        return search(new) if any(map(np.any, new)) else found

    @staticmethod
    def names(names: Sequence[str], masks: Sequence[np.ndarray]) -> tuple[str, ...]:
        padded = [*names, *["a reference"] * (len(masks) - 1 - len(names))]
        return tuple(name for name, mask in zip(padded, masks, strict=False) if mask.any())


def member_of(birth: Birth, program: Program) -> tuple[int, ...]:
    """The index in each `vmap` around the whole training step, outermost first.

    A program does not say which axis of an array is a `vmap`'s. But members never mix, so it is
    the one whose size and index every element on the trail shares.
    """
    if not (computed := birth.computed):
        return ()
    gradient = [op for route in program.walk() if is_transposed(op := route[-1][1])]
    count = min(map(outer_vmaps, [computed[-1].producer, *(gradient or [computed[0].producer])]))
    shared: list[tuple[int, int]] | None = None
    for element in computed:
        axes = list(zip(element.replay.trail.marks[element.slot].shape, element.at, strict=True))
        if outer_vmaps(element.producer) < count or len(axes) < count:
            continue
        narrowed = axes if shared is None else _in_both(shared, axes)
        if len(narrowed) < count:
            break  # From here on, the value is the same for all members.
        shared = narrowed
    # If several axes are left, it is the first: `vmap` and `scan` put theirs in front.
    return tuple(index for _, index in (shared or [])[:count])


def _in_both(axes: list[tuple[int, int]], others: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [axis for i, axis in enumerate(axes) if axes[: i + 1].count(axis) <= others.count(axis)]
