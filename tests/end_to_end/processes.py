"""Real services and runs, each in a process of its own."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from meshwright_client import Client
from tests.service.command_line import COMMAND
from tests.service.fakes import document, wait_for

ENDLESS = 1_000_000
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "_"]

# A Ray node ends if its agents take over 15 s to start, as they may beside another test's cluster.
one_cluster_at_a_time = pytest.mark.xdist_group("clusters")


def tiny_job(steps=ENDLESS, hosts=2, **sections):
    """Always the same shapes, and a schedule that does not depend on `steps`."""
    return document(
        training={"steps": steps, "batch_size": 4, "log_every_steps": 1, "precision": "f32"},
        optimizer={"learning_rate": 3e-3, "decay_steps": 1000},
        resources={"accelerator": "cpu", "hosts": hosts, "devices_per_host": 1},
        **sections,
    )


def write_job(folder, job):
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def wait_past(job, step, attempt=1):
    def is_past():
        status = job.status()
        assert not status.ended, status.reason
        return status.state == "running" and status.attempt == attempt and status.step > step and status

    return wait_for(is_past)


def agent_of(worker):
    """The Ray actor that reads what the worker prints."""
    pipe = os.readlink(f"/proc/{worker.pid}/fd/1")
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            files = (os.readlink(file) for file in Path(f"/proc/{process.pid}/fd").iterdir())
            if process.name().startswith("ray::Agent") and pipe in files:
                return process
    return None


def survivors(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class Serve:
    """`meshwright serve`, on free ports."""

    def __init__(self, home, *flags, **variables):
        self.home = home
        self.process = psutil.Popen(
            [*COMMAND, "serve", "--port", "0", "--dashboard-port", "0", *flags],
            env={**os.environ, "MESHWRIGHT_HOME": str(home), **variables},
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        try:
            self.dashboard = next(x for x in self.process.stdout if x.startswith("Dashboard:")).split()[-1]
            line = next(line for line in self.process.stdout if line.startswith("Serving on"))
        except BaseException:
            self.process.kill()
            raise
        self.client = Client(line.split()[-1], (self.home / "token").read_text().strip())
        return self

    def __exit__(self, *exception):
        self.client.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.communicate()
