"""Ranks a run's checkpoints by the evaluation losses in their manifests."""

import contextlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from meshwright.storage.checkpoint import Checkpoint
from meshwright.storage.errors import DamageError
from meshwright.storage.manifest import Standing
from meshwright.storage.threads import in_parallel


class Score(NamedTuple):
    step: int
    held_out: str
    """Identifies the data that `loss` was measured on."""
    loss: float


def score_of(step: int, standing: Standing | None) -> Score | None:
    """None if the step was not evaluated."""
    if standing is None or standing.loss is None:
        return None
    return Score(step, standing.held_out, standing.loss)


def scores_of(checkpoints: Iterable[Checkpoint]) -> list[Score]:
    """A checkpoint whose manifest is damaged has none."""

    def read(checkpoint: Checkpoint) -> Score | None:
        with contextlib.suppress(DamageError):
            return score_of(checkpoint.step, checkpoint.manifest().standing)
        return None

    return [score for score in in_parallel(read, checkpoints) if score]


def best_steps(scores: Collection[Score], count: int) -> list[int]:
    """The `count` steps with the lowest losses, best first. Of equal ones, the earlier is better.

    Losses on different data cannot be compared, so only those on the data of the newest score count.
    """
    held_out = max(scores).held_out if scores else None
    ranked = sorted((score.loss, score.step) for score in scores if score.held_out == held_out)
    return [step for _, step in ranked[:count]]
