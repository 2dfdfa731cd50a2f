"""The state that an attempt starts with: new, or from the newest checkpoint that proves whole."""

import functools
import itertools

import jax

from meshwright.checkpoint.conversion import to_stored
from meshwright.checkpoint.finite import not_finite
from meshwright.checkpoint.host_agreement import from_lead
from meshwright.checkpoint.names import is_of_average, is_of_frozen_model
from meshwright.checkpoint.replicas import checksums_and_strays
from meshwright.checkpoint.restoring import restore_arrays, restore_weights
from meshwright.events import Notice, Report
from meshwright.events.progress import Stage, mark
from meshwright.spec import InputError
from meshwright.storage import Checkpoint, Claim, DamageError, Start, reaching
from meshwright.training.program import Program
from meshwright.training.state import State


def starting_state(
    program: Program, claim: Claim, start: Start | None, report: Report
) -> tuple[State, Start | None]:
    """Returns the state and its checkpoint. Later checkpoints are set aside only once it is restored."""
    mark(Stage.RESTORING)
    state, start = _restore(program, start, report) if start else (_init(program), None)

    @reaching("checkpoint.directory")
    def record() -> None:
        claim.start_from(start.checkpoint if start and not start.is_borrowed else None)

    if start is None or start.step < program.spec.steps:  # A job with nothing to train leaves no trace.
        from_lead(record)
    return state, start


def unbounded_arrays(program: Program, state: State) -> list[str]:
    """The untrained arrays that start out with an infinite value, such as a mask or a best loss so far."""
    if program.task.traits.has_plain_init:
        return []
    has_own_optimizer = program.task.optimizer is not None
    names = set(state if has_own_optimizer else program.states.names) - set(program.states.trained)
    return not_finite(to_stored({name: state[name] for name in sorted(names)}))


def _restore(program: Program, start: Start, report: Report) -> tuple[State, Start]:
    parts = itertools.count(1)
    while True:
        for warning in start.warnings:
            report(Notice(warning))
        try:
            if start.weights_only:
                state = _with_weights_of(program, start.checkpoint)
            else:
                state = _state_of(program, start.checkpoint)
            break
        except DamageError as damage:
            start = Start.decode(from_lead(functools.partial(_next_to_try, start, damage)))
            mark(Stage.RESTORING, part=next(parts))
    if start.warnings:
        report(Notice(f"Going on from the checkpoint before, at step {start.checkpoint.step}."))
    return state, start


@reaching("checkpoint")
def _state_of(program: Program, checkpoint: Checkpoint) -> State:
    """A resume may drop or add a reference or `training.ema_decay`, whose average then begins anew."""
    abstract, average, saved = program.states.abstract, program.states.average, checkpoint.manifest().arrays
    differing = {n for n in abstract.keys() ^ saved.keys() if is_of_average(n) or is_of_frozen_model(n)}
    if not differing & abstract.keys():
        return restore_arrays(checkpoint, abstract, sum_up=program.checksums, left_out=differing)
    like = {name: x for name, x in abstract.items() if name not in differing}
    state = program.with_frozen(restore_arrays(checkpoint, like, left_out=differing))
    return state | average.init(state) if average and differing >= average.abstract.keys() else state


@reaching("checkpoint")
def _with_weights_of(program: Program, checkpoint: Checkpoint) -> State:
    """A new state, with the weights that were evaluated.

    A run with LoRA may begin from the weights of one without, and store them otherwise.
    """
    saved, traits, abstract = checkpoint.manifest().arrays, program.task.traits, program.states.abstract
    loaders, replaced = traits.converted(checkpoint, abstract) if traits.converted else ({}, set())
    like = {
        name: abstract[name]
        for name in program.states.names
        if name not in loaders
        and not is_of_frozen_model(name)
        and (name in saved or not name.endswith(traits.adapters))
    }
    arrays = restore_weights(checkpoint, like, left_out=replaced)
    return program.init({name: functools.partial(arrays.pop, name) for name in arrays} | loaders)


@reaching("checkpoint.directory")
def _next_to_try(start: Start, damage: DamageError) -> object:
    return start.before(damage).encode()


def _init(program: Program) -> State:
    state = program.init()
    if jax.process_count() > 1 and not program.task.traits.has_plain_init:
        _, strays = checksums_and_strays(to_stored(state))
        if strays:
            raise InputError(
                f"Task.init: the hosts made different values for {strays[0]}. Draw them from the key."
            )
    return state
