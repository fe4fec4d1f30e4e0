"""Faults in programs that are spread over four devices. `on_devices.py` checks them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.debug.cases import Cases

SHARDED = case = Cases()
ROWS = P(("b", "a"))


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))


def place(mesh, weights=None):
    """Replicated weights, and a batch of eight whose sixth sample is zero."""
    batch = np.ones((8, 3), np.float32)
    batch[5] = 0.0
    weights = np.ones((3, 2), np.float32) if weights is None else weights
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, ROWS)
    return jax.device_put((weights, batch), shardings)


@case("backward")
def norm_of_a_zero_sample(kind):
    def fn(w, x):
        return jnp.linalg.norm(x @ w, axis=-1).mean()  # origin

    return fn, place(make_mesh(kind))


@case("forward", (3,))
def decoy_in_a_carry(kind):
    def fn(w, x):
        def step(h, shift):
            fresh = jnp.log(x[:, :1] + shift)  # origin
            return jnp.concatenate([h[:, 1:], fresh], 1) * w, None

        return lax.scan(step, x, jnp.array([-0.5, 1.0, 1.0, -0.25, 1.0]))[0].sum()

    return fn, place(make_mesh(kind), np.ones(3, np.float32))


@case("backward", (1,))
def scan_in_shard_map(kind):
    mesh = make_mesh(kind)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), ROWS), out_specs=P())
    def fn(w, x):
        def step(_, row):
            return None, jnp.linalg.norm(row @ w)  # origin

        return lax.pmean(lax.scan(step, None, x)[1].mean(), ("a", "b"))

    return fn, place(mesh)


@case("forward")
def decoy_on_another_device(kind):
    mesh = make_mesh(kind)

    def local(w, x):
        device = lax.axis_index(("b", "a"))
        decoy = jnp.sqrt(jnp.where(device == 0, -x, x))
        logs = jnp.log(decoy @ w)  # origin
        passed = lax.ppermute(logs, "b", [(0, 1), (1, 0)])
        return lax.all_gather(passed, "a", tiled=True)

    def fn(w, x):
        specs = {"in_specs": (P(), ROWS), "out_specs": ROWS}
        rows = jax.shard_map(local, mesh=mesh, **specs)(w, x)
        return jnp.where(jnp.arange(16)[:, None] < 8, rows, 0.0).sum()

    return fn, place(mesh)


@case("forward", (1,))
def loop_and_constraint(kind):
    mesh = make_mesh(kind)

    def fn(w, x):
        def drain(level):
            def body(state):
                i, level = state
                return i + 1, jnp.sqrt(level + 0.25) - 1.0  # origin

            return lax.while_loop(lambda s: s[0] < 2, body, (0, level))[1]

        x = jax.shard_map(drain, mesh=mesh, in_specs=ROWS, out_specs=ROWS)(x)
        if kind == AxisType.Explicit:
            return (jax.sharding.reshard(x, NamedSharding(mesh, P())) @ w).sum()
        return (lax.with_sharding_constraint(x, NamedSharding(mesh, P())) @ w).sum()

    return fn, place(mesh)
