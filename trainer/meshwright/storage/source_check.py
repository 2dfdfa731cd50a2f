"""A look for a job's data files that takes a moment, in folders of any size."""

import contextlib
import glob
import json
import os
import signal
import subprocess
import sys

from meshwright.spec import InputError, JobSpec
from meshwright.storage.errors import StorageError
from meshwright.storage.sources import find_files, local_sources

_LOOKING_SECONDS = 2.0
_MOST_PLAIN_FILES = 100

_Sources = list[tuple[str, str, str | None]]


def look_briefly(spec: JobSpec) -> None:
    """As `check_sources`, but what cannot be told in time is left to the worker that prepares the job."""
    sources = local_sources(spec)
    if len(sources) <= _MOST_PLAIN_FILES and not any(_needs_a_walk(path) for _, path, _ in sources):
        problem = _problem(sources)
    else:  # Only a process can be ended in the middle of a walk.
        command = [sys.executable, "-P", "-m", __name__]
        output = subprocess.run(command, input=json.dumps(sources).encode(), stdout=subprocess.PIPE).stdout
        problem = json.loads(output or "null")
    if problem:
        raise InputError(problem)


def _needs_a_walk(path: str) -> bool:
    return glob.escape(path) != path or os.path.isdir(path)


def _problem(sources: _Sources) -> str | None:
    with contextlib.suppress(StorageError):  # The worker meets it again, and is retried.
        try:
            for source in sources:
                find_files(*source)
        except InputError as error:
            return str(error)
    return None


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_REAL, _LOOKING_SECONDS)
    found = _problem(json.load(sys.stdin))
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(json.dumps(found))
