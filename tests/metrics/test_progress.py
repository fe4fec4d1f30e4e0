import io
import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
import rich.progress

from optax_gradguard import metrics


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")


def strict_lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.getvalue().splitlines()]


@pytest.mark.parametrize("kind", ["rich", "tqdm", "json"])
def test_tiny_values_do_not_show_as_zero(kind):
    file = io.StringIO()
    with metrics.create_progress_bar(4, "train", kind=kind, file=file) as bar:
        bar.update(3)
        bar.set_postfix(rate=1e-8, loss=jnp.array(0.25, jnp.bfloat16))
    assert all(text in file.getvalue() for text in ("train", "1e-08", "0.25"))
    assert ('"n": 3' if kind == "json" else "3/4") in file.getvalue()


@pytest.mark.parametrize("kind", ["rich", "tqdm", "json"])
def test_text_stays_text(kind):
    file = io.StringIO()
    with metrics.create_progress_bar(1, "[/b]{x}\x1b[2J", kind=kind, file=file) as bar:
        bar.set_postfix(**{"[red]a\x07": "[/]\x1b[2J", "self": 1})
    shown = file.getvalue()
    assert "[/b]{x}" in shown and "[red]a" in shown
    assert "\x1b[2J" not in shown and "\x07" not in shown


@pytest.mark.parametrize("kind", ["rich", "tqdm", "json"])
def test_reset_starts_over_and_closing_twice_writes_once(kind):
    file = io.StringIO()
    bar = metrics.create_progress_bar(9, kind=kind, file=file)
    bar.update(5)
    bar.set_postfix(old=1)
    bar.reset()
    bar.update(2)
    bar.close()
    shown = file.getvalue()
    bar.close()
    assert file.getvalue() == shown
    last = shown.strip().splitlines()[-1]
    assert ('"n": 2' if kind == "json" else "2/9") in last and "old" not in last


@pytest.mark.parametrize("kind", ["rich", "tqdm"])
def test_only_the_chosen_metrics_are_drawn(kind):
    file = io.StringIO()
    with metrics.create_progress_bar(1, kind=kind, metrics_to_show=["loss"], file=file) as bar:
        bar.set_postfix(**{"train/loss": 1.5, "z_loss": 2.5})
    assert "train/loss=1.5" in file.getvalue() and "z_loss" not in file.getvalue()


def test_json_is_strict_and_loses_nothing():
    file = io.StringIO()
    with metrics.JSONProgressBar("a\nb", total=7, file=file) as bar:
        bar.update(np.int64(2))
        bar.set_postfix(a=jnp.nan, b=-np.inf, total=0.5, v=jnp.array([1, jnp.inf]), ok=np.True_)
    (line,) = strict_lines(file)
    del line["elapsed"]
    values = {"a": "NaN", "b": "-Infinity", "metrics/total": 0.5, "v": [1, "Infinity"], "ok": True}
    assert line == {"desc": "a\nb", "n": 2, "total": 7, **values}


def test_json_breaks_a_long_silence(monkeypatch):
    now, file = 0.0, io.StringIO()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with metrics.JSONProgressBar(file=file) as bar:
        for _ in range(7):
            now += 4
            bar.update()
    assert [(line["n"], line["elapsed"]) for line in strict_lines(file)] == [
        (3, 12),
        (6, 24),
        (7, 28),
    ]


def test_a_shared_rich_display_outlives_a_bar_and_a_donated_array():
    console = rich.console.Console(file=io.StringIO())
    with rich.progress.Progress(metrics.MetricsColumn(), console=console) as progress:
        with metrics.RichProgressBar(progress, progress.add_task("")) as bar:
            loss = jnp.array(0.5)
            bar.set_postfix(loss=loss)
            loss.delete()
        assert progress.live.is_started
    assert "loss=0.5" in console.file.getvalue()


def test_an_exception_closes_the_display():
    with pytest.raises(KeyError), metrics.create_progress_bar(1, file=Terminal()) as bar:
        raise KeyError
    assert not bar.progress.live.is_started


def test_the_factory_suits_the_output(monkeypatch, capsys):
    with metrics.create_progress_bar(1, file=Terminal()) as bar:
        assert isinstance(bar, metrics.RichProgressBar)
        print("kept in the log")
    assert capsys.readouterr().out == "kept in the log\n"
    assert isinstance(metrics.create_progress_bar(None), metrics.JSONProgressBar)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    for kind in ("auto", "tqdm"):
        with metrics.create_progress_bar(1, kind=kind) as bar:
            bar.update()
            bar.set_postfix(loss=1.0)
            bar.reset()
    assert capsys.readouterr() == ("", "")


def test_a_missing_tqdm_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"pip install .*tqdm"):
        metrics.create_progress_bar(1, kind="tqdm")


@pytest.mark.parametrize(
    "bad", [{"kind": "fancy"}, {"total": -1}, {"desc": 3}, {"metrics_to_show": "loss"}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        metrics.create_progress_bar(**{"total": 1, **bad})
