"""A head and two workers, set up by the guide's own commands. They and the client share only an S3 server."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.deploy.guide import Block, clone
from tests.deploy.machines import DEVICES, Machine, Network
from tests.deploy.programs import need
from tests.end_to_end.processes import one_cluster_at_a_time, tiny_job

pytestmark = [pytest.mark.system, pytest.mark.processes, one_cluster_at_a_time]

HOSTS = {"head": "10.0.0.2", "one": "10.0.0.3", "two": "10.0.0.4", "s3": "10.0.0.9", "laptop": "10.0.0.50"}
SUDO = """#!/bin/bash
[[ $1 == -u ]] && exec setpriv --reuid="$2" --regid="$2" --init-groups "${@:3}"
exec "$@"
"""
S3 = """
exec {weed} server -s3 -dir=. -ip=10.0.0.9 -master.telemetry=false -s3.port.iceberg=0 -master.raftHashicorp \\
  -master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=0
"""
MAKE_BUCKET = """
import boto3, contextlib, time
s3 = boto3.client("s3")
while True:
    with contextlib.suppress(Exception):
        s3.list_buckets()["Buckets"] or s3.create_bucket(Bucket="my-bucket")
        s3.put_object(Bucket="my-bucket", Key="ready", Body=b"yes")
        break
    time.sleep(0.2)
"""
CHECKPOINT_STEPS = 20


@dataclass
class Site:
    laptop: Machine
    head: Machine
    workers: dict[str, Machine]
    """By address."""

    def ask(self, command):
        return self.laptop.objects(f"{Block.CONNECT.text}meshwright {command} --json")

    def until(self, command, condition):
        return self.laptop.until(f"{Block.CONNECT.text}meshwright {command} --json", condition)

    def submit(self, checkpoint_steps=CHECKPOINT_STEPS, **settings):
        job = tiny_job(checkpoint={"every_steps": checkpoint_steps}, **settings)
        self.laptop.write("/home/admin/job.json", json.dumps(job))
        return self.ask("submit job.json")[0]["id"]

    def running(self, job, past, attempt=1):
        def is_past(status):
            assert not status["ended"], status["reason"]
            return status["state"] == "running" and status["attempt"] >= attempt and status["step"] > past

        return self.until(f"status {job}", is_past)[0]

    def wait_for_nodes(self):
        addresses = sorted([self.head.address, *self.workers])
        self.until("cluster", lambda *nodes: sorted(node["host"] for node in nodes) == addresses)

    def losses(self, job):
        return [(row["step"], row["loss"]) for row in self.ask(f"metrics {job}")]


def add_machine(network, name, laptop):
    machine = network.add(name)
    home = clone(machine.path("/home/admin"))
    shutil.copytree(laptop.path(f"/home/admin/deploy/secrets/{machine.address}"), home / "bundle")
    if name == "head":
        shutil.copytree(laptop.path("/home/admin/deploy/secrets/service"), home / "service")
    machine.path("/opt/meshwright").symlink_to(sys.prefix)
    machine.path("/etc/systemd/system").mkdir(parents=True)
    # As Debian and Ubuntu install it: the machine's own name is on loopback.
    machine.write("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
    machine.write("/stand-ins/sudo", SUDO, 0o755)
    source = Path(__file__).with_name("systemctl.py").read_text()
    machine.write("/stand-ins/systemctl", f"#!{sys.executable}\n{source}", 0o755)
    machine.run(Block.SET_UP_MACHINE.text)
    return machine


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need("weed", "openssl", "sqlite3")
    weed = os.path.realpath(shutil.which("weed"))
    with Network(
        tmp_path_factory.mktemp("machines"), HOSTS | {"train.example.com": HOSTS["head"]}
    ) as network:
        laptop, s3 = network.add("laptop"), network.add("s3", lent=[weed])
        home = clone(laptop.path("/home/admin"))
        laptop.run(Block.SECRETS.text + Block.STORAGE.text + Block.BUNDLES.text)
        s3.environment |= dict(
            x.split("=") for x in (home / "deploy/secrets/storage.env").read_text().split()
        )
        s3.start(S3.format(weed=weed))
        head, *workers = (add_machine(network, name, laptop) for name in ("head", "one", "two"))
        head.run(Block.START_HEAD.text)
        for worker in workers:
            worker.run(Block.START_WORKER.text)
        s3.run(["python", "-c", MAKE_BUCKET])
        site = Site(laptop, head, {worker.address: worker for worker in workers})
        site.wait_for_nodes()
        yield site


def test_the_machines_and_the_client_share_no_file_that_can_be_written(site):
    machines = [site.laptop, site.head, *site.workers.values()]
    folders = "~ /tmp /dev/shm /var/lib /etc /run"
    for machine in machines:
        machine.run(f"for folder in {folders}; do touch $folder/from-{machine.name}; done")
    writable, namespaces = [], []
    for machine in machines:
        marks = machine.run(f"find {folders} -maxdepth 1 -name 'from-*' -printf '%f\\n'").split()
        assert marks == [f"from-{machine.name}"] * 6
        mounts = [line.split() for line in machine.run("cat /proc/self/mountinfo").splitlines()]
        writable += [(m[2], m[3]) for m in mounts if m[5].startswith("rw") and m[4] not in DEVICES]
        namespaces += machine.run("readlink /proc/self/ns/{net,mnt,pid,ipc,uts}").split()
        assert machine.run("ip route show default") == ""
    # The root, /proc and /dev/shm of each.
    assert len(set(writable)) == len(writable) == 12
    assert len(set(namespaces)) == 20


def test_the_service_and_ray_ask_for_tls_and_their_tokens(site):
    for change in ("MESHWRIGHT_ADDRESS=grpc://train.example.com:7450", "MESHWRIGHT_TOKEN=wrong"):
        assert site.laptop.attempt(f"{Block.CONNECT.text}{change} meshwright cluster").returncode == 1
    worker = site.workers[HOSTS["one"]]
    hello = worker.run("""
        cd /etc/meshwright; openssl s_client -connect 10.0.0.2:6379 -alpn h2 -verify_ip 10.0.0.2 \\
          -verify_return_error -CAfile ray-ca.pem -cert ray.pem -key ray.key
    """)
    assert "Verification: OK" in hello
    check = "set -a; . /etc/meshwright/ray.env; {} ray health-check --address=10.0.0.2:6379"
    worker.run(check.format(""))
    assert "AuthenticationError" in worker.attempt(check.format("RAY_AUTH_TOKEN=wrong")).stderr


def test_no_task_on_any_node_reads_the_services_home_environment_key_or_memory(site):
    def as_user(name):
        return f"set -a; . /etc/meshwright/ray.env; cd /; HOME=/ sudo -u {name}"

    found = site.workers[HOSTS["one"]].within_reach("10.0.0.2:6379", first=as_user("meshwright"))
    assert found == {address: [] for address in (site.head.address, *site.workers)}
    assert site.head.within_reach(first=as_user("meshwright-service")) == [
        "environment",
        "home",
        "key",
        "memory",
    ]


def test_a_job_trains_across_two_machines_and_survives_one_being_cut_off(site):
    job = site.submit()
    site.running(job, past=CHECKPOINT_STEPS)
    site.until(f"checkpoints {job}", lambda *saved: saved)
    before = site.running(job, past=0)
    lead, other = (site.workers[worker["host"]] for worker in before["workers"])
    assert (before["attempt"], lead is other) == (1, False)
    assert before["checkpoint_directory"] == f"s3://my-bucket/meshwright/checkpoints/{job}"
    for machine, worker in zip((lead, other), before["workers"], strict=True):
        assert machine.run(f"stat --format=%U /proc/{worker['pid']}/") == "meshwright\n"
        assert list(machine.path("/var/lib/meshwright-ray/.meshwright/cache/compiled").glob("*.program"))

    lead.plug(False)
    after = site.running(job, past=0, attempt=2)
    assert (after["reason_code"], after["retries"]) == ("host_lost", 0)
    assert [worker["host"] for worker in after["workers"]] == [other.address] * 2
    lead.plug(True)
    site.running(job, past=after["step"] + CHECKPOINT_STEPS)
    (stopped,) = site.ask(f"stop {job}")

    site.wait_for_nodes()
    undisturbed = site.submit(steps=stopped["step"])
    site.until(f"status {undisturbed}", lambda status: status["ended"])
    losses = site.losses(job)
    assert [step for step, _ in losses] == list(range(1, stopped["step"] + 1))
    assert losses == site.losses(undisturbed)


def test_stopping_a_workers_unit_saves_its_job_at_the_last_step_and_ends_when_that_is_done(site):
    job = site.submit(checkpoint_steps=10**9)
    before = site.running(job, past=0)
    worker = site.workers[before["workers"][1]["host"]]

    # The stand-in for systemd gives up long before the drain's time is over.
    worker.run("systemctl stop meshwright-worker")

    after = site.running(job, past=before["step"], attempt=2)
    (saved,) = site.ask(f"checkpoints {job}")
    assert (after["reason_code"], after["retries"]) == ("preempted", 0)
    assert saved["step"] >= before["step"]
    log = worker.path("/var/log/meshwright-worker.log").read_text()
    assert "Draining for up to 570.0 seconds" in log
    assert "Local node finished draining" in log
    site.ask(f"stop --now {job}")
    worker.run(Block.START_WORKER.text)
    site.wait_for_nodes()


def test_a_restart_disturbs_no_job_and_a_backup_brings_a_deleted_one_back(site):
    job = site.submit()
    before = site.running(job, past=0)
    site.head.run(Block.BACK_UP.text + Block.RESTART_SERVICE.text)
    site.running(job, past=site.running(job, past=0)["step"])
    site.head.run("systemctl restart meshwright-relay")
    adopted = site.running(job, past=site.running(job, past=0)["step"])
    assert (adopted["attempt"], adopted["workers"]) == (1, before["workers"])
    (stopped,) = site.ask(f"stop {job}")
    losses = site.losses(job)
    site.ask(f"delete {job}")
    assert job not in [each["id"] for each in site.ask("list")]

    site.head.run(Block.RESTORE.text)

    site.running(job, past=stopped["step"])
    site.ask(f"stop --now {job}")
    assert site.losses(job)[: len(losses)] == losses
