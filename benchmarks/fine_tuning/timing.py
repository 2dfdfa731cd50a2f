"""A training command, measured from the outside."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

_SAMPLE_SECONDS = 0.2
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@dataclass
class Timing:
    seconds: float = 0.0
    steps: list[float] = field(default_factory=list)
    """When each step was reported, in seconds from the start."""
    reports: list[dict[str, Any]] = field(default_factory=list)
    """What was printed for each step."""
    peak_bytes: int = 0
    """The resident memory of all the command's processes together."""
    largest_process_bytes: int = 0

    def seconds_a_pass(self) -> float:
        """From the later half of a run of two epochs."""
        half = len(self.steps) // 2
        return (self.steps[-1] - self.steps[-1 - half]) * len(self.steps) / 2 / half


def measure(command: Sequence[str], variables: Mapping[str, str]) -> Timing:
    """The command prints a JSON object with `step` and `loss` after each step."""
    timing, start = Timing(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env={**os.environ, **_QUIET, **variables}
        )
        threading.Thread(target=_watch_memory, args=(process, timing), daemon=True).start()
        for line in process.stdout:
            if line.startswith('{"') and {"step", "loss"} <= (row := json.loads(line)).keys():
                timing.steps.append(time.perf_counter() - start)
                timing.reports.append(row)
        if process.wait():
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    timing.seconds = time.perf_counter() - start
    return timing


def measure_job(command: str, job: Mapping[str, Any]) -> Timing:
    """`meshwright train` or `meshwright run`, with empty caches."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "job.json").write_text(json.dumps(job))
        program = str(Path(sys.executable).with_name("meshwright"))
        return measure([program, command, f"{home}/job.json", "--json"], {"MESHWRIGHT_HOME": home})


def _watch_memory(process: psutil.Process, timing: Timing) -> None:
    while not timing.seconds:
        with contextlib.suppress(psutil.Error):
            sizes = [each.memory_info().rss for each in (process, *process.children(recursive=True))]
            timing.peak_bytes = max(timing.peak_bytes, sum(sizes))
            timing.largest_process_bytes = max(timing.largest_process_bytes, *sizes)
        time.sleep(_SAMPLE_SECONDS)
