"""Gives an objective's `Annotator` the job's devices, data and checkpoint."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from meshwright.data import Batch, Splits
from meshwright.events import Report
from meshwright.objectives.annotator import Annotator, Attempt
from meshwright.storage import Start, reaching
from meshwright.storage.checkpoint import ANNOTATIONS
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

    model, target = program.model_in(program.states.abstract), program.sampling_target()
    return make(
        Attempt(
            program.spec,
            splits,
            rows_of,
            saved,
            model,
            target,
            program.compile,
            compiled and measure,
            place,
            report,
        )
    )
