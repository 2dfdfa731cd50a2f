"""The last logged steps, which travel with each checkpoint.

A checkpoint can be saved before the service has received the steps that led to it, as when the lead's node
dies while the service is down. The next attempt then reports those steps again.
"""

import collections

from meshwright.events import Step, decode, encode
from meshwright.storage import Checkpoint, reaching
from meshwright.storage.checkpoint import STEPS

MOST_ROWS = 10_000


class History:
    def __init__(self, checkpoint: Checkpoint | None) -> None:
        with reaching("checkpoint.directory"):
            earlier = checkpoint.attachment(STEPS) if checkpoint else None
        self._lines = collections.deque((earlier or b"").splitlines(keepends=True), MOST_ROWS)

    def add(self, row: Step) -> None:
        self._lines.append(f"{encode(row)}\n".encode())

    def after(self, step: int) -> list[Step]:
        rows: list[Step] = []
        for line in reversed(self._lines):
            if not isinstance(row := decode(line.decode()), Step) or row.step <= step:
                break
            rows.append(row)
        return rows[::-1]

    def attachments(self) -> dict[str, bytes]:
        return {STEPS: b"".join(self._lines)}
