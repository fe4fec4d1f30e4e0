"""Labels that tie each equation of a gradient to the operation that it was derived from.

Differentiation keeps named scopes. So each equation of the loss is given a scope of its own, its
site, and whatever JAX derives from that equation carries the site too.
"""

import re
from collections.abc import Sequence
from typing import Any

from optax_gradguard._jax.jaxprs import Equation, map_jaxprs, with_scope, without_line
from optax_gradguard._jax.primitives import PRINTS, has_custom_rule

Path = tuple[Equation, ...]
"""An equation, after those that enclose it."""

_SITE = re.compile(r"gradguard_site_(\d+)")


def label_sites(jaxpr: Any, *, keep_lines: bool) -> tuple[Any, list[Path]]:
    """Copies a jaxpr with a site on each equation. Also returns the path of each site.

    A copy to differentiate should not `keep_lines`: JAX would credit the operations of a
    `custom_jvp` rule to the line that called the function, and not to the rule's own.
    """
    sites: list[Path] = []

    def label(value: Any, callers: Path) -> Any:
        def label_all(inner: Any) -> Any:
            # A replay runs some equations many times, and should not repeat the user's prints.
            eqns = [eqn for eqn in inner.eqns if eqn.primitive.name not in PRINTS]
            return inner.replace(eqns=[label_equation((*callers, eqn)) for eqn in eqns])

        return map_jaxprs(label_all, value)

    def label_equation(path: Path) -> Equation:
        eqn = path[-1] if keep_lines else without_line(path[-1])
        eqn = with_scope(eqn, f"gradguard_site_{len(sites)}")
        sites.append(path)
        # The gradient runs a custom rule in place of the body, so the whole call is one site.
        if has_custom_rule(eqn):
            return eqn
        return eqn.replace(params={name: label(value, path) for name, value in eqn.params.items()})

    return label(jaxpr, ()), sites


def site_of(path: Sequence[Equation]) -> int | None:
    """The innermost site on a path."""
    for eqn in reversed(path):
        if found := _SITE.findall(str(eqn.source_info.name_stack)):
            return int(found[-1])
    return None
