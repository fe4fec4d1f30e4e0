"""A recurrent filter over quaternions trains for six steps, and then its gradient turns NaN.

The guard skips that step, `find_nan_origin` names the line and the sample, and training goes on
with the cure that it suggests. Run it with `python examples/quaternion_filter.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import optax_gradguard as gg

DT = 0.02
STEPS = 60
TRUE_CALIBRATION = np.array([[1.2, 0.1, 0.0], [-0.1, 0.8, 0.05], [0.0, -0.05, 1.1]], np.float32)
IDENTITY = np.array([1.0, 0.0, 0.0, 0.0], np.float32)

Rotation = Callable[[jax.Array], jax.Array]
Batch = dict[str, jax.Array]


def rotation(rate: jax.Array) -> jax.Array:
    """The quaternion of turning at an angular rate for one sample."""
    angle = DT * jnp.linalg.norm(rate)
    vector = DT / 2 * jnp.sinc(angle / (2 * jnp.pi)) * rate
    return jnp.append(jnp.cos(angle / 2), vector)


def safe_rotation(rate: jax.Array) -> jax.Array:
    """The same, with the cure."""
    angle = DT * optax.safe_norm(rate, min_norm=1e-6)
    vector = DT / 2 * jnp.sinc(angle / (2 * jnp.pi)) * rate
    return jnp.append(jnp.cos(angle / 2), vector)


def multiply(p: jax.Array, q: jax.Array) -> jax.Array:
    vector = p[0] * q[1:] + q[0] * p[1:] + jnp.cross(p[1:], q[1:])
    return jnp.append(p[0] * q[0] - p[1:] @ q[1:], vector)


def track(calibration: jax.Array, gyro: jax.Array, rotate: Rotation) -> jax.Array:
    """The orientation after each sample of one recording."""

    def step(orientation: jax.Array, sample: jax.Array) -> tuple[jax.Array, jax.Array]:
        orientation = multiply(orientation, rotate(calibration @ sample))
        return orientation, orientation

    return lax.scan(step, IDENTITY, gyro)[1]


def loss_fn(params: dict[str, jax.Array], batch: Batch, rotate: Rotation) -> jax.Array:
    estimate = jax.vmap(lambda gyro: track(params["calibration"], gyro, rotate))(batch["gyro"])
    return jnp.mean((estimate - batch["orientation"]) ** 2)


@jax.jit
def true_orientation(gyro: jax.Array) -> jax.Array:
    return jax.vmap(lambda gyro: track(TRUE_CALIBRATION, gyro, safe_rotation))(gyro)


def load_batch(step: int) -> Batch:
    """Eight simulated recordings of 200 samples. In every seventh batch, one sample is at rest."""
    rng = np.random.default_rng(step)
    gyro = rng.normal(size=(8, 1, 3)) + rng.normal(size=(8, 200, 3))
    if step % 7 == 6:
        gyro[3, 137] = 0.0
    gyro = jnp.asarray(gyro, jnp.float32)
    return {"gyro": gyro, "orientation": true_orientation(gyro)}


optimizer = gg.guard_anomalous_norms(optax.adam(0.02))


@functools.partial(jax.jit, static_argnames="rotate")
def train_step(params: Any, opt_state: Any, batch: Batch, rotate: Rotation) -> tuple[Any, ...]:
    loss, grads = jax.value_and_grad(loss_fn)(params, batch, rotate)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def main() -> None:
    params = {"calibration": jnp.eye(3)}
    opt_state = optimizer.init(params)
    rotate = rotation
    for step in range(STEPS):
        batch = load_batch(step)
        params, opt_state, loss = train_step(params, opt_state, batch, rotate)
        report = gg.read_report(opt_state)
        if step < 8 or step % 10 == 9:
            print(f"step {step:2}  loss {loss:.2e}  gradient norm {report.global_norm:.2e}")
        if report.nonfinite:
            # The step was skipped, so `params` are still those that made the NaN.
            print(f"\n{gg.find_nan_origin(loss_fn, params, batch, rotate)}\n")
            print("Training on, with optax.safe_norm.")
            rotate = safe_rotation
    error = np.abs(params["calibration"] - TRUE_CALIBRATION).max()
    print(f"Skipped {report.total_skips} of {STEPS} steps. Largest calibration error: {error:.3f}")


if __name__ == "__main__":
    main()
