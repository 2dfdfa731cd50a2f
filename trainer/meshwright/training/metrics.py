"""Turns finished steps into the rows that users see."""

import contextlib

import jax
import numpy as np
import psutil

from meshwright.events import ExpertLoads, Step
from meshwright.spec import ResolvedJob
from meshwright.task.definition import Task
from meshwright.training.loop import FinishedStep
from meshwright.training.planning.tracing import TracedJob


class Meter:
    """Speed is averaged over the steps since the last row. Pauses to evaluate or save do not count."""

    def __init__(self, spec: ResolvedJob, task: Task) -> None:
        self._spec, self._process = spec, psutil.Process()
        self._tokens, self._seconds, self._steps, self._flops = 0.0, 0.0, 0, 0.0
        self._planned_flops, self._expert_layers = 0.0, task.traits.expert_layers
        if spec.resources.chip.peak_flops and not task.traits.row_flops:
            # The planner traces on one device. A task for one mesh only may raise anything, and has no MFU.
            with contextlib.suppress(Exception):
                self._planned_flops = TracedJob(spec, task).useful_flops

    def count(self, finished: FinishedStep) -> None:
        """The job's data counts padding as tokens too. A task's own batches count as its `Loss.count`."""
        data, rows = self._spec.data, self._spec.training.batch_size
        tokens = rows * data.sequence_length if data else float(finished.outcome.tokens)
        flops, annotated = float(finished.outcome.flops or self._planned_flops), finished.annotated
        self._tokens += (annotated and annotated.tokens) or tokens
        self._seconds += finished.seconds
        self._steps += 1
        self._flops += flops and ((annotated and annotated.flops) or flops)

    def row(self, finished: FinishedStep, evaluation: dict[str, float]) -> Step:
        outcome, speed = finished.outcome, self._tokens / self._seconds
        step_seconds, resources = self._seconds / self._steps, self._spec.resources
        peak = (resources.chip.peak_flops or 0) * resources.devices
        mfu = self._flops / self._seconds / peak if self._flops else None
        self._tokens, self._seconds, self._steps, self._flops = 0.0, 0.0, 0, 0.0
        metrics = {name: float(value) for name, value in outcome.metrics.items()} | evaluation
        metrics |= finished.annotated.metrics if finished.annotated else {}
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
            expert_imbalance=self._imbalance(outcome.expert_loads),
        )

    def expert_loads(self, finished: FinishedStep) -> ExpertLoads | None:
        if (loads := finished.outcome.expert_loads) is None:
            return None
        return ExpertLoads(finished.step, list(self._expert_layers), loads.tolist())

    def _imbalance(self, loads: np.ndarray | None) -> dict[int, float]:
        """It is rounded, since a long run stores millions. A layer that got no token counts as even."""
        if loads is None:
            return {}
        return {
            layer: round(float(most / mean), 3) if mean else 1.0
            for layer, most, mean in zip(
                self._expert_layers, loads.max(axis=1), loads.mean(axis=1), strict=True
            )
        }

    def _memory(self) -> int:
        devices = jax.local_devices()
        if not all(counts := [device.memory_stats() for device in devices]):
            return self._process.memory_info().rss // len(devices)
        # A TPU counts a program's temporary arrays apart, as reserved.
        return max(each.get("peak_bytes_in_use", 0) + each.get("peak_bytes_reserved", 0) for each in counts)
