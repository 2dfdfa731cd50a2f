"""The checkpoints that live jobs start from, which the retention of their own job must spare."""

from collections.abc import Iterable

from meshwright.storage.directory import EVERY_CHECKPOINT
from meshwright_service.store import Job


def lies_in(path: str, directory: str) -> bool:
    return bool(directory) and f"{path}/".startswith(f"{directory.rstrip('/')}/")


def held_in(job: Job, readers: Iterable[Job]) -> tuple[str, ...]:
    """A reader that takes whichever is newest or best at its start holds all, but only while it reads."""
    held = set()
    for reader in readers:
        if reader.id != job.id and lies_in(reader.source, job.directory):
            if name := reader.source.removeprefix(job.directory).strip("/"):
                held.add(name)
            elif isinstance(step := reader.spec["checkpoint"]["start_from"].get("step"), int):
                held.add(f"step-{step:09d}")
            elif reader.gang and not reader.gang.started:
                held.add(EVERY_CHECKPOINT)
    return tuple(sorted(held))
