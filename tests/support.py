"""Small helpers that the tests share."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
ACTIONS = ["flag", "clip", "zero", "skip_leaf", "skip_step"]


def import_nnx():
    """Flax's nnx. It reads JAX's private names, so on the newest JAX the test may be skipped."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def arrays(**leaves):
    return {name: jnp.asarray(values, jnp.float32) for name, values in leaves.items()}


def first_update(tx, grads, params=None):
    params = grads if params is None else params
    return jax.jit(tx.update)(grads, tx.init(params), params)


def scan_updates(tx, params, grads_by_step, state=None, look=lambda state: None):
    """Applies gradients whose first axis counts steps. Returns params, state and each `look`."""

    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return (jax.tree.map(jnp.add, params, updates), state), look(state)

    start = params, tx.init(params) if state is None else state
    (params, state), seen = jax.lax.scan(step, start, grads_by_step)
    return params, state, seen


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), (path, a, b)


def all_finite(tree):
    return all(np.isfinite(np.asarray(x, np.complex128)).all() for x in jax.tree.leaves(tree))


def python_text(page):
    """The fenced Python code of a Markdown page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n".join(blocks)


def python_blocks(page):
    """The same, as one program."""
    return compile(python_text(page), page, "exec")


def start_python(*args, cpu_devices=None, cwd=ROOT):
    """Starts a new interpreter, with simulated CPU devices if asked."""
    env = dict(os.environ)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    if cpu_devices:
        env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def run_two_processes(script, *args):
    """Runs a script as two JAX processes, each given its rank, a free port and `args`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [start_python(script, rank, port, *args, cpu_devices=2) for rank in (0, 1)]
    try:
        for process in processes:
            finish(process, timeout=180)
    finally:
        for process in processes:
            process.kill()


def finish(process, timeout=600):
    """Waits for a process, requires success, and returns what it printed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
