"""A tiny regression whose loss is NaN for a negative input, and ways to run it."""

import jax
import jax.numpy as jnp
import optax

import optax_gradguard as gg


def loss_fn(params, x):
    return jnp.sum((params["w"] * jnp.sqrt(x) - 1) ** 2)


def step_of(tx):
    def step(state, x):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return step


def start(tx):
    params = {"w": jnp.array([0.5, 0.25])}
    return params, tx.init(params)


def batches(*bad_steps, steps=6):
    """Each step's batch is different, so that a capture shows which step it is of."""
    return jnp.array([[1.0 + i, -2.0 if i in bad_steps else 2.0] for i in range(steps)])


def loop(step, state, xs):
    for x in xs:
        state, _ = step(state, x)
    return state


def saved_steps(captured, like):
    """The step of each capture, for batches from `batches`."""
    return [int(gg.load_capture(path, like)[-1][0]) - 1 for path in captured.paths]


def without_cpu_backend(monkeypatch):
    """Has JAX answer as it does under JAX_PLATFORMS=cuda, where any callback fails."""
    local_devices = jax.local_devices

    def only_default(process_index=None, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(process_index)

    monkeypatch.setattr(jax, "local_devices", only_default)
    monkeypatch.setattr(jax, "pure_callback", None)
    monkeypatch.setattr(jax.debug, "callback", None)
