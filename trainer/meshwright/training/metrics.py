"""Turns finished steps into the rows that users see."""

from meshwright.events import Step
from meshwright.spec import JobSpec
from meshwright.training.loop import FinishedStep


class Meter:
    """Speed is averaged over the steps since the last row. Pauses to evaluate or save do not count."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._steps = 0
        self._seconds = 0.0

    def count(self, finished: FinishedStep) -> None:
        self._steps += 1
        self._seconds += finished.seconds

    def row(self, finished: FinishedStep, eval_loss: float | None) -> Step:
        spec, outcome = self._spec, finished.outcome
        length = spec.data.sequence_length
        speed = self._steps * spec.training.batch_size * length / self._seconds
        self._steps, self._seconds = 0, 0.0
        peak = spec.resources.chip.peak_flops
        return Step(
            step=finished.step,
            loss=float(outcome.loss),
            learning_rate=float(outcome.learning_rate),
            gradient_norm=float(outcome.gradient_norm),
            tokens_per_second=speed,
            mfu=speed * spec.model.flops_per_token(length) / (peak * spec.resources.devices)
            if peak
            else None,
            eval_loss=eval_loss,
        )
