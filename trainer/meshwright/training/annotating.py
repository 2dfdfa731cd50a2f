"""Gives an objective's `Annotator` the job's devices, data and checkpoint."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from meshwright.checkpoint.host_agreement import from_lead
from meshwright.data import Batch, Splits
from meshwright.events import Report
from meshwright.objectives.annotator import Annotator, Attempt
from meshwright.storage import Start, reaching
from meshwright.storage.checkpoint import ANNOTATIONS
from meshwright.training.planning.candidates import ASSUMED_BYTES
from meshwright.training.planning.sampling import Wave, largest_wave
from meshwright.training.planning.tracing import limit_of, machine_of
from meshwright.training.program import Program


def annotator_for(
    program: Program,
    splits: Splits | None,
    rows_of: Callable[[int], list[int]],
    start: Start | None,
    report: Report,
) -> Annotator | None:
    """It compiles now, so that a program that does not fit fails at the start."""
    if (make := program.task.traits.annotator) is None:
        return None
    assert splits is not None
    with reaching("checkpoint.directory"):
        saved = start.checkpoint.attachment(ANNOTATIONS) if start and not start.weights_only else None
    compiled = program.compile_measure() if program.task.traits.measure else None

    def place(batch: Any) -> Any:
        sharding = program.batch_sharding
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), batch)

    def measure(model: Any, batch: Batch) -> np.ndarray:
        assert compiled is not None
        return np.asarray(compiled(jax.tree.leaves(model), place(batch)))

    wave = wave_of(program)
    return make(
        Attempt(
            spec=program.spec,
            splits=splits,
            rows_of=rows_of,
            saved=saved,
            model=program.model_in(program.states.abstract),
            sampling_target=program.sampling_target(),
            prompts_at_once=from_lead(lambda: wave.prompts) if wave else 0,
            compile=program.compile,
            measure=measure if compiled else None,
            place=place,
            report=report,
        )
    )


def wave_of(program: Program) -> Wave | None:
    """It goes by the chip's whole memory, and not by what is free now, so that a restart samples alike."""
    if (sampling := program.task.traits.sampling) is None:
        return None
    spec, state = program.spec, program.states.abstract
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in state.values())
    limit = limit_of(machine_of(spec)) or (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return largest_wave(sampling, program.model_in(state), spec.mesh, (limit or ASSUMED_BYTES) - held)
