"""A process that has imported JAX and the trainer, opens no device, and forks a worker for each who asks.

    standby ─ warden ─ worker

A warden is the worker's parent process. It reports to the agent that asked, and can outlive the standby.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from meshwright.launch.assignment import EVENTS_DESCRIPTOR
from meshwright.launch.child import Pipes, die_with_parent, kill_group, process_state
from meshwright.launch.installation import BrokenInstallation, own_imports
from meshwright.launch.sources import Sources
from meshwright.launch.standby import IDLE_SECONDS, LONGEST_MESSAGE, READY

_MODULES = (
    "meshwright.worker.__main__",
    "meshwright.worker.actions",
    "meshwright.worker.train",
    "jaxlib.mlir.dialects.mhlo",  # JAX imports it when it first lowers a program.
)
_TICK_SECONDS = 0.5


def stand_by(door: socket.socket, lock: int, lifeline: int) -> int:
    """Forks workers until the code that it loaded has changed on disk, or nobody needs it."""
    os.write(lock, str(os.getpid()).encode())
    began = time.time()
    can_fork = _import_all()
    sources = Sources(loading_since=began)
    wardens, needed_at = set[int](), time.monotonic()
    kept_at = os.fstat(lock).st_mtime
    door.settimeout(_TICK_SECONDS)
    while process_state(lifeline) != "Z" and time.monotonic() - needed_at < IDLE_SECONDS:
        with contextlib.suppress(TimeoutError), door.accept()[0] as connection:
            if sources.have_changed():
                break
            if not can_fork:  # The agent then starts a new process, which reports what is broken.
                with contextlib.suppress(ConnectionError):
                    connection.send(READY)
                continue

            def leave_standby(connection: socket.socket = connection) -> int:
                door.close()
                os.close(lock)
                return _ward(connection, lifeline)

            wardens.add(_fork(leave_standby))
        wardens = {pid for pid in wardens if not os.waitpid(pid, os.WNOHANG)[0]}
        if (touched := os.fstat(lock).st_mtime) != kept_at or wardens:
            needed_at, kept_at = time.monotonic(), touched
    return 0


def _import_all() -> bool:
    """Whether the imports work. If not, the standby stays, or its agent would start it again and again."""
    gc.disable()
    try:
        with own_imports():
            for name in _MODULES:
                importlib.import_module(name)
    except BrokenInstallation:
        gc.enable()
        return False
    # Otherwise each worker's collector would walk, and so copy, all that the imports made.
    gc.freeze()
    gc.enable()
    if threading.active_count() > 1 or sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        raise RuntimeError("An import has started a thread or opened a device, so a fork is not safe.")
    return True


def _ward(connection: socket.socket, lifeline: int) -> int:
    connection.send(READY)
    message, descriptors, _, _ = socket.recv_fds(connection, LONGEST_MESSAGE, len(Pipes._fields))
    if not message:
        return 0
    request = json.loads(message)
    if not sys.modules.keys().isdisjoint(request["modules"]):
        return 0  # The job's code has its own version of a module that is loaded here.

    def leave_warden() -> int:
        connection.close()
        return _work(request["variables"], Pipes(*descriptors))

    pid = _fork(leave_warden)
    os.setpgid(pid, pid)
    for descriptor in descriptors:
        os.close(descriptor)
    connection.send(str(pid).encode())
    threading.Thread(target=_end_with_agent, args=[connection, lifeline, pid], daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    kill_group(pid)
    connection.send(str(status).encode())
    return 0


def _end_with_agent(connection: socket.socket, lifeline: int, pid: int) -> None:
    """Kills the worker when the agent ends or hangs up."""
    while process_state(lifeline) != "Z":
        if select.select([connection], [], [], _TICK_SECONDS)[0]:
            break
    kill_group(pid)


def _work(variables: dict[str, str], pipes: Pipes) -> int:
    import numpy as np

    from meshwright.worker.__main__ import main

    die_with_parent()
    os.setpgid(0, 0)
    for source, target in ((pipes.orders, 0), (pipes.output, 1), (pipes.output, 2)):
        os.dup2(source, target)
    os.close(pipes.orders)
    os.close(pipes.output)
    os.environ.update(variables, **{EVENTS_DESCRIPTOR: str(pipes.events)})
    np.random.seed()  # As in a new process. Python's own generator sees to that itself.
    importlib.invalidate_caches()
    return main()


def _fork(run: Callable[[], int]) -> int:
    """Returns the id of a child process that calls `run` and exits with its result."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = run()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _door, _lock, _lifeline = map(int, sys.argv[1:])
    # Ray ends an agent's children with it, so the standby must be nobody's child.
    _fork(lambda: stand_by(socket.socket(fileno=_door), _lock, _lifeline))
