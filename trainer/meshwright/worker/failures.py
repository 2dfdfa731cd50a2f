"""Failures that are no bug, and so get one line and no traceback."""

from meshwright.events import FailureCode


class WorkerFailure(Exception):
    def __init__(self, code: FailureCode, message: str) -> None:
        super().__init__(message)
        self.code = code
