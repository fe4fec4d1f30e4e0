"""The runs, each labelled with the code of its true cause, or None if it is healthy.

The labels are model-labelled. The rules were tuned on `TUNING`, and docs/diagnose.md says what
changed after `REPORTED` was first scored.
"""

from typing import NamedTuple

from benchmarks.diagnose.training import Setup

_ON = {"dry_run": False}
_GUARD = {"max_ratio": None}


class Labelled(NamedTuple):
    name: str
    cause: str | None
    setup: Setup


def _labelled(**runs_by_cause: dict[str, Setup]) -> list[Labelled]:
    return [
        Labelled(name, None if cause == "healthy" else cause, setup)
        for cause, runs in runs_by_cause.items()
        for name, setup in runs.items()
    ]


TUNING = _labelled(
    nonfinite={
        "log of a softmax of large logits": Setup("classifier", slip="log of softmax"),
        "norm of a padded example": Setup("autoencoder", "sgd", "padded example", guard=_GUARD),
        "label out of range": Setup("classifier", "lion", "label out of range", guard=_ON),
        "eps=0, and unused rows": Setup("embeddings", "rmsprop", eps=0.0),
    },
    spike={
        "a shard left unscaled": Setup("classifier", slip="unscaled shard", guard=_GUARD),
        "-9999 for a missing target": Setup("regressor", slip="missing value code"),
    },
    diverged={
        "labels drift out of step": Setup("classifier", slip="drifting labels"),
        "inputs grow": Setup("autoencoder", "sgd", "drifting inputs", guard=_GUARD),
    },
    rate_too_high={
        "rate 0.5": Setup("transformer", rate=170),
        "summed loss under SGD": Setup("classifier", "sgd", "summed loss"),
        "Lion at Adam's highest rate": Setup("attention", "lion", rate=100, guard=_ON),
        "a decay rate above 1": Setup("autoencoder", schedule="growing"),
    },
    uphill={
        "no minus sign": Setup("regressor", wiring="no minus sign"),
        "cool-down past zero": Setup("classifier", schedule="past zero"),
        "masked taken for freezing": Setup("autoencoder", wiring="masked to freeze"),
    },
    no_gradient={
        "biases of -10": Setup("classifier", slip="negative biases"),
        "rounded code": Setup("autoencoder", slip="rounded code"),
        "positions never added": Setup("attention", "sgd", "unused leaf"),
    },
    lost_updates={
        "bfloat16 weights": Setup("classifier", rate=0.007, dtype="bfloat16"),
        "schedule in epochs": Setup("attention", schedule="in epochs"),
        "eps=1e8": Setup("regressor", eps=1e8),
    },
    stuck={
        "bound below every norm": Setup(
            "classifier", guard={"max_norm": 1e-3, "action": "skip_step"}
        ),
    },
    restarted={"state not restored": Setup("attention", wiring="state lost")},
    healthy={
        "warm-up": Setup("transformer", schedule="warm-up"),
        "cosine restarts": Setup("classifier", rate=3, schedule="restarts"),
        "plateau": Setup("regressor", "sgd"),
        "converged": Setup("classifier", rate=5, guard=_ON),
        "policy gradient": Setup("policy gradient", rate=3),
        "GAN": Setup("GAN", rate=0.5),
        "sparse embeddings": Setup("embeddings", rate=10),
        "LoRA": Setup("LoRA", rate=3),
        "negative loss": Setup("density"),
        "loss scaling": Setup("classifier", "sgd", wiring="loss scaling", guard=_GUARD),
        "biases with no gradient": Setup("attention"),
        "frozen layer": Setup("autoencoder", wiring="frozen"),
        "accumulation": Setup("classifier", "lion", rate=3, wiring="accumulated"),
        "weights that travel far": Setup("linear regression", rate=1000),
        "new data halfway": Setup("new data"),
        "VAE": Setup("VAE", guard=_ON),
    },
)

REPORTED = _labelled(
    nonfinite={
        "mean over an empty mask": Setup("classifier", "sgd", "empty mask"),
        "standardised constant feature": Setup("classifier", slip="constant feature", guard=_ON),
        "root of a square at zero": Setup("regressor", "rmsprop", "root of a square"),
        "fully masked attention": Setup("attention", slip="fully masked row", guard=_GUARD),
    },
    spike={
        "a shard left unscaled": Setup("autoencoder", "rmsprop", "unscaled shard", guard=_ON),
        "-9999 for a missing target": Setup(
            "regressor", "lion", "missing value code", guard=_GUARD
        ),
    },
    diverged={
        "labels drift out of step": Setup("attention", "sgd", "drifting labels"),
        "inputs drift": Setup("regressor", slip="drifting inputs", guard=_ON),
        "a penalty annealed without end": Setup("autoencoder", "lion", "growing penalty"),
    },
    rate_too_high={
        "rate 0.1": Setup("recurrent", rate=33),
        "summed loss under SGD": Setup("regressor", "sgd", "summed loss"),
        "SGD's rate given to Adam": Setup("VAE", rate=30, guard=_ON),
        "a decay rate above 1": Setup("classifier", "rmsprop", schedule="growing"),
    },
    uphill={
        "no minus sign": Setup("embeddings", wiring="no minus sign", guard=_ON),
        "cool-down past zero": Setup("autoencoder", "sgd", schedule="past zero"),
        "masked taken for freezing": Setup("attention", "lion", wiring="masked to freeze"),
        "updates subtracted": Setup("classifier", wiring="subtracted"),
    },
    no_gradient={
        "weights start at zero": Setup("classifier", "sgd", "zero weights"),
        "stop_gradient in the wrong place": Setup("autoencoder", "lion", "stopped gradient"),
        "argmax for attention": Setup("attention", slip="hard attention", guard=_ON),
        "sampled class in the loss": Setup("classifier", slip="sampled class"),
        "rounded output": Setup("regressor", slip="rounded output"),
    },
    lost_updates={
        "bfloat16 weights": Setup("autoencoder", "sgd", rate=0.1, dtype="bfloat16"),
        "schedule in epochs": Setup("embeddings", "rmsprop", schedule="in epochs"),
        "eps=1e6": Setup("density", eps=1e6),
    },
    stuck={"max_ratio far too low": Setup("autoencoder", guard={"max_ratio": 1e-6})},
    restarted={"state not restored": Setup("density", schedule="warm-up", wiring="state lost")},
    healthy={
        "warm-up": Setup("recurrent", rate=3, schedule="warm-up", guard=_ON),
        "cosine restarts": Setup("attention", "lion", rate=3, schedule="restarts"),
        "plateau": Setup("autoencoder", rate=3),
        "converged": Setup("classifier", "sgd", rate=3),
        "policy gradient": Setup("policy gradient", "rmsprop", rate=3, guard=_ON),
        "GAN": Setup("GAN", "rmsprop", rate=0.5, guard=_ON),
        "sparse embeddings": Setup("embeddings", "sgd", rate=20, guard=_ON),
        "LoRA": Setup("LoRA", "lion", rate=3, guard=_ON),
        "negative loss": Setup("density", "rmsprop", guard=_ON),
        "loss scaling": Setup("attention", wiring="loss scaling", guard=_GUARD),
        "biases with no gradient": Setup("attention", "sgd", guard=_ON),
        "frozen layer": Setup("classifier", "rmsprop", wiring="frozen"),
        "accumulation": Setup("autoencoder", wiring="accumulated"),
        "weights that travel far": Setup("MLP regression", rate=10, guard=_ON),
        "new data halfway": Setup("new data", "sgd", guard=_ON),
        "normalising flow": Setup("flow"),
    },
)
