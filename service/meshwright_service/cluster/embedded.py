"""A Ray of this machine alone, which listens and connects on loopback only and ends with its service."""

import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright_service.cluster.environment import USER_HOME
from meshwright_service.cluster.interface import ClusterError

# Ray's socket files lie about 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMPORARY_ROOT = 16
_MOST_PRESTARTED = 8


class EmbeddedRay:
    """Starts Ray's head in a child process. Make it before Ray is imported, which reads the environment."""

    def __init__(self, cpu_hosts: int, accelerators: bool) -> None:
        os.environ.update(
            # Otherwise Ray swaps 127.0.0.1 for the machine's address, which it finds by a public one.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            # Other users of the machine can reach loopback too.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
        root = tempfile.gettempdir()
        root = root if len(root) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="mw-", dir=root))
        # Without this file in its HOME, Ray's head asks each cloud's metadata address where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **{name: value for name, value in os.environ.items() if name != "MESHWRIGHT_TOKEN"},
            "HOME": str(self._folder),
            USER_HOME: os.environ.get("HOME", ""),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            # Workers inherit an agent's priority, and only the kernel should kill one for its memory.
            "RAY_worker_niceness": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            # pip retries by itself, and each of Ray's tries copies a whole virtual environment.
            "RUNTIME_ENV_RETRY_TIMES": "1",
            # Ray would start an idle process for every host that it offers.
            "RAY_enable_worker_prestart": str(int(cpu_hosts <= _MOST_PRESTARTED)),
        }
        if os.environ.get("HOME"):
            # Python finds what `pip install --user` installed from HOME.
            environment.setdefault("PYTHONUSERBASE", site.getuserbase())
        settings = {"folder": str(self._folder), "cpu_hosts": cpu_hosts, "accelerators": accelerators}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._head = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshwright_service.cluster.head", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
            # A signal for the service's process group must leave Ray up while jobs save.
            start_new_session=True,
        )

    def address(self) -> str:
        """Waits until the head is up."""
        assert self._head.stdout is not None
        if not (address := self._head.stdout.readline().strip()):
            self._head.wait()
            self._log.seek(0)
            lines = self._log.read().strip().splitlines() or ["it gave no reason"]
            raise ClusterError(f"The embedded Ray did not start: {lines[-1]}")
        return address

    def check(self) -> None:
        if self._head.poll() is not None:
            raise ClusterError("The embedded Ray has died. Checkpoints are safe.")

    def close(self) -> None:
        """Returns when all of its processes have ended."""
        self._head.communicate()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)
