import io
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from rich.console import Console

import optax_gradguard as gg
from tests.support import arrays, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles")


def report_of(grads, **arguments):
    return gg.read_report(first_update(gg.guard_anomalous_norms(**arguments), grads)[1])


def test_select_narrows_every_dict():
    report = report_of(arrays(a=5, b=np.nan), max_norm=1).select("['a']")
    assert (report.norms, report.flagged, report.bounds) == ({"['a']": 5},) * 2 + ({"['a']": 1},)
    assert (report.first_nonfinite, list(report.counts)) == ({}, ["['a']"])


@pytest.mark.parametrize(("ord", "joint"), [(2, 5), (1, 7), (np.inf, 4)])
def test_groups_use_the_trackers_order(ord, joint):
    report = report_of(arrays(w1=3, w2=4, bad=np.inf), ord=ord)
    groups = report.group({"w": "*w*", "bad": "*bad*", "none": "x"})
    assert groups == pytest.approx({"w": joint, "bad": np.inf, "none": 0})


def test_scalar_keys_are_distinct_and_safe():
    names = ["a.b", "a/b", "A b", "..", "", "é", "x" * 400 + "1", "x" * 400 + "2", "global_norm"]
    grads = {name: jnp.float32(i + 1) for i, name in enumerate(names)} | {"h": [arrays(w=99)]}
    scalars = report_of(grads).to_scalars("train/grad")
    assert scalars["train/grad/norm/h.0.w"] == 99
    assert sorted(v for k, v in scalars.items() if "/norm/" in k) == [*range(1, 10), 99]
    assert len({key.lower() for key in scalars}) == len(scalars)
    assert all(
        re.fullmatch(r"[\w./-]{1,250}", key, re.ASCII) and ".." not in key for key in scalars
    )
    assert {type(value) for value in scalars.values()} == {float}
    with pytest.raises(ValueError, match="`prefix`"):
        report_of(grads).to_scalars("a[0]")


def test_a_run_is_stuck_when_the_culprits_take_turns():
    turns = np.where(np.arange(10) % 2, np.nan, 1)
    grads = arrays(a=turns, b=turns[::-1], innocent=np.ones(10))
    tx = gg.guard_anomalous_norms(optax.sgd(0.1))
    report = gg.read_report(scan_updates(tx, arrays(a=0, b=0, innocent=0), grads)[1])
    assert report.skip_streak == 10
    with pytest.raises(gg.StuckError) as caught:
        report.raise_if_stuck(10)
    assert caught.value.paths == ("['a']", "['b']")


@pytest.mark.parametrize("norms", [[np.nan, np.nan, 1, np.nan], [9, 9, 9, 9], [0, 0, 0, 0]])
def test_a_broken_streak_clipping_and_vanishing_are_not_stuck(norms):
    tx = gg.guard_anomalous_norms(optax.sgd(0.1), max_norm=2)
    report = gg.read_report(scan_updates(tx, jnp.zeros(()), jnp.array(norms, float))[1])
    assert report.flagged
    report.raise_if_stuck(2)


def test_print_puts_the_worst_first():
    report = report_of(arrays(a=0, b=2, c=50, d=np.nan, e=0.5), max_norm=1)
    assert [line.split() for line in str(report).splitlines()[2:]] == [
        ["['d']", "nan", "nonfinite", "1", "zeroed"],
        ["['c']", "50", "exploding", "1", "clipped"],
        ["['b']", "2", "exploding", "1", "clipped"],
        ["['a']", "0", "vanishing", "1e-08", "flagged", "only"],
    ]


def test_print_is_short_for_a_huge_model():
    lines = str(report_of(jnp.zeros(5000), stacked="*")).splitlines()
    assert (len(lines), lines[-1].strip()) == (13, "... and 4990 more flagged")


def test_names_stay_text():
    class Key(str):
        def __repr__(self):
            return str(self)

    report = report_of({Key("bold]</script><b>\x1b[31m"): jnp.zeros(1)})
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    for text in (str(report), console.file.getvalue()):
        assert r"[bold]</script><b>\x1b[31m]" in text
    assert "&lt;/script&gt;&lt;b&gt;" in report._repr_html_()
