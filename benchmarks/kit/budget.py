"""Runs stages in turn within one budget of time. One that fails or hangs stops no other."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from benchmarks.kit.stages import ROOT, Stage


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"
    UNFINISHED = "did not finish"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    seconds: float
    output: str


def run_stages(stages: list[Stage], seconds: float) -> Iterator[tuple[Stage, Outcome]]:
    """A stage may use its own share of the time, and all that the stages before it left."""
    deadline, shares = time.monotonic(), sum(stage.share for stage in stages)
    for stage in stages:
        deadline += seconds * stage.share / shares
        outcome = _run(stage, deadline)
        yield stage, outcome
        if outcome.verdict == Verdict.INTERRUPTED:
            return


def _run(stage: Stage, deadline: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            stage.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=os.environ | stage.variables,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - start)
            verdict = Verdict.FAILED if status else Verdict.PASSED
            if status:
                print(f"It ended with status {status}.", file=log)
        except subprocess.TimeoutExpired:
            verdict = Verdict.TIMED_OUT
        except KeyboardInterrupt:
            verdict = Verdict.INTERRUPTED
        # Its children too, which would hold the GPU that the next stage needs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.seek(0)
        return Outcome(verdict, time.monotonic() - start, log.read())
