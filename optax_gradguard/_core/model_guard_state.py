"""The state of `guard_model_state`. It is a stored format: see docs/formats.md."""

from typing import NamedTuple

import jax

from optax_gradguard._core.state import Interventions, Ledger, Ring


class ModelGuardState(NamedTuple):
    """State of `guard_model_state`: the fields of `GuardState`, without `inner_state`.

    Its norms are those of the change that was proposed, and on a skipped step the old values
    were kept. Read it with `read_report`, `read_history` or a writer.
    """

    steps_seen: jax.Array
    leaf_norms: jax.Array
    global_norm: jax.Array
    exploding_mask: jax.Array
    vanishing_mask: jax.Array
    nonfinite_mask: jax.Array
    ledger: Ledger
    ring: Ring | None
    manifest: jax.Array
    step_skipped: jax.Array
    interventions: Interventions
