"""Prints what each worker gets on Ray nodes that declare GPUs and TPUs. Run it with no network."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from meshwright_service.cluster.embedded import EmbeddedRay
from tests.end_to_end.processes import Serve
from tests.service.fakes import document, wait_for

JOBS = {
    "gpu": {"accelerator": "h100", "hosts": 3, "devices_per_host": 2},
    "slice": {"accelerator": "v5e", "topology": "2x4"},
    "tpu": {"accelerator": "v5e", "topology": "2x4", "slices": 2},
}
# The kernel does not see what a forked worker adds to its environment. So one that is given chips writes
# that down with its assignment as it takes its pipe of events, and waits, since the chips do not exist.
SITECUSTOMIZE = """
import json, os, pathlib, sys, time

def note(event, arguments):
    if event == "os.unsetenv" and arguments == (b"MESHWRIGHT_EVENTS_FD",):
        if os.environ.get("CUDA_VISIBLE_DEVICES") != "":  # Only one that prepares is kept from all chips.
            found = {"group": json.loads(sys.stdin.readline())["group"], "variables": dict(os.environ)}
            pathlib.Path(__file__).with_name(str(os.getpid())).write_text(json.dumps(found))
            time.sleep(1000)

sys.addaudithook(note)
"""


def start_node(address, host, home, *flags, **variables):
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # The embedded head turns several nodes off.
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    variables["NODE"] = host  # Its workers inherit this, which shows where they really run.
    variables["MESHWRIGHT_WORKER_VARIABLES"] = "NODE"
    flags += (f"--node-ip-address={variables['NODE']}",)
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"]
    command += ["--num-cpus=0", "--object-store-memory=90000000", "--disable-usage-stats", *flags]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    return psutil.Popen(
        command, env={**os.environ, "HOME": str(home), **variables}, stdout=subprocess.DEVNULL
    )


def environments(client, resources, home):
    job = client.submit(document(resources=resources, training={"batch_size": 48}))

    def workers():
        status = job.status()
        assert not status.ended, status.reason
        notes = [home / str(worker.pid) for worker in status.workers]
        if len(notes) == status.hosts and all(note.exists() and note.read_text() for note in notes):
            return list(zip(status.workers, notes, strict=True))
        return None

    found = []
    for worker, path in wait_for(workers, seconds=240):
        note = json.loads(path.read_text())
        kept = {k: v for k, v in note["variables"].items() if k.startswith(("CUDA_", "TPU_", "MEGA", "NODE"))}
        found.append({"reported": [worker.rank, worker.host], **note["group"], **kept})
    job.stop(now=True)
    job.wait(120)
    return found


def main(home):
    nodes = []
    (home / "sitecustomize.py").write_text(SITECUSTOMIZE)

    def add_node(*flags, **variables):
        # One at a time: nodes that start together on one machine choose the same socket names.
        host = f"127.0.0.{len(serve.client.cluster().nodes) + 1}"

        def has_joined():
            return host in [node.host for node in serve.client.cluster().nodes]

        for _ in range(3):  # On a busy machine Ray may give up a start, after 30 s.
            nodes.append(start_node(address, host, home, *flags, **variables))
            wait_for(lambda: has_joined() or nodes[-1].poll() is not None, seconds=120)
            if has_joined():
                return
            nodes.pop()
        raise AssertionError(f"The node at {host} did not start.")

    with (
        contextlib.closing(EmbeddedRay(1, accelerators=False)) as ray,
        Serve(home, "--ray-address", address := ray.address()) as serve,
    ):
        try:
            for count, kind in [(4, "H100"), (8, "A100"), (2, "H100")]:
                add_node(f"--num-gpus={count}", f"--labels=ray.io/accelerator-type={kind}")
            for name, worker in [("b", "1"), ("a", "1"), ("a", "0"), ("b", "0")]:
                variables = {"TPU_NAME": name, "TPU_WORKER_ID": worker, "TPU_TOPOLOGY": "2x4"}
                variables |= {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "MEGASCALE_SLICE_ID": "stale"}
                add_node("--num-gpus=0", '--resources={"TPU": 4}', **variables)
            print(json.dumps({name: environments(serve.client, asked, home) for name, asked in JOBS.items()}))
        finally:
            for node in nodes:
                for process in (*node.children(recursive=True), node):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
