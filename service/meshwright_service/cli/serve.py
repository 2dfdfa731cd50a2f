"""`meshwright serve`."""

import contextlib
import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from meshwright.hardware import local_platform, unknown_accelerator
from meshwright.spec import InputError
from meshwright.storage import StorageRoot, home
from meshwright_client.discovery import TOKEN_FILE
from meshwright_service.cli.signals import on_interrupt
from meshwright_service.cli.terminal import say, tell
from meshwright_service.cluster import MOST_CPU_HOSTS, Cluster, ClusterError, connect
from meshwright_service.jobs import allowed_hosts
from meshwright_service.relay import connect_to_relay
from meshwright_service.server import Home, Ports, Restart, Service, Tls

_CHECK_SECONDS = 0.2
_STEADY_SECONDS = 60
"""A service that has run this long starts again with no pause."""
_JOINING_SECONDS = 120
_LEAVING_SECONDS = 45
_SWITCH_SECONDS = 0.0002


def serve(
    host: str,
    port: int,
    dashboard_port: int,
    ray_address: str | None,
    relay: str | None,
    cpu_hosts: int | None,
    storage: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    allow_unencrypted: bool,
    allow_host: list[str] | None,
) -> None:
    hosts = allowed_hosts(allow_host or [os.environ.get("MESHWRIGHT_ALLOW_HOSTS", "")])
    cpu_hosts, root = _cpu_hosts(cpu_hosts, ray_address, relay), _storage_root(storage)
    if relay is not None:
        _check_relay(ray_address, root)
    tls = _tls(tls_cert, tls_key, allow_unencrypted)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    restart = Restart.inherited()
    environment = dict(os.environ)  # Joining Ray changes it.
    asked_once, asked_twice = threading.Event(), threading.Event()

    def interrupted(count: int) -> None:
        (asked_once if count == 1 else asked_twice).set()

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(Home(home(), restart.lock if restart else None))
        if restart:
            with on_interrupt(interrupted):
                restart.wait(relay or ray_address, asked_once)
            if asked_once.is_set():
                return
            port, dashboard_port = restart.port, restart.dashboard_port
        ports = stack.enter_context(Ports(host, port, dashboard_port, tls, allow_unencrypted))
        token = folder.token()
        view_token = folder.view_token(token)

        def start_again(error: Exception, was_steady: bool) -> NoReturn:
            with contextlib.suppress(OSError):
                tell(f"warning: {error}")
                awaited = "the relay" if relay else "Ray's head" if ray_address else None
                tell("The service starts again" + (f", once {awaited} answers." if awaited else "."))
            failures = restart.failures + 1 if restart and not was_steady else 0
            Restart(*ports.numbers, folder.lock, failures).execute(environment)

        # Ray sets no deadline on joining, and no one watches a service that has started again by itself.
        late = ClusterError(f"Joining Ray has taken over {_JOINING_SECONDS} s.")
        deadline = threading.Timer(_JOINING_SECONDS, start_again, [late, False])
        if restart:
            deadline.start()
        try:
            cluster = stack.enter_context(_connect(folder.store.id, ray_address, relay, cpu_hosts))
        except Exception as error:  # A head that is half up makes Ray raise errors of many kinds.
            if restart:
                start_again(error, was_steady=False)
            raise
        finally:
            deadline.cancel()
        stack.enter_context(on_interrupt(interrupted))
        service = stack.enter_context(Service(folder.store, cluster, root, ports, token, view_token, hosts))
        # The objects loaded so far live for ever. Scanning them in each full collection would delay calls.
        gc.freeze()
        # The event loop releases the GIL at each query, and waits this long for a busy thread.
        sys.setswitchinterval(_SWITCH_SECONDS)
        root.remember()
        folder.publish(ports.api_url, tls)
        with contextlib.suppress(OSError):  # Whoever read the first start's output may have gone.
            _announce(folder, ports, root)
        began = time.monotonic()
        try:
            while not asked_once.wait(_CHECK_SECONDS):
                cluster.check()
                service.check()
        except ClusterError as error:
            start_again(error, was_steady=time.monotonic() - began > _STEADY_SECONDS)
        _leave(service, cluster, asked_twice)


def _connect(
    store_id: str, ray_address: str | None, relay: str | None, cpu_hosts: int
) -> contextlib.AbstractContextManager[Cluster]:
    if relay is not None:
        return connect_to_relay(store_id, relay)
    has_chips = local_platform() != "cpu" or unknown_accelerator() is not None
    return connect(store_id, ray_address, cpu_hosts, has_chips)


def _check_relay(ray_address: str | None, root: StorageRoot) -> None:
    if ray_address is not None:
        raise InputError("--ray-address: with --relay, the relay joins Ray. Give the flag to it instead.")
    if isinstance(root.path, Path) and root.path.resolve().is_relative_to(home().resolve()):
        raise InputError(
            "--storage: with --relay, jobs cannot use the service's home. "
            "Name a bucket, or another folder that every node sees."
        )


def _announce(folder: Home, ports: Ports, root: StorageRoot) -> None:
    if ports.tls and ports.tls.expires_at < time.time():
        tell("warning: --tls-cert has expired, so clients will refuse it. Start again with a new one.")
    if not (ports.is_loopback or ports.tls):
        tell("warning: traffic is not encrypted, token included. Listen only on a network you trust.")
    given = os.environ.get("MESHWRIGHT_TOKEN", "").strip()
    say(f"Token:     in {'MESHWRIGHT_TOKEN' if given else folder.path / TOKEN_FILE}")
    say(f"Storage:   {root.path}")
    say(f"Dashboard: {ports.dashboard_url}")
    say(f"Serving on {ports.api_url}")


def _leave(service: Service, cluster: Cluster, hurry: threading.Event) -> None:
    try:
        if not cluster.embedded:
            tell("Running jobs go on. The next service on this home takes them over.")
            return
        service.drain()
        tell("Running jobs save, and go on at the next start. Interrupt again to leave at once.")
        while not (service.drained.wait(_CHECK_SECONDS) or hurry.is_set()):
            cluster.check()
            service.check()
    finally:
        # Leaving a Ray whose head has just died may hang.
        deadline = threading.Timer(_LEAVING_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()


def _tls(certificate: Path | None, key: Path | None, allow_unencrypted: bool) -> Tls | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InputError(
            f"--tls-{'cert' if key else 'key'}: missing. TLS needs both --tls-cert and --tls-key."
        )
    if allow_unencrypted:
        raise InputError(
            "--allow-unencrypted: this is for a service without TLS. Leave it or --tls-cert out."
        )
    return Tls(certificate, key)


def _cpu_hosts(asked: int | None, ray_address: str | None, relay: str | None) -> int:
    if asked is None:
        return min(max(os.cpu_count() or 2, 2), MOST_CPU_HOSTS)
    if ray_address is not None or relay is not None:
        flag = "--ray-address" if relay is None else "--relay"
        raise InputError(f"--cpu-hosts: this is for the embedded Ray. Leave it out, or leave out {flag}.")
    if not 0 <= asked <= MOST_CPU_HOSTS:
        raise InputError(f"--cpu-hosts: expected 0 to {MOST_CPU_HOSTS}, got {asked}.")
    return asked


def _storage_root(given: str | None) -> StorageRoot:
    if given is None:
        return StorageRoot(home())
    if "://" in given:
        return StorageRoot(given)
    path = Path(given).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise InputError(f"--storage: {path} is a file. Use a folder that every host can see.")
    return StorageRoot(path)
