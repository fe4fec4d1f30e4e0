import re
import runpy

import pytest
import quaternion_filter

from tests.support import ROOT, python_text

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")


@pytest.mark.sweep
def test_the_filter_skips_one_step_finds_the_line_and_trains_on(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    quaternion_filter.main()
    output = capsys.readouterr().out

    assert re.findall(r"step +(\d+) .* nan", output) == ["6"]
    assert re.search(r"> +\d+ \| +angle = DT \* jnp.linalg.norm\(rate\)", output)
    assert "at index [3]\n  iteration  137\n" in output
    assert "Skipped 1 of 60 steps" in output
    assert float(output.split()[-1]) < 0.03


def test_the_page_on_nans_shows_what_its_code_prints(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(python_text("docs/nan.md"))
    runpy.run_path(str(tmp_path / "train.py"))
    origin, *lines = capsys.readouterr().out.rstrip().rsplit("\n", 2)
    page = (ROOT / "docs/nan.md").read_text(encoding="utf-8")
    assert f"```text\n{origin}\n```" in page
    assert [line for line in lines if f"# {line}\n" not in page] == []
