"""How time and memory grow, along each axis that has a limit. `python -m benchmarks.growth`.

Each input is built at its usual size and at ten times that. A ratio of 10 or less is growth in step
with the input, and 100 is growth with its square.
"""

import argparse
import contextlib
import functools
import io
import json
import tempfile
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import optax_gradguard as gg
from benchmarks.harness import interleave, machine, markdown_table
from optax_gradguard.__main__ import main as command_line

Line = dict[str, Any]
Work = Callable[[], Any]


def _header(leaves: int = 10, **fields: Any) -> Line:
    paths = [f"['layer{i // 2}']['{('kernel', 'bias')[i % 2]}']" for i in range(leaves)]
    about = {"format": "optax_gradguard.log", "version": 2, "dtype": "float32"}
    return about | {"paths": paths} | fields


def _record(step: int, leaves: int = 10, **fields: Any) -> Line:
    norms = np.random.default_rng(step).uniform(1, 2, leaves).round(4)
    measured = {"norms": norms.tolist(), "global_norm": float(np.hypot.reduce(norms))}
    return {"step": step, "scalars": {"loss": 1 / step}} | measured | fields


def _plain(steps: int, leaves: int) -> Iterator[Line]:
    yield _header(leaves)
    yield from (_record(step, leaves) for step in range(1, steps + 1))


def _with_dead_leaves(leaves: int) -> Iterator[Line]:
    yield _header(leaves)
    dead = list(range(0, leaves, 3))
    for step in range(1, 101):
        record = _record(step, leaves, vanishing=dead)
        record["norms"][::3] = [0] * len(dead)
        yield record


def _with_names(names: int) -> Iterator[Line]:
    yield _header()
    yield from (_record(i, scalars={f"loss/batch{i}": 1 / i}) for i in range(1, names + 1))


def _with_returns(returns: int) -> Iterator[Line]:
    """After every tenth step comes a NaN, and the run goes back to before it."""
    yield _header()
    for step in range(1, 10 * returns + 1):
        if step % 10 == 0:
            yield _record(step, norms=["NaN"] * 10, nonfinite=list(range(10)), skipped=True)
        yield _record(step, reached=step if step % 10 == 0 else None)


def _with_members(members: int) -> Iterator[Line]:
    yield from (_header(source=i, name="", member=[i]) for i in range(members))
    yield from (_record(step, source=i) for step in range(1, 21) for i in range(members))


def _show(log: Callable[[int], Iterable[Line]]) -> Callable[[Path, int], Work]:
    def prepare(path: Path, size: int) -> Work:
        path.write_text("\n".join(map(json.dumps, log(size))))

        def show() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert command_line(["show", str(path)]) == 0

        return show

    return prepare


@functools.cache
def _state(leaves: int) -> Any:
    tx, grads = gg.track_grad_norms(stacked="*"), np.ones(leaves, np.float32)
    return jax.device_get(jax.jit(lambda x: tx.update(x, tx.init(x))[1])(grads))


def _write(arguments: Callable[[int], tuple[Any, dict[str, float]]]) -> Callable[[Path, int], Work]:
    def prepare(path: Path, size: int) -> Work:
        state, scalars = arguments(size)

        def write() -> None:
            with gg.writers.JsonlWriter(path) as writer:
                writer.write(state, **scalars)
            path.unlink()

        return write

    return prepare


def _nested(depth: int) -> Any:
    return functools.reduce(
        lambda tree, _: {"inner": tree, "count": np.zeros(())}, range(depth), _state(10)
    )


def _batch(members: int) -> Any:
    return jax.tree.map(lambda x: np.stack([x] * members), _state(10))


# What grows, its usual size, and what is done with it.
AXES: dict[str, tuple[int, Callable[[Path, int], Work]]] = {
    "`show`: steps": (2_000, _show(lambda n: _plain(n, 10))),
    "`show`: leaves, a third of them dead": (300, _show(_with_dead_leaves)),
    "`show`: leaves in one long line": (3_000, _show(lambda n: _plain(1, n))),
    "`show`: names of scalars, one a step": (800, _show(_with_names)),
    "`show`: returns to an earlier step": (40, _show(_with_returns)),
    "`show`: members of a sweep": (32, _show(_with_members)),
    "`write`: leaves": (3_000, _write(lambda n: (_state(n), {}))),
    "`write`: names of scalars": (
        300,
        _write(lambda n: (_state(10), {f"x{i}": 1.0 for i in range(n)})),
    ),
    "`write`: members of a sweep": (32, _write(lambda n: (_batch(n), {}))),
    "`write`: levels of nesting": (15, _write(lambda n: (_nested(n), {}))),
}


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the axes with this in their name")
    args = parser.parse_args()
    print(machine())
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (size, prepare) in AXES.items():
            if args.only not in name:
                continue
            works = {str(n): prepare(Path(folder, f"{n}.jsonl"), n) for n in (size, 10 * size)}
            usual, tenfold = interleave(works, args.rounds).values()
            small, large = map(_peak_bytes, works.values())
            time = f"{1e3 * usual:.1f} ms", f"{tenfold / usual:.1f}"
            lines.append(
                [name, f"{size:,}", *time, f"{small / 1e6:.2f} MB", f"{large / small:.1f}"]
            )
            for path in Path(folder).iterdir():
                path.unlink()
    header = ["What grows", "Usual size", "Time", "At ten times", "Peak memory", "At ten times"]
    print(markdown_table(header, lines))


if __name__ == "__main__":
    main()
