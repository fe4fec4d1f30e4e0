import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODULES = [found.name for found in pkgutil.walk_packages(gg.__path__, "optax_gradguard.")]
DOCUMENTED = [
    name
    for name in MODULES
    if any(test.examples for test in doctest.DocTestFinder().find(importlib.import_module(name)))
]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", DOCUMENTED)
def test_examples_in_docstrings_are_right(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gg": gg, "jax": jax, "jnp": jnp, "optax": optax}
    result = doctest.testmod(
        importlib.import_module(name), extraglobs=names, optionflags=doctest.ELLIPSIS
    )
    assert result.attempted
    assert not result.failed
