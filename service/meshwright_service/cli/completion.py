"""What the shell offers for a job's id."""

import contextlib
import itertools
import os
import threading

_SECONDS = 2
_NEWEST = 100


def job_ids(incomplete: str) -> list[tuple[str, str]]:
    """Each with its state. A service that is away or slow gives none, and leaves the prompt as it was."""
    from meshwright_client import Client

    found: list[tuple[str, str]] = []

    def ask() -> None:
        with contextlib.suppress(Exception), Client() as client:
            # Not the name, which is a user's text and would pass through the shell.
            found.extend((job.id, job.state) for job in itertools.islice(client.jobs(), _NEWEST))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    if thread.is_alive():
        os._exit(0)
    return [each for each in found if each[0].startswith(incomplete)]
