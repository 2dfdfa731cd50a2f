"""One attempt at a job: start or restore, then train, log, evaluate and save until the end or a stop."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from meshwright.checkpoint.finite import NotFiniteError
from meshwright.data import Splits
from meshwright.data.stages import stage_after
from meshwright.events import Evaluated, Finished, HeldOutSince, Report, Started, Step
from meshwright.events.progress import Stage, mark
from meshwright.schema.errors import InputError, RewardError
from meshwright.storage import Claim, Start, reaching
from meshwright.training.annotating import annotator_for
from meshwright.training.evaluation_hook import EvaluationHook
from meshwright.training.held_out import evaluator_for, identity_of
from meshwright.training.history import History
from meshwright.training.initial_state import starting_state
from meshwright.training.loading import load_feeds
from meshwright.training.loop import FinishedStep, run_steps
from meshwright.training.manual_checks import DISAGREEMENT
from meshwright.training.metrics import Meter
from meshwright.training.moving_average import evaluated_state
from meshwright.training.patience import Patience, standing_of
from meshwright.training.program import Program
from meshwright.training.samples import Sampler
from meshwright.training.save_and_stop import Requests
from meshwright.training.saves import Saves
from meshwright.training.state import State


def run_attempt(
    program: Program,
    splits: Splits | None,
    claim: Claim,
    start: Start | None,
    report: Report,
    wants_to_stop: Callable[[], bool],
    logged_step: int | None = None,
    until_step: int | None = None,
) -> Finished:
    """Every host calls this with the same claim and start, and reports the same events, except for saves.

    The steps between `logged_step` and the start are reported again, from the checkpoint's history.
    At `until_step`, the attempt evaluates, saves and stops.
    """
    spec, training = program.spec, program.spec.training
    state, start = starting_state(program, claim, start, report)
    with reaching("checkpoint.directory"):
        stage = stage_after(start.checkpoint if start and not start.weights_only else None, spec, splits)
    first, last, history = stage.positions.step, min(until_step or spec.steps, spec.steps), History(start)
    for row in history.unheard(logged_step):
        report(row)
    report(Started(first, bool(start and start.is_borrowed)))
    if (standing := standing_of(start)) and standing.since:
        report(HeldOutSince(standing.since))
    if first >= last:
        return Finished(first, stopped=first < spec.steps)

    mark(Stage.COMPILING, first)
    feed, held_out = load_feeds(spec, program.task, splits)
    feed = dataclasses.replace(feed, mixture=stage.mixture)
    patience = Patience(training.patience, identity_of(splits, held_out), start, report)
    if patience.is_used_up:
        return Finished(first, stopped=False)
    sharding, end = program.batch_sharding, stage.end(spec)
    numbers = feed.training_rows(training.seed, stage.positions, end)
    annotator = annotator_for(program, splits, lambda step: numbers(step - first - 1), start, report)
    evaluator, meter = evaluator_for(program, splits, held_out, annotator), Meter(spec, program.task)
    saves = Saves(program, splits, claim, start, state, stage, history, report, annotator)
    hook = EvaluationHook(program.states)
    program.compile_step()  # Before the first evaluation, since a worker's stages never go back.
    sample = Sampler(program, splits, report) if splits and training.sample_prompts else None

    def evaluate(step: int, state: State) -> dict[str, float]:
        """All that happens at an evaluation, from that of step 0 on. It returns the metrics."""
        state = evaluated_state(state)
        metrics = evaluator(state) if evaluator else {}
        if evaluator:
            patience.note(step, metrics["eval_loss"])
        if sample:
            sample(step, state)
        return metrics | hook(step, state, metrics)

    def is_due(step: int, every: int | None) -> bool:
        return step == last or (every is not None and step % every == 0)

    def pauses_at(step: int) -> bool:
        """The loop also waits for the first step, whose result shows that the job runs."""
        return step == first + 1 or is_due(step, training.eval_every_steps) or saves.is_due(step)

    def own_requests() -> Requests:
        return Requests(save=saves.is_overdue(), stop=wants_to_stop())

    def log(done: FinishedStep, evaluation: dict[str, float]) -> Step:
        report(row := meter.row(done, evaluation))
        if loads := meter.expert_loads(done):
            report(loads)
        for event in done.annotated.events if done.annotated else ():
            report(event)
        return row

    def follow_up(done: FinishedStep) -> None:
        """Checks, evaluates, logs and saves a step, as far as each is due."""
        saves.check()
        meter.count(done)
        if not (math.isfinite(done.outcome.loss) and math.isfinite(done.outcome.gradient_norm)):
            log(done, {})
            saves.wait()
            raise NotFiniteError("The loss or its gradient", done.step)
        if done.outcome.disagreements:
            raise InputError(DISAGREEMENT)
        evaluation = {}
        if done.state and is_due(done.step, training.eval_every_steps):
            try:
                evaluation = evaluate(done.step, done.state)
            except RewardError:
                history.add(log(done, {}))
                raise
        if evaluation or is_due(done.step, training.log_every_steps):
            history.add(log(done, evaluation))
        if done.state:
            standing = patience.standing_at(done.step)
            must_save = (
                any(done.requests) or saves.is_due(done.step) or done.step == last or patience.is_used_up
            )
            if must_save or saves.is_among_best(done.step, standing):
                saves.save(done.step, done.state, standing)

    done: FinishedStep | None = None
    with contextlib.ExitStack() as stack:
        if annotator:
            stack.callback(annotator.close)
        if first == 0 and (metrics := evaluate(0, state)):
            report(initial := Evaluated(metrics.pop("eval_loss", None), metrics))
            history.add(initial)
        batches = feed.for_training(training.seed, stage.positions, last - first, sharding, end)
        stack.callback(batches.close)
        try:
            for done in run_steps(program, state, batches, pauses_at, own_requests, annotator):
                follow_up(done)
                if done.requests.stop or patience.is_used_up:
                    break
        except RewardError:  # It comes between steps, and on every host, so the last step can be saved.
            if done and done.state:
                if saves.last_step != done.step:
                    saves.save(done.step, done.state, patience.standing_at(done.step))
                saves.finish(done.step, done.state)
            raise
        assert done is not None
        assert done.state is not None
        saves.finish(done.step, done.state)
    return Finished(done.step, stopped=done.step < spec.steps and not patience.is_used_up)
