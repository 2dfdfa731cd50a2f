"""The mean loss over all held-out tokens."""

import collections
import math
from typing import Any

import jax

from meshwright.data import Rows
from meshwright.data.batches import held_out_batches
from meshwright.training.loop import STEPS_IN_FLIGHT
from meshwright.training.program import Program


class Evaluator:
    def __init__(self, program: Program, rows: Rows) -> None:
        """Compiles now, so that a program that does not fit fails at the start and not hours in."""
        self._compiled = program.trace_evaluation().lower().compile()
        self._program = program
        self._rows = rows

    def __call__(self, parameters: Any) -> float:
        program = self._program
        in_flight: collections.deque[Any] = collections.deque()
        sums = []
        for batch in held_out_batches(self._rows, program.spec.training.batch_size, program.batch_sharding):
            in_flight.append(self._compiled(parameters, batch))
            if len(in_flight) > STEPS_IN_FLIGHT:
                sums.append(jax.device_get(in_flight.popleft()))
        losses, counts = zip(*sums, *jax.device_get(list(in_flight)), strict=True)
        return math.fsum(losses) / max(math.fsum(counts), 1)
