import jax
import numpy as np
import optax
import pytest

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("quick_compiles")


def grads(scale=1.0):
    """Of 100 elements, `dead` has none that count, `edge` has one and `fine` has all."""
    leaves = {"dead": np.zeros(100), "edge": np.eye(100)[0] * -scale, "fine": np.full(100, scale)}
    return {name: x.astype(np.float32) for name, x in leaves.items()}


def quiet(window_size=100, **options):
    return gg.GradDiagnostics(window_size, verbose=False, **options)


@pytest.fixture(scope="module")
def states():
    """The states after 0 to 5 updates, measured at 1 and 4."""
    tx = optax.chain(gg.track_grad_stats(every=3, threshold=0.5), optax.sgd(0.1, momentum=0.9))
    update, states = jax.jit(tx.update), [jax.jit(tx.init)(grads())]
    for step in range(1, 6):
        states.append(update(grads(step), states[-1])[1])
    return states


def test_analyze_gives_the_values_worked_out_on_paper():
    diagnostics = quiet()
    found = diagnostics.analyze(grads(50))
    names = ("mean_abs_grad", "max_abs_grad", "vanishing_frac")
    rows = {"['dead']": (0, 0, 1), "['edge']": (0.5, 50, 0.99), "['fine']": (50, 50, 0)}
    assert found == {
        "per_layer": {p: pytest.approx(dict(zip(names, x, strict=True))) for p, x in rows.items()},
        "overall": {
            "avg_vanishing_frac": pytest.approx(1.99 / 3),
            "layers_with_high_vanishing": ["['dead']"],
            "threshold": 1e-6,
        },
    }
    assert diagnostics.get_summary() is None
    assert diagnostics.analyze(grads(), threshold=2)["overall"]["avg_vanishing_frac"] == 1


def test_the_average_is_unweighted_and_stacked_layers_count_alone():
    tree = {"blocks": np.float32([[0], [1], [1]]), "head": np.zeros(1000, np.float32)}
    overall = quiet(stacked="*blocks*").analyze(tree)["overall"]
    assert overall["avg_vanishing_frac"] == 0.5
    assert overall["layers_with_high_vanishing"] == ["['blocks'][0]", "['head']"]


def test_the_window_rolls_and_counts_on(capsys):
    diagnostics = quiet(3)
    for n in range(1, 6):
        diagnostics.update(grads(n), loss=n / 2)
    history = diagnostics.history
    assert (history.steps.tolist(), history.losses.tolist()) == ([3, 4, 5], [1.5, 2, 2.5])
    np.testing.assert_allclose(history.norms, np.outer([3, 4, 5], [0, 1, 10]), 1e-6)
    np.testing.assert_allclose(history.global_norm, np.sqrt(101) * history.steps, 1e-6)
    summary = {"step": 5, "loss": 2.5, "grad_summary": diagnostics.analyze(grads(5))}
    assert diagnostics.get_summary() == summary
    diagnostics.reset()
    assert (diagnostics.get_summary(), len(diagnostics.history)) == (None, 0)
    diagnostics.update(grads(), 0.0)
    assert diagnostics.get_summary()["step"] == 1
    assert not capsys.readouterr().out


def test_going_back_to_a_checkpoint_replaces_the_later_steps():
    diagnostics = quiet()
    for loss, step in enumerate([0, 10, 20, np.int32(10), None]):
        diagnostics.update(grads(), loss, step)
    assert diagnostics.history.steps.tolist() == [0, 10, 11]
    assert diagnostics.history.losses.tolist() == [0, 3, 4]


def test_a_nan_is_told_from_a_leaf_that_is_missing(capsys):
    diagnostics, (dead, edge, fine) = gg.GradDiagnostics(), grads().values()
    diagnostics.update({"a": dead, "b": edge, "\x1b": fine * np.nan}, np.nan)
    assert capsys.readouterr().out.endswith("NaN or Inf in ['\\x1b']\n")
    diagnostics.update({"a": dead, "b": edge, "c": fine}, 1.0)
    history = diagnostics.history
    assert np.argwhere(history.nonfinite).tolist() == [[0, 0]]
    assert np.argwhere(np.isnan(history.vanishing_frac)).tolist() == [[0, 3], [1, 0]]


def test_an_optimizer_state_is_recorded_once_for_each_measurement(states):
    every_step, seldom = quiet(), quiet()
    for step in range(1, 6):
        every_step.update(states[step], loss=step)
    history = every_step.history
    assert history.steps.tolist() == history.losses.tolist() == [1, 4]
    assert history.max_abs[:, 2].tolist() == [1, 4]
    assert every_step.get_summary()["grad_summary"] == quiet().analyze(grads(4), threshold=0.5)
    seldom.update(gg.read_stats(states[5]), 0.0, step=105)
    assert seldom.history.steps.tolist() == [104]
    with pytest.raises(ValueError, match="has no norms"):
        gg.plots.plot_norms(history)


def test_a_new_run_replaces_the_old_one(states):
    diagnostics = quiet()
    for loss in (1.0, 2.0):
        diagnostics.update(states[1], loss)
    assert diagnostics.history.losses.tolist() == [2]


@pytest.mark.parametrize(
    ("name", "argument", "title", "columns"),
    [
        ("plot_diagnostics", 0, "Vanishing gradients by layer at step 2", 3),
        ("plot_gradient_magnitude_by_layer", 1, "Gradient magnitude by layer at step 3", 3),
        ("plot_summary_statistics", -1, "Gradients of all leaves at step 4", 3),
        ("plot_gradient_ratio_heatmap", 2, "Vanishing gradients", 2),
        ("plot_vanishing_over_time", "*dead*", "Vanishing gradients over time", 3),
    ],
)
def test_the_plots_show_the_window(name, argument, title, columns):
    diagnostics = quiet(3)
    for _ in range(4):
        diagnostics.update(grads(), 0.0)
    axes = getattr(diagnostics, name)(argument).axes[0]
    assert axes.get_title("left") == title
    (values,) = [image.get_array() for image in axes.images[:1]] or [axes.lines[0].get_ydata()]
    assert values.shape[-1] == columns


def test_mistakes_say_what_to_do(states):
    diagnostics = quiet()
    with pytest.raises(ValueError, match="no state of `track_grad_stats`"):
        diagnostics.update(states[1][1], 0.0)
    with pytest.raises(ValueError, match="before its first update"):
        diagnostics.update(states[0], 0.0)
    with pytest.raises(ValueError, match=r"taken with 0\.5"):
        diagnostics.update(states[1], 0.0, threshold=0.1)
    with pytest.raises(TypeError, match="not under `jit`"):
        jax.jit(diagnostics.analyze)(grads())
    with pytest.raises(TypeError, match="`loss`"):
        diagnostics.update(0.0, grads())
    with pytest.raises(TypeError, match="`grads` must hold floating-point"):
        diagnostics.update("grads", 0.0)
    with pytest.raises(TypeError, match="`step`"):
        diagnostics.update(grads(), 0.0, step=1.5)
    with pytest.raises(ValueError, match="`window_size`"):
        quiet(0)
    assert diagnostics.get_summary() is None
