"""Run by test_sharding.py, in a process with four simulated devices."""

import collections
import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_gradguard as gg

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# XLA still rewrites and partitions each program. Only the machine code is left unoptimised.
jax.config.update("jax_disable_most_optimizations", True)

SPECS = {"both": P("x", "y"), "layers": P("x", "y"), "whole": P()}
AUTO, EXPLICIT = (
    jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
    for kind in (AxisType.Auto, AxisType.Explicit)
)


def assert_counts(histogram, values):
    counts, edges = histogram.numpy_histogram()
    np.testing.assert_array_equal(counts, np.histogram(values[np.isfinite(values)], edges)[0])


def all_reduces(mesh, blocks, **options):
    """Checks the statistics against NumPy, and that all collectives are small all-reduces."""
    rng = np.random.default_rng(0)
    host = [{k: rng.standard_normal((4, 998), np.float32) for k in SPECS} for _ in range(blocks)]
    host[0]["both"][3, 900] = np.nan
    grads = [{k: jax.device_put(b[k], NamedSharding(mesh, SPECS[k])) for k in b} for b in host]
    tx = gg.track_grad_stats(threshold=0.5, stacked="*layers*", **options)
    state = jax.device_put(jax.jit(tx.init)(host), NamedSharding(mesh, P()))
    compiled = jax.jit(lambda g, s: tx.update(g, s)[1]).lower(grads, state).compile()
    assert all(sharding.is_fully_replicated for sharding in compiled.output_shardings)
    rows = [row for b in host for row in (b["both"], *b["layers"], b["whole"])]
    for found, row in zip(gg.read_stats(compiled(grads, state)).values(), rows, strict=True):
        if "histogram_bins" in options:
            assert_counts(found.pop("histogram"), row)
        x = np.abs(row.astype(np.float64))
        np.testing.assert_allclose([*found.values()], [x.mean(), x.max(), (x < 0.5).mean()], 1e-5)
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\("
    collectives = re.findall(pattern, compiled.as_text())
    assert not [shapes for shapes, _ in collectives if re.search(r"\b(998|499)\b", shapes)]
    counts = collections.Counter(name for _, name in collectives)
    assert set(counts) == {"all-reduce"}, counts
    return counts["all-reduce"]


def check_mesh(mesh, context):
    with context:
        few, many = all_reduces(mesh, 1), all_reduces(mesh, 3)
        assert many <= few <= 8, (few, many)
        all_reduces(mesh, 1, histogram_bins=4, every=2)


def check_one_off_helpers():
    values = np.random.default_rng(0).standard_normal((4, 998), np.float32)
    sharded = jax.device_put(values, NamedSharding(EXPLICIT, P("x", "y")))
    assert_counts(gg.metrics.MetricsHistogram.from_array(sharded), values)
    found = gg.GradDiagnostics().analyze(sharded)["per_layer"][""]
    assert found["max_abs_grad"] == np.abs(values).max()


def check_histogram_memory():
    values = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    compiled = jax.jit(gg.metrics.MetricsHistogram.from_array).lower(values).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * values.size


def check_shard_map():
    tx, grads = gg.track_grad_stats(every=2), np.float32([1, 2, 5, 8])

    def run(join):
        def step(g, state):
            return tx.update(join(g), state)[1]

        mapped = jax.shard_map(step, mesh=AUTO, in_specs=(P("x"), P()), out_specs=P())
        return gg.read_stats(jax.jit(mapped)(grads, tx.init(grads)))

    assert run(lambda g: jax.lax.pmean(g, "x"))[""]["max_abs_grad"] == 5
    with pytest.raises(ValueError, match="needs whole leaves"):
        run(lambda g: g)


check_mesh(AUTO, contextlib.nullcontext())
check_mesh(EXPLICIT, jax.set_mesh(EXPLICIT))
check_one_off_helpers()
check_histogram_memory()
check_shard_map()
