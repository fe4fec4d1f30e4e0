"""Saving, resuming, and the recipes of docs/checkpoints.md."""

import json
import shutil
import zlib

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_gradguard as gg
from optax_gradguard._core.manifest import Conduct, rows_differ, write_manifest
from optax_gradguard._core.rows import Rows
from tests.support import ROOT, assert_same_bits, scan_updates

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM = optax.adam(0.1)
PARAMS = {"bias": jnp.zeros(2), "layers": jnp.zeros((2, 2))}
OPTIONS = {"history": 4, "stacked": "['layers']", "min_norm": gg.adaptive()}
TX = gg.guard_anomalous_norms(ADAM, **OPTIONS)
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint_v1"


def gradients(start, stop):
    """Norms of 5 to 15, with a NaN at step 3, and a spike in one layer at steps 6 and 9."""
    layers = np.tile(np.float32([3, 4]), (10, 2, 1)) * np.float32([1, 2, 3] * 4)[:10, None, None]
    bias = layers[:, 0].copy()
    bias[2, 0] = np.nan
    layers[[5, 8], 1] *= 1000
    return {"bias": bias[start:stop], "layers": layers[start:stop]}


def advance(tx, carry, start, stop):
    return scan_updates(tx, carry[0], gradients(start, stop), carry[1])[:2]


def fresh(tx):
    return PARAMS, tx.init(PARAMS)


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def through_orbax(path, carry, like):
    save(path, carry)
    return restore(path, like)


def through_orbax_without_a_target(path, carry, like):
    save(path, carry)
    stored = restore(path)

    def pick(keys, _):
        """Orbax gives dicts for named tuples, so the arrays are picked out by their paths."""
        node = stored
        for key in keys:
            node = node[getattr(key, "name", getattr(key, "key", getattr(key, "idx", None)))]
        return node

    return jax.tree.map_with_path(pick, like)


def through_flax(path, carry, like):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(carry))


def through_equinox(path, carry, like):
    eqx.tree_serialise_leaves(path, carry)
    return eqx.tree_deserialise_leaves(path, like)


@pytest.fixture(scope="module")
def saved():
    with jax.numpy_dtype_promotion("standard"):
        return advance(TX, fresh(TX), 0, 6)


@pytest.mark.parametrize(
    "through", [through_orbax, through_orbax_without_a_target, through_flax, through_equinox]
)
def test_a_resumed_run_equals_an_unbroken_one(through, saved, tmp_path):
    restored = through(tmp_path / "saved", saved, fresh(TX))
    assert_same_bits(advance(TX, restored, 6, 10), advance(TX, fresh(TX), 0, 10))


def test_a_checkpoint_is_read_with_no_model_at_hand(saved, tmp_path):
    save(tmp_path / "saved", saved)
    from_flax = flax.serialization.msgpack_restore(flax.serialization.to_bytes(saved))
    for stored in (restore(tmp_path / "saved"), from_flax):
        assert str(gg.read_report(stored)) == str(gg.read_report(saved))
        assert_same_bits(gg.read_history(stored).norms, gg.read_history(saved).norms)


def test_orbax_saves_an_empty_group_and_no_history(tmp_path):
    guard = gg.guard_anomalous_norms(ADAM)
    tx = optax.partition({"all": guard, "none": guard}, dict.fromkeys(PARAMS, "all"))
    carry = advance(tx, fresh(tx), 0, 6)
    assert_same_bits(through_orbax(tmp_path / "saved", carry, fresh(tx)), carry)


def test_the_guard_is_added_and_taken_off_with_the_moments_kept(tmp_path):
    params, old = through_orbax(tmp_path / "saved", advance(ADAM, fresh(ADAM), 0, 2), fresh(ADAM))
    params, guarded = advance(TX, (params, TX.init(params)._replace(inner_state=old)), 2, 4)
    assert gg.read_report(guarded).total_skips == 1
    result = advance(ADAM, (params, guarded.inner_state), 4, 5)
    expected = advance(ADAM, advance(ADAM, fresh(ADAM), 0, 2), 3, 5)
    for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_history_is_changed_and_all_else_is_kept(saved):
    for history in (0, 8):
        tx = gg.guard_anomalous_norms(ADAM, **OPTIONS | {"history": history})
        with pytest.raises(ValueError, match="_replace"):
            advance(tx, saved, 6, 10)
        state = saved[1]._replace(ring=tx.init(PARAMS).ring)
        result, expected = advance(tx, (saved[0], state), 6, 10), advance(TX, saved, 6, 10)
        assert gg.read_report(result).counts == gg.read_report(expected).counts
        np.testing.assert_allclose(result[0]["layers"], expected[0]["layers"], rtol=1e-5)
    assert gg.read_history(result).steps.tolist() == [7, 8, 9, 10]


def test_another_action_or_kind_of_bound_loads_the_same_checkpoint(saved, tmp_path):
    fixed = gg.guard_anomalous_norms(ADAM, **OPTIONS, action="skip_step", max_norm=1e6)
    carry = advance(fixed, through_orbax(tmp_path / "saved", saved, fresh(fixed)), 6, 7)
    assert set(gg.read_report(carry).bounds.values()) == {1e6}
    assert list(gg.read_report(advance(TX, carry, 7, 9)).exploding) == ["['layers'][1]"]


def test_a_rename_that_changes_the_order_starts_a_fresh_guard_around_the_old_moments(saved):
    def rename(tree):
        return {"offset": tree["bias"], "layers": tree["layers"]}

    params, old = rename(saved[0]), saved[1]
    moments = optax.tree_map_params(
        ADAM, rename, old.inner_state, is_leaf=lambda x: isinstance(x, dict)
    )
    state = TX.init(params)._replace(inner_state=moments, steps_seen=old.steps_seen)
    params, state, _ = scan_updates(TX, params, rename(gradients(6, 8)), state)
    report = gg.read_report(state)
    assert (report.step, list(report.norms)[-1]) == (8, "['offset']")
    np.testing.assert_allclose(params["offset"], advance(TX, saved, 6, 8)[0]["bias"], rtol=1e-5)


def test_a_restored_guard_forgets_the_leaves_that_were_there_before_a_rename():
    tx = gg.guard_anomalous_norms(optax.sgd(0.1), history=4)
    steps = {"a": jnp.full(9, 1e-2).at[7].set(np.nan), "b": jnp.full(9, 1e2)}
    _, state, _ = scan_updates(tx, {"a": 0.0, "b": 0.0}, steps)
    updates, state = jax.jit(tx.update)({"b": 1e2, "c": 1e-2}, state)
    report = gg.read_report(state)
    assert (updates["b"], report.exploding, report.first_nonfinite) == (-10, {}, {})
    assert gg.read_history(state).steps.tolist() == [10]
    _, state = jax.jit(tx.update)({"b": 1e2, "c": 1e2}, state)
    assert list(gg.read_report(state).exploding) == ["['c']"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "now"])
def test_stored_rows_are_known_again_under_other_settings(release):
    def stored(name):
        rows = Rows({name: 0.0, "w": 0.0})
        about = {"kind": "guard", "signal": "gradient", "conduct": Conduct("flag", "flag")}
        if release == "now":
            about["conduct"] = Conduct("flag", "flag", (1,), 7.0)
            return write_manifest(rows, **about)
        content = {"leaves": [[path, None] for path in rows.paths], "ord": "2.0"}
        text = json.dumps(content | about, separators=(",", ":"))
        text = json.dumps(content) if release == "0.1.0" else text
        data = b"ggrd\1" + zlib.compress(text.encode())
        return np.frombuffer(data.ljust(576, b"\0"), np.uint8)

    today = {"kind": "guard", "signal": "gradient", "conduct": Conduct("clip", "skip_step")}
    # Among these names is one whose checksum ends in a zero.
    for name in ["a" * length for length in range(1, 257)]:
        assert not rows_differ(stored(name), Rows({name: 0.0, "w": 0.0}), **today)
        assert rows_differ(stored(name), Rows({"w": 0.0, "x": 0.0}), **today)


def test_a_checkpoint_of_format_1_opens_whole_and_resumes(tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "checkpoint")
    tx = optax.chain(gg.track_grad_stats(histogram_bins=4), gg.track_grad_norms(), TX)
    carry = restore(path, fresh(tx))
    report = gg.read_report(carry)
    assert (report.step, report.total_skips, report.first_nonfinite) == (6, 1, {"['bias']": 3})
    assert report.norms == {"['bias']": 15, "['layers'][0]": 15, "['layers'][1]": 15_000}
    assert gg.read_history(carry).skipped.tolist() == [True, False, False, False]
    stats = gg.read_stats(carry)["['layers']"]
    assert (stats["max_abs_grad"], stats["histogram"].bin_counts.tolist()) == (12_000, [2, 0, 1, 1])
    assert list(gg.read_report(advance(tx, carry, 6, 9)).exploding) == ["['layers'][1]"]


def test_state_of_a_newer_format_is_refused(saved):
    newer = saved[1]._replace(manifest=saved[1].manifest.at[4].set(2))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        gg.read_report(newer)
