"""What `kubectl kustomize` makes of the manifests, with a test machine for each container."""

import base64
import json
import math
import os
import shlex
import subprocess

import pytest
import yaml

from meshwright_service.cluster import Wish
from meshwright_service.cluster.resources import demand_of
from tests.deploy.guide import Block
from tests.deploy.images import container
from tests.deploy.machines import Network
from tests.deploy.manifests import OVERLAYS, autoscaler_of, built, groups, service_pod
from tests.deploy.programs import need
from tests.end_to_end.processes import one_cluster_at_a_time
from tests.service.fakes import wait_for

pytestmark = pytest.mark.system

HOSTS = {"head": "10.0.0.2", "base": "10.0.0.3", "gpu": "10.0.0.4", "gke-tpu": "10.0.0.5"}
HOSTS |= {"meshwright-relay": HOSTS["head"], "service": "10.0.0.6"}
# What GKE and its webhook give the first host of a slice.
TPU = {"TPU_NAME": "v6e-0", "TPU_WORKER_ID": "0", "TPU_TOPOLOGY": "4x4", "TPU_ACCELERATOR_TYPE": "v6e-16"}

# What Ray's autoscaler does before it first calls Kubernetes, which these machines do not have.
AUTOSCALERS_START = """
import signal
from ray._raylet import GcsClient
from ray.autoscaler._private.kuberay import node_provider, run_autoscaler
run_autoscaler._setup_logging(run_autoscaler._get_log_dir(GcsClient("127.0.0.1:6379")))
print(node_provider.load_k8s_secrets()[0]["Authorization"] + "\\n", end="")
signal.pause()
"""


@pytest.fixture
def secrets(checkout):
    need("kubectl")
    script = 'kubectl() { command kubectl "$@" --dry-run=client --output=yaml; echo ---; }\n'
    output = subprocess.check_output(
        ["bash", "-ec", script + Block.KUBERNETES_SECRETS.text],
        cwd=checkout,
        env=os.environ | {"KUBECONFIG": os.devnull},
    )
    namespace, *made = filter(None, yaml.safe_load_all(output))
    names = {each["metadata"]["namespace"] for each in [*made, *built(".", "RayCluster")]}
    assert names == {namespace["metadata"]["name"]}
    return {
        each["metadata"]["name"]: {key: base64.b64decode(text).decode() for key, text in each["data"].items()}
        for each in made
    }


def variables(spec, secrets):
    found = {}
    for source in spec.get("envFrom", []):
        found |= secrets[source["secretRef"]["name"]]
    for each in spec["env"]:
        secret = each.get("valueFrom", {}).get("secretKeyRef")
        found[each["name"]] = secrets[secret["name"]][secret["key"]] if secret else each["value"]
    return found


def ray_start(group, *flags):
    """The command that KubeRay makes of a group."""
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    settings = dict(group["rayStartParams"])
    if "nvidia.com/gpu" in limits:
        settings["num-gpus"] = limits["nvidia.com/gpu"]
    if "google.com/tpu" in limits:
        settings["resources"] = json.dumps({"TPU": int(limits["google.com/tpu"])})
    if "labels" in group:
        settings["labels"] = ",".join(map("=".join, group["labels"].items()))
    options = [f"--{name}={value}" for name, value in settings.items()]
    return shlex.join(["ray", "start", "--block", *flags, *options])


def entry_point(group, command):
    """A container's first process, to which KubeRay has given `command` to run."""
    ray = group["template"]["spec"]["containers"][0]
    if "command" in ray:
        return ["env", f"KUBERAY_GEN_RAY_START_CMD={command}", *ray["command"], *ray["args"]]
    return ["bash", "-c", f"ulimit -n 65536; {command}"]


def probes(spec):
    """A command for each."""
    for probe in (spec[name] for name in spec if name.endswith("Probe")):
        match probe:
            case {"exec": {"command": command}}:
                yield command
            case {"tcpSocket": {"port": port}}:
                yield f": </dev/tcp/$HOSTNAME/{port}"
            case {"httpGet": {"scheme": scheme, "port": port, "path": path}}:
                yield f"curl --fail --insecure {scheme}://$HOSTNAME:{port}{path}"
            case _:
                raise AssertionError(probe)


def start(network, name, pod, spec, secrets, **options):
    """The container `spec` of `pod`, with its volumes as the kubelet leaves them."""
    owner = options["beside"].name if "beside" in options else name
    folders = {each["name"]: network.folder / f"{owner}-{each['name']}" for each in pod["volumes"]}
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    mounts = [(folders[x["name"]], x["mountPath"], "rw") for x in spec.get("volumeMounts", [])]
    machine = container(network, name, spec["image"], variables(spec, secrets), mounts=mounts, **options)
    security = pod["securityContext"] | spec["securityContext"]
    assert machine.user == pod["securityContext"]["runAsUser"]
    machine.user, machine.group = security["runAsUser"], security["runAsGroup"]
    machine.capabilities = security["capabilities"].get("add", [])
    if machine.user == 0:
        machine.environment["HOME"] = "/"
    for volume in pod.get("volumes", []):
        modes = {folders[volume["name"]]: 0o2770}
        for key, text in secrets[volume["secret"]["secretName"]].items() if "secret" in volume else ():
            (folders[volume["name"]] / key).write_text(text)
            modes[folders[volume["name"]] / key] = volume["secret"]["defaultMode"]
        if "projected" in volume:
            (folders[volume["name"]] / "token").write_text("a-token-for-kubernetes")
            modes[folders[volume["name"]] / "token"] = 0o640
        for path, mode in modes.items():
            os.chown(path, 0, pod["securityContext"]["fsGroup"])
            path.chmod(mode)
    return machine


@pytest.mark.processes
@one_cluster_at_a_time
def test_the_pods_make_a_cluster_pass_their_probes_and_keep_tasks_from_the_services_secrets(
    secrets, tmp_path
):
    need("curl")
    group = groups(".")[0]
    pod = group["template"]["spec"]
    (ray,), (sidecar,) = pod["containers"], pod["initContainers"]
    with Network(tmp_path, HOSTS) as network:
        head = start(network, "head", pod, ray, secrets)
        shares = ["net", "uts", "ipc", *["pid"] * pod["shareProcessNamespace"]]
        relay = start(network, "relay", pod, sidecar, secrets, beside=head, shares=shares)
        scaling = autoscaler_of(*built(".", "RayCluster"))
        autoscaler = start(network, "autoscaler", pod, scaling, secrets, beside=head, shares=shares)
        relay.start(sidecar["command"] + sidecar["args"], restart=sidecar["restartPolicy"] == "Always")
        (own,) = service_pod(".")["spec"]["containers"]
        service = start(network, "service", service_pod(".")["spec"], own, secrets)
        service.start(own["command"] + own["args"], restart=True)
        # KubeRay replaces a pod whose Ray has ended.
        command = ray_start(group, "--head", "--no-monitor", "--dashboard-host=0.0.0.0")
        head.start(entry_point(group, command), restart=True)
        running = [(head, ray), (relay, sidecar), (service, own)]
        for overlay in ("base", "gpu", "gke-tpu"):
            group = groups(overlay)[1]
            pod = group["template"]["spec"]
            worker = start(network, overlay, pod, pod["containers"][0], secrets)
            assert "MESHWRIGHT_TOKEN" not in worker.environment
            worker.environment |= TPU if overlay == "gke-tpu" else {}
            worker.until("ray health-check --address head:6379")
            worker.start(entry_point(group, ray_start(group, "--address=head:6379")), restart=True)
            running.append((worker, pod["containers"][0]))

        for machine, spec in running:
            assert {"livenessProbe", "readinessProbe"} <= spec.keys()
            for probe in probes(spec):
                machine.until(probe)
        nodes = service.until("meshwright cluster --json", lambda *nodes: len(nodes) == 4)
        keys = ("host", "accelerator", "chips", "cpu_hosts", "slice", "topology")
        assert sorted(tuple(node[key] or None for key in keys) for node in nodes) == [
            ("10.0.0.2", "cpu", None, None, None, None),
            ("10.0.0.3", "cpu", None, 1, None, None),
            ("10.0.0.4", "h100", 8, None, None, None),
            ("10.0.0.5", "v6e", 4, None, "v6e-0", "4x4"),
        ]
        assert (tmp_path / "service-store/store.sqlite").exists()

        log = autoscaler.start(["python", "-c", AUTOSCALERS_START])
        assert wait_for(log.read_text).strip() == "Bearer a-token-for-kubernetes"
        assert autoscaler.within_reach() == ["kubernetes"]
        assert service.within_reach() == ["environment", "home", "key", "memory"]
        assert running[3][0].within_reach("head:6379") == {node["host"]: [] for node in nodes}

        for worker, _ in running[3:]:
            # The kubelet signals only a container's first process, so that must be Ray, and not a shell.
            (first,) = (each for each in worker.processes() if each.name() == "ray")
            assert first.parent().cmdline()[2].startswith("until ")
            assert first.uids() == (1000,) * 3
            first.parent().kill()
            first.terminate()
            log = worker.path("var/log/0.log")
            # It would take 570 s if something of ours kept the node busy.
            wait_for(lambda log=log: "Local node finished draining" in log.read_text(), seconds=120)
            assert "Draining for up to 570.0 seconds" in log.read_text()


LOCK_MEMORY = """
import ctypes, json, mmap, os, re, resource
resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
memory = ctypes.c_char.from_buffer(mmap.mmap(-1, 2**20))
is_locked = ctypes.CDLL(None).mlock(ctypes.byref(memory), ctypes.c_size_t(2**20)) == 0
capabilities = int(re.search(r"CapPrm:\\s(\\w+)", open("/proc/self/status").read())[1], 16)
print(json.dumps([is_locked, capabilities, os.getresuid(), os.environ["HOME"]]))
"""


def test_a_gpu_worker_locks_memory_as_user_1000_which_an_added_capability_alone_does_not_allow(tmp_path):
    group = groups("gpu")[1]
    pod = group["template"]["spec"]
    command = shlex.join(["python", "-c", LOCK_MEMORY])
    secrets = {"meshwright-storage": {}, "meshwright-ray": {"RAY_AUTH_TOKEN": "it"}}
    with Network(tmp_path, HOSTS) as network:
        worker = start(network, "gpu", pod, pod["containers"][0], secrets)
        ipc_lock = 1 << 14
        assert worker.objects(entry_point(group, command)) == [
            [True, ipc_lock, [1000] * 3, "/home/meshwright"]
        ]

        worker.user = 1000
        assert worker.objects(command)[0][:2] == [False, 0]


@pytest.mark.parametrize(
    ("overlay", "wish"),
    [
        ("base", Wish("cpu", 8, 1)),
        ("gpu", Wish("h100", 8, 8)),
        ("gke-gpu", Wish("h200", 8, 8)),
        ("gke-tpu", Wish("v6e", 8, 4, "4x4", 2)),
        ("gke-tpu7x", Wish("tpu7x", 8, 8, "2x2x4", 2)),
    ],
)
def test_rays_autoscaler_finds_the_hosts_that_the_service_asks_for(overlay, wish):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    (cluster,) = built(overlay, "RayCluster")
    _, workers, *_ = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    bundles, selectors = demand_of([wish])

    assert (workers["min_workers"], workers["max_workers"]) == (0, len(bundles))
    assert bundles[0].items() <= workers["resources"].items()
    assert selectors[0] == workers["labels"]
    assert variables(cluster["spec"]["autoscalerOptions"], {"meshwright-ray": {"RAY_AUTH_TOKEN": "it"}}) == {
        "RAY_AUTH_TOKEN": "it",
        "RAY_AUTOSCALER_PENDING_NODE_IDLE_TIMEOUT_S": "300",
    }


@pytest.mark.parametrize("overlay", ["gke-tpu", "gke-tpu7x"])
def test_a_tpu_replica_is_one_whole_slice(overlay):
    group = groups(overlay)[1]
    pod = group["template"]["spec"]
    topology = pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
    # As the TPU webhook counts them.
    chips = min(int(each.get("google.com/tpu", 0)) for each in pod["containers"][0]["resources"].values())

    assert group["numOfHosts"] * chips == math.prod(map(int, topology.split("x")))
    assert group["labels"]["ray.io/tpu-topology"] == topology


@pytest.mark.parametrize("overlay", [".", *OVERLAYS])
def test_the_pods_reach_each_other_on_any_port_and_outsiders_reach_only_the_services(overlay):
    ours = {"ray.io/cluster": built(overlay, "RayCluster")[0]["metadata"]["name"]}
    policies = [each["spec"] for each in built(overlay, "NetworkPolicy")]
    service, relay = (each["spec"] for each in built(overlay, "Service"))
    (sidecar,) = groups(overlay)[0]["template"]["spec"]["initContainers"]
    ports = [each["containerPort"] for each in service_pod(overlay)["spec"]["containers"][0]["ports"]]
    from_the_service = [{"podSelector": {"matchLabels": service["selector"]}}]

    assert [(each["podSelector"]["matchLabels"], each["ingress"]) for each in policies] == [
        (ours, [{"from": [{"podSelector": {"matchLabels": ours}}]}]),
        (relay["selector"], [{"from": from_the_service, "ports": [{"protocol": "TCP", "port": 7452}]}]),
        (service["selector"], [{"ports": [{"protocol": "TCP", "port": port} for port in ports]}]),
    ]
    assert [each["policyTypes"] for each in policies] == [["Ingress"]] * 3
    assert service["selector"] == service_pod(overlay)["metadata"]["labels"]
    assert relay["selector"] == ours | {"ray.io/node-type": "head"}
    assert [x["port"] for x in relay["ports"]] == [x["containerPort"] for x in sidecar["ports"]] == [7452]
    assert [each["port"] for each in service["ports"]] == ports == [7450, 7451]


def test_the_site_names_every_image_and_the_store_has_its_claim():
    head, workers = (group["template"]["spec"] for group in groups("."))
    service = service_pod(".")["spec"]
    containers = head["containers"] + head["initContainers"] + workers["containers"] + service["containers"]
    images = [each["image"] for each in containers]
    claims = [
        x["persistentVolumeClaim"]["claimName"] for x in service["volumes"] if "persistentVolumeClaim" in x
    ]

    assert images == ["registry.example.com/meshwright:cpu"] * 4
    assert claims == [each["metadata"]["name"] for each in built(".", "PersistentVolumeClaim")]
