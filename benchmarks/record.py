"""What logging costs: `stream` in a whole step, and one `write`. `python -m benchmarks.record`."""

import argparse
import functools
import importlib
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import optax

import optax_gradguard as gg
from benchmarks.harness import MANY, gpt_tree, interleave, machine, markdown_table
from examples.char_transformer import CharTransformer, load_text, loss_fn, sample_windows

_STEPS = 50


def _trainer(tx: Any, is_scanned: bool) -> Callable[[], Any]:
    """A function that trains the demo's model for 50 more steps."""
    params, static = eqx.partition(CharTransformer(jax.random.key(0)), eqx.is_inexact_array)
    batches = jax.numpy.asarray(sample_windows(load_text()[0], (_STEPS, 32), seed=1))
    carry, singles = (params, tx.init(params)), list(batches)

    def step(carry: Any, batch: jax.Array) -> Any:
        value, grads = jax.value_and_grad(lambda p: loss_fn(eqx.combine(p, static), batch))(
            carry[0]
        )
        updates, state = tx.update(grads, carry[1], carry[0], value=value)
        return (optax.apply_updates(carry[0], updates), state), None

    compiled = jax.jit(
        functools.partial(jax.lax.scan, step) if is_scanned else step, donate_argnums=0
    )

    def train() -> Any:
        nonlocal carry
        for inputs in [batches] if is_scanned else singles:
            carry, _ = compiled(carry, inputs)
        jax.block_until_ready(carry)
        jax.effects_barrier()

    return train


def streaming(folder: Path, rounds: int) -> str:
    lines = []
    for name, is_scanned in {"`jit` for each step": False, "`lax.scan`": True}.items():
        guard = gg.guard_anomalous_norms(optax.adamw(1e-3), history=_STEPS)
        writers = {
            n: gg.writers.JsonlWriter(folder / f"{is_scanned}{n}.jsonl") for n in (_STEPS, 1)
        }
        variants = {"plain": guard} | {
            str(n): gg.writers.stream(guard, writer, every=n) for n, writer in writers.items()
        }
        times = interleave({k: _trainer(tx, is_scanned) for k, tx in variants.items()}, rounds)
        plain = times.pop("plain")
        lines.append(
            [name, f"{1e3 * plain / _STEPS:.1f} ms", *(f"{x / plain:.3f}" for x in times.values())]
        )
        for writer in writers.values():
            writer.close()
    return markdown_table(["Whole step", "Without", "`every=50`", "`every=1`"], lines)


def _other_release(folder: Path) -> Any:
    """Imports another checkout of the package beside this one."""

    def take_out() -> dict[str, Any]:
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.startswith(gg.__name__)
        }

    ours = take_out()
    sys.path.insert(0, str(folder))
    other = importlib.import_module(gg.__name__)
    importlib.import_module(f"{gg.__name__}.writers")
    sys.path.pop(0)
    take_out()
    sys.modules.update(ours)
    return other


def writing(folder: Path, rounds: int, baseline: Path | None) -> str:
    def writes(
        package: Any, name: str, read: Callable[[Any], Any], history: int = 0
    ) -> Callable[[], Any]:
        tx, grads = package.guard_anomalous_norms(history=history), gpt_tree(**MANY)
        update = jax.jit(lambda state: tx.update(grads, state)[1])
        states = itertools.accumulate(
            range(history + rounds + 1), lambda x, _: update(x), initial=tx.init(grads)
        )
        # Each state is written once, so none has its values cached on the host.
        fresh = iter(jax.block_until_ready(list(states))[history:])
        writer = package.writers.JsonlWriter(folder / f"{name}.jsonl")
        return lambda: writer.write(read(next(fresh)), loss=1.0)

    variants = {
        "`write(opt_state)`": writes(gg, "state", lambda state: state),
        "the same, with `history=128`": writes(gg, "ring", lambda state: state, history=128),
        "`write(read_report(opt_state))`": writes(gg, "report", gg.read_report),
    }
    if baseline:
        other = _other_release(baseline)
        variants[f"that, in {other.__version__}"] = writes(other, "other", other.read_report)
    times = interleave(variants, rounds)
    last = list(times.values())[-1]
    lines = [[name, f"{1e3 * x:.2f} ms", f"{x / last:.2f}"] for name, x in times.items()]
    return markdown_table(["577 leaves", "Time", "To the last line"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline", type=Path, help="a checkout of another release to compare with"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=["stream", "write"], default=["stream", "write"]
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        if "write" in args.parts:
            print(writing(Path(folder), 20 * args.rounds, args.baseline), flush=True)
        if "stream" in args.parts:
            print(streaming(Path(folder), args.rounds))


if __name__ == "__main__":
    main()
