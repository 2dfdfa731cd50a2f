"""The error for a user's mistake."""

from collections.abc import Iterable

from meshwright.events.texts import encodable


class InputError(ValueError):
    """Bad input. The message is one line that says what is wrong, where, and what would work."""

    def __init__(self, message: str) -> None:
        # It may quote text that is not UTF-8, which neither gRPC nor the store would take.
        super().__init__(encodable(message))


class RewardError(InputError):
    """A reward function has failed. `details` has the whole sample, and the traceback if there is one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = encodable(details)


def one_of(values: Iterable[object]) -> str:
    """`one_of([1, 2, 4])` is "1, 2 or 4"."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
