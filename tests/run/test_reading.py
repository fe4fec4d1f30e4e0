import dataclasses
import json
import types
import zlib

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import arrays, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles")

PARAMS = arrays(a=0, b=0)
GRADS = arrays(a=[1, np.nan, np.inf, 9, 1], b=[1, 1, 1, 0, 0])


@pytest.fixture(scope="module")
def state():
    tx = gg.guard_anomalous_norms(optax.sgd(0.1, momentum=0.9), max_norm=2, history=4)
    return scan_updates(tx, PARAMS, GRADS)[1]


def test_someone_who_looks_late_misses_nothing(state):
    report = gg.read_report(state)
    assert (report.step, report.total_skips, report.skip_streak) == (5, 2, 0)
    assert report.counts == {
        "['a']": {"exploding": 1, "vanishing": 0, "nonfinite": 2},
        "['b']": {"exploding": 0, "vanishing": 2, "nonfinite": 0},
    }
    assert report.first_nonfinite == {"['a']": 2}
    assert gg.read_norms(state) == {"['a']": 1, "['b']": 0}
    assert gg.read_flagged(state) == {"['b']": 0}
    assert {type(report.step), type(report.global_norm), type(report.skipped)} == {int, float, bool}
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.step = 0


def test_the_ring_holds_the_last_steps_oldest_first(state):
    history = gg.read_history(state)
    assert (history.steps.tolist(), history.paths) == ([2, 3, 4, 5], ("['a']", "['b']"))
    np.testing.assert_array_equal(history.norms, [[np.nan, 1], [np.inf, 1], [9, 0], [1, 0]])
    np.testing.assert_array_equal(history.global_norm, [np.nan, np.inf, 9, 1])
    assert history.verdicts.tolist() == [[3, 0], [3, 0], [1, 2], [0, 2]]
    assert history.skipped.tolist() == [True, True, False, False]
    assert history.select("*b*").vanishing.ravel().tolist() == [False, False, True, True]


def test_a_ring_that_is_not_full_and_a_fresh_state():
    tx = gg.track_grad_norms(history=8, max_norm=1)
    fresh = gg.read_report(tx.init(PARAMS))
    assert (fresh.step, fresh.flagged, fresh.bounds, len(fresh.norms)) == (0, {}, {}, 2)
    assert gg.read_history(tx.init(PARAMS)).norms.shape == (0, 2)
    assert gg.read_history(scan_updates(tx, PARAMS, GRADS)[1]).steps.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="history=K"):
        gg.read_history(gg.track_grad_norms().init(PARAMS))


def test_states_are_found_in_whatever_holds_them(state):
    restored = flax.serialization.msgpack_restore(flax.serialization.to_bytes([state]))
    for holder in ({"x": [1, "text", state]}, types.SimpleNamespace(opt_state=state), restored):
        assert gg.read_report(holder) == gg.read_report(state)
        assert gg.read_history(holder).steps.tolist() == [2, 3, 4, 5]
    assert jax.jit(lambda s: gg.find_state(s).steps_seen)((state,)) == 5


def test_adams_moments_are_never_fetched():
    state = gg.guard_anomalous_norms(optax.adam(0.1)).init(PARAMS)
    for moment in jax.tree.leaves(state.inner_state):
        moment.delete()
    assert gg.read_report(state).step == 0


def test_a_single_guard_wins_and_otherwise_the_places_are_listed():
    inner = optax.chain(optax.sgd(0.5), gg.track_grad_norms())
    _, state = first_update(optax.chain(gg.guard_anomalous_norms(inner)), arrays(a=4))
    assert gg.read_norms(state) == {"['a']": 4}
    norms = {place: report.global_norm for place, report in gg.read_reports(state).items()}
    assert norms == {"[0]": 4, "[0].inner_state[1]": 2}
    with pytest.raises(ValueError, match=r"2 states .* at \[0\], \[1\]"):
        gg.read_report([gg.track_grad_norms().init(PARAMS)] * 2)


@pytest.mark.parametrize("read", [gg.read_report, gg.read_reports, gg.read_history, gg.find_state])
def test_a_state_with_no_tracker(read):
    with pytest.raises(ValueError, match="no state of `track_grad_norms`"):
        read(optax.adam(0.1).init(PARAMS))


def test_a_users_fields_of_our_names_are_no_state(state):
    run = {"manifest": np.zeros(600, np.uint8), "steps_seen": 3, "opt": state}
    assert list(gg.read_reports(run)) == ["['opt']"]


@pytest.mark.parametrize(
    ("links", "signal"),
    [
        ((optax.clip(1.0), None, optax.adam(0.1)), "gradient"),
        ((optax.zero_nans(), None, optax.sgd(0.1)), "gradient"),
        ((optax.sgd(0.1), None), "update"),
        ((optax.scale_by_adam(), optax.scale(-1.0), None), "update"),
    ],
)
def test_a_tracker_is_named_by_its_place_unless_it_is_told(links, signal):
    for given in (None, "weight"):
        tx = optax.chain(*(link or gg.track_grad_norms(signal=given) for link in links))
        restored = flax.serialization.msgpack_restore(flax.serialization.to_bytes(tx.init(PARAMS)))
        for holder in ((PARAMS, tx.init(PARAMS)), restored):
            assert gg.read_report(holder).signal == (given or signal)


def test_a_description_never_changes_the_shape_that_0_1_0_stored():
    name = np.random.default_rng(0).bytes(600).hex()
    for length in range(760, 920, 8):
        content = json.dumps({"leaves": [[f"['{name[:length]}']", None]], "ord": "2.0"})
        fits = 5 + len(zlib.compress(content.encode())) <= 544
        state = gg.guard_anomalous_norms().init({name[:length]: 0.0})
        assert state.manifest.shape == (544 if fits else 1088,)
        assert list(gg.read_norms(state)) == [f"['{name[:length]}']"]


def test_reading_under_jit_says_what_to_do(state):
    with pytest.raises(TypeError, match="find_state"):
        jax.jit(gg.read_report)(state)


def test_batched_states_read_as_one_only_where_they_agree():
    def batched(*values):
        return jax.vmap(lambda g: first_update(gg.track_grad_norms(), g)[1])(jnp.array(values))

    assert list(gg.read_report(batched(np.nan, np.nan)).nonfinite) == [""]
    assert gg.read_report(batched(1.0, 2.0), index=1).global_norm == 2
    with pytest.raises(ValueError, match="index="):
        gg.read_report(batched(1.0, 2.0))
    with pytest.raises(ValueError, match="`index` is 2"):
        gg.read_report(batched(1.0, 2.0), index=2)


def test_a_rename_keeps_the_shapes_and_relabels_at_the_next_update():
    tx = gg.track_grad_norms()
    state = tx.init(arrays(a=1))
    _, renamed = jax.jit(tx.update)(arrays(a_much_longer_name=1), state)
    assert renamed.manifest.shape == state.manifest.shape
    assert list(gg.read_norms(renamed)) == ["['a_much_longer_name']"]


def test_paths_too_long_for_the_usual_room_are_kept_whole():
    name = np.random.default_rng(0).bytes(2000).hex()
    _, state, _ = scan_updates(gg.track_grad_norms(), {name: jnp.zeros(())}, {name: jnp.ones(2)})
    assert gg.read_norms(state) == {f"['{name}']": 1}


@pytest.mark.parametrize(("byte", "message"), [(4, "Upgrade"), (0, "damaged"), (12, "damaged")])
def test_a_newer_or_damaged_manifest_is_refused(state, byte, message):
    with pytest.raises(ValueError, match=message):
        gg.read_report(state._replace(manifest=state.manifest.at[byte].add(1)))
