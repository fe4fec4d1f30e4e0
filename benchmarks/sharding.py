"""The collectives and the time that a guard adds to a whole sharded training step."""

import argparse
import collections
import os
import re
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg
from benchmarks.harness import interleave, machine, markdown_table

LAYOUTS = {
    "data-parallel": {"up": P(), "bias": P(), "down": P()},
    "FSDP": {"up": P("data"), "bias": P(), "down": P("data")},
    "tensor-parallel": {"up": P(None, "model"), "bias": P("model"), "down": P("model")},
    "FSDP and tensor": {"up": P("data", "model"), "bias": P("model"), "down": P("model", "data")},
}
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def make_mesh(layout: str, explicit: bool = False) -> Mesh:
    """All devices, split between data and model as the layout needs."""
    count = jax.device_count()
    model = {"tensor-parallel": count, "FSDP and tensor": 2}.get(layout, 1)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return jax.make_mesh((count // model, model), ("data", "model"), axis_types=(kind, kind))


def make_model(blocks: int, width: int) -> tuple[list[dict[str, np.ndarray]], np.ndarray]:
    """The params of a residual MLP, and a batch for it."""
    rng = np.random.default_rng(0)
    shapes = {"up": (width, 4 * width), "bias": (4 * width,), "down": (4 * width, width)}
    params = [
        {name: rng.standard_normal(shape, np.float32) / width for name, shape in shapes.items()}
        for _ in range(blocks)
    ]
    return params, rng.standard_normal((64, width), np.float32)


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    # Explicit axes need to be told where a product over a sharded axis goes.
    by_example = P("data") if any(jax.typeof(x).sharding.spec) else None
    for block in params:
        hidden = jnp.tanh(x @ block["up"] + block["bias"][None])
        x = x + jnp.matmul(hidden, block["down"], out_sharding=by_example)
    return jnp.mean(x**2)


def shard(params: Any, layout: str, mesh: Mesh) -> Any:
    specs = {name: NamedSharding(mesh, spec) for name, spec in LAYOUTS[layout].items()}
    return jax.device_put(params, [specs] * len(params))


class TrainingStep:
    """A compiled, donating step that keeps the layout. Call it to step."""

    def __init__(self, tx: Any, layout: str, blocks: int, width: int) -> None:
        mesh = make_mesh(layout)
        params, batch = make_model(blocks, width)
        params = shard(params, layout, mesh)
        self.batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
        places = jax.tree.map(lambda x: x.sharding, params)
        state_places = optax.tree_map_params(
            tx,
            lambda _, place: place,
            jax.eval_shape(tx.init, params),
            places,
            transform_non_params=lambda _: NamedSharding(mesh, P()),
        )
        self.carry = params, jax.jit(tx.init, out_shardings=state_places)(params)

        def step(carry: Any, batch: jax.Array) -> Any:
            params, state = carry
            updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        jitted = jax.jit(step, donate_argnums=0, out_shardings=(places, state_places))
        self.compiled = jitted.lower(self.carry, self.batch).compile()

    def __call__(self) -> Any:
        self.carry = self.compiled(self.carry, self.batch)
        return self.carry


def collectives(compiled: Any) -> collections.Counter[str]:
    """Counts the collective operations of a compiled program."""
    return collections.Counter(_COLLECTIVE.findall(compiled.as_text()))


def measure() -> None:
    """Prints the table for the devices of this process."""
    adamw = optax.adamw(1e-3)
    variants = {
        "bare": adamw,
        "track": optax.chain(gg.track_grad_norms(), adamw),
        "guard": gg.guard_anomalous_norms(adamw),
        "clip_by_global_norm": optax.chain(optax.clip_by_global_norm(1.0), adamw),
    }
    rows = []
    for layout in LAYOUTS:
        steps = {name: TrainingStep(tx, layout, 8, 128) for name, tx in variants.items()}
        seconds, bare = interleave(steps, rounds=30), collectives(steps["bare"].compiled)
        cells = []
        for name in list(variants)[1:]:
            more = collectives(steps[name].compiled) - bare
            reduces = more.pop("all-reduce", 0)
            cells.append(f"{seconds[name] / seconds['bare']:.2f}, +{reduces}, +{more.total()}")
        rows.append([layout, *cells])
    print(f"{machine()}: time to bare AdamW, more all-reduces, more other collectives\n")
    print(markdown_table(["", *list(variants)[1:]], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true", help="use this machine's own devices")
    if parser.parse_args().here:
        measure()
        return
    for count in (2, 4, 8):
        simulated = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
        command = [sys.executable, "-m", "benchmarks.sharding", "--here"]
        subprocess.run(command, env=os.environ | simulated, check=True)


if __name__ == "__main__":
    main()
