import pytest

from tests.support import python_blocks


@pytest.mark.usefixtures("standard_promotion", "quick_compiles")
@pytest.mark.parametrize("page", ["docs/diagnostics.md", "docs/metrics.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(python_blocks(page), {})
