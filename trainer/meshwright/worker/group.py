"""Joining the `jax.distributed` group."""

import ipaddress
import socket
import time

import jax

from meshwright.compile_cache.by_hlo import cache_on_every_rank
from meshwright.hardware import Platform
from meshwright.hardware.local import visible_gpus
from meshwright.launch import Group
from meshwright.launch.slurm_and_mpi import ambient_group
from meshwright.worker.gloo import keep_cpu_collectives_on

_EAGER_SECONDS = 3.0
_POLL_SECONDS = 0.01


def join(group: Group | None, platform: Platform, devices_per_host: int | None) -> None:
    """Joins `group`, or else the one that Slurm, MPI or a TPU VM provides, or else stays alone."""
    # JAX's own preemption service would take SIGTERM from us.
    jax.config.update("jax_enable_preemption_service", False)
    if group is not None:
        _join_assigned(group)
    elif (ambient := ambient_group()) is not None:
        gpus = ambient.own_gpus(visible_gpus(), devices_per_host) if platform == "gpu" else None
        jax.distributed.initialize(cluster_detection_method=ambient.launcher, local_device_ids=gpus)
    elif platform == "tpu":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            if "coordinator_address" not in str(error):  # JAX found no pod, so this TPU is alone.
                raise
    cache_on_every_rank(platform)


def _join_assigned(group: Group) -> None:
    if group.size == 1:
        return
    host, _, port = group.coordinator.rpartition(":")
    host = host.strip("[]")
    is_local = _is_loopback(host)
    if group.rank:
        _wait_for_listener(host, int(port))
    jax.distributed.initialize(
        group.coordinator,
        group.size,
        group.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=group.coordinator if is_local else None,
    )
    keep_cpu_collectives_on(host if is_local else _address_toward(host, int(port)))


def _wait_for_listener(host: str, port: int) -> None:
    """A rank that calls just before rank 0 listens would lose a second to gRPC's back-off.

    If rank 0 is later than this, JAX goes on waiting for it.
    """
    deadline = time.monotonic() + _EAGER_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _EAGER_SECONDS).close()
        except OSError:
            time.sleep(_POLL_SECONDS)
        else:
            return


def _address_toward(host: str, port: int) -> str:
    """This machine's address on the way to `host`. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return probe.getsockname()[0]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
