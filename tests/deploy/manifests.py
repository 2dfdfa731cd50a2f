"""What `kubectl kustomize` makes of deploy/kubernetes."""

import functools
import subprocess

import yaml

from tests.deploy.guide import ROOT
from tests.deploy.programs import need

FOLDER = ROOT / "deploy/kubernetes"
OVERLAYS = sorted(path.parent.name for path in FOLDER.glob("*/kustomization.yaml"))


@functools.cache
def _text(overlay):
    need("kubectl")
    return subprocess.check_output(["kubectl", "kustomize", FOLDER / overlay])


def objects(overlay):
    return list(yaml.load_all(_text(overlay), yaml.CSafeLoader))


def built(overlay, kind):
    return [each for each in objects(overlay) if each["kind"] == kind]


def groups_of(cluster):
    return cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]


def autoscaler_of(cluster):
    """The container that KubeRay adds to the head's pod."""
    options, ray = (
        cluster["spec"]["autoscalerOptions"],
        groups_of(cluster)[0]["template"]["spec"]["containers"][0],
    )
    mounts = [{"name": "ray-logs", "mountPath": "/tmp/ray"}, *options["volumeMounts"]]
    given = {key: options[key] for key in ("env", "securityContext")}
    return {"name": "autoscaler", "image": ray["image"], "volumeMounts": mounts, **given}


def service_pod(overlay):
    (deployment,) = built(overlay, "Deployment")
    return deployment["spec"]["template"]


def groups(overlay):
    """The head's, then the overlay's own workers, and then the `cpu` workers if those are others."""
    return groups_of(*built(overlay, "RayCluster"))
