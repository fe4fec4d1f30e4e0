"""What a transformation may not know."""

import re

from tests.support import ROOT


def test_only_the_jax_folder_holds_a_jaxpr_or_asks_for_the_backend():
    insides = re.compile(r"jaxpr|_jax\.primitives|default_backend|platform_dependent|on_one_cpu")
    folders = [ROOT / "optax_gradguard" / name for name in ("_transforms", "_measure", "_core")]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert len(files) > 30
    assert [file.name for file in files if insides.search(file.read_text("utf-8"))] == []
