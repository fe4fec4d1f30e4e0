import re
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_gradguard as gg
from tests.support import import_nnx

PATHS = [".h[1].w", ".h[2].w", ".h[12].w", "['Dense_0']['bias']", "['Dense_1']['Bias']", ".h1.w"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (".h[12].w", [2]),
        ("*[1]*", [0]),
        (".h[*].w", [0, 1, 2]),
        ("[*]['bias']", [3]),
        ("[*]", []),
        ("*bias*", [3]),
        ("bias", []),
        ("['Dense_*']*", [3, 4]),
        ("['Dense_[1-3]']*", [4]),
        (".h[0-3].w", [5]),
        (".h[[][!1]].w", [1]),
        (".h[[]1?].w", [2]),
        (re.compile(r"\[1"), [0, 2]),
        ([re.compile("Bias"), ".h[1].w"], [0, 4]),
        ([], []),
    ],
)
def test_patterns_select(pattern, expected):
    selected = gg.select_by_path({path: i for i, path in enumerate(PATHS)}, pattern)
    assert list(selected.values()) == expected


@given(st.lists(st.text("ab[]*?!'\"\\-\n$", max_size=6) | st.integers(), min_size=1, max_size=3))
def test_whatever_is_copied_from_a_report_matches(keys):
    path = "".join(f"[{key!r}]" for key in keys)
    assert gg.select_by_path({path: 1}, path)
    assert gg.select_by_path({".model" + path: 1}, "*" + path)
    assert gg.select_by_path({path: 1}, "[*]" * len(keys))


def test_a_bad_pattern_is_refused():
    with pytest.raises(TypeError, match="glob"):
        gg.select_by_path({}, 3)


def test_flax_boxes_add_nothing_to_a_path_but_a_users_value_stays():
    nnx = import_nnx()

    class Own(NamedTuple):
        value: jnp.ndarray

    x = jnp.ones(2)
    tree = {"linen": nn.Partitioned(x, ("a",)), "nnx": nnx.Param(x), "own": Own(x)}
    assert list(gg.grad_norms(tree)) == ["['linen']", "['nnx']", "['own'].value"]


def test_a_leaf_may_be_a_proxy_whose_module_is_a_property():
    class Proxy:
        __module__ = property(lambda self: "wrapped")

    assert list(gg.grad_norms({"w": jnp.ones(2), "other": Proxy()})) == ["['w']"]
