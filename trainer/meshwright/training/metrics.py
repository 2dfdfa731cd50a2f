"""Turns finished steps into the rows that users see."""

import jax
import psutil

from meshwright.events import Step
from meshwright.spec import JobSpec
from meshwright.training.loop import FinishedStep


class Meter:
    """Speed is averaged over the steps since the last row. Pauses to evaluate or save do not count."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._tokens = 0.0
        self._seconds = 0.0
        self._steps = 0
        self._flops = 0.0
        self._process = psutil.Process()

    def count(self, finished: FinishedStep) -> None:
        """Text counts padding too, since that is computed. A task's own batches count as its loss does."""
        data, rows = self._spec.data, self._spec.training.batch_size
        self._tokens += rows * data.sequence_length if data else float(finished.outcome.tokens)
        self._seconds += finished.seconds
        self._steps += 1
        if (model := self._spec.model) and data and (attended := finished.outcome.attended) is not None:
            length = data.sequence_length
            self._flops += (
                rows * length * model.architecture().flops_per_token(length, lambda _: float(attended))
            )

    def row(self, finished: FinishedStep, evaluation: dict[str, float]) -> Step:
        outcome, speed = finished.outcome, self._tokens / self._seconds
        step_seconds, resources = self._seconds / self._steps, self._spec.resources
        peak = (resources.chip.peak_flops or 0) * resources.devices
        mfu = self._flops / self._seconds / peak if self._flops else None
        self._tokens, self._seconds, self._steps, self._flops = 0.0, 0.0, 0, 0.0
        metrics = {name: float(value) for name, value in outcome.metrics.items()} | evaluation
        return Step(
            step=finished.step,
            loss=float(outcome.loss),
            learning_rate=float(outcome.learning_rate),
            gradient_norm=float(outcome.gradient_norm),
            tokens_per_second=speed,
            mfu=mfu,
            eval_loss=metrics.pop("eval_loss", None),
            metrics=metrics,
            step_seconds=step_seconds,
            memory_bytes=self._memory(),
        )

    def _memory(self) -> int:
        devices = jax.local_devices()
        if not all(counts := [device.memory_stats() for device in devices]):
            return self._process.memory_info().rss // len(devices)
        # A TPU counts a program's temporary arrays apart, as reserved.
        return max(each.get("peak_bytes_in_use", 0) + each.get("peak_bytes_reserved", 0) for each in counts)
