"""One attempt at a job: start or restore, then train, log, evaluate and save until the end or a stop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

from meshwright.checkpoint import Saver
from meshwright.checkpoint.finite import NotFiniteError
from meshwright.data import Splits, fingerprint_of
from meshwright.data.stages import stage_after
from meshwright.events import Finished, Report, Started, Step
from meshwright.events.progress import Stage, mark
from meshwright.hub.pretrained import lora_base, model_files
from meshwright.spec import InputError
from meshwright.storage import Claim, Start, reaching
from meshwright.storage.checkpoint import MIXTURE, MODEL_FILES
from meshwright.training.evaluation import Evaluator
from meshwright.training.history import History
from meshwright.training.initial_state import starting_state, unbounded_arrays
from meshwright.training.loading import load_feeds
from meshwright.training.loop import FinishedStep, run_steps
from meshwright.training.manual_checks import DISAGREEMENT
from meshwright.training.metrics import Meter
from meshwright.training.program import Program
from meshwright.training.samples import Sampler
from meshwright.training.save_and_stop import Requests


def run_attempt(
    program: Program,
    splits: Splits | None,
    claim: Claim,
    start: Start | None,
    report: Report,
    wants_to_stop: Callable[[], bool],
    logged_step: int | None = None,
) -> Finished:
    """Every host calls this with the same claim and start, and reports the same events, except for saves.

    The steps between `logged_step` and the start are reported again, from the checkpoint's history.
    """
    spec, training = program.spec, program.spec.training
    state, start = starting_state(program, claim, start, report)
    with reaching("checkpoint.directory"):
        stage = stage_after(start.checkpoint if start and not start.weights_only else None, spec, splits)
    positions, first, last, end = stage.positions, stage.positions.step, spec.steps, stage.end(spec)
    history = History(start.checkpoint if start and not start.is_borrowed else None)
    if logged_step is not None:
        # A checkpoint that was set aside brings its own steps back, in place of those of the other branch.
        fork = start.fork_step if start and start.fork_step is not None else logged_step
        for row in history.after(min(logged_step, fork)):
            report(row)
    report(Started(first, bool(start and start.is_borrowed)))
    if first >= last:
        return Finished(first, stopped=False)

    mark(Stage.COMPILING, first)
    feed, held_out = load_feeds(spec, program.task, splits)
    feed = dataclasses.replace(feed, mixture=stage.mixture)
    evaluate = Evaluator(program, held_out, splits.bytes_per_token if splits else None) if held_out else None
    sample = Sampler(program, splits, report) if splits and training.sample_prompts else None
    files = {f"{MODEL_FILES}/{name}": x for name, x in (model_files(spec) | lora_base(spec, start)).items()}
    files |= {MIXTURE: stage.mixture.encode()} if stage.mixture else {}
    meter, saved_at = Meter(spec, program.task), time.monotonic()
    saver = Saver(
        claim,
        spec,
        fingerprint_of(splits),
        report,
        unbounded_arrays(program, state),
        lambda: files | history.attachments(),
        program.checksums,
    )

    def position_after(step: int) -> int:
        """The padding in the last batch is not counted, so that a run with more epochs passes over no row."""
        return positions.after(step) if end is None else min(positions.after(step), end)

    def is_due(step: int, every: int | None) -> bool:
        return step == last or (every is not None and step % every == 0)

    def saves_at(step: int) -> bool:
        return is_due(step, spec.checkpoint.every_steps) or is_due(step, spec.checkpoint.keep_every_steps)

    def pauses_at(step: int) -> bool:
        """The loop also waits for the first step, whose result shows that the job runs."""
        return step == first + 1 or is_due(step, training.eval_every_steps) or saves_at(step)

    def own_requests() -> Requests:
        overdue = 0 < spec.checkpoint.every_minutes * 60 <= time.monotonic() - saved_at
        return Requests(save=overdue or saver.wants_to_retry(), stop=wants_to_stop())

    def log(done: FinishedStep, evaluation: dict[str, float]) -> Step:
        report(row := meter.row(done, evaluation))
        if loads := meter.expert_loads(done):
            report(loads)
        return row

    batches = feed.for_training(training.seed, positions, last - first, program.batch_sharding, end)
    with contextlib.closing(batches):
        for done in run_steps(program, state, batches, pauses_at, own_requests):
            saver.check()
            meter.count(done)
            if not (math.isfinite(done.outcome.loss) and math.isfinite(done.outcome.gradient_norm)):
                log(done, {})
                saver.wait()
                raise NotFiniteError("The loss or its gradient", done.step)
            if done.outcome.disagreements:
                raise InputError(DISAGREEMENT)
            evaluation = {}
            if done.state and evaluate and is_due(done.step, training.eval_every_steps):
                evaluation = evaluate(done.state)
                if sample:
                    sample(done.step, done.state)
            if evaluation or is_due(done.step, training.log_every_steps):
                history.add(log(done, evaluation))
            if done.state and (any(done.requests) or saves_at(done.step)):
                mark(Stage.SAVING)
                saver.save(done.step, position_after(done.step), done.state)
                saved_at = time.monotonic()
            if done.requests.stop:
                break
        assert done.state is not None
        saver.finish(position_after(done.step), done.state)
    return Finished(done.step, stopped=done.step < last)
