"""The evaluation before training and the last logged steps, which travel with each checkpoint.

A checkpoint can be saved before the service has received the steps that led to it, as when the lead's node
dies while the service is down. The next attempt then reports those steps again.
"""

import collections

from meshwright.events import Evaluated, Step, decode, encode
from meshwright.storage import Start, reaching
from meshwright.storage.checkpoint import STEPS

MOST_ROWS = 10_000


class History:
    def __init__(self, start: Start | None) -> None:
        self._fork_step = start.fork_step if start else None
        with reaching("checkpoint.directory"):
            earlier = start.checkpoint.attachment(STEPS) if start and not start.is_borrowed else None
        lines = (earlier or b"").splitlines(keepends=True)
        first = decode(lines[0].decode()) if lines else None
        self._initial = first if isinstance(first, Evaluated) else None
        self._lines = collections.deque(lines[1:] if self._initial else lines, MOST_ROWS)

    def add(self, row: Step | Evaluated) -> None:
        if isinstance(row, Evaluated):
            self._initial = row
        else:
            self._lines.append(_line(row))

    def unheard(self, logged_step: int | None) -> list[Step | Evaluated]:
        """What came after the service's last step. With no step, it may lack the first evaluation too."""
        if logged_step is None:
            return []
        # A checkpoint that was set aside brings its own steps back, in place of those of the other branch.
        step = logged_step if self._fork_step is None else min(logged_step, self._fork_step)
        rows: list[Step | Evaluated] = []
        for line in reversed(self._lines):
            if not isinstance(row := decode(line.decode()), Step) or row.step <= step:
                break
            rows.append(row)
        if self._initial and not step:
            rows.append(self._initial)
        return rows[::-1]

    def attachments(self) -> dict[str, bytes]:
        return {STEPS: (_line(self._initial) if self._initial else b"") + b"".join(self._lines)}


def _line(row: Step | Evaluated) -> bytes:
    return f"{encode(row)}\n".encode()
