"""Labels that tie each equation of a gradient to the operation that it was derived from.

Differentiation keeps named scopes. So each equation of the loss is given a scope of its own, its
site, and whatever JAX derives from that equation carries the site too.
"""

import re
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

Path = tuple[JaxprEqn, ...]
"""An equation, after those that enclose it."""

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"})
_PRINTS = frozenset({"debug_callback", "debug_print"})
_SITE = re.compile(r"gradguard_site_(\d+)")


def label_sites(jaxpr: Any, *, keep_lines: bool) -> tuple[Any, list[Path]]:
    """Copies a jaxpr with a site on each equation. Also returns the path of each site.

    A copy to differentiate should not `keep_lines`: JAX would credit the operations of a
    `custom_jvp` rule to the line that called the function, and not to the rule's own.
    """
    sites: list[Path] = []

    def label(value: Any, callers: Path) -> Any:
        if type(value) is tuple:
            return tuple(label(item, callers) for item in value)
        inner = getattr(value, "jaxpr", value)
        if not hasattr(inner, "eqns"):
            return value
        if inner is not value:
            return value.replace(jaxpr=label(inner, callers))
        # A replay runs some equations many times, and should not repeat the user's prints.
        eqns = [eqn for eqn in inner.eqns if eqn.primitive.name not in _PRINTS]
        return inner.replace(eqns=[label_equation((*callers, eqn)) for eqn in eqns])

    def label_equation(path: Path) -> JaxprEqn:
        eqn = path[-1]
        scope = source_info_util.new_name_stack(f"gradguard_site_{len(sites)}")
        sites.append(path)
        params = eqn.params
        # The gradient runs a custom rule in place of the body, so the whole call is one site.
        if eqn.primitive.name not in CUSTOM_RULES:
            params = {name: label(value, path) for name, value in params.items()}
        source = eqn.source_info if keep_lines else source_info_util.new_source_info()
        return eqn.replace(params=params, source_info=source.replace(name_stack=scope))

    return label(jaxpr, ()), sites


def site_of(path: Sequence[JaxprEqn]) -> int | None:
    """The innermost site on a path."""
    for eqn in reversed(path):
        if found := _SITE.findall(str(eqn.source_info.name_stack)):
            return int(found[-1])
    return None
