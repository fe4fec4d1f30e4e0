"""Lengths, angles and rotations."""
# ruff: noqa: ANN001, ANN201, ANN202

import jax
import jax.numpy as jnp
import optax

from benchmarks.reports.report import Reports, init_mlp, mlp, normal

GEOMETRY = Reports()


@GEOMETRY("https://github.com/jax-ml/jax/issues/3058")
def cloth_at_rest(cured):
    """The norm of a zero vector has no derivative."""

    def forces(params, x, v):
        edges = x[1:] - x[:-1]
        lengths = jnp.linalg.norm(edges, axis=-1, keepdims=True)
        pull = params["stiffness"] * (lengths - 0.25) * edges / lengths
        springs = jnp.zeros_like(x).at[:-1].add(pull).at[1:].add(-pull)
        if cured:
            speed = optax.safe_norm(v, 1e-6, axis=-1, keepdims=True)
        else:
            speed = jnp.linalg.norm(v, axis=-1, keepdims=True)  # origin
        return springs - params["drag"] * speed * v + jnp.array([0.0, -9.8])

    def loss(params, x, free, target):
        def advance(state, _):
            x, v = state
            v = free * (v + 0.01 * forces(params, x, v) / params["mass"])
            return (x + 0.01 * v, v), None

        (x, _), _ = jax.lax.scan(advance, (x, jnp.zeros_like(x)), length=20)
        return jnp.sqrt(jnp.mean((x - target) ** 2))

    x = jnp.stack([0.3 * jnp.arange(6), jnp.zeros(6)], axis=1)
    params = {"stiffness": jnp.array(40.0), "drag": jnp.array(0.1), "mass": jnp.array(0.5)}
    return loss, (params, x, jnp.ones((6, 1)).at[0].set(0), x - 0.2)


@GEOMETRY("https://github.com/jax-ml/jax/issues/3407")
def pair_energy(cured):
    """A `where` hides each atom's zero distance to itself only after the root is taken."""

    def loss(params, charges):
        x = params["positions"]
        others = ~jnp.eye(len(x), dtype=bool)
        squared = jnp.sum((x[:, None] - x[None]) ** 2, axis=-1)
        if cured:
            squared = jnp.where(others, squared, 1.0)
        distance = jnp.sqrt(squared)  # origin
        distance = jnp.where(others, distance, 1.0)
        coulomb = jnp.outer(charges, charges) / distance
        repulsion = (params["radius"] / distance) ** 6
        screening = jnp.exp(-distance / params["range"])
        return jnp.sum(jnp.where(others, coulomb * screening + repulsion, 0.0)) / 2

    params = {"positions": normal(0, 7, 3), "radius": jnp.array(0.3), "range": jnp.array(2.0)}
    return loss, (params, normal(1, 7))


@GEOMETRY("https://github.com/gbionics/jaxsim/pull/339")
def axis_angle(cured):
    """A zero rotation vector is divided by its length in the branch that `where` discards."""

    def rotate(vector, point):
        theta = optax.safe_norm(vector, 0.0)
        divisor = jnp.where(theta > 0, theta, 1.0) if cured else theta
        axis = vector / divisor  # origin
        along = axis * jnp.dot(axis, point) * (1 - jnp.cos(theta))
        turned = point * jnp.cos(theta) + jnp.cross(axis, point) * jnp.sin(theta) + along
        return jnp.where(theta > 0, turned, point)

    def loss(joints, links, target):
        tip = jnp.sum(jax.vmap(rotate)(joints, links), axis=0)
        direction = tip / jnp.linalg.norm(tip)
        return jnp.linalg.norm(tip - target) - 0.1 * direction[2]

    return loss, (normal(0, 4, 3).at[2].set(0), normal(1, 4, 3), jnp.ones(3))


@GEOMETRY("https://github.com/jax-ml/jax/issues/15798")
def angle_between_distributions(cured):
    """Our analysis: once the fit is exact, `arccos` is taken at 1, where its slope is infinite."""

    def loss(logits, counts):
        target = counts / jnp.sum(counts, axis=-1, keepdims=True)
        model = jax.nn.softmax(logits)
        overlap = jnp.sum(jnp.sqrt(model) * jnp.sqrt(target), axis=-1)
        if cured:
            overlap = jnp.minimum(overlap, 1 - 1e-6)
        angle = jnp.arccos(overlap)  # origin
        entropy = -jnp.sum(model * jnp.log(model), axis=-1)
        return jnp.mean(angle - 0.01 * entropy)

    counts = jnp.array([[3.0, 1, 4, 1], [5, 5, 5, 5], [9, 2, 6, 5]])
    return loss, (normal(0, 3, 4).at[1].set(0), counts)


@GEOMETRY("https://github.com/jax-ml/jax/issues/21896")
def stress_at_rest(cured):
    """Our analysis: a second derivative of `eigvalsh` divides by the gap of equal eigenvalues."""

    def energy(strain, params):
        stretch = jnp.eye(2) + strain
        metric = stretch.T @ stretch
        if cured:
            metric = metric + jnp.diag(jnp.array([0.0, 1e-4]))
        squares = jnp.linalg.eigvalsh(metric)  # origin
        logs = jnp.log(jnp.sqrt(squares))
        return params["shear"] * jnp.sum(logs**2) + params["bulk"] / 2 * jnp.sum(logs) ** 2

    def loss(params, loads, measured):
        strains = loads * params["compliance"]
        stress = jax.vmap(jax.grad(energy), (0, None))(strains, params)
        return jnp.mean((stress - measured) ** 2) / jnp.var(measured)

    params = {"shear": jnp.array(1.0), "bulk": jnp.array(2.0), "compliance": jnp.array(0.1)}
    return loss, (params, normal(0, 5, 2, 2).at[3].set(jnp.eye(2)), normal(1, 5, 2, 2))


@GEOMETRY("https://github.com/jax-ml/jax/issues/9040")
def missing_landmarks(cured):
    """Our analysis: `nanmean` skips missing targets, but their square has a NaN slope."""

    def loss(params, images, landmarks):
        images = (images - images.mean(0)) / (images.std(0) + 1e-6)
        predicted = mlp(params, images)
        if cured:
            landmarks = jnp.where(jnp.isnan(landmarks), predicted, landmarks)
        error = predicted - landmarks  # origin
        fit = jnp.nanmean(error**2)  # origin
        return jnp.sqrt(fit) + 1e-3 * optax.tree.norm(params)

    return loss, (init_mlp(6, 8, 4), normal(0, 10, 6), normal(1, 10, 4).at[7, 2:].set(jnp.nan))
