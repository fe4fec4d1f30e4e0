"""Trains a character transformer through injected faults, with and without the guard."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_transformer import CharTransformer, load_text, loss_fn, sample_windows

import optax_gradguard as gg
from optax_gradguard.__main__ import main as command_line

# When (as a share of the run), which leaves, and what their gradients are multiplied by.
FAULTS = [
    (0.1, "*", 1e4),
    (0.3, ".blocks[1].mlp.layers[0].weight", 1e3),
    (0.7, ".blocks[0].attention.query_proj.weight", np.nan),
]


@eqx.filter_jit
def train_step(tx: Any, model: Any, opt_state: Any, batch: Any, scales: Any) -> Any:
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, batch)
    # The injected faults: all scales are 1 on a healthy step.
    grads = jax.tree.map_with_path(lambda path, g: g * scales[jax.tree_util.keystr(path)], grads)
    updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), opt_state, loss


def train(
    name: str, tx: Any, steps: int, faults: dict[int, tuple[str, float]], log: Path | None = None
) -> tuple[dict[int, float], list[gg.Report]]:
    """Returns the held-out loss at each third of the run, and the reports that flag a leaf."""
    text, held_out = load_text()
    held_out = sample_windows(held_out, (256,), seed=0)
    model = CharTransformer(jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    opt_state = tx.init(params)
    ones = {
        jax.tree_util.keystr(path): jnp.ones(()) for path, _ in jax.tree.leaves_with_path(params)
    }
    losses, reports = {}, []
    with (
        gg.metrics.create_progress_bar(steps, name) as bar,
        gg.writers.JsonlWriter(log) if log else contextlib.nullcontext() as writer,
    ):
        for step, batch in enumerate(sample_windows(text, (steps, 32), seed=1), start=1):
            pattern, scale = faults.get(step, ([], 1))
            scales = ones | dict.fromkeys(gg.select_by_path(ones, pattern), jnp.float32(scale))
            model, opt_state, loss = train_step(tx, model, opt_state, batch, scales)
            if writer:
                report = gg.read_report(opt_state)
                writer.write(report, loss=loss)
                if report.flagged:
                    reports.append(report)
            if step in (steps // 3, 2 * steps // 3, steps):
                losses[step] = float(eqx.filter_jit(loss_fn)(model, held_out))
            bar.update()
            if step % 50 == 0:
                bar.set_postfix(loss=float(loss))
    return losses, reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="for each run; at least 30")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the page")
    args = parser.parse_args()
    if args.steps < 30:
        parser.error("--steps must be at least 30, to leave room for the faults")
    log = args.out / "demo.jsonl"
    args.out.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)

    faults = {round(when * args.steps): (leaves, scale) for when, leaves, scale in FAULTS}
    adamw = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 20, args.steps))
    runs = {
        "AdamW, no faults": (adamw, args.steps, {}),
        "AdamW, faults": (adamw, args.steps, faults),
        "guarded, faults": (gg.guard_anomalous_norms(adamw), args.steps, faults, log),
    }
    results = {name: train(name, *run) for name, run in runs.items()}

    print("\nFaults injected on purpose:")
    for step, (leaves, scale) in faults.items():
        print(f"  step {step}: gradient of {'every leaf' if leaves == '*' else leaves} x {scale:g}")
    losses, reports = results["guarded, faults"]
    print("\nWhat the guard reported:", *reports, sep="\n")
    print("\nHeld-out loss at step", *(f"{step:6}" for step in losses))
    for name, (losses, _) in results.items():
        print(f"  {name:19}", *(f"{loss:6.3f}" for loss in losses.values()))
    print()
    raise SystemExit(command_line(["report", str(log)]))


if __name__ == "__main__":
    main()
