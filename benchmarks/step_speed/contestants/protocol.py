"""A contestant's side of the race: it reads a number of steps, and says how long they took.

It needs only NumPy, since each contestant runs in an environment of its own.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Entry:
    job: dict[str, Any]
    """Resolved, with every key."""
    setting: str
    platform: str
    rows: str
    """A file of batches, as our input pipeline makes them."""
    is_packed: bool
    flops: float
    """Of one step, on all ranks together."""
    rank: int
    ranks: int
    port: int
    """Free on loopback, for the ranks to meet at."""
    answers: int
    """A file descriptor. Libraries write to the standard ones."""

    @classmethod
    def given(cls) -> "Entry":
        return cls(**json.loads(sys.argv[1]))

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        """This rank's share of each, without end."""
        fields = {name: x[:, self.rank :: self.ranks].copy() for name, x in np.load(self.rows).items()}
        count = len(fields["tokens"])
        return itertools.cycle([{name: x[index] for name, x in fields.items()} for index in range(count)])

    def serve(self, version: str, parameters: int | None, run: Callable[[int], float | None]) -> None:
        """`run` takes that many steps, waits for them, and returns the last loss."""

        def answer(**values: Any) -> None:
            os.write(self.answers, json.dumps(values).encode() + b"\n")

        loss = run(1)
        run(_WARM_UP_STEPS)
        answer(version=version, parameters=parameters, loss=loss)
        for line in sys.stdin:
            start = time.perf_counter()
            run(int(line))
            answer(seconds=time.perf_counter() - start)
