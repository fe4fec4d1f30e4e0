"""Helpers for gradients at hand, with no optimizer state."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp

from optax_gradguard._core.paths import float_leaves
from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._core.rows import Rows
from optax_gradguard._measure.adaptive import Adaptive
from optax_gradguard._measure.bounds import BASELINE_FIELDS, Bound, Side, require_ordered
from optax_gradguard._measure.norms import check_ord, row_norms
from optax_gradguard._measure.verdicts import judge

Value = TypeVar("Value")


def grad_norms(grads: Any, ord: float | str | None = 2) -> dict[str, jax.Array]:
    """Measures every leaf. Safe under `jit` and `vmap`; the norms carry no derivative.

    Args:
        grads: Any pytree. Leaves that hold no floating-point numbers are left out.
        ord: Any vector order of `jnp.linalg.norm`, or `"fro"` for 2.

    Examples:
        >>> gg.grad_norms({"w": jnp.array([3.0, 4.0]), "frozen": None})
        {"['w']": Array(5., dtype=float32)}
    """
    rows = Rows(grads)
    norms = row_norms(rows, check_ord(ord, any_order=True))
    return dict(zip(rows.paths, jnp.unstack(norms), strict=False))


def flag_anomalous_norms(
    grads: Any, *, min_norm: Bound = 1e-8, max_norm: Bound = None, ord: float | str | None = 2
) -> dict[str, float]:
    """Gives the norms of the leaves that are out of bounds, or hold a NaN or Inf.

    Args:
        grads: Any pytree of concrete arrays. Under `jit`, use `track_grad_norms`.
        min_norm: None, a number, or a dict from pattern to one of those.
        max_norm: The same, for the upper bound.
        ord: As for `grad_norms`.

    Examples:
        >>> gg.flag_anomalous_norms({"dead": jnp.zeros(2), "fine": jnp.ones(2)})
        {"['dead']": 0.0}
    """
    return _flagger(min_norm, max_norm, ord)(grads)


def compute_grad_report(
    loss_fn: Callable[..., Any],
    model: Any,
    *args: Any,
    filter_spec: Any = eqx.is_inexact_array,
    has_aux: bool = False,
    min_norm: Bound = 1e-8,
    max_norm: Bound = None,
    ord: float | str | None = 2,
) -> dict[str, float]:
    """Differentiates `loss_fn(model, *args)` once, and gives the leaves that look wrong.

    Float arrays that can get no gradient, because `filter_spec` leaves them out or they sit in an
    Equinox `static=True` field, are listed at 0.0.

    Args:
        loss_fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
        model: Any pytree. It is not changed.
        *args: The other arguments of `loss_fn`.
        filter_spec: The leaves to differentiate, as `eqx.partition` takes them.
        has_aux: Whether `loss_fn` returns a pair.
        min_norm: As for `flag_anomalous_norms`.
        max_norm: As for `flag_anomalous_norms`.
        ord: As for `grad_norms`.

    Examples:
        >>> params = {"used": jnp.ones(2), "unused": jnp.ones(2)}
        >>> gg.compute_grad_report(lambda p: p["used"].sum(), params)
        {"['unused']": 0.0}
    """
    flag = _flagger(min_norm, max_norm, ord)
    trainable, frozen = eqx.partition(model, filter_spec)
    result = eqx.filter_grad(
        lambda part: loss_fn(eqx.combine(part, frozen), *args), has_aux=has_aux
    )(trainable)
    flagged = flag(result[0] if has_aux else result)
    left_out = float_leaves(frozen) | dict(_static_leaves(model, "", is_static=False))
    return flagged | {path: 0.0 for path, x in left_out.items() if eqx.is_array(x) and x.size}


def select_by_path(report: Mapping[str, Value], pattern: Pattern) -> dict[str, Value]:
    """Keeps the entries of a path-keyed dict that match a pattern, in their order.

    Examples:
        >>> gg.select_by_path({".layers[0].bias": 1.0, ".layers[1].bias": 2.0}, "*[1].*")
        {'.layers[1].bias': 2.0}
    """
    if not isinstance(report, Mapping):
        raise TypeError(
            f"`report` must be a dict keyed by path; got a {type(report).__name__}. "
            "A Report or History has `select(pattern)`."
        )
    matches = matcher(pattern)
    return {path: value for path, value in report.items() if matches(path)}


def _flagger(min_norm: Bound, max_norm: Bound, ord: Any) -> Callable[[Any], dict[str, float]]:
    """Checks the arguments, before any gradient is computed."""
    order = check_ord(ord, any_order=True)
    sides = Side(min_norm, is_upper=False), Side(max_norm, is_upper=True)
    require_ordered(*sides)
    for side in sides:
        bounds = side.bound.values() if isinstance(side.bound, Mapping) else [side.bound]
        if any(callable(bound) or isinstance(bound, Adaptive) for bound in bounds):
            raise TypeError(
                f"`{side.name}` must be a number here: a schedule or an adaptive bound needs a "
                "run of steps. Use `track_grad_norms` for those."
            )

    def flag(grads: Any) -> dict[str, float]:
        rows = Rows(grads)
        norms = row_norms(rows, order)
        if isinstance(norms, jax.core.Tracer):
            raise TypeError(
                "Which leaves are flagged is not known under `jit` or `vmap`. Put the tracker, "
                "`track_grad_norms`, in the optimizer chain, and call `read_flagged` outside."
            )
        require_ordered(*sides, rows)
        count, learned = jnp.zeros((), jnp.int32), jnp.zeros((BASELINE_FIELDS, rows.width))
        lower, upper = (side.step(rows, norms, count, learned)[0] for side in sides)
        codes = judge(rows, norms, lower, upper).codes()
        entries = zip(rows.paths, norms.tolist(), codes.tolist(), strict=False)
        return {path: norm for path, norm, code in entries if code}

    return flag


def _static_leaves(tree: Any, prefix: str, is_static: bool) -> Iterator[tuple[str, Any]]:
    """Finds the float leaves that Equinox's static fields hide from JAX."""
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, eqx.Module)):
        path = prefix + jax.tree_util.keystr(keys)
        if isinstance(node, eqx.Module):
            for field in dataclasses.fields(node):
                hidden = is_static or field.metadata.get("static", False)
                value = getattr(node, field.name, None)
                yield from _static_leaves(value, f"{path}.{field.name}", hidden)
        elif is_static and eqx.is_inexact_array(node):
            yield path, node
