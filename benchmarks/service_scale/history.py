"""A store with many ended jobs, and one with a long history that is still to finish."""

import contextlib
import dataclasses
import sqlite3
from pathlib import Path

from meshwright.events import Saved, Started, Step
from meshwright.spec import JobPlan, parse_job, resolve, resolve_resources
from meshwright_service.store import Job, Recovery, State, Store, Update

BUSY_JOB = "busy"
QUEUED_JOBS = 10
SPIKE = 12

_REQUEST = {
    "name": "sweep",
    "model": {"family": "llama", "layers": 2, "width": 64, "heads": 2, "mlp_width": 128},
    "data": {"train": "builtin:random"},
    "training": {"steps": 10**8, "batch_size": 16},
    "resources": {"accelerator": "cpu"},
    "checkpoint": {"directory": "/nowhere"},
}
_SETUP = {
    "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
    "remat": "none",
    "microbatch_size": 16,
    "fits": True,
    "peak_bytes": 2**32,
    "step_seconds": 0.5,
    "collective_bytes": 2**20,
}
_PLAN = {
    **_SETUP,
    **dict.fromkeys(("compute_seconds", "waiting_seconds", "total_seconds", "flops"), 1.0),
    "accelerator": "cpu",
    "devices": 1,
    "limit_bytes": 2**33,
    "mfu": 0.4,
    "tokens_per_second": 1e4,
    "memory": dict.fromkeys(("parameters", "optimizer", "gradients", "activations"), 2**30),
    "collectives": [{"kind": "all-gather", "axes": ["fsdp"], "count": 12, "bytes": 2**20, "seconds": 0.1}]
    * 4,
    "alternatives": [{**_SETUP, "why": "25% slower"}] * 4,
}


def step(number: int) -> Step:
    return Step(number, 2 + 8 / number**0.2, 1e-3, 0.5, 1e4, 0.4, step_seconds=0.1, memory_bytes=2**32)


def spike_step(rows: int) -> int:
    return rows * 2 // 3


def fill(path: Path, jobs: int, rows: int) -> None:
    """The busy job is the first in line, and on the first page of jobs."""
    spec, plan = resolve(resolve_resources(parse_job(_REQUEST))).document(), JobPlan.model_validate(_PLAN)
    recovery = Recovery(full_spec=spec, full_plan=plan)
    job = Job("", _REQUEST, spec, "", 1.0, 1.0, State.SUCCEEDED, attempt=1, plan=plan, recovery=recovery)
    with contextlib.closing(Store(path)) as store:
        store._database.execute("PRAGMA synchronous = OFF")  # Only while filling.
        for number in range(jobs - 1 - QUEUED_JOBS):
            update = Update(dataclasses.replace(job, id=f"j{number}", directory=f"/{number}", step=3), 1.0)
            for event in (Started(0), step(1), step(2), step(3), Saved(3, "/checkpoint", 2**30, [3])):
                update.add(event)
            store.create(update)
        store.create(Update(dataclasses.replace(job, id=BUSY_JOB, state=State.QUEUED, step=rows), 1.0))
        for number in range(QUEUED_JOBS):
            store.create(Update(dataclasses.replace(job, id=f"q{number}", state=State.QUEUED), 1.0))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        # The rows that `Store.save` would write for `step`, many times faster.
        database.create_function("loss", 1, lambda n: SPIKE if n == spike_step(rows) else step(n).loss)
        database.execute(
            "WITH RECURSIVE steps(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM steps WHERE n < ?) "
            "INSERT INTO metrics SELECT number, n, 1.0, 1, n, loss(n), 1e-3, 0.5, 1e4, 0.4, NULL, 0, '{}', "
            "0, 0.1, 4294967296 FROM jobs CROSS JOIN steps WHERE id = ?",
            (rows, BUSY_JOB),
        )
        database.execute("UPDATE jobs SET cursor = ? WHERE id = ?", (rows, BUSY_JOB))
    Store(path).close()  # It summarises them.
