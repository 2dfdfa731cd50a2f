"""A contestant's side of the race: it reads a number of steps, and prints how long they took."""

import json
import sys
import time
from collections.abc import Callable

_WARM_UP_STEPS = 2


def serve(version: str, parameters: int, run: Callable[[int], float]) -> None:
    """`run` takes that many steps, waits for them, and returns the last loss."""
    loss = run(1)
    run(_WARM_UP_STEPS)
    print(json.dumps({"version": version, "parameters": parameters, "loss": loss}), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        run(int(line))
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)
