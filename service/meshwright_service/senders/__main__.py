"""Takes calls as lines of JSON on its input, and answers each on its output. It ends when its input does."""

import importlib
import json
import os
import shutil
import sys
import threading
from types import ModuleType
from typing import Any, TextIO

_LONGEST_ERROR = 10_000


def main(kind: str, scratch: str) -> None:
    answers, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # The libraries print.
    os.nice(5)
    newest: dict[str, threading.Thread] = {}
    try:
        sender = importlib.import_module(f"{__package__}.{kind}")
        for line in sys.stdin:
            call = json.loads(line)
            # The calls of one run follow each other, and those of different runs go on side by side.
            newest = {run: thread for run, thread in newest.items() if thread.is_alive()}
            arguments = (sender, call, newest.get(call["run"]), answers, lock)
            newest[call["run"]] = thread = threading.Thread(target=_answer, args=arguments, daemon=True)
            thread.start()
    except ImportError as error:
        print(json.dumps({"number": None, "error": _said(error)}), file=answers, flush=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # At a normal exit W&B would wait for its server, and mark live jobs' runs as finished.


def _answer(
    sender: ModuleType,
    call: dict[str, Any],
    earlier: threading.Thread | None,
    answers: TextIO,
    lock: threading.Lock,
) -> None:
    if earlier:
        earlier.join()
    try:
        answer = {"value": getattr(sender, call["verb"])(call["run"], **call["arguments"])}
    except Exception as error:
        answer = {"error": _said(error)}
    with lock:
        print(json.dumps({"number": call["number"], **answer}), file=answers, flush=True)


def _said(error: BaseException) -> str:
    """The system's own words if the network is the cause, since libraries bury those in long messages."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, TimeoutError):
            return "The server did not answer in time"
        if isinstance(cause, OSError) and isinstance(cause.strerror, str):
            return cause.strerror
        if isinstance(cause, ConnectionError):
            return "The server has closed the connection"
        # urllib3 keeps some causes only among its errors' arguments.
        inner = (each for each in cause.args if isinstance(each, BaseException))
        cause = cause.__cause__ or cause.__context__ or next(inner, None)
    return (str(error) or type(error).__name__)[:_LONGEST_ERROR]


if __name__ == "__main__":
    main(*sys.argv[1:])
