"""`stream` inside the training loops of real NumPyro and FlowJAX. Run by `make test-libraries`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from flowjax.distributions import Normal
from flowjax.flows import coupling_flow
from flowjax.train import fit_to_data
from numpyro.infer import SVI, Trace_ELBO

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("standard_promotion")


def model(nan_above):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    noise = jax.random.normal(
        jax.random.fold_in(jax.random.key(0), (1e4 * mean).astype(int) % 9973)
    )
    numpyro.factor("trap", 0 * jnp.sqrt(nan_above - noise) * mean)
    numpyro.sample("seen", dist.Normal(mean, 1), obs=jnp.array([2.0, 3.0, 4.0]))


def guide(nan_above):
    numpyro.sample("mean", dist.Normal(numpyro.param("middle", 0.0), 0.5))


def fit(log, nan_above, **options):
    with gg.writers.JsonlWriter(log) as writer:
        tx = gg.writers.stream(
            gg.guard_anomalous_norms(optax.adam(0.1), history=10), writer, every=10
        )
        result = SVI(model, guide, tx, Trace_ELBO()).run(
            jax.random.key(0), 105, nan_above, **options
        )
        writer.write(result.state)
    return np.asarray(result.losses), gg.load_history(log)


@pytest.mark.parametrize("progress_bar", [False, True], ids=["scanned", "step by step"])
def test_svi_logs_each_loss_and_each_nan(tmp_path, progress_bar):
    losses, history = fit(tmp_path / "svi.jsonl", 1.5, progress_bar=progress_bar)
    np.testing.assert_array_equal(history.losses, losses)
    assert 0 < np.isnan(losses).sum() < 20
    np.testing.assert_array_equal(history.skipped, np.isnan(losses))


def test_stable_update_keeps_nan_steps_from_the_optimizer_and_so_from_the_log(tmp_path):
    losses, history = fit(tmp_path / "svi.jsonl", 1.5, progress_bar=False, stable_update=True)
    assert np.isnan(losses).any()
    np.testing.assert_array_equal(history.losses, losses[~np.isnan(losses)])
    assert history.steps.tolist() == list(range(1, len(history) + 1))


def test_fit_to_data_logs_a_nan_example_and_survives(tmp_path):
    key = jax.random.key(0)
    flow = coupling_flow(key, base_dist=Normal(jnp.zeros(2)), flow_layers=2, nn_width=8)
    data = jax.random.normal(key, (200, 2)).at[jnp.array([3, 50]), 0].set(jnp.nan)
    with gg.writers.JsonlWriter(tmp_path / "flow.jsonl") as writer:
        tx = gg.writers.stream(gg.guard_anomalous_norms(optax.adam(1e-3)), writer)
        flow, _ = fit_to_data(
            key, flow, data, optimizer=tx, max_epochs=2, batch_size=20, return_best=False
        )
    history = gg.load_history(writer.path)
    assert history.steps.tolist() == list(range(1, 19))
    assert gg.diagnose(writer.path).findings[0].step == history.steps[history.skipped][0]
    assert np.isfinite(flow.log_prob(jnp.zeros(2)))
