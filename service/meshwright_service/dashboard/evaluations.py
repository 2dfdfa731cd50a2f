"""A job's evaluations on its page, before training, at best and last, and its sampled and scored answers."""

from dataclasses import dataclass

from meshwright.events import Evaluated, Sampled, Scored, Step
from meshwright_service.store import Job, Snapshot


@dataclass(frozen=True)
class Figures:
    """One evaluation, as a column of the page's table."""

    title: str
    numbers: dict[str, float]
    """By name, without `eval_`."""


@dataclass(frozen=True)
class Answers:
    steps: list[int]
    """Those whose answers are kept."""
    shown: Sampled
    before: dict[str, str]
    """The answer to each prompt before training, if `shown` is a later one."""


@dataclass(frozen=True)
class ScoredAnswers:
    steps: list[int]
    """Those whose answers are kept."""
    shown: Scored
    is_chosen: bool
    """Whether the user asked for the step of `shown`. If not, it is the newest."""
    dropped: int | None
    """The step that the user asked for, if it is not kept."""


def figures_of(snapshot: Snapshot, job: Job) -> list[Figures]:
    columns = []
    if initial := snapshot.initial_evaluation(job.id):
        columns.append(Figures("Before training", _values(initial, job)))
    best = None if job.best_step is None else snapshot.steps(job.id, job.best_step - 1, 1)
    if best:
        columns.append(Figures(f"Best, at step {best[0].step:,}", _values(best[0], job)))
    if (last := snapshot.last_evaluation(job.id)) and last.step != job.best_step:
        columns.append(Figures(f"Last, at step {last.step:,}", _values(last, job)))
    return columns


def answers_of(snapshot: Snapshot, job: Job, step: int | None) -> Answers | None:
    """Those of `step`. With None, or a step whose answers are no longer kept, the newest."""
    if not (steps := snapshot.sampled_steps(job.id)):
        return None
    (shown,) = snapshot.samples(job.id, step if step is not None and step in steps else steps[-1], 1)
    before: dict[str, str] = {}
    if shown.step and not steps[0]:
        (first,) = snapshot.samples(job.id, 0, 1)
        before = dict(zip(first.prompts, first.answers, strict=False))
    return Answers(steps, shown, before)


def scored_answers_of(snapshot: Snapshot, job: Job, step: int | None) -> ScoredAnswers | None:
    if not (steps := snapshot.scored_steps(job.id)):
        return None
    (shown,) = snapshot.scored(job.id, step if step is not None and step in steps else steps[-1], 1)
    return ScoredAnswers(steps, shown, shown.step == step, None if shown.step == step else step)


def _values(event: Evaluated | Step, job: Job) -> dict[str, float]:
    own = {name.removeprefix("eval_"): x for name, x in event.metrics.items() if name.startswith("eval_")}
    if job.has_rewards:
        return dict(sorted(own.items(), key=lambda item: (not item[0].startswith("reward"), item[0])))
    return ({} if event.eval_loss is None else {"loss": event.eval_loss}) | dict(sorted(own.items()))
