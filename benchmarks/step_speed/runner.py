"""A contestant's processes, from the outside."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from benchmarks.step_speed.contestants.protocol import Entry
from benchmarks.step_speed.work import Work
from meshwright.launch.child import with_huge_pages

_ROOT = Path(__file__).parents[2]
KEEPS_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""With these, glibc keeps all freed memory. A peer's steps are then quicker, and it takes more memory."""

_SETTINGS = {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9",
    # These keep libtpu and MaxText from asking anything of a cloud or of the Hub.
    "TPU_SKIP_MDS_QUERY": "1",
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
}
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


class Contestant(NamedTuple):
    python: str
    module: str
    setting: str = ""
    checkout: Path = _ROOT


class ContestantFailed(Exception):
    pass


class Runner(contextlib.ExitStack):
    """They compile once and then wait. Several share out the GPUs, and PyTorch's the threads."""

    def __init__(self, contestant: Contestant, work: Work) -> None:
        super().__init__()
        if not shutil.which(contestant.python):
            raise ContestantFailed(f"{contestant.python} is not a program.")
        self._log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._ranks = [self._start(contestant, work, rank, port) for rank in range(work.spec.mesh.fsdp)]

    def introduction(self, work: Work) -> dict[str, Any]:
        about, model = self._answers()[0], work.spec.known_model
        if model and about["parameters"] not in (None, model.parameter_count):
            raise ContestantFailed(
                f"It has {about['parameters']:,} parameters, and not {model.parameter_count:,}."
            )
        return about

    def seconds_a_step(self, steps: int) -> float:
        for process, _ in self._ranks:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # Reading its answer says how it ended.
                os.write(process.stdin.fileno(), b"%d\n" % steps)
        return max(answer["seconds"] for answer in self._answers()) / steps

    def _start(
        self, contestant: Contestant, work: Work, rank: int, port: int
    ) -> tuple[subprocess.Popen[str], IO[str]]:
        ranks, platform = work.spec.mesh.fsdp, work.spec.resources.chip.platform
        reading, writing = os.pipe()
        job, rows = work.spec.document(), str(work.rows)
        flops = work.tokens * work.flops_per_token
        entry = Entry(
            job, contestant.setting, platform, rows, work.is_packed, flops, rank, ranks, port, writing
        )
        variables = os.environ | _SETTINGS | {"JAX_PLATFORMS": _JAX_PLATFORMS[platform]}
        is_ours = (contestant.module, contestant.checkout) == ("ours", _ROOT)
        variables = with_huge_pages(variables if is_ours else variables | KEEPS_MEMORY)
        if contestant.checkout != _ROOT:
            variables["PYTHONPATH"] = str(contestant.checkout / "trainer")
        if ranks > 1:
            variables["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // ranks, 1))
        if platform == "gpu":
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[rank] if gpus else str(rank)
        module = f"{__package__}.contestants.{contestant.module}"
        command = [contestant.python, "-m", module, json.dumps(dataclasses.asdict(entry))]
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            text=True,
            cwd=contestant.checkout,
            env=variables,
        )
        os.close(writing)
        self.enter_context(process)
        self.callback(process.kill)
        return process, self.enter_context(os.fdopen(reading))

    def _answers(self) -> list[dict[str, Any]]:
        answers = []
        for process, stream in self._ranks:
            if not (line := stream.readline()):
                self._log.seek(0)
                raise ContestantFailed(f"It ended with status {process.wait()}:\n{self._log.read()[-2000:]}")
            answers.append(json.loads(line))
        return answers
