"""What `capture` adds to a healthy step of the demo's model, in time and in memory."""

import argparse
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import optax
from jax import lax

import optax_gradguard as gg
from benchmarks.harness import interleave, machine, markdown_table

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from char_transformer import CharTransformer, load_text, sample_windows
from demo import TUNED_RATE, loss_fn

STEPS = 10


class Loop:
    """Takes `STEPS` steps at each call, without waiting between them, as a training loop does."""

    def __init__(self, step: Callable[..., Any], state: Any, batches: Any) -> None:
        self.step, self.state, self.batches = step, jax.tree.map(jax.numpy.copy, state), batches

    def __call__(self) -> Any:
        for batch in self.batches:
            self.state, _ = self.step(self.state, batch)
        return self.state

    def most_live_bytes(self) -> int:
        """The most that arrays hold between two steps, over what they held before the first."""

        def live() -> int:
            return sum(x.nbytes for x in jax.live_arrays())

        time.sleep(0.2)  # A wrapper lets go of the arguments of finished steps by then.
        before = most = live()
        for batch in self.batches:
            self.state, _ = self.step(self.state, batch)
            most = max(most, live())
        return most - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16, help="windows; the demo has 16")
    args = parser.parse_args()

    params, static = eqx.partition(CharTransformer(jax.random.key(0)), eqx.is_inexact_array)
    tx = gg.stabilize(optax.adamw(TUNED_RATE))
    state = params, tx.init(params)
    stacked = jax.device_put(sample_windows(load_text()[0], (STEPS, args.batch), seed=1))
    batches = list(stacked)

    def step(state: Any, batch: jax.Array) -> Any:
        params, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: loss_fn(eqx.combine(p, static), batch))(params)
        updates, opt_state = tx.update(grads, opt_state, params, value=loss)
        return (optax.apply_updates(params, updates), opt_state), loss

    def scanned(body: Callable[..., Any]) -> Any:
        return jax.jit(lambda state, batches: lax.scan(body, state, batches))

    def with_idle_callback(state: Any, batch: jax.Array) -> Any:
        state, loss = step(state, batch)
        call = functools.partial(jax.pure_callback, lambda x: x, jax.typeof(loss))
        return state, lax.cond(jax.numpy.isnan(loss), call, lambda x: x, loss)

    def temporary_bytes(jitted: Any, batch: jax.Array) -> int:
        return jitted.lower(state, batch).compile().memory_analysis().temp_size_in_bytes

    with tempfile.TemporaryDirectory() as directory:
        # Each row has the plain step, the captured one, and the inputs of `STEPS` steps.
        rows: dict[str, tuple[Any, Any, Any]] = {}
        for label, donated in (("", ()), (", donating", (0,))):
            plain = jax.jit(step, donate_argnums=donated)
            around = jax.jit(gg.capture(step, directory), donate_argnums=donated)
            rows[f"`capture(jit(step))`{label}"] = plain, gg.capture(plain, directory), batches
            rows[f"`jit(capture(step))`{label}"] = plain, around, batches
        rows["body of `lax.scan`"] = scanned(step), scanned(gg.capture(step, directory)), [stacked]
        idle = jax.jit(step), jax.jit(with_idle_callback), batches
        rows["for scale: no capture, and one callback that is never called"] = idle

        loops = {str(id(f)): Loop(f, state, row[2]) for row in rows.values() for f in row[:2]}
        with ThreadPoolExecutor() as pool:  # Compiling takes longer than all of the timing.
            list(pool.map(lambda loop: loop(), loops.values()))
        seconds = interleave(loops, args.rounds)
        table = []
        for name, (plain, captured, inputs) in rows.items():
            old, new = str(id(plain)), str(id(captured))
            if hasattr(captured, "lower"):
                extra = temporary_bytes(captured, inputs[0]) - temporary_bytes(plain, inputs[0])
                memory = f"{extra / 2**20:+.2f} MiB compiled"
            else:
                extra = loops[new].most_live_bytes() - loops[old].most_live_bytes()
                memory = f"{extra / 2**20:+.2f} MiB of arrays"
            ratio = seconds[new] / seconds[old]
            table.append([name, f"{seconds[old] / STEPS * 1e3:.2f} ms", f"{ratio:.3f}", memory])
        if saved := list(Path(directory).iterdir()):
            raise SystemExit(f"The steps were not healthy: {saved}")

    size = sum(x.nbytes for x in jax.tree.leaves((state, batches[0])))
    print(f"{machine()}\nThe arguments hold {size / 2**20:.2f} MiB.\n")
    print(markdown_table(["Form", "Plain step", "Captured / plain", "Extra memory"], table))


if __name__ == "__main__":
    main()
