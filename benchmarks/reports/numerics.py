"""Linear algebra and differential equations."""
# ruff: noqa: ANN001, ANN201, ANN202

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

from benchmarks.reports.report import Reports, normal

NUMERICS = Reports()


@NUMERICS("https://github.com/jax-ml/jax/issues/2311")
def truncated_svd(cured):
    """The derivative of an SVD divides by the gaps between singular values, even discarded ones."""

    def loss(sites, hamiltonian):
        state = sites["left"] @ sites["right"]
        state = jnp.pad(state / jnp.linalg.norm(state), (0, 2))
        if cured:
            state = state + jnp.diag(1e-3 * jnp.arange(1, 6))
        u, s, vt = jnp.linalg.svd(state, full_matrices=False)  # origin
        kept = s[:2] / jnp.sqrt(jnp.sum(s[:2] ** 2))
        truncated = (u[:, :2] * kept) @ vt[:2]
        entanglement = -jnp.sum(kept**2 * jnp.log(kept**2))
        return jnp.sum(truncated * (hamiltonian @ truncated)) + 0.1 * entanglement

    return loss, ({"left": normal(0, 3, 3), "right": normal(1, 3, 3)}, normal(2, 5, 5))


@NUMERICS("https://github.com/jax-ml/jax/issues/40185")
def svd_of_tiny_matrix(cured):
    """The derivative of an SVD squares the singular values, which underflow at 1e-20."""
    unit = 1e-20

    def nuclear_norm(matrix):
        matrix = matrix / unit if cured else matrix
        values = jnp.linalg.svd(matrix, compute_uv=False)  # origin
        return jnp.sum(values) * (unit if cured else 1.0)

    def loss(params, measured):
        coupling = unit * params["basis"] * jnp.exp(params["log_gain"])
        direction = jax.grad(nuclear_norm)(coupling)
        cosine = jnp.sum(direction * measured) / jnp.linalg.norm(measured) / jnp.sqrt(3.0)
        return -jnp.log1p(cosine)

    return loss, ({"basis": normal(0, 3, 3), "log_gain": jnp.zeros(3)}, normal(1, 3, 3))


@NUMERICS("https://github.com/dfm/tinygp/issues/48")
def gaussian_process(cured):
    """With nothing on its diagonal, a smooth kernel's matrix is not positive definite in floats."""

    def loss(params, t, y):
        gaps = (t[:, None] - t[None]) / jnp.exp(params["log_length"])
        kernel = jnp.exp(params["log_variance"] - gaps**2 / 2)
        if cured:
            kernel = kernel + 1e-2 * jnp.eye(len(t))
        factor = jnp.linalg.cholesky(kernel)  # origin
        white = jax.scipy.linalg.solve_triangular(factor, y - params["mean"], lower=True)
        log_determinant = jnp.sum(jnp.log(jnp.diag(factor)))
        return jnp.sum(white**2) / 2 + log_determinant

    params = {"log_length": jnp.array(0.5), "log_variance": jnp.array(0.0), "mean": jnp.array(0.0)}
    t = jnp.linspace(0, 10, 60)
    return loss, (params, t, jnp.sin(t))


@NUMERICS("https://github.com/jax-ml/jax/pull/14624")
def trial_step_leaves_the_domain(cured):
    """A trial step of `odeint` makes the dynamics NaN, and the next step size with it."""

    def dynamics(level, t, params):
        inflow = params["inflow"] * jnp.exp(-t / params["decay"]) + 0.02
        level = jnp.maximum(level, 1e-8) if cured else level
        outflow = params["valve"] * jnp.sqrt(level)  # origin
        return (inflow - outflow) / params["area"]

    def loss(params, times, measured):
        levels = odeint(dynamics, 4.0, times, params, rtol=1e-3, atol=1e-5)
        return jnp.mean((jnp.log1p(levels) - jnp.log1p(measured)) ** 2)

    params = {"inflow": 0.1, "decay": 1.0, "valve": 1.0, "area": 1.0}
    times = jnp.linspace(0.0, 4.5, 4)
    return loss, (jax.tree.map(jnp.float32, params), times, 4 * jnp.exp(-times))
