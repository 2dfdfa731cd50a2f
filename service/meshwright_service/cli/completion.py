"""What the shell offers for a job's id."""

import contextlib
import itertools
import os
import threading

_SECONDS = 2
_NEWEST = 100


def job_ids(incomplete: str) -> list[tuple[str, str]]:
    """The matching ids, each with its job's state. Empty, with no error, if the service is away or slow."""
    from meshwright_client import Client

    found: list[tuple[str, str]] = []

    def ask() -> None:
        with contextlib.suppress(Exception), Client() as client:
            # The job's name is left out, because it is a user's text and would pass through the shell.
            found.extend((job.id, job.state) for job in itertools.islice(client.jobs(), _NEWEST))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    if thread.is_alive():
        os._exit(0)
    return [each for each in found if each[0].startswith(incomplete)]
