"""Telling, from a step's arguments and results, whether it was skipped or made a new NaN.

Each result that can show a fault gets a score: a guard's count of skips, or how many NaNs and Infs
an array holds. It is at fault if it scores more than the argument whose next value it is.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._core.leaves import is_array
from optax_gradguard._core.paths import Keys, has_norm
from optax_gradguard._jax.devices import on_one_cpu, on_one_device, settled
from optax_gradguard._run.find.finder import KINDS, find_states
from optax_gradguard.debug._calls.nnx_models import keys_as_in_states

NEW, HELD = 1, 2
"""The bits of a result's code: it scores more than before; it scored above zero before."""

VALUES, SKIPS, GRADIENTS, UPDATES = "values", "skips", "gradients", "updates"
_MOST_STACKED = 2**16
_WORDS = {
    VALUES: "a new NaN or Inf in {}",
    SKIPS: "a skip by {}",
    GRADIENTS: "a NaN or Inf that {} measured",
    UPDATES: "a NaN or Inf from the optimizer inside {}",
}


class Gauge(NamedTuple):
    """A leaf that has a score."""

    position: int
    measure: str
    keys: Keys
    """The path of the leaf or, for a count, of the state that keeps it."""
    shape: tuple[int, ...]


@jax.tree_util.register_static
class Check:
    """Compares the results of a step with its arguments, for one structure of both.

    Attributes:
        results: The leaves that are watched. Each has one code.
        is_state: For each of those, whether it is the next value of an argument.
    """

    def __init__(self, before: Sequence[Gauge], after: Sequence[Gauge], returned: int) -> None:
        """`returned` counts the leaves that are returned. The rest are the arguments once more."""
        own = {gauge.position + returned: gauge for gauge in before}
        sources = _match([x for x in after if x.position < returned], before)
        sources += [[own[x.position]] if x.position in own else [] for x in after[len(sources) :]]
        self.results = after
        self.is_state = np.array([bool(x) for x in sources], bool)
        self._arguments = sorted({gauge for group in sources for gauge in group})
        # For each result, its arguments, counted from 1 and padded with 0.
        slots = {gauge: i + 1 for i, gauge in enumerate(self._arguments)}
        self._slots = np.zeros((len(after), max([1, *map(len, sources)])), np.int32)
        for row, group in zip(self._slots, sources, strict=True):
            row[: len(group)] = [slots[gauge] for gauge in group]
        self._codes = jax.jit(self._compare)

    def operands(self, before: Sequence[Any], after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Picks what `codes` reads from the leaves of the arguments and of the results."""
        old = [before[gauge.position] for gauge in self._arguments]
        return old, [after[gauge.position] for gauge in self.results]

    def codes(self, old: list[Any], new: list[Any]) -> jax.Array:
        """The code of each result, without a wait for the step."""
        try:
            return self._codes(old, new)
        except ValueError:
            # One program cannot read arrays that lie on different sets of devices.
            self._codes = functools.partial(self._compare_scores, apart=True)
            return self._codes(old, new)

    def is_harm(self, rows: Iterable[int]) -> bool:
        """Whether any of some results at fault is more than a loss or a metric."""
        return any(self.is_state[row] or self.results[row].measure != VALUES for row in rows)

    def words(self, row: int, name: str) -> str:
        """What it means that a result is at fault, given a name for it."""
        return _WORDS[self.results[row].measure].format(name)

    def _compare(self, old: list[Any], new: list[Any]) -> jax.Array:
        old, new = lax.stop_gradient((old, new))
        if not on_one_cpu() or jax.sharding.get_abstract_mesh().manual_axes:
            return self._compare_scores(old, new)
        # A plain sum is much faster on a CPU, and is finite only if all of its terms are.
        sums = [
            jnp.sum(_real(x)).astype(jnp.float32)
            for gauge, x in zip(self.results, new, strict=True)
            if gauge.measure == VALUES
        ]
        return lax.cond(
            jnp.isfinite(sum(sums, jnp.float32(0))),
            functools.partial(self._compare_scores, only_counts=True),
            self._compare_scores,
            old,
            new,
        )

    def _compare_scores(
        self, old: list[Any], new: list[Any], only_counts: bool = False, apart: bool = False
    ) -> jax.Array:
        gauges, values = [*self._arguments, *self.results], [*old, *new]
        # Small arrays of one type are scored together, or a GPU would run a kernel for each.
        groups = collections.defaultdict(list)
        for i, (gauge, x) in enumerate(zip(gauges, values, strict=True)):
            if not (only_counts and gauge.measure == VALUES):
                is_stacked = on_one_device() and math.prod(gauge.shape) <= _MOST_STACKED
                groups[(gauge.measure, jax.typeof(x)) if is_stacked else i].append(i)
        # Slot 0 holds a score of zero, for whatever has no score of its own.
        parts, slots = [np.zeros(1, np.uint32)], np.zeros(1 + len(gauges), np.int32)
        for group in groups.values():
            part = _scores(gauges[group[0]].measure, [values[i] for i in group])
            parts.append(jax.device_put(part, jax.local_devices()[0]) if apart else part)
        order = [1 + i for group in groups.values() for i in group]
        slots[order] = 1 + np.arange(len(order))
        scores = jnp.concatenate(parts)
        before, after = scores[slots[self._slots]].max(1), scores[slots[1 + len(old) :]]
        return NEW * (after > before).astype(jnp.uint8) + HELD * (before > 0).astype(jnp.uint8)


def gauges_of(structure: Any, leaves: Sequence[Any]) -> list[Gauge]:
    """The leaves of a tree that have a score. Of our own records, only the counts do."""
    stand_ins = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else object() for x in leaves
    ]
    tree = jax.tree.unflatten(structure, stand_ins)
    paths = keys_as_in_states(tree)
    position = {id(x): i for i, x in enumerate(stand_ins)}
    wrapped_field: dict[Keys, str | None] = {}
    counts: dict[int, tuple[str, Keys]] = {}
    for found in find_states(tree):
        for kind, state in found.arrays().items():
            place = paths[position[id(state.manifest)]][:-1]
            wrapped_field[place] = KINDS[kind].wraps
            counts |= {position[id(x)]: (measure, place) for measure, x in _counts(state)}

    gauges = []
    for i, (keys, leaf) in enumerate(zip(paths, leaves, strict=True)):
        is_record = any(
            keys[:n] in wrapped_field and _name(key) != wrapped_field[keys[:n]]
            for n, key in enumerate(keys)
        )
        if i in counts:
            gauges.append(Gauge(i, *counts[i], np.shape(leaf)))
        elif keys and _name(keys[-1]) == "total_notfinite":  # That of `optax.apply_if_finite`.
            gauges.append(Gauge(i, SKIPS, keys[:-1], np.shape(leaf)))
        elif (
            not is_record and (is_array(leaf) or type(leaf) in (float, complex)) and has_norm(leaf)
        ):
            gauges.append(Gauge(i, VALUES, keys, np.shape(leaf)))
    return _without_moments(gauges)


def _without_moments(gauges: list[Gauge]) -> list[Gauge]:
    """Leaves out the moments inside `stabilize`, which reads them all and counts the bad ones."""
    places = [gauge.keys for gauge in gauges if gauge.measure == UPDATES]
    arrays = [gauge for gauge in gauges if gauge.measure == VALUES and gauge.keys]
    inside = {x for x in arrays if any(x.keys[: len(place)] == place for place in places)}
    params = {(x.keys[-1], x.shape) for x in arrays if x not in inside}
    return [x for x in gauges if x not in inside or (x.keys[-1], x.shape) not in params]


def _counts(state: Any) -> list[tuple[str, Any]]:
    """Totals tell of every update within a step, and never of one before it, as flags would."""
    counts = []
    if hasattr(state, "interventions"):
        counts.append((SKIPS, state.interventions.total_skips))
    if hasattr(state, "ledger"):
        counts.append((GRADIENTS, state.ledger.verdict_counts))
    if hasattr(state, "totals"):
        counts.append((UPDATES, state.totals.nonfinite))
    return counts


def _real(x: Any) -> jax.Array:
    """Real numbers of at least 32 bits, which are not finite where `x` is not."""
    x = jnp.asarray(x)
    x = x.real + x.imag if jnp.iscomplexobj(x) else x
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


@functools.partial(jax.jit, static_argnums=0)
def _scores(measure: str, arrays: list[Any]) -> jax.Array:
    x = jnp.stack([jnp.asarray(settled(x)) for x in arrays])
    if measure == VALUES:
        # A NaN counts twice, so that an Inf which turns into one is new.
        x = (~jnp.isfinite(x)).astype(jnp.uint32) + jnp.isnan(x).astype(jnp.uint32)
    elif measure == GRADIENTS:
        x = x[..., 2, :]
    return jnp.sum(x.astype(jnp.uint32), tuple(range(1, x.ndim)), dtype=jnp.uint32)


def _name(key: str) -> str:
    return key.strip(".[]'")


def _match(results: Sequence[Gauge], arguments: Sequence[Gauge]) -> list[list[Gauge]]:
    """For each result, the arguments whose next value it may be.

    They have its shape, and the longest run of its names at the end of their paths. Among equals
    the order decides, since a state comes before a batch. If there are more results than
    arguments, as with a loss beside a best loss, any of them may be the one.
    """

    def endings(gauge: Gauge) -> list[Any]:
        names = tuple(name for name in map(_name, gauge.keys) if not name.isdigit())
        tails = [names[i:] for i in range(len(names))]
        if not names or gauge.measure != VALUES:
            tails.append(())
        return [(gauge.measure, gauge.shape, tail) for tail in tails]

    offered, wanted = collections.defaultdict(list), collections.defaultdict(list)
    for gauge in arguments:
        for ending in endings(gauge):
            offered[ending].append(gauge)
    for gauge in results:
        wanted[next((x for x in endings(gauge) if x in offered), None)].append(gauge)

    sources: dict[Gauge, list[Gauge]] = {}
    for ending, group in wanted.items():
        # The params' `w` is the argument that is called just that, and not the moments' `mu.w`.
        candidates = sorted(offered.get(ending, []), key=lambda x: len(endings(x)))
        for i, gauge in enumerate(group):
            sources[gauge] = candidates[i : i + 1] if len(group) <= len(candidates) else candidates
    return [sources[gauge] for gauge in results]
