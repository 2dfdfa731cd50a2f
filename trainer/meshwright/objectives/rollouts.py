"""GRPO's work between steps: sampling each prompt's answers, scoring them, and making the step's batch."""

import io
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshwright.checkpoint.host_agreement import agree, on_every_host
from meshwright.data import Batch
from meshwright.data.digests import digest
from meshwright.data.rows import Rows
from meshwright.events import Notice, Scored, ScoredSample
from meshwright.events.progress import advance
from meshwright.hub.pretrained import model_files
from meshwright.hub.tokenizer import Tokenizer
from meshwright.inference.decoding import Sampling
from meshwright.inference.groups import GroupGenerator, group_generator
from meshwright.inference.placement import Compile
from meshwright.inference.prompts import answer_text, end_tokens
from meshwright.layers import Decoder
from meshwright.objectives.annotator import Annotated, Annotator, Attempt, forward_share
from meshwright.objectives.frozen import without_frozen
from meshwright.objectives.groups import Group, figures_of, rows_of
from meshwright.objectives.objective import AnnotatedBatch
from meshwright.ops import Target
from meshwright.rewards import Sample, Scorer
from meshwright.spec import InputError, JobSpec
from meshwright.spec.objective import GrpoSpec
from meshwright.task.definition import Loss

_GROUPS_SHOWN = 2
_IDLE_STEPS_NOTICED = 3
_HELD_OUT_AT_ONCE = 1024


@dataclass
class _Sampled:
    """One step's groups."""

    groups: list[Group]
    old: np.ndarray | None = None
    """For `Notes.old`, unless the step has the weights that sampled."""


def generator_for(
    spec: JobSpec, model: Decoder, target: Target, prompts: int, ends: Sequence[int], compile: Compile
) -> GroupGenerator:
    assert spec.data is not None
    settings = spec.objective
    assert isinstance(settings, GrpoSpec)
    sampling = Sampling(settings.max_new_tokens, settings.temperature, seed=spec.training.seed)
    sizes = prompts, settings.group_size, spec.data.sequence_length
    return group_generator(without_frozen(model), target, sampling, *sizes, ends, compile)


class Rollouts(Annotator):
    """Every host holds all the answers. The hosts share the scoring."""

    def __init__(self, attempt: Attempt, settings: GrpoSpec) -> None:
        self._attempt, self._settings, spec = attempt, settings, attempt.spec
        self._tokenizer = Tokenizer(model_files(spec))
        self._ends = end_tokens(self._tokenizer)
        self._scorer = on_every_host(lambda: Scorer(settings.rewards, settings.reward_timeout_seconds))
        self._generate = generator_for(
            spec, attempt.model, attempt.sampling_target, attempt.prompts_at_once, self._ends, attempt.compile
        )
        self._idle_steps, self._has_stepped = 0, False
        self._waiting = self._restored(attempt.saved)
        """The samples of the steps to come, by step."""

    def for_step(self, step: int, model: Decoder, batch: Batch) -> Annotated:
        spec, settings, self._has_stepped = self._attempt.spec, self._settings, True
        if step not in self._waiting:
            self._waiting = self._sample_round(step, model)
        sampled = self._waiting.pop(step)
        groups, (rows, notes) = sampled.groups, self._rows(sampled.groups)
        if settings.steps_per_generation > 1:
            old = np.zeros_like(notes.advantages) if sampled.old is None else sampled.old
            notes = notes._replace(old=old, is_fresh=np.full(len(old), sampled.old is None))
        lengths = np.count_nonzero(rows.segment_ids, axis=1)
        # The step cuts a microbatch to its longest row, so rows of like length go together.
        order = np.argsort(-lengths, kind="stable").reshape(spec.microbatches, -1).T.ravel()
        placed = self._attempt.place(jax.tree.map(lambda x: x[order], AnnotatedBatch(rows, notes)))

        metrics = figures_of(groups, settings, self._scorer.names)
        self._note_idleness(step, metrics, is_idle=not notes.advantages.any())
        tokens = sum(len(group.prompt) + sum(map(len, group.answers)) for group in groups)
        passes = tokens * forward_share(model) + lengths.sum() * (
            1 + forward_share(model) * (settings.beta > 0)
        )
        flops = passes * model.architecture.flops_per_token(int(rows.positions.max()) + 1)
        return Annotated(placed, metrics, tokens, float(flops), (self._shown(step, groups),))

    def evaluate(self, model: Decoder, rows: Rows) -> Loss:  # type: ignore[override]
        """The loss is minus the reward. Each evaluation makes the same draws."""
        groups = [
            group
            for first in range(0, len(rows), _HELD_OUT_AT_ONCE)
            for group in self._sample(model, rows, 0, range(len(rows))[first : first + _HELD_OUT_AT_ONCE])
        ]
        figures = figures_of(groups, self._settings, self._scorer.names)
        if "reward" not in figures:
            problem = "objective.rewards: every function gave None for every answer to a held-out source"
            if not self._has_stepped:  # Later on, a judge may only be away for a while.
                raise InputError(f"{problem}. Return a number for some of them.")
            self._attempt.report(Notice(f"{problem}, so this evaluation has no reward."))
        # Every source must give the same names.
        own = [f"reward_{name}" for name in self._scorer.names] if len(self._scorer.names) > 1 else []
        figures = dict.fromkeys(["reward", "reward_std", *own], np.nan) | figures
        sums = {name: mean * len(groups) for name, mean in figures.items()}
        return Loss(-sums["reward"], len(groups), sums)

    def close(self) -> None:
        self._scorer.close()

    def _sample_round(self, step: int, model: Decoder) -> dict[int, _Sampled]:
        attempt, count = self._attempt, self._settings.steps_per_generation
        found = {}
        for each in range(step, min(step + -step % count, attempt.spec.steps) + 1):
            found[each] = _Sampled(self._sample(model, attempt.splits.train, each, attempt.rows_of(each)))
            if each > step:
                assert attempt.measure is not None
                found[each].old = attempt.measure(model, self._rows(found[each].groups).rows)
        return found

    def _rows(self, groups: Sequence[Group]) -> AnnotatedBatch:
        spec = self._attempt.spec
        return rows_of(groups, self._settings, spec.training.batch_size, spec.row_length)

    def _sample(self, model: Decoder, rows: Rows, step: int, numbers: Sequence[int]) -> list[Group]:
        """Step 0 is an evaluation. A draw goes by a prompt's place in its step, as a row may come twice."""
        prompts = [(number, x) for number, x in zip(numbers, rows.prompts(numbers), strict=True) if x]
        places = range(len(prompts)) if step else [number for number, _ in prompts]
        answers = self._generate(
            without_frozen(model), [x.tokens.tolist() for _, x in prompts], step, places, advance
        )

        def sample(index: int) -> Sample:
            group, member = divmod(index, self._settings.group_size)
            (number, prompt), seed = (
                prompts[group],
                (self._attempt.spec.training.seed, step, places[group], member),
            )
            where = f"row {number} at step {step}" if step else f"held-out row {number}"
            text = self._text(prompt.tokens, answers[group][member])
            label = f"answer {member + 1} to {where}"
            return Sample(prompt.prompt, text, prompt.fields, zlib.crc32(repr(seed).encode()), label)

        indices = np.array_split(np.arange(len(prompts) * self._settings.group_size), jax.process_count())
        own = [*map(sample, indices[jax.process_index()].tolist())]
        scores = agree("main", lambda: self._scorer(own, advance).tolist(), lambda parts: sum(parts, []))  # noqa: RUF017
        by_group = np.array(scores, np.float64).reshape(len(prompts), self._settings.group_size, -1)
        return [
            self._group(x.tokens, own, its_scores)
            for (_, x), own, its_scores in zip(prompts, answers, by_group, strict=True)
        ]

    def _group(self, prompt: np.ndarray, answers: Sequence[Sequence[int]], scores: np.ndarray) -> Group:
        """With a tokenizer that has no token to end an answer, the greatest length is its end."""
        is_cut_off = [bool(self._ends) and answer[-1] not in self._ends for answer in answers]
        return Group(prompt, [np.array(x, np.int32) for x in answers], np.array(is_cut_off), scores)

    def _text(self, prompt: np.ndarray, answer: Sequence[int]) -> str:
        tokens = [int(token) for token in answer if token not in self._ends]
        return answer_text(self._tokenizer, prompt[-1:].tolist(), tokens)

    def _shown(self, step: int, groups: Sequence[Group]) -> Scored:
        def number(value: float) -> float | None:
            return None if np.isnan(value) else float(value)

        samples = []
        for group in groups[:_GROUPS_SHOWN]:
            prompt = self._tokenizer.decode(group.prompt.tolist())
            figures = group.scores, group.rewards(self._settings), group.advantages(self._settings)
            for answer, scores, reward, advantage, is_cut_off in zip(
                group.answers, *figures, group.is_cut_off, strict=True
            ):
                named = dict(zip(self._scorer.names, map(number, scores), strict=True))
                text = self._text(group.prompt, answer.tolist())
                samples.append(
                    ScoredSample(prompt, text, named, float(reward), float(advantage), bool(is_cut_off))
                )
        return Scored(step, samples)

    def _note_idleness(self, step: int, metrics: dict[str, float], is_idle: bool) -> None:
        """Says once in an attempt that several steps in a row had nothing to learn from, and why."""
        if self._idle_steps == _IDLE_STEPS_NOTICED:
            return
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps < _IDLE_STEPS_NOTICED:
            return
        reason = "In each group, all answers got the same reward, as when a task is too easy or too hard."
        if "reward" not in metrics:
            reason = "Every reward function gave None."
        elif metrics["equal_groups_share"] < 1:
            reason = (
                f"{metrics['cut_off_share']:.0%} of the answers were cut off. Raise "
                "objective.max_new_tokens, or set objective.cut_off_answers to train."
            )
        first = step - _IDLE_STEPS_NOTICED + 1
        self._attempt.report(Notice(f"No answer had an advantage in steps {first} to {step}. {reason}"))

    def _identity(self, step: int) -> str:
        """Samples that were saved are used only if the step would have asked for the same."""
        attempt, settings = self._attempt, self._settings.model_dump(mode="json", exclude={"prompts_at_once"})
        return digest(settings, attempt.splits.fingerprint, attempt.rows_of(step), attempt.spec.row_length)

    def save(self) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        for step, sampled in self._waiting.items():
            answers = [answer for group in sampled.groups for answer in group.answers]
            own: dict[str, Any] = {
                "identity": np.array(self._identity(step)),
                "tokens": np.concatenate(answers),
                "lengths": np.array([*map(len, answers)]),
                "scores": np.stack([group.scores for group in sampled.groups]),
                "old": sampled.old,
            }
            arrays |= {f"{step}.{name}": array for name, array in own.items()}
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue() if arrays else b""

    def _restored(self, saved: bytes | None) -> dict[int, _Sampled]:
        arrays, found = np.load(io.BytesIO(saved)) if saved else {}, {}
        for step in sorted({int(name.partition(".")[0]) for name in arrays}):
            if step > self._attempt.spec.steps or arrays[f"{step}.identity"] != self._identity(step):
                break
            answers = iter(np.split(arrays[f"{step}.tokens"], np.cumsum(arrays[f"{step}.lengths"])))
            prompts = filter(None, self._attempt.splits.train.prompts(self._attempt.rows_of(step)))
            groups = [
                self._group(prompt.tokens, [*itertools.islice(answers, len(scores))], scores)
                for prompt, scores in zip(prompts, arrays[f"{step}.scores"], strict=True)
            ]
            found[step] = _Sampled(groups, arrays[f"{step}.old"])
        return found
