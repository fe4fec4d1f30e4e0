import re

import pytest
import quaternion_filter

from tests.support import ROOT, python_blocks

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


def test_the_filter_skips_one_step_finds_the_line_and_trains_on(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    quaternion_filter.main()
    output = capsys.readouterr().out

    assert re.findall(r"step +(\d+) .* nan", output) == ["6"]
    assert re.search(r"> +\d+ \| +angle = DT \* jnp.linalg.norm\(rate\)", output)
    assert "at index [3]\n  iteration  137\n" in output
    assert "Skipped 1 of 60 steps" in output
    assert float(output.split()[-1]) < 0.03
    shown = output[output.index("Inf born") : output.index("\n\nTraining on")]
    assert shown in (ROOT / "docs/nan.md").read_text(encoding="utf-8")


def test_the_code_on_the_docs_page_runs(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(python_blocks("docs/nan.md"), {})
    output = capsys.readouterr().out
    assert "iteration  137" in output
    assert "2 bad values, at [ 1  2 -1 -1]" in output
    assert list(tmp_path.rglob("*.xplane.pb"))
