"""Which member of a `vmap`, such as which seed, a trail runs through."""

from optax_gradguard.debug._origins.program import Program
from optax_gradguard.debug._origins.roles import is_transposed, outer_vmaps
from optax_gradguard.debug._origins.search import Birth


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
