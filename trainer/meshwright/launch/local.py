"""Runs a job's workers on this machine, with no service and no Ray."""

import functools
import os
import queue
from collections.abc import Generator, Iterator

from meshwright.events import Event, Exited, Failed, FailureCode, Finished, Notice, Progress, Started
from meshwright.launch.assignment import Assignment, Group
from meshwright.launch.process import WorkerProcess, describe_exit, free_port
from meshwright.launch.slurm_and_mpi import ambient_group
from meshwright.spec import InputError, JobSpec, resolve_resources
from meshwright.spec.accelerators import platform_here

_LOOPBACK = "127.0.0.1"


class LocalRun:
    """One worker for each CPU host. On accelerators, or under Slurm or MPI, one for this process."""

    def __init__(self, spec: JobSpec, compile_cache: str, force: bool = False) -> None:
        for name in spec.environment.secrets:
            if name not in os.environ:
                raise InputError(
                    f"environment.secrets: {name} is not set. Export it before you start the job."
                )
        self._environment = {**os.environ, **spec.environment.variables}
        self._secrets, self._can_save = spec.environment.secrets, not spec.script
        platform = platform_here(spec.resources)
        groups: list[Group | None] = [None]
        if platform == "cpu" and not ambient_group():
            spec = resolve_resources(spec)
            size, coordinator = spec.resources.hosts or 1, f"{_LOOPBACK}:{free_port(_LOOPBACK)}"
            groups = [Group(rank, size, coordinator) for rank in range(size)]
        self._assignments = [
            Assignment(
                "train",
                spec.document(),
                group,
                compile_cache=compile_cache,
                code=spec.code,
                is_prepared=False,
                force=force,
            )
            for group in groups
        ]
        # A signal handler may put into a SimpleQueue, whose `get` is safe with no time-out. None is a stop.
        self._inbox = queue.SimpleQueue[tuple[int, Event] | None]()  # noqa: TID251

    def interrupt(self) -> None:
        """The first call saves and stops. A second, or one before there is anything to save, kills."""
        self._inbox.put(None)

    def events(self) -> Generator[Event, None, None]:
        """Starts the workers, and yields their events. The last is one `Finished` or the first `Failed`."""
        workers: list[WorkerProcess] = []
        try:
            for rank, assignment in enumerate(self._assignments):
                report = functools.partial(self._receive, rank)
                workers.append(WorkerProcess(assignment, report, self._environment, self._secrets))
            yield from self._follow(workers)
        finally:
            for worker in workers:
                worker.kill()

    def _receive(self, rank: int, event: Event) -> None:
        self._inbox.put((rank, event))

    def _follow(self, workers: list[WorkerProcess]) -> Iterator[Event]:
        # In another launcher's group the lead is elsewhere, so `Started` may never come here.
        has_started, is_stopping = self._assignments[0].group is None, False
        finished: dict[int, Finished] = {}
        failed: dict[int, Failed] = {}
        running = len(workers)
        while running:
            if (item := self._inbox.get()) is None:
                if is_stopping or not (has_started and self._can_save):
                    yield Failed(FailureCode.INTERRUPTED, "Interrupted without a new checkpoint.")
                    return
                is_stopping = True
                workers[0].request_stop()
                yield Notice("Saving a checkpoint. Interrupt again to leave without one.")
                continue
            match item:
                case rank, Finished() as event:
                    finished[rank] = event
                case rank, Exited() if rank in failed:  # By now, all of its output has arrived.
                    yield next(iter(failed.values()))
                    return
                case rank, Exited() if rank in finished or failed:
                    running -= 1
                case rank, Exited(status):
                    yield Failed(FailureCode.WORKER_ERROR, f"Worker {rank} {describe_exit(status)}.")
                    return
                case rank, Failed() as event:
                    failed[rank] = event
                case _, Progress():
                    pass
                case _, event:
                    has_started = has_started or isinstance(event, Started)
                    yield event
        yield finished[0]
