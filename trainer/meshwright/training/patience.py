"""Follows a run's evaluation loss, and ends the run once `training.patience` is used up."""

import dataclasses
import math

from meshwright.events import HeldOutSince, Notice, Report
from meshwright.storage import Start
from meshwright.storage.manifest import Standing

_CHANGED = (
    "The held-out data or its loss has changed, so earlier evaluation losses no longer count: the best "
    "checkpoint is chosen anew, and training.patience counts from the next evaluation."
)


def standing_of(start: Start | None) -> Standing | None:
    """That of the run which an attempt goes on with. `start` has been restored."""
    return start.checkpoint.manifest().standing if start and not start.weights_only else None


class Patience:
    """Every host gives it the same losses, and so all end at the same step."""

    def __init__(self, limit: int | None, held_out: str | None, start: Start | None, report: Report) -> None:
        """`held_out` identifies the held-out data, if there is any. `start` has been restored."""
        self._limit, self._report, self._evaluated_step = limit, report, -1
        self._standing = None if held_out is None else Standing(held_out, since=start.step if start else 0)
        if (earlier := standing_of(start)) and earlier.held_out == held_out:
            self._standing = earlier
        elif self._standing and self._standing.since:
            if earlier:
                report(Notice(_CHANGED))
            report(HeldOutSince(self._standing.since))

    def note(self, step: int, loss: float) -> None:
        """Takes in an evaluation. A loss that is not finite is never the best."""
        before, self._evaluated_step = self._standing, step
        assert before is not None
        if not math.isfinite(loss):
            self._standing = dataclasses.replace(before, loss=None, misses=before.misses + bool(step))
        elif before.best_loss is None or loss < before.best_loss:
            self._standing = dataclasses.replace(before, loss=loss, best_loss=loss, best_step=step, misses=0)
        else:
            self._standing = dataclasses.replace(before, loss=loss, misses=before.misses + 1)
        if self.is_used_up:
            self._report(Notice(f"training.patience ends the run at step {step}. {self._standing.summary}"))

    @property
    def is_used_up(self) -> bool:
        return bool(self._standing and self._standing.uses_up(self._limit))

    def standing_at(self, step: int) -> Standing | None:
        """For the checkpoint of `step`, which has a loss only if that very step was evaluated."""
        if self._standing is None or step == self._evaluated_step:
            return self._standing
        return dataclasses.replace(self._standing, loss=None)
