"""`meshwright serve`."""

import logging
import os
import threading
from pathlib import Path

from meshwright.hardware import local_platform
from meshwright.spec import InputError
from meshwright.storage import StorageRoot, home
from meshwright_client.discovery import TOKEN_FILE
from meshwright_service.cli.signals import on_interrupt
from meshwright_service.cli.terminal import say, tell
from meshwright_service.cluster import MOST_CPU_HOSTS, connect
from meshwright_service.server import Home, Ports, Service

_CHECK_SECONDS = 0.2


def serve(
    host: str,
    port: int,
    dashboard_port: int,
    ray_address: str | None,
    cpu_hosts: int | None,
    storage: str | None,
) -> None:
    cpu_hosts, root = _cpu_hosts(cpu_hosts, ray_address), _storage_root(storage)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    asked_once, asked_twice = threading.Event(), threading.Event()
    with Home(home()) as folder, Ports(host, port, dashboard_port) as ports:
        token = folder.token()
        with (
            connect(folder.store.id, ray_address, cpu_hosts, local_platform() != "cpu") as cluster,
            on_interrupt(lambda count: (asked_once if count == 1 else asked_twice).set()),
            Service(folder.store, cluster, root, ports, token) as service,
        ):
            folder.publish(ports.api_address)
            if not ports.is_loopback:
                tell("warning: traffic is not encrypted, token included. Listen only on a network you trust.")
            given = os.environ.get("MESHWRIGHT_TOKEN", "").strip()
            say(f"Token:     in {'MESHWRIGHT_TOKEN' if given else folder.path / TOKEN_FILE}")
            say(f"Storage:   {root.path}")
            say(f"Dashboard: {ports.dashboard_url}")
            say(f"Serving on {ports.api_address}")
            while not asked_once.wait(_CHECK_SECONDS):
                cluster.check()
                service.check()
            if cluster.embedded:
                service.drain()
                tell("Running jobs save, and go on at the next start. Interrupt again to leave at once.")
                while not (service.drained.wait(_CHECK_SECONDS) or asked_twice.is_set()):
                    cluster.check()
                    service.check()
            else:
                tell("Running jobs go on. The next service on this home takes them over.")


def _cpu_hosts(asked: int | None, ray_address: str | None) -> int:
    if asked is None:
        return min(max(os.cpu_count() or 2, 2), MOST_CPU_HOSTS)
    if ray_address is not None:
        raise InputError(
            "--cpu-hosts: this is for the embedded Ray. Leave it out, or leave out --ray-address."
        )
    if not 0 <= asked <= MOST_CPU_HOSTS:
        raise InputError(f"--cpu-hosts: expected 0 to {MOST_CPU_HOSTS}, got {asked}.")
    return asked


def _storage_root(given: str | None) -> StorageRoot:
    if given is None:
        return StorageRoot(home())
    if "://" in given:
        raise InputError(f"--storage: {given.partition('://')[0]}:// is not supported. Use a shared folder.")
    path = Path(given).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise InputError(f"--storage: {path} is a file. Use a folder that every host can see.")
    return StorageRoot(path)
