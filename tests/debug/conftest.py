import jax
import pytest


@pytest.fixture
def quick_compiles():
    """A replay compiles many tiny programs. This halves the time, and keeps XLA's rewrites."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
