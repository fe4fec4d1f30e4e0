"""One step's loss, speed and gradient norms, as a flat dict for a logger."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax

from optax_gradguard._core.checks import check_count, check_number
from optax_gradguard._run.find.fetching import to_float
from optax_gradguard._run.views.report import Report

_CLOCK_TICK = time.get_clock_info("perf_counter").resolution


class LossMetrics(NamedTuple):
    """What a step says about its batch. A pytree, so a jitted step can return it.

    Attributes:
        loss: The mean loss, in nats if the perplexity is to mean anything.
        accuracy: The accuracy, or None.
        other_metrics: Further values by name, or None.

    See `StepMetrics` for an example.
    """

    loss: Any
    accuracy: Any = None
    other_metrics: Mapping[str, Any] | None = None


class StepMetrics:
    """Times steps, and turns their results into a flat dict of floats.

    Args:
        peak_flops: The most FLOP/s of all devices together. If given, `mfu` is the share in use.
        performance_mode: Whether to leave out the norm of each leaf.

    Examples:
        >>> meter = gg.metrics.StepMetrics()
        >>> meter.start_step()
        >>> values = meter.calculate(
        ...     gg.metrics.LossMetrics(loss=jnp.zeros(())), current_step=10, epoch=0,
        ...     flops_per_token=6e6, extra_flops_per_token=0, batch_size=8, seq_length=128,
        ...     learning_rate=1e-3, mode="train",
        ... )
        >>> values["train/perplexity"], values["train/tokens_seen"]
        (1.0, 10240.0)
    """

    def __init__(self, *, peak_flops: float | None = None, performance_mode: bool = False) -> None:
        if peak_flops is not None:
            check_number(peak_flops, "peak_flops", least=1)
        self.peak_flops = peak_flops
        self.performance_mode = performance_mode
        self._created_at = self._started_at = time.perf_counter()
        self._seen: dict[str | None, tuple[float, float]] = {}

    def start_step(self, wait_for: Any = None) -> None:
        """Starts the clock. Without this call, a step is timed from the previous `calculate`.

        Args:
            wait_for: Arrays to wait for first. If only some steps are timed, pass the parameters,
                so that earlier steps which are still running do not count towards this one.
        """
        jax.block_until_ready(wait_for)
        self._started_at = time.perf_counter()

    def calculate(
        self,
        metrics: LossMetrics,
        current_step: int,
        epoch: float,
        flops_per_token: float,
        extra_flops_per_token: float,
        batch_size: int,
        seq_length: int,
        learning_rate: Any,
        mode: Literal["train", "eval"] | None = None,
        *,
        report: Report | None = None,
        **extras: Any,
    ) -> dict[str, float]:
        """Waits for the step's results, stops the clock, and gathers the values.

        A value with axes, such as the device axis of `pmap`, is averaged, and None is left out.

        Args:
            metrics: What the step returned.
            current_step: The steps done so far, this one included.
            epoch: Passed on.
            flops_per_token: The model's operations for one token, forward and backward.
            extra_flops_per_token: Any others, such as those of the loss. The two are added.
            batch_size: The samples in one step, on all devices.
            seq_length: The tokens in one sample.
            learning_rate: Passed on.
            mode: Puts `train/` or `eval/` in front of every key.
            report: Adds the gradient norms of `Report.to_scalars`.
            **extras: Further values, or dicts of them.

        Returns:
            `loss`, `perplexity`, `accuracy`, `step`, `epoch`, `learning_rate`, `step_time` and
            `total_time` in seconds, `tokens_per_second`, `samples_per_second`, `tokens_seen`,
            `tflops_per_second`, `mfu`, the keys under `grad/`, and the further values.
        """
        if mode not in (None, "train", "eval"):
            raise ValueError(f"`mode` must be 'train', 'eval' or None; got {mode!r}.")
        if not isinstance(metrics, LossMetrics):
            raise TypeError(f"`metrics` must be `LossMetrics(loss, ...)`; got {metrics!r:.80}.")
        if not isinstance(report, Report | None):
            raise TypeError(f"`report` must be `read_report(opt_state)`; got {report!r:.80}.")
        if misplaced := sorted(extras.keys() & {"peak_flops", "performance_mode"}):
            raise TypeError(f"`{misplaced[0]}` is a setting. Pass it to `StepMetrics(...)`.")
        check_number(flops_per_token, "flops_per_token")
        check_number(extra_flops_per_token, "extra_flops_per_token")
        samples = check_count(batch_size, "batch_size", least=1)
        tokens = samples * check_count(seq_length, "seq_length", least=1)

        jax.block_until_ready((metrics, extras))
        now = time.perf_counter()
        seconds = max(now - self._started_at, _CLOCK_TICK)
        loss, step = to_float(metrics.loss, "loss"), to_float(current_step, "current_step")
        tokens_seen = self._tokens_seen(mode, step, tokens)
        flops = (float(flops_per_token) + float(extra_flops_per_token)) * tokens / seconds
        standard = {
            "loss": loss,
            "perplexity": _exp(loss),
            "accuracy": metrics.accuracy,
            "step": step,
            "epoch": epoch,
            "learning_rate": learning_rate,
            "step_time": seconds,
            "total_time": now - self._created_at,
            "tokens_per_second": tokens / seconds,
            "samples_per_second": samples / seconds,
            "tokens_seen": tokens_seen,
            "tflops_per_second": flops / 1e12,
            "mfu": None if self.peak_flops is None else flops / self.peak_flops,
        }
        values = _merge(standard, self._norms(report), metrics.other_metrics or {}, extras)
        self._started_at, self._seen[mode] = now, (step, tokens_seen)
        return {f"{mode}/{key}" if mode else key: value for key, value in values.items()}

    def _tokens_seen(self, mode: str | None, step: float, tokens: int) -> float:
        """Steps that were not timed, such as those before a resume, count as much as this one."""
        last_step, seen = self._seen.get(mode, (0, 0))
        return seen + (step - last_step) * tokens if step >= last_step else step * tokens

    def _norms(self, report: Report | None) -> dict[str, float]:
        if report is None:
            return {}
        scalars = report.to_scalars()
        if self.performance_mode:
            return {key: x for key, x in scalars.items() if not key.startswith("grad/norm/")}
        return scalars


def _exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{key}/")
        elif value is not None:
            yield key, value if type(value) is float else to_float(value, key)


def _merge(*sources: Mapping[str, Any]) -> dict[str, float]:
    merged = {}
    for source in sources:
        for key, value in _flatten(source):
            if key in merged:
                raise ValueError(f"Two values are called {key!r}. Give yours another name.")
            merged[key] = value
    return merged
