import dataclasses
import runpy

import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("quick_compiles")

SCRIPT = """\
import jax
import jax.numpy as jnp

def step(total, x):
    size = jnp.sqrt(x)
    return total + size, None

def loss_fn(params):
    return jax.lax.scan(step, jnp.zeros(2), params["xs"])[0].sum()
"""
PARAMS = {"xs": np.array([[1, 1], [1, 1], [1, 0]], np.float32)}


def test_shows_the_line_the_values_the_leaves_and_the_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(SCRIPT)
    origin = gg.find_nan_origin(runpy.run_path(str(tmp_path / "model.py"))["loss_fn"], PARAMS)
    assert str(origin).splitlines() == [
        "Inf born in the backward pass, at model.py:5 in step",
        "",
        "       3 |",
        "       4 | def step(total, x):",
        "  >    5 |     size = jnp.sqrt(x)",
        "       6 |     return total + size, None",
        "",
        "  operation  the derivative of sqrt(0) gave inf in float32, at index [1]",
        "  iteration  2",
        "  called by  model.py:9 in loss_fn",
        "  affected   ['xs']",
        "  hint       At zero a root has an infinite slope, and no reciprocal. Add a small",
        "             epsilon, as in jnp.sqrt(x + 1e-12), or use optax.safe_norm(x,",
        "             min_norm=1e-6) if it is a norm.",
    ]


def test_gives_file_and_line_where_there_is_no_source():
    namespace = {}
    exec(compile(SCRIPT, "<stdin>", "exec"), namespace)
    origin = gg.find_nan_origin(namespace["loss_fn"], PARAMS)
    assert (origin.file, origin.line, origin.source) == ("<stdin>", 5, "")
    assert str(origin).startswith("Inf born in the backward pass, at <stdin>:5 in step\n\n  oper")


def test_fits_a_screen_for_a_deep_stack_and_many_leaves():
    def descend(x, depth):
        return descend(x, depth - 1) if depth else jnp.sqrt(x)

    origin = gg.find_nan_origin(descend, 0.0, 30)
    origin = dataclasses.replace(origin, affected=tuple(f".layers[{i}].w" for i in range(500)))
    text = str(origin)
    assert len(text.splitlines()) <= 24
    assert "and 27 more" in text
    assert ".layers[2].w, and 497 more" in text


def test_control_characters_cannot_steer_the_terminal(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(SCRIPT.replace("sqrt(x)", "sqrt(x)  # \x1b[2J [bold]"))
    text = str(gg.find_nan_origin(runpy.run_path(str(path))["loss_fn"], PARAMS))
    assert "\x1b" not in text
    assert r"# \x1b[2J [bold]" in text


def test_shows_a_bad_input_by_name():
    batch = {"x": np.array([1.0, np.nan], np.float32)}
    text = str(gg.find_nan_origin(lambda w, batch: jnp.sum(w * batch["x"]), 1.0, batch))
    assert text.startswith("NaN in the input, first read at ")
    assert "batch['x'] holds nan in float32, at index [1]" in text
