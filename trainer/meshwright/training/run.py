"""One attempt at a job: start or restore, then train, log, evaluate and save until the end or a stop."""

import contextlib
import math
import time
from collections.abc import Callable

import jax

from meshwright.checkpoint import Saver, restore_arrays
from meshwright.data import Splits
from meshwright.data.batches import training_batches
from meshwright.events import Finished, Report, Started
from meshwright.storage import Checkpoint, Claim
from meshwright.training.evaluation import Evaluator
from meshwright.training.loop import run_steps
from meshwright.training.metrics import Meter
from meshwright.training.program import Program
from meshwright.training.requests import Requests
from meshwright.training.state import TrainState, from_named, to_named


class NotFiniteError(ArithmeticError):
    """Training has diverged. No checkpoint holds the step that did it."""


def restore_state(program: Program, checkpoint: Checkpoint) -> TrainState:
    return from_named(restore_arrays(checkpoint, to_named(program.abstract_state)), program.abstract_state)


def run_attempt(
    program: Program,
    splits: Splits,
    claim: Claim,
    start: Checkpoint | None,
    report: Report,
    wants_to_stop: Callable[[], bool],
) -> Finished:
    """Every host calls this with the same claim and start. `report` hears the same on each, but for saves."""
    spec, training = program.spec, program.spec.training
    state = restore_state(program, start) if start else program.init()
    first, position = (start.step, start.manifest().data_position) if start else (0, 0)
    if jax.process_index() == 0:
        claim.start_from(first)
    report(Started(first))
    if first >= training.steps:
        return Finished(first, stopped=False)

    evaluate = Evaluator(program, splits.held_out) if splits.held_out else None
    meter, saved_at = Meter(spec), time.monotonic()

    def is_due(step: int, every: int | None) -> bool:
        return step == training.steps or (every is not None and step % every == 0)

    def pauses_at(step: int) -> bool:
        return is_due(step, training.eval_every_steps) or is_due(step, spec.checkpoint.every_steps)

    def own_requests() -> Requests:
        overdue = 0 < spec.checkpoint.every_minutes * 60 <= time.monotonic() - saved_at
        return Requests(save=overdue, stop=wants_to_stop())

    batches = training_batches(
        splits.train,
        training.seed,
        position,
        training.steps - first,
        training.batch_size,
        program.batch_sharding,
    )
    saver = Saver(claim, spec, splits.fingerprint, report)
    with contextlib.closing(batches):
        for done in run_steps(program, state, batches, pauses_at, own_requests):
            saver.check()
            meter.count(done)
            if not (math.isfinite(done.outcome.loss) and math.isfinite(done.outcome.gradient_norm)):
                report(meter.row(done, None))
                saver.wait()
                raise NotFiniteError(
                    f"The loss or its gradient is not finite at step {done.step}. "
                    "Resume with a lower optimizer.learning_rate, or a longer optimizer.warmup_steps."
                )
            eval_loss = None
            if done.state and evaluate and is_due(done.step, training.eval_every_steps):
                eval_loss = evaluate(done.state.parameters)
            if eval_loss is not None or is_due(done.step, training.log_every_steps):
                report(meter.row(done, eval_loss))
            if done.state and (any(done.requests) or is_due(done.step, spec.checkpoint.every_steps)):
                saver.save(
                    done.step, position + (done.step - first) * training.batch_size, to_named(done.state)
                )
                saved_at = time.monotonic()
            if done.requests.stop:
                break
        saver.wait()
    return Finished(done.step, stopped=done.step < training.steps)
