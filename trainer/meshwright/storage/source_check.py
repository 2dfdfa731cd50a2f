"""Checks that a job's data files exist, within a time limit, however large their folders are."""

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


def look_briefly(spec: JobSpec) -> None:
    """Like `check_sources`, but what takes too long is left to the worker that prepares the job."""
    sources = local_sources(spec)
    is_plain = (glob.escape(path) == path and not os.path.isdir(path) for _, path, _ in sources)
    if len(sources) <= _MOST_PLAIN_FILES and all(is_plain):
        problem = _problem(sources)
    else:  # Walk in a child process, which a timer can end in the middle of the walk.
        command = [sys.executable, "-P", "-m", __name__]
        output = subprocess.run(command, input=json.dumps(sources).encode(), stdout=subprocess.PIPE).stdout
        problem = json.loads(output or "null")
    if problem:
        raise InputError(problem)


def _problem(sources: list[tuple[str, str, str | None]]) -> str | None:
    with contextlib.suppress(StorageError):  # The worker will hit the same error, and is retried.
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
