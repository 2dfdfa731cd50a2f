"""The end of `meshwright run` for a job with trackers or a webhook."""

import contextlib
import itertools
import threading
import time

from meshwright_client import Job, Notice, StateChange
from meshwright_service.cli.signals import on_interrupt
from meshwright_service.cli.terminal import tell
from meshwright_service.store import State
from meshwright_service.tracking import Dispatcher

_CHECK_SECONDS = 0.05
_QUIET_SECONDS = 10
_MOST_MINUTES = 10


def wait_until_delivered(dispatcher: Dispatcher) -> None:
    """The store ends with the command, so what is not sent now never will be."""
    interrupted, began, has_told = threading.Event(), time.monotonic(), False
    with on_interrupt(lambda count: interrupted.set()):
        while (owed := dispatcher.owed) and not interrupted.wait(_CHECK_SECONDS):
            if (waited := time.monotonic() - began) > _MOST_MINUTES * 60:
                break
            if waited > _QUIET_SECONDS and not has_told:
                has_told = True
                for key, trouble in owed:
                    _tell(trouble or f"{key}: still sending.")
                _tell(f"Waiting up to {_MOST_MINUTES} minutes for that. Interrupt to leave the rest unsent.")
    for key, _ in dispatcher.owed:
        _tell(f"warning: {key}: not all was delivered, and the rest is lost.")


def notices_after_the_end(job: Job) -> list[str]:
    """Those that came too late for whoever watched the job."""

    def is_live(event: object) -> bool:
        return not (isinstance(event, StateChange) and State(event.state).ended)

    return [event.text for event in itertools.dropwhile(is_live, job.watch()) if isinstance(event, Notice)]


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone.
        tell(text)
