"""`Report.to_scalars` with real W&B and MLflow, offline. Run by `make test-loggers`."""

import json
import math
import os

import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg

NAMES = [
    *("kernel", "Kernel", "a.b", "a/b", "a b", "..", "", "_step", "</script><b>$x$"),
    *("权重", "偏置", "x" * 300, "x" * 301, "new\nline"),
]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")


@pytest.fixture(scope="module")
def scalars():
    grads = {name: jnp.array([i + 1.0]) for i, name in enumerate(NAMES)}
    grads |= {"a": {"b": jnp.array([jnp.nan])}, "blocks": [jnp.array([jnp.inf])]}
    tx = gg.guard_anomalous_norms(max_norm=5.0)
    scalars = gg.read_report(tx.update(grads, tx.init(grads))[1]).to_scalars()
    assert sum("/norm/" in key for key in scalars) == len(NAMES) + 2
    return scalars


def test_wandb_records_every_key_and_value(scalars, tmp_path):
    import wandb

    # No system metrics or metadata: collecting them probes the machine and its surroundings.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    with wandb.init(mode="offline", settings=settings) as run:
        run.log(scalars, step=1)
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    (row,) = wandb_history(file)
    np.testing.assert_equal({k: x for k, x in row.items() if not k.startswith("_")}, scalars)


@pytest.mark.parametrize("first_step", [0, 1])
def test_the_manuals_wandb_recipe_loses_no_loss(tmp_path, first_step):
    import wandb

    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    tx = gg.track_grad_norms()
    state = tx.init(1.0)
    with wandb.init(mode="offline", settings=settings) as run:
        for i in range(first_step, first_step + 3):
            _, state = tx.update(i + 1.0, state)
            run.log(gg.read_report(state).to_scalars(), step=i)
            run.log({"loss": i / 2}, step=i)
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    found = [(row["loss"], row["grad/global_norm"]) for row in wandb_history(file)]
    assert found == [(i / 2, i + 1) for i in range(first_step, first_step + 3)]


def wandb_history(file):
    """The logged rows of an offline run, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending, block = file.read_bytes(), 7, b"", 2**15
    while position + 7 <= len(data):
        if (room := block - position % block) < 7:
            position += room
            continue
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # A whole record, or the last part of one.
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


@pytest.mark.parametrize("store", ["file", "sqlite"])
def test_mlflow_records_every_key_and_value(scalars, tmp_path, store):
    import mlflow

    is_sql = store == "sqlite"
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/db" if is_sql else (tmp_path / "runs").as_uri())
    with mlflow.start_run(experiment_id=mlflow.create_experiment("test")) as run:
        mlflow.log_metrics(scalars, step=1)
    # SQL has no Inf, so MLflow stores the largest float.
    largest = np.finfo(float).max if is_sql else math.inf
    expected = {key: largest if x == math.inf else x for key, x in scalars.items()}
    np.testing.assert_equal(mlflow.get_run(run.info.run_id).data.metrics, expected)
