"""From groups of scored answers to their advantages, their figures, and the rows that GRPO trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshwright.data import Batch
from meshwright.objectives.objective import AnnotatedBatch
from meshwright.spec.objective import GrpoSpec

_EPSILON = 1e-4
"""Keeps rewards that differ only by rounding from getting large advantages."""


class Notes(NamedTuple):
    advantages: Any
    """`[batch, sequence]`: that of each token's answer."""
    counts: Any
    """`[batch]`: their sum is what the loss is divided by."""
    old: Any
    """`[batch, sequence]`: the log-probabilities under the weights that sampled. None if no step is later."""
    is_fresh: Any
    """`[batch]`: whether those are the step's own weights, so that `old` is not read."""


@dataclass(frozen=True)
class Group:
    """A prompt's answers."""

    prompt: np.ndarray
    answers: Sequence[np.ndarray]
    """Each includes the token that ended it."""
    is_cut_off: np.ndarray
    scores: np.ndarray
    """`[answers, functions]`, with NaN where a function gave None."""

    def rewards(self, settings: GrpoSpec) -> np.ndarray:
        """NaN for an answer that no function scored."""
        sums = np.nansum(self.scores * [each.weight for each in settings.rewards], axis=1)
        return np.where(np.isnan(self.scores).all(axis=1), np.nan, sums)

    def advantages(self, settings: GrpoSpec) -> np.ndarray:
        """They are exactly 0 if all rewards are equal, and for an answer that has none."""
        rewards = self.rewards(settings)
        if len(np.unique(known := rewards[~np.isnan(rewards)])) < 2:
            return np.zeros(len(rewards))
        scale = known.std(ddof=1) + _EPSILON if settings.scale_advantages else 1
        return np.nan_to_num((rewards - known.mean()) / scale)


def rows_of(groups: Sequence[Group], settings: GrpoSpec, rows: int, length: int) -> AnnotatedBatch:
    """A row for each group, and then padding. `Notes.old` is left for the caller.

    An answer with no advantage has no gradient unless there is a KL term. It is then left out of its row,
    but still counts in what the loss is divided by.
    """
    batch = Batch(*(np.zeros((rows, length), x.dtype) for x in Batch.padding(0)))
    notes = Notes(np.zeros((rows, length), np.float32), np.zeros(rows, np.float32), None, np.ones(rows, bool))
    count = 0
    for row, group in enumerate(groups):
        at = shared = len(group.prompt) - 1
        for answer, advantage, is_cut_off in zip(
            group.answers, group.advantages(settings), group.is_cut_off, strict=True
        ):
            if is_cut_off and settings.cut_off_answers == "ignore":
                continue
            count += len(answer)
            if advantage or settings.beta:
                span = (row, slice(at, at := at + len(answer)))
                batch.tokens[span], batch.targets[span] = [group.prompt[-1], *answer[:-1]], answer
                batch.positions[span] = shared + np.arange(len(answer))
                batch.weights[span], notes.advantages[span] = 1, advantage
        if at > shared:
            batch.tokens[row, :shared], batch.targets[row, :shared] = group.prompt[:-1], group.prompt[1:]
            batch.positions[row, :shared], batch.segment_ids[row, :at] = np.arange(shared), 1
    # The step skips empty rows, so the count goes to one that has tokens.
    notes.counts[batch.segment_ids[:, 0].argmax()] = count
    return AnnotatedBatch(batch, notes)


def figures_of(groups: Sequence[Group], settings: GrpoSpec, names: Sequence[str]) -> dict[str, float]:
    """The means that are logged. One that has no value, since no answer was scored, is left out."""
    rewards, scores = [x.rewards(settings) for x in groups], np.concatenate([x.scores for x in groups])
    known = [each[~np.isnan(each)] for each in rewards]
    values: dict[str, Any] = {
        "reward": np.concatenate(known),
        "reward_std": [each.std(ddof=1) for each in known if len(each) > 1],
        "answer_length": [len(answer) for group in groups for answer in group.answers],
        "cut_off_share": np.concatenate([group.is_cut_off for group in groups]),
        "equal_groups_share": [len(np.unique(each)) < 2 for each in known],
    }
    if len(names) > 1:
        values |= {f"reward_{name}": own[~np.isnan(own)] for name, own in zip(names, scores.T, strict=True)}
    return {name: math.fsum(each) / len(each) for name, each in values.items() if len(each)}
