"""Ctrl-C and SIGTERM, for the commands that hold a service."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_interrupt(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the count of signals so far. It runs in a thread, as any lock may be held."""
    count = 0

    def receive(number: int, frame: object) -> None:
        nonlocal count
        # Closing a terminal can send SIGHUP twice, and does not mean that the user is in a hurry.
        if number != signal.SIGHUP or count == 0:
            count += 1
            threading.Thread(target=handler, args=[count], daemon=True).start()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
