"""Whether the hosts' memory and disks will hold what a job saves, found before its first step."""

import contextlib
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from meshwright.checkpoint.host_agreement import agree
from meshwright.checkpoint.streaming import BUFFER_BYTES
from meshwright.events import FailureCode, Notice, Report
from meshwright.hardware.local import read_system_file
from meshwright.hardware.memory import host_memory
from meshwright.planner.report import size_text
from meshwright.spec import ResolvedJob
from meshwright.storage import CheckpointDirectory, LocalPath, Start, StorageError, reaching
from meshwright.training.program import Program
from meshwright.worker.failures import WorkerFailure

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
"""In GiB. XLA takes pinned memory only as it needs it."""

_XLA_PINNED_LIMIT = 64
# Pinned memory cannot be paged out, so the rest is left to Python, Ray and the system.
_PINNED_SHARE = 0.8
# A tokenizer, the logged steps and Orbax's metadata go to a bucket by way of TMPDIR.
_DRAFT_BYTES = 2**26
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Host(NamedTuple):
    name: str
    needed: int
    """The memory that this process needs. A launcher may have put several on one machine."""
    total: int
    free: int
    pinned: int | None
    boot: str = ""
    """The kernel's id for this boot. Machines that were made from one image may have the same name."""


def allow_pinned_memory() -> None:
    """Raises XLA's limit on pinned memory, unless the user has set it. Call it before opening the GPUs."""
    gibibytes = int(_PINNED_SHARE * host_memory().total) // 2**30
    os.environ.setdefault(PINNED_LIMIT, str(max(gibibytes, _XLA_PINNED_LIMIT)))


def check_room(
    program: Program, directory: CheckpointDirectory, start: Start | None, force: bool, report: Report
) -> None:
    """Every host calls it. What can never fit is refused, and what may not fit gets a notice."""
    spec = program.spec
    resumed = start if start and not start.weights_only else None
    if resumed and resumed.step >= spec.steps:
        return
    sizes = {name: math.prod(x.shape) * x.dtype.itemsize for name, x in program.states.abstract.items()}
    frozen = sum(sizes[name] for name in program.states.frozen)
    with reaching("checkpoint"):
        has_base = resumed and not resumed.is_borrowed and resumed.checkpoint.manifest().base
    state, base = sum(sizes.values()) - frozen, 0 if has_base else frozen
    is_bucket, platform = not isinstance(directory.path, LocalPath), spec.resources.chip.platform
    share = math.ceil((state + base) / jax.process_count())
    needed = share + (min(BUFFER_BYTES, 2 * share) if is_bucket else 0) + _offloaded_bytes(program)

    @reaching("checkpoint.directory")
    def measure() -> Host:
        if is_bucket and not force:
            _check_scratch()
        pinned = os.environ.get(PINNED_LIMIT, "") if platform == "gpu" else ""
        limit = int(pinned) * 2**30 if pinned.isdecimal() else None
        # On CPU the state itself is still to come, and a save holds the old one beside the new.
        own = _state_on_host(program) if platform == "cpu" else 0
        return Host(socket.gethostname(), needed + own, *host_memory(), limit, read_system_file(_BOOT_ID))

    @reaching("checkpoint.directory")
    def decide(found: list[Any]) -> tuple[str | None, list[str]]:
        refusal, notices = judge_memory(spec, [Host(*host) for host in found])
        if refusal and (force or platform == "cpu"):  # A CPU host may swap, or never step after a save.
            notices = [refusal]
            refusal = None
        if not is_bucket:
            size = resumed.checkpoint.manifest().bytes if resumed and not base else state
            # A run that has saved here trains on through a full disk, as it would have with no restart.
            goes_ahead = force or bool(resumed and not resumed.is_borrowed)
            notices += _disk_notices(spec, directory, size, base, resumed.step if resumed else 0, goes_ahead)
        return refusal, notices

    refusal, notices = agree("main", measure, decide)
    if refusal:
        raise WorkerFailure(FailureCode.DOES_NOT_FIT, f"{refusal} --force goes ahead all the same.")
    for notice in notices:
        report(Notice(notice))


def judge_memory(spec: ResolvedJob, hosts: list[Host]) -> tuple[str | None, list[str]]:
    """A refusal, and notices. Low free memory gets only a notice, since a killed worker may yet end."""
    is_offloaded = spec.training.remat == "offload"
    use = "for offloaded activations and its copy" if is_offloaded else "for its copy"
    remedy = "Give the hosts more memory, or use more of them" + (" or remat full." if is_offloaded else ".")
    notices = []
    for host in hosts:
        needed = sum(other.needed for other in hosts if (other.name, other.boot) == (host.name, host.boot))
        problem = f"Host {host.name} needs {size_text(needed)} of memory {use} of the state at a save"
        if needed > host.total:
            return f"{problem}, and has {size_text(host.total)}. {remedy}", []
        if host.pinned is not None and host.needed > host.pinned:
            return f"{problem}, and may pin {size_text(host.pinned)} ({PINNED_LIMIT}). {remedy}", []
        if needed > host.free:
            notices.append(f"{problem}, and only {size_text(host.free)} is free now. {remedy}")
    return None, notices[:1]


def _disk_notices(
    spec: ResolvedJob, directory: CheckpointDirectory, size: int, base: int, step: int, goes_ahead: bool
) -> Iterator[str]:
    """Raises `StorageError` if not even one checkpoint of `size` fits, unless the job `goes_ahead`.

    `base` is the size of the frozen weights, if those are yet to be written.
    """
    path = Path(str(directory.path))  # It does not exist until the first claim.
    disk, options = shutil.disk_usage(next(filter(Path.exists, (path, *path.parents)))), spec.checkpoint
    if not disk.total:  # A file system that is a view of something else may give no figures.
        return
    free = disk.free + _unfinished_bytes(directory)
    problem = f"checkpoint.directory: {directory.path} has {size_text(free)} free"
    frozen = " with the frozen weights" if base else ""
    if free < size + base and not goes_ahead:
        raise StorageError(
            f"{problem}, and a checkpoint{frozen} takes {size_text(size + base)}. Make room, or use a bucket."
        )
    every = options.keep_every_steps
    # An old checkpoint is removed only once a new one is whole.
    kept = options.keep + (options.keep_best or 0)
    count = kept + 1 - min(len(directory.checkpoints()), kept)
    count += spec.steps // every - step // every if every else 0
    if free < (needed := count * size + base):
        yield (
            f"{problem}, and this job may need {size_text(needed)}, for {count} more checkpoints at "
            f"once{frozen}. Make room, or keep fewer (checkpoint.keep, keep_best and keep_every_steps)."
        )


def _unfinished_bytes(directory: CheckpointDirectory) -> int:
    """The size of saves that were cut short. It counts as free, since a save that fails removes them."""
    size = 0
    unfinished = [save for save in directory.every_save() if not save.is_committed()]
    for save in unfinished + directory.unused_bases(attempt for _, attempt in directory.attempts()):
        for name in save.path.files():
            with contextlib.suppress(FileNotFoundError):  # An attempt that was cut off may still be at work.
                size += os.path.getsize(str(save.path / name))
    return size


def _check_scratch() -> None:
    folder = tempfile.gettempdir()
    if (disk := shutil.disk_usage(folder)).total and disk.free < _DRAFT_BYTES:
        raise StorageError(
            f"TMPDIR: {folder} on {socket.gethostname()} has {size_text(disk.free)} free, and a save to a "
            f"bucket needs {size_text(_DRAFT_BYTES)} there. Make room, or set TMPDIR to another folder."
        )


def _state_on_host(program: Program) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize * len(x.sharding.addressable_devices)
        for x in program.states.abstract.values()
    )


def _offloaded_bytes(program: Program) -> int:
    if program.spec.training.remat != "offload":
        return 0
    memory = program.compile_step().memory_analysis()
    return memory.host_temp_size_in_bytes * len(program.mesh.local_devices) if memory else 0
