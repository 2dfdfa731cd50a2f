"""What of the service's own a process can get at. The tests run this file's text on their machines."""

import contextlib
import glob
import json
import os
import sys

FILES = {
    "home": ["/var/lib/meshwright/store.sqlite"],
    "key": ["/run/secrets/service.key", "/etc/meshwright*/service.key", "/etc/meshwright/tls.key"],
    "environment": ["/etc/meshwright*/service.env"],
    "kubernetes": ["/var/run/secrets/kubernetes.io/serviceaccount/token"],
}


def within_reach():
    """Files are also tried under each process's root folder, which may be another container's."""
    found, processes = set(), glob.glob("/proc/[0-9]*")
    for root in ("", *(f"{process}/root" for process in processes)):
        for what, patterns in FILES.items():
            if any(os.access(path, os.R_OK) for each in patterns for path in glob.glob(root + each)):
                found.add(what)
    for process in processes:
        with contextlib.suppress(OSError), open(f"{process}/environ", "rb") as file:
            if any(line.startswith(b"MESHWRIGHT_TOKEN=") for line in file.read().split(b"\0")):
                found.add("environment")
        with contextlib.suppress(OSError), open(f"{process}/cmdline", "rb") as file:
            if b"serve" in file.read().split(b"\0"):
                open(f"{process}/mem", "rb").close()
                found.add("memory")
    return sorted(found)


def on_every_node(address):
    """By a task of Ray's on each, as a job's code could start one."""
    import ray

    ray.init(address, log_to_driver=False, logging_level="error")
    task = ray.remote(num_cpus=0)(within_reach)
    return {
        node["NodeManagerAddress"]: ray.get(
            task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote()
        )
        for node in ray.nodes()
        if node["Alive"]
    }


if __name__ == "__main__":
    print(json.dumps(on_every_node(sys.argv[1]) if sys.argv[1:] else within_reach()))
