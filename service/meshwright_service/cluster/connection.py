"""Joining a Ray cluster, or starting one."""

import atexit
import contextlib
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator

from meshwright.spec import InputError
from meshwright_service.cluster.embedded import EmbeddedRay
from meshwright_service.cluster.interface import Cluster, ClusterError

MOST_CPU_HOSTS = 64
"""The most CPU hosts of an embedded Ray. Each is two processes on this machine, one of them with JAX."""

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def connect(store_id: str, address: str | None, cpu_hosts: int, accelerators: bool) -> Iterator[Cluster]:
    """The Ray at `address`, or else an embedded one with `cpu_hosts` and, if asked, this machine's chips.

    A process can do this once, from its main thread.
    """
    os.environ.update(
        # Ray would answer SIGTERM with a stack dump.
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",
        # A call that came after Ray's shutdown would start a new cluster, with none of our settings.
        RAY_ENABLE_AUTO_CONNECT="0",
        RAY_USAGE_STATS_ENABLED="0",
    )
    with contextlib.ExitStack() as stack:
        head = None
        if address is None:
            head = stack.enter_context(contextlib.closing(EmbeddedRay(cpu_hosts, accelerators)))
        elif address != "auto":
            # Ray itself would retry an unreachable head for minutes.
            remedy = "Start Ray's head there, or correct the address."
            reach("--ray-address", address, "auto, or the head's HOST:PORT", remedy).close()
        import ray

        from meshwright_service.cluster.ray_cluster import RayCluster

        namespace = f"meshwright-{store_id}"
        _join(head.address() if head else address, namespace)
        # Ray's shutdown waits for its head, so whether to call it is decided here.
        atexit.unregister(ray.shutdown)
        cluster = RayCluster(namespace, head)
        try:
            yield cluster
        finally:
            if cluster.close():
                ray.shutdown()
            else:
                atexit.register(_leave_at_once)


def _leave_at_once() -> None:
    """Exits without Python's teardown, which crashes on a Ray that was not shut down."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


def _join(address: str | None, namespace: str) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the driver's working directory on every agent's import path.
        with contextlib.chdir("/"):
            ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(f"Cannot join Ray at {address}: {' '.join(str(error).split())}") from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def reach(flag: str, address: str, expected: str, remedy: str) -> socket.socket:
    """Connects to the HOST:PORT that `flag` gave."""
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)
    if match is None or int(match[2]) > 65535:
        raise InputError(f"{flag}: expected {expected}, got {address!r}.")
    try:
        return socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS)
    except OSError as error:
        raise ClusterError(
            f"{flag}: nothing answers at {address} ({error.strerror or error}). {remedy}"
        ) from None
