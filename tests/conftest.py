import os

import hypothesis
import jax
import pytest

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA's earlier code generator compiles small kernels several times as fast, and tests spend most of
# their time on that. A later jaxlib aborts on the flag, and `make test-newest` runs without it.
if jax.__version_info__ <= (0, 10, 2):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Accelerators round float32 products to fewer bits unless told not to.
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def standard_promotion():
    """For tests whose own models, or third-party optimizers, need JAX's usual rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def quick_compiles():
    """Halves the time to compile, for tests of logic and not of rounding.

    XLA still rewrites and partitions the program. Only the machine code is left unoptimised.
    """
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
