import re

import numpy as np
import pytest

import optax_gradguard as gg
from tests.support import ROOT, python_blocks


@pytest.mark.usefixtures("standard_promotion", "quick_compiles")
def test_the_examples_run(cli, tmp_path, monkeypatch):
    pytest.importorskip("tensorboardX")
    monkeypatch.chdir(tmp_path)
    exec(python_blocks("docs/logs.md"), {})
    assert "step 40: Exploding gradient" in cli("show", "run.jsonl")
    assert np.isfinite(gg.load_history("rings.jsonl").losses).sum() == 100
    assert "3 members, 1 failing, 2 healthy" in cli("show", "seeds.jsonl")
    assert len(gg.load_history("seeds.jsonl", index=2)) == 45


def test_the_sample_log_opens(log):
    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    log.write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    np.testing.assert_array_equal(gg.load_history(log).norms, [[3, 4], [np.nan, 4]])
