"""What happened at the steps that nobody recorded: the state's totals, less what was recorded."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from optax_gradguard._run.model.history import History, measured, tally
from optax_gradguard._run.model.sources import Gap
from optax_gradguard._run.model.totals import Key, Totals, faults_in


def carried_over(totals: Totals, paths: tuple[str, ...]) -> Totals:
    """The totals as a state with other paths holds them: a renamed leaf keeps its position."""
    if totals.paths == paths or len(totals.paths) != len(paths):
        return totals
    before, now = set(totals.paths), set(paths)
    renamed = {
        old: new
        for old, new in zip(totals.paths, paths, strict=True)
        if old not in now and new not in before
    }

    def rename(key: Key) -> Key:
        return key[0], renamed.get(key[1], key[1])  # type: ignore[arg-type]

    counts = Counter({rename(key): n for key, n in totals.counts.items()})
    return Totals(totals.step, paths, counts, {rename(k): s for k, s in totals.firsts.items()})


def follows_from(later: Totals, earlier: Totals, recorded: Counter[Key]) -> bool:
    """Whether a state could have gone from some totals, through what was recorded, to others."""
    covered = {None, *later.paths}
    least = faults_in(earlier.counts + recorded)
    if any(n > later.counts[key] for key, n in least.items() if key[1] in covered):
        return False
    known = {None, *earlier.paths}
    return all(
        earlier.firsts.get(key) == later.firsts.get(key)
        for key in {*earlier.firsts, *(k for k, s in later.firsts.items() if s <= earlier.step)}
        if key[1] in covered and key[1] in known
    )


def find_gaps(history: History, readings: Iterable[Totals], start: Totals) -> Iterator[Gap]:
    """Compares each reading of the totals with the one before, and the steps in between.

    Args:
        history: The recorded steps.
        readings: The totals, in the order of their steps.
        start: What had been counted before the first of those steps.
    """
    earlier, steps = start, history.steps[measured(history)]
    for totals in readings:
        span = slice(*np.searchsorted(history.steps, [earlier.step, totals.step], side="right"))
        recorded = tally(history, span)
        # A leaf's steps under its old name are part of what is counted under its new one.
        expected = carried_over(
            Totals(earlier.step, earlier.paths, earlier.counts + recorded, earlier.firsts),
            totals.paths,
        )
        has_other_leaves = earlier.paths not in ((), totals.paths)
        if has_other_leaves and not follows_from(totals, expected, Counter()):
            # The state was made anew for other leaves, so its counts began again.
            expected = Totals(earlier.step, totals.paths, recorded)
        counts = totals.counts - expected.counts
        if counts:
            known = steps[slice(*np.searchsorted(steps, [earlier.step, totals.step], "right"))]
            firsts = {k: s for k, s in totals.firsts.items() if k in counts and s > earlier.step}
            conduct = totals.conduct
            exempt = frozenset(totals.paths[row] for row in conduct.exempt) if conduct else None
            first, last = _unrecorded_span(known, earlier.step + 1, totals.step)
            yield Gap(first, last, counts, firsts, conduct, exempt or frozenset())
        # A report may be narrowed to some leaves. What is known of the others still holds.
        covered = {None, *totals.paths}
        others = Counter({k: n for k, n in expected.counts.items() if k[1] not in covered})
        earlier = Totals(totals.step, totals.paths, totals.counts + others, totals.firsts)


def _unrecorded_span(known: np.ndarray, first: int, last: int) -> tuple[int, int]:
    """Narrows a span of steps by those that are known at each of its ends."""
    offsets = np.arange(len(known))
    if len(known) > last - first:
        return first, last
    leading = int(np.count_nonzero(known == first + offsets))
    return first + leading, last - int(np.count_nonzero(known[::-1] == last - offsets))
