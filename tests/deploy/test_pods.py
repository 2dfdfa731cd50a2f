"""The volumes, grace periods, devices and identity of each overlay's pods."""

import json
import re

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.kuberay.utils import parse_quantity

from meshwright_service.cluster.environment import worker_environment
from tests.deploy.images import instructions
from tests.deploy.manifests import OVERLAYS, autoscaler_of, built, groups, service_pod

pytestmark = pytest.mark.system

DRAIN = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
GPUS = {"nvidia.com/gpu": "8"}
DEVICES = {
    "base": {},
    "gke-gpu": GPUS,
    "gke-tpu": {"google.com/tpu": "4"},
    "gke-tpu7x": {"google.com/tpu": "4"},
    "gpu": GPUS | {"rdma/rdma_shared_device_a": "1"},
    "gpu-efa": GPUS | {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "5120Mi"},
    "gpu-roce": GPUS | {"rdma/rdma_shared_device_a": "1"},
    "gpu-tcp": GPUS,
}
WITH_RDMA = {"gke-gpu", "gpu", "gpu-efa", "gpu-roce"}
every_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def pods(overlay):
    return [group["template"]["spec"] for group in groups(overlay)]


def settings(pod):
    return {each["name"]: each["value"] for each in pod["containers"][0]["env"] if "value" in each}


def empty_folders(pod):
    """By where Ray's container has them."""
    volumes = {each["name"]: each["emptyDir"] for each in pod["volumes"] if "emptyDir" in each}
    mounts = pod["containers"][0]["volumeMounts"]
    return {each["mountPath"]: volumes[each["name"]] for each in mounts if each["name"] in volumes}


@every_overlay
def test_what_a_pod_writes_is_on_volumes_that_it_has_reserved_and_that_fit_a_default_node(overlay):
    for pod in pods(overlay):
        folders = empty_folders(pod)
        sizes = {path: parse_quantity(x["sizeLimit"]) for path, x in folders.items() if "medium" not in x}
        request = parse_quantity(pod["containers"][0]["resources"]["requests"]["ephemeral-storage"])
        worker = worker_environment(settings(pod), {}, {})

        assert sizes.keys() == {"/scratch", settings(pod)["RAY_TMPDIR"] + "/ray"}
        assert sum(sizes.values()) <= request < 47e9
        for name in ("TMPDIR", "MESHWRIGHT_HOME", "HF_HOME", "XDG_CACHE_HOME"):
            assert f"{worker[name]}/".startswith("/scratch/")
        assert float(worker["MESHWRIGHT_COMPILE_CACHE_GB"]) * 1e9 < sizes["/scratch"] / 4


@every_overlay
def test_workers_have_minutes_to_save_and_the_head_stays_until_they_begin_to(overlay):
    head, *workers = pods(overlay)
    assert settings(head)[DRAIN] == "0"
    assert head["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "15"]
    for pod in workers:
        assert (settings(pod)[DRAIN], pod["terminationGracePeriodSeconds"]) == ("570", 600)
        assert pod["containers"][0]["livenessProbe"]["terminationGracePeriodSeconds"] == 30
    for group in groups(overlay)[1:]:
        assert "karpenter.sh/do-not-disrupt" not in group["template"]["metadata"]["annotations"]


@every_overlay
def test_a_worker_asks_for_its_chips_and_its_adapters(overlay):
    pod = pods(overlay)[1]
    (ray,) = pod["containers"]
    devices = {name: count for name, count in ray["resources"]["limits"].items() if name != "memory"}

    assert devices == DEVICES[overlay]
    assert ("IPC_LOCK" in ray["securityContext"]["capabilities"].get("add", [])) == (overlay in WITH_RDMA)
    if "nvidia.com/gpu" in devices:
        assert empty_folders(pod)["/dev/shm"] == {"medium": "Memory", "sizeLimit": "64Gi"}
        installs = " ".join(text for _, text in instructions(ray["image"].rpartition(":")[2])).split()
        assert {"libibverbs1", "ibverbs-providers"} <= set(installs)


@every_overlay
def test_only_a_container_that_needs_locked_memory_starts_as_root(overlay):
    for number, group in enumerate(groups(overlay)):
        pod = group["template"]["spec"]
        (ray,) = pod["containers"]
        security = pod["securityContext"] | ray["securityContext"]
        locks = number == 1 and overlay in WITH_RDMA
        # KubeRay replaces the command unless it is told not to, and Ray would then run as root.
        keeps_command = group["template"]["metadata"]["annotations"].get("ray.io/overwrite-container-cmd")

        assert (security["runAsUser"], keeps_command, ray.get("command", [])[:2]) == (
            (0, "true", ["setpriv", "--reuid=1000"]) if locks else (1000, None, [])
        )
        assert (security["allowPrivilegeEscalation"], security["capabilities"]["drop"]) == (False, ["ALL"])


def test_the_efa_image_has_amazons_plugin_where_a_worker_looks_for_it():
    image = pods("gpu-efa")[1]["containers"][0]["image"]
    steps = instructions(image.rpartition(":")[2])
    pairs = [pair for keyword, text in steps if keyword == "ENV" for pair in text.split()]
    worker = worker_environment(dict(pair.split("=", 1) for pair in pairs), {}, {})
    copied = {f"{text.split()[-1]}/lib" for _, text in steps if text.startswith("--from=efa-installer")}

    assert (worker["NCCL_NET_PLUGIN"], worker["FI_PROVIDER"]) == ("ofi", "efa")
    assert set(worker["LD_LIBRARY_PATH"].split(":")) == {*copied, "/usr/local/nvidia/lib64"}
    assert dict(steps)["USER"] == "1000:1000"


@every_overlay
def test_rays_pods_have_one_identity_and_only_the_autoscaler_can_call_kubernetes(overlay):
    (account,) = built(overlay, "ServiceAccount")
    assert {pod["serviceAccountName"] for pod in pods(overlay)} == {account["metadata"]["name"]}
    assert {x["automountServiceAccountToken"] for x in [*pods(overlay), service_pod(overlay)["spec"]]} == {
        False
    }
    autoscaler, head = autoscaler_of(*built(overlay, "RayCluster")), pods(overlay)[0]
    (token,) = (each["name"] for pod in pods(overlay) for each in pod["volumes"] if "projected" in each)
    containers = [autoscaler, *head["containers"], *head["initContainers"]]
    assert [x["name"] for x in containers if token in [m["name"] for m in x["volumeMounts"]]] == [
        "autoscaler"
    ]
    assert autoscaler["securityContext"]["runAsUser"] not in (0, head["securityContext"]["runAsUser"])


@every_overlay
def test_no_pod_of_rays_names_the_services_store_or_secrets_and_the_service_mounts_nothing_else(overlay):
    cluster, service = json.dumps(built(overlay, "RayCluster")), service_pod(overlay)["spec"]
    for name in ("meshwright-store", "meshwright-tokens", "meshwright-tls"):
        assert (name in cluster, name in json.dumps(service)) == (False, True)
    assert [each["name"] for each in service["volumes"]] == ["store", "tls"]
    assert not re.search("hostPID|hostIPC|privileged", cluster)
    of_the_node = {x["hostPath"]["path"] for pod in pods(overlay) for x in pod["volumes"] if "hostPath" in x}
    assert of_the_node <= {"/home/kubernetes/bin/gib"}


@every_overlay
def test_every_group_goes_to_zero_after_five_idle_minutes_and_one_has_no_chips(overlay):
    config = _derive_autoscaling_config_from_ray_cr(*built(overlay, "RayCluster"))
    kinds = config["available_node_types"]

    assert config["idle_timeout_minutes"] == 5
    assert {(kind["min_workers"], kind.get("idle_timeout_s")) for kind in kinds.values()} == {(0, None)}
    assert kinds["cpu"]["resources"].keys() == {"CPU", "memory"}
    # Or the autoscaler would start nodes with chips for `cpu` jobs, once that group is full.
    assert [name for name, kind in kinds.items() if kind["resources"]["CPU"]] == ["cpu"]
