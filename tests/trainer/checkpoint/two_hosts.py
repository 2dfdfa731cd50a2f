"""One of two hosts, of which only the second has trouble with the files. It writes down what it saw."""

import json
import resource
import sys
from pathlib import Path

import jax

from meshwright.data import open_splits
from meshwright.events import Finished, Notice, Saved, Started, Step
from meshwright.launch import Assignment, Group
from meshwright.spec import InputError
from meshwright.storage import StorageError
from meshwright.training.run import run_attempt
from meshwright.worker.claiming import agree_on_job, claim_directory
from meshwright.worker.group import join
from meshwright.worker.prepare import checkpoint_directory, newest_start
from tests.trainer.jobs import program_for, tiny_job

rank, coordinator, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 1)
join(Group(rank, 2, coordinator), "cpu", 1)
UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


def attempt(directory, steps, full=range(0), retry_seconds=0.001):
    """The second host's disk takes no large file from the first step in `full` until the last."""
    settings = {
        "checkpoint": {"directory": str(directory), "every_steps": 10, "retry_seconds": retry_seconds}
    }
    spec, seen = tiny_job({"training.steps": steps, **settings}, fsdp=2), []

    def report(event):
        if isinstance(event, Step) and rank:
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (4096, UNLIMITED[1]) if event.step in full else UNLIMITED
            )
        if isinstance(event, Started | Saved | Finished | Notice):
            seen.append([type(event).__name__, event.text if isinstance(event, Notice) else event.step])

    try:
        splits, last = open_splits(spec), checkpoint_directory(spec).highest()
        spec, start = agree_on_job(spec, splits, newest_start(spec, None))
        spec = spec.replace("checkpoint", directory=str(directory))  # As if one path led to two disks.
        claim, start = claim_directory(spec, splits, start, Assignment("train", {}), last, tuple, report)
        report(run_attempt(program_for(spec), splits, claim, start, report, lambda: False))
    except (InputError, StorageError) as error:
        seen.append([type(error).__name__, str(error)])
    resource.setrlimit(resource.RLIMIT_FSIZE, UNLIMITED)
    return seen


results = {
    "apart": attempt(folder / f"own-{rank}", 20),
    "passing": attempt(folder / "run", 30, range(10, 20)),
}
if rank:  # A file that only this host reads.
    (folder / "run/attempt-000001/step-000000030/arrays/parameters.embedding/0.1").write_bytes(b"x")
results["lasting"] = attempt(folder / "run", 30, range(30, 31), retry_seconds=2)
(folder / f"{rank}.json").write_text(json.dumps(results))
