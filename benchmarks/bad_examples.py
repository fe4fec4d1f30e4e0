"""What `find_bad_examples` costs, and how often it is right. Nothing here is timed."""

import argparse
import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import optax_gradguard as gg
from benchmarks.harness import machine, markdown_table
from benchmarks.rescue import models
from benchmarks.rescue.models import forward, mlp
from examples import char_transformer as chars
from optax_gradguard.debug._examples.batch import Batch
from optax_gradguard.debug._examples.search import Search, least_spike

STAGES = (0, 100, 3000)
SIZES = (8, 32, 256)
# A planted example is scored if it raises the norm by this many times the threshold.
MARGIN = 2


class Task(NamedTuple):
    """A model and its data. A fault scales the leaf `spoiled` of one example, or makes it NaN."""

    params: Any
    loss: Callable[[Any, Any], jax.Array]
    data: dict[str, np.ndarray]
    spoiled: str | None = "x"
    stages: tuple[int, ...] = STAGES
    sizes: tuple[int, ...] = SIZES


def _classify(net: Any, batch: Any) -> jax.Array:
    logits = forward(net, batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def _regress(net: Any, batch: Any) -> jax.Array:
    return jnp.mean((forward(net, batch["x"])[:, 0] - batch["y"]) ** 2)


def _standard(x: np.ndarray) -> np.ndarray:
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32)


def _pixels() -> np.ndarray:
    return (datasets.load_digits().data / 16).astype(np.float32)


def digits(key: jax.Array) -> Task:
    data = {"x": _pixels(), "y": datasets.load_digits().target}
    return Task(mlp(key, 64, 48, 10), _classify, data)


def diabetes(key: jax.Array) -> Task:
    x, y = map(_standard, datasets.load_diabetes(return_X_y=True))
    return Task(mlp(key, 10, 32, 1), _regress, {"x": x, "y": y}, "y")


def _linear(key: jax.Array, x: np.ndarray, noise: np.ndarray) -> Task:
    data = {"x": x.astype(np.float32), "y": (x.sum(1) + noise).astype(np.float32)}
    return Task(mlp(key, x.shape[1], 1), _regress, data, "y")


def student_3(key: jax.Array) -> Task:
    rng = np.random.default_rng(0)
    return _linear(key, rng.standard_t(3, (20_000, 4)), rng.standard_t(3, 20_000))


def one_feature(key: jax.Array) -> Task:
    rng = np.random.default_rng(0)
    return _linear(key, rng.normal(size=(20_000, 1)), rng.normal(size=20_000))


def lognormal(key: jax.Array) -> Task:
    rng = np.random.default_rng(1)
    return _linear(key, rng.lognormal(size=(20_000, 8)), rng.laplace(size=20_000))


def student_2(key: jax.Array) -> Task:
    rng = np.random.default_rng(2)
    return _linear(key, rng.standard_t(2, (20_000, 4)), rng.standard_t(2, 20_000))


def tumours(key: jax.Array) -> Task:
    x, y = datasets.load_breast_cancer(return_X_y=True)

    def loss(net: Any, batch: Any) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(forward(net, batch["x"])[:, 0], batch["y"]).mean()

    return Task(mlp(key, 30, 32, 32, 1), loss, {"x": _standard(x), "y": y.astype(np.float32)})


def rare_class(key: jax.Array) -> Task:
    data = {"x": _pixels(), "y": (datasets.load_digits().target == 8).astype(np.int32)}
    return Task(mlp(key, 64, 32, 2), _classify, data)


def batch_norm(key: jax.Array) -> Task:
    x, y = map(_standard, datasets.load_diabetes(return_X_y=True))

    def loss(nets: Any, batch: Any) -> jax.Array:
        hidden = jax.nn.relu(jax.nn.standardize(forward(nets[0], batch["x"]), axis=0))
        return _regress(nets[1], batch | {"x": hidden})

    return Task([mlp(key, 10, 32), mlp(key, 32, 1)], loss, {"x": x, "y": y}, "y")


def autoencoder(key: jax.Array) -> Task:
    def loss(net: Any, batch: Any) -> jax.Array:
        return jnp.mean((forward(net, batch["x"]) - batch["x"]) ** 2)

    return Task(mlp(key, 64, 16, 64), loss, {"x": _pixels()})


def flow(key: jax.Array) -> Task:
    x = _standard(np.linalg.svd(_pixels() - _pixels().mean(0), full_matrices=False)[0][:, :8])
    couplings = [mlp(key, 4, 32, 8, head_scale=0.01) for key in jax.random.split(key, 4)]
    return Task(couplings, lambda nets, batch: models.flow_loss(nets, batch["x"]), {"x": x})


def text(key: jax.Array) -> Task:
    """Its fault is a target outside the vocabulary, which makes the loss NaN."""
    params, rest = eqx.partition(models.Elman(key), eqx.is_array)
    data = {"x": chars.sample_windows(chars.load_text()[0], (2000,), seed=0)}

    def loss(params: Any, batch: Any) -> jax.Array:
        return chars.loss_fn(eqx.combine(params, rest), batch["x"])

    return Task(params, loss, data, None, (0, 300), (8, 32))


TUNING = (digits, diabetes, student_3, one_feature)
HELD_OUT = (tumours, rare_class, batch_norm, autoencoder, flow, text, lognormal, student_2)


def _stages(task: Task) -> Iterator[Any]:
    """The params after each stage of training, on all but the last fifth of the data."""
    adam, count = optax.adam(3e-3), len(task.data["x"]) * 4 // 5
    data = jax.tree.map(jnp.asarray, task.data)

    def step(number: jax.Array, carry: Any) -> Any:
        drawn = jax.random.randint(jax.random.key(number), (32,), 0, count)
        grads = jax.grad(task.loss)(carry[0], {name: x[drawn] for name, x in data.items()})
        updates, state = adam.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    train = jax.jit(lambda start, stop, carry: jax.lax.fori_loop(start, stop, step, carry))
    carry = task.params, adam.init(task.params)
    for start, stop in zip((0, *task.stages), task.stages, strict=False):
        carry = train(start, stop, carry)
        yield carry[0]


def _draw(task: Task, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    drawn = rng.choice(len(task.data["x"]), size, replace=size > len(task.data["x"]))
    return {name: x[drawn] for name, x in task.data.items()}


def _spoil(task: Task, batch: Any, example: int, factor: float) -> Any:
    batch = {name: x.copy() for name, x in batch.items()}
    if task.spoiled:
        batch[task.spoiled][example] *= factor
    else:
        batch["x"][example, -1] = 10_000
    return batch


def _norm(value_and_grad: Any, params: Any, batch: Any) -> float:
    loss, grads = value_and_grad(params, batch)
    norm = math.hypot(*(np.linalg.norm(np.asarray(x, float)) for x in jax.tree.leaves(grads)))
    return norm if math.isfinite(norm + float(loss)) else math.inf


def _search(norm: Callable[[Any], float], batch: Any) -> set[int]:
    """The search of `find_bad_examples`, with one compilation for all batches of a shape."""
    examples = Batch(batch, 0)
    return set(Search(examples, lambda arrays: norm(examples.rebuild(arrays))).run())


def score(task: Task, trials: int, seed: int) -> collections.Counter[str]:
    """Counts alarms on batches as they are, and hits on batches with one to three faults."""
    rng, counts = np.random.default_rng(seed), collections.Counter()
    value_and_grad = jax.jit(jax.value_and_grad(task.loss))
    for params in _stages(task):
        norm = functools.partial(_norm, value_and_grad, params)
        for size in np.repeat(task.sizes, trials).tolist():
            healthy = batch = _draw(task, size, rng)
            alarms = _search(norm, healthy)
            counts.update(healthy=1, alarms=bool(alarms))
            planted, plain = rng.choice(size, rng.integers(1, 4), replace=False).tolist(), set()
            for example in planted:
                factor = math.nan if rng.random() < 0.25 else 10 ** rng.uniform(2, 7)
                batch = _spoil(task, batch, example, factor)
                bar = MARGIN * least_spike(size - len(planted)) * norm(healthy)
                if norm(_spoil(task, healthy, example, factor)) >= bar:
                    plain.add(example)
            found = _search(norm, batch)
            counts.update(plain=len(plain), hits=len(plain & found))
            counts.update(innocent=len(found - set(planted) - alarms))
    return counts


def cost(task: Task, stages: list[Any], size: int, factor: float) -> list[Any]:
    """The gradients and compilations of the public function, with one bad example."""
    rng, runs, compiles = np.random.default_rng(0), [], []

    def loss(net: Any, batch: Any) -> jax.Array:
        jax.debug.callback(lambda: runs.append(None))
        return task.loss(net, batch)

    def listen(event: str, duration: float, **_: Any) -> None:
        compiles.extend([None] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    gradients, compilations, hits = [], [], 0
    for params in stages:
        for example in [0, size - 1, *rng.integers(size, size=2).tolist()]:
            batch = _spoil(task, _draw(task, size, rng), example, factor)
            # With its own label, a trained model would only be surer of the scaled image.
            batch["y"][example] = (batch["y"][example] + 1) % 10
            runs.clear(), compiles.clear()
            hits += list(gg.find_bad_examples(loss, params, batch)) == [example]
            jax.effects_barrier()
            gradients.append(len(runs)), compilations.append(len(compiles))
    fault = "NaN" if math.isnan(factor) else "spike"
    spread = f"{min(gradients)} to {max(gradients)}"
    return [f"{size:,}", fault, f"{hits} of {len(gradients)}", spread, max(compilations)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["cost", "held-out"], help="or: tuning")
    parser.add_argument("--trials", type=int, default=20, help="for each stage and batch size")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(machine(), end="\n\n")
    if "cost" in options.parts:
        task = digits(jax.random.key(options.seed))
        stages = list(_stages(task))[::2]
        rows = [cost(task, stages, n, factor) for n in (256, 2560) for factor in (math.nan, 1e6)]
        print(markdown_table(["Batch", "Fault", "Found", "Gradients", "Compilations"], rows))
    for part, tasks in [("tuning", TUNING), ("held-out", HELD_OUT)]:
        rows = []
        for make in tasks if part in options.parts else ():
            n = score(make(jax.random.key(options.seed)), options.trials, options.seed)
            alarms, hits = f"{n['alarms']} of {n['healthy']}", f"{n['hits']} of {n['plain']}"
            rows.append([make.__name__, alarms, hits, n["innocent"]])
        if rows:
            header = [part, "Healthy, with an alarm", "Faults named", "Innocents beside them"]
            print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
