"""The embedded Ray's parent process. It prints Ray's address, and ends all of Ray when its input closes.

The kernel closes that pipe however the service ends, `kill -9` included.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import sys
import time

import psutil
import ray

_SMALLEST_OBJECT_STORE_BYTES = 80 * 2**20
_VITAL = {"raylet", "gcs_server"}
_DEATH_SECONDS = 30
_PR_SET_CHILD_SUBREAPER = 36


def main(folder: str, cpu_hosts: int, accelerators: bool) -> None:
    # Ray's processes must not inherit the pipe, or the service would not see it close.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _adopt_orphans()
    try:
        ray.init(
            address="local",
            num_cpus=cpu_hosts,
            num_gpus=None if accelerators else 0,
            resources=None if accelerators else {"TPU": 0},
            object_store_memory=_SMALLEST_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            # Ray opens its folder to every user, and keeps pip's URLs in it. Its parent stays closed.
            _temp_dir=os.path.join(folder, "ray"),
        )
        with answer:
            print(ray.get_runtime_context().gcs_address, file=answer)
        _end_log_monitor()
        vital = [child for child in psutil.Process().children() if child.name() in _VITAL]
        while all(map(_is_alive, vital)) and not select.select([sys.stdin], [], [], 1)[0]:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's exit handlers would wait for the processes that are gone.


def _adopt_orphans() -> None:
    """Becomes a subreaper, so that standbys stay descendants of this process after their agents end."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _end_log_monitor() -> None:
    """Kills Ray's log monitor. It uses a twentieth of a core to forward logs that our driver never prints."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(part.endswith("log_monitor.py") for part in child.cmdline()):
                child.kill()


def _end_descendants() -> None:
    """Kills all descendants. It suspends them first, so that none forks or leaves an orphan meanwhile."""
    frozen: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - frozen:
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= found
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _DEATH_SECONDS
    while any(map(_is_alive, frozen)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
