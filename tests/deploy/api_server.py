"""Has Kubernetes' own API server validate the manifests. It listens on loopback, and has no nodes.

To validate every overlay against KubeRay's published schema, give it that file of a KubeRay release:

    python -m tests.deploy.api_server ray-operator/config/crd/bases/ray.io_rayclusters.yaml
"""

import argparse
import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright.launch import free_port
from tests.deploy.manifests import OVERLAYS, autoscaler_of, built, groups_of, objects
from tests.service.fakes import wait_for


def _pods(cluster):
    """One for each group, and the head's again with the autoscaler's container."""
    alone = {"spec": groups_of(cluster)[0]["template"]["spec"] | {"containers": [autoscaler_of(cluster)]}}
    for template in [*(group["template"] for group in groups_of(cluster)), alone]:
        metadata = cluster["metadata"] | template.get("metadata", {})
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


class ApiServer:
    def __init__(self, folder, port, token):
        self._kubectl = [
            *("kubectl", "--kubeconfig=/dev/null", f"--cache-dir={folder}", f"--token={token}"),
            *(f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"),
        ]

    def ask(self, *arguments, items=()):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return subprocess.run([*self._kubectl, *arguments], input=text, capture_output=True, text=True)

    def must(self, *arguments, items=()):
        answer = self.ask(*arguments, items=items)
        assert answer.returncode == 0, answer.stderr

    def complaints(self, items):
        """Its errors and warnings about these objects, and about the pods of a RayCluster among them."""
        pods = [pod for each in items if each["kind"] == "RayCluster" for pod in _pods(each)]
        flags = ["--server-side", "--dry-run=server", "--validate=strict", "--filename=-"]
        answer = self.ask("apply", *flags, items=[*items, *pods])
        assert answer.returncode == 0 or answer.stderr
        return answer.stderr


@contextlib.contextmanager
def api_server(definition):
    """`definition` is the file of RayCluster's CustomResourceDefinition."""
    with contextlib.ExitStack() as stack:
        folder, token = Path(stack.enter_context(tempfile.TemporaryDirectory())), secrets.token_hex()
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", "key.pem"], cwd=folder, check=True)
        store, peer = (f"http://127.0.0.1:{free_port('127.0.0.1')}" for _ in range(2))
        port = free_port("127.0.0.1")
        etcd = start(
            *("etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        api = start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
            "--service-account-issuer=https://localhost",
        )
        server = ApiServer(folder, port, token)

        def is_ready():
            assert [etcd.poll(), api.poll()] == [None, None], (folder / "log").read_text()
            return (folder / "apiserver.crt").exists() and server.ask("get", "--raw=/readyz").returncode == 0

        wait_for(is_ready, seconds=240)
        server.must("create", f"--filename={definition}")
        server.must("wait", "--for=condition=Established", "crd/rayclusters.ray.io", "--timeout=120s")
        server.must("create", "namespace", "meshwright")
        # A pod is refused unless its service account exists.
        server.must("apply", "--server-side", "--filename=-", items=built("base", "ServiceAccount"))
        yield server


def main():
    parser = argparse.ArgumentParser(description="Validates every overlay, and fails on an unknown field.")
    parser.add_argument("definition", type=Path, help="KubeRay's ray.io_rayclusters.yaml")
    definition = parser.parse_args().definition
    if not definition.is_file():
        parser.error(f"{definition} is not a file.")
    with api_server(definition) as server:
        found = {overlay: server.complaints(objects(overlay)) for overlay in [".", *OVERLAYS]}
    for overlay, complaints in found.items():
        print(f"{overlay}: {complaints.strip() or 'valid'}")
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
