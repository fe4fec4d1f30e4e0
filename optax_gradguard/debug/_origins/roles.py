"""The part that an operation plays in a training step: loss, gradient or optimizer."""

import re

from optax_gradguard._jax.jaxprs import scopes_of
from optax_gradguard._jax.primitives import ELEMENTWISE
from optax_gradguard._jax.replay.program import Op, Program
from optax_gradguard._jax.replay.source import (
    Frame,
    author,
    is_in_package,
    stack_of,
)

_UPDATES = frozenset({"update", "update_fn", "apply_updates", "incremental_update"})
_IN_UPDATE_RULES = ELEMENTWISE | {"broadcast_in_dim", "reduce_sum", "reduce_max", "reshape"}


def is_differentiated(op: Op) -> bool:
    """Whether an operation is part of a loss that is differentiated, or of its gradient."""
    return "jvp(" in scopes_of(op.path)


def is_transposed(op: Op) -> bool:
    """Whether an operation carries a gradient back. What that computes again does not."""
    again = "rematted_computation"
    scopes = [
        x for x in scopes_of(op.path).split("/") if re.search(rf"jvp\(|transpose\(|{again}", x)
    ]
    return bool(scopes) and "transpose(" in scopes[-1] and again not in scopes[-1]


def is_training_loop(op: Op) -> bool:
    """Whether each iteration of a loop takes a gradient."""
    inner = (route[-1][1] for body in op.bodies for route in body.walk())
    return op.loop is not None and not is_differentiated(op) and any(map(is_transposed, inner))


def outer_vmaps(op: Op) -> int:
    """How many `vmap`s enclose an operation, outside any differentiation."""
    return re.split(r"jvp\(|transpose\(", scopes_of(op.path))[0].count("vmap(")


def is_update(op: Op, program: Program) -> bool:
    """Whether an optimizer computes an operation: a library's, or a rule written by hand."""
    if is_differentiated(op):
        return False
    if any(map(is_optimizer, stack_of(op.path))):
        return True
    pending, seen = [op], {op}
    while pending:
        current = pending.pop()
        if is_transposed(current):
            return True
        if current.name in _IN_UPDATE_RULES and not is_differentiated(current):
            new = {program.producers[s] for s in current.inputs if s in program.producers} - seen
            seen |= new
            pending += new
    return False


def is_optimizer(frame: Frame) -> bool:
    """Whether a call is the update of optax, of this package, of NumPyro or of JAX's examples."""
    named_so = frame.file.endswith(("optim.py", "optimizers.py")) and author(frame.file) != "user"
    known = named_so or author(frame.file) == "ours" or is_in_package(frame.file, "optax")
    return known and frame.function in _UPDATES
