"""A job through the service, on real text and with every step logged and watched, beside the bare step.

A machine's speed drifts by more than the difference. So the two take turns every half second: each, with all
of its processes, is frozen while the other runs, and has a clock that runs only in its own turns.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator

import psutil

from meshwright.spec import load_job
from meshwright_client import Client, Step

_TURN_SECONDS = 0.5
_WARM_UP_STEPS = 3
_LONGEST_START_SECONDS = 900


class Side:
    def __init__(self, process: psutil.Process, steps: Iterable[object]) -> None:
        self._process, self._frozen = process, list[psutil.Process]()
        self._clock: tuple[float, float | None] = (0.0, time.perf_counter())
        self.finished_at: list[float] = []
        threading.Thread(target=self._follow, args=[steps], daemon=True).start()

    def now(self) -> float:
        before, since = self._clock
        return before if since is None else before + time.perf_counter() - since

    def freeze(self) -> None:
        self._frozen = [self._process, *self._process.children(recursive=True)]
        self._send(signal.SIGSTOP)
        self._clock = (self.now(), None)

    def thaw(self) -> None:
        self._send(signal.SIGCONT)
        self._clock = (self.now(), time.perf_counter())

    def step_seconds(self, since: float) -> float:
        first, *rest = [moment for moment in self.finished_at if moment > since]
        return (rest[-1] - first) / len(rest)

    def _follow(self, steps: Iterable[object]) -> None:
        for _ in steps:
            self.finished_at.append(self.now())

    def _send(self, number: int) -> None:
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="a job file, which gives the model and the batch")
    parser.add_argument("--corpus", default="builtin:python-docs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=30, help="that each runs in a round")
    arguments = parser.parse_args()
    overrides = {"data.train": arguments.corpus, "training.steps": 10**6, "training.log_every_steps": 1}
    spec = load_job(arguments.job, overrides | {"parallelism": None, "resources": {"accelerator": "cpu"}})
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        os.environ.update(MESHWRIGHT_HOME=home, JAX_PLATFORMS="cpu")
        service = stack.enter_context(
            _python("meshwright_service.cli", "serve", "--port=0", "--dashboard-port=0")
        )
        next(line for line in service.stdout if line.startswith("Serving on"))
        job = stack.enter_context(Client()).submit(spec)
        served = _warm(Side(service, (event for event in job.watch() if isinstance(event, Step))))
        loop = stack.enter_context(_python(f"{__package__}.bare", json.dumps(job.spec())))
        bare = _warm(Side(loop, loop.stdout))
        rounds = [_round(served, bare, arguments.seconds) for _ in range(arguments.rounds)]
        if (status := job.status()).attempt != 1:
            sys.exit(f"The job restarted: {status.reason}")
        job.stop(now=True)
        job.wait(60)
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    ratios = [alone / whole for whole, alone in rounds]
    print(f"A step takes {ours:.3f} s through the service, and {plain:.3f} s in the bare loop.")
    print(f"Speed ratio: median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


@contextlib.contextmanager
def _python(module: str, *arguments: str) -> Iterator[psutil.Popen]:
    with psutil.Popen(
        [sys.executable, "-m", module, *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def _warm(side: Side) -> Side:
    while len(side.finished_at) < _WARM_UP_STEPS:
        if side.now() > _LONGEST_START_SECONDS:
            sys.exit("A contestant takes no step.")
        time.sleep(0.1)
    return side


def _round(first: Side, second: Side, seconds: float) -> tuple[float, float]:
    try:
        first.freeze()
        second.freeze()
        began = first.now(), second.now()
        while first.now() - began[0] < seconds:
            for side in (first, second):
                side.thaw()
                time.sleep(_TURN_SECONDS)
                side.freeze()
    finally:
        first.thaw()
        second.thaw()
    return first.step_seconds(began[0]), second.step_seconds(began[1])


if __name__ == "__main__":
    main()
