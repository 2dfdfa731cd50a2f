"""The training loop: a generator of finished steps, which logging, evaluation and saving consume."""

import collections
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from meshwright.events.progress import Stage, mark, note_step
from meshwright.hardware.allocator import keep_blocks_if_light
from meshwright.objectives.annotator import Annotated, Annotator
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests
from meshwright.training.state import State
from meshwright.training.step import Outcome

STEPS_IN_FLIGHT = 2
"""A step's outcome is read when this many later ones are queued, so the devices never wait for a host."""


@dataclass(frozen=True)
class FinishedStep:
    step: int
    outcome: Outcome
    """As NumPy values."""
    seconds: float
    """Since the step before it finished, less any pause."""
    state: State | None = None
    """Given at a pause, when no later step is queued. It is valid until the next step is asked for."""
    requests: Requests = Requests()  # noqa: RUF009 (a tuple)
    """At a pause, what the hosts have asked for since the last one."""
    annotated: Annotated | None = None


def run_steps(
    program: Program,
    state: State,
    batches: Iterable[Any],
    pauses_at: Callable[[int], bool],
    own_requests: Callable[[], Requests],
    annotator: Annotator | None = None,
) -> Iterator[FinishedStep]:
    """Takes a step for each batch. It pauses where `pauses_at` says, which must include the last step,
    and soon after any host makes a request. Every host pauses at the same steps. An annotator needs each
    step's weights for the next batch, so with one, every step is a pause."""
    compiled = program.compile_step()
    if program.spec.resources.chip.platform == "cpu":
        _fit_allocator(program, compiled)
    placed = functools.cache(lambda requests: requests.place(program.requests_sharding))
    in_flight: collections.deque[tuple[int, Outcome]] = collections.deque()
    agreed, clock, waited = Requests(), time.perf_counter(), 0.0
    for step, batch in enumerate(batches, int(state["step"]) + 1):
        mark(Stage.STEPPING, step)  # Before the call, which may wait for a rank that has no batch yet.
        began = time.perf_counter()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            annotated = annotator.for_step(step, program.model_in(state), batch) if annotator else None
            if annotated:
                batch = annotated.batch
            requests = placed(own_requests())
            state, outcome = compiled(state, batch, requests, program.numbers)
        waited += time.perf_counter() - began
        in_flight.append((step, outcome))
        while len(in_flight) > (0 if annotator or any(agreed) or pauses_at(step) else STEPS_IN_FLIGHT):
            (oldest, outcome), began = in_flight.popleft(), time.perf_counter()
            outcome = jax.device_get(outcome)
            agreed, now = agreed.merge(Requests(*outcome.requests)), time.perf_counter()
            note_step(seconds := now - clock, host_seconds=began - clock - waited)
            clock, waited = now, 0.0
            if in_flight:
                yield FinishedStep(oldest, outcome, seconds)
            else:
                yield FinishedStep(oldest, outcome, seconds, state, agreed, annotated)
                agreed, clock = Requests(), time.perf_counter()
                mark(Stage.STEPPING, part=1)


def _fit_allocator(program: Program, compiled: jax.stages.Compiled) -> None:
    """It counts all the job's devices, since all its hosts may be on this machine."""
    memory, devices = compiled.memory_analysis(), program.mesh.size
    if row_flops := program.task.traits.row_flops:
        flops = program.spec.training.batch_size * row_flops(None)
    else:  # XLA counts a loop's body once, so a task with loops may seem lighter than it is.
        flops = devices * (compiled.cost_analysis() or {}).get("flops", 0)
    keep_blocks_if_light(flops, devices * memory.temp_size_in_bytes if memory else 0)
