"""Machines made of Linux namespaces, on a network that has no way out.

Each has its own root folder, users, processes and host name, and is lent the installed programs read-only.
Its first process waits on a pipe from the test, so everything in it ends with the test, however that ends.
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.deploy.guide import ROOT
from tests.service.fakes import wait_for

_SOURCES = [str(ROOT / name) for name in ("protos", "service", "trainer")]
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]
_SYSTEM += ["/etc/login.defs", "/etc/ssl/certs", "/etc/ssl/openssl.cnf"]
DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
_NAMESPACES = ("net", "pid", "uts", "ipc", "mount")
_ENVIRONMENT = {
    "PATH": f"/stand-ins:{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": os.pathsep.join(_SOURCES),
    **{
        name: os.environ[name]
        for name in (
            "AWS_EC2_METADATA_DISABLED",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "TPU_SKIP_MDS_QUERY",
            "XLA_FLAGS",
        )
    },
}
_BOOT = """
set -e
root=$1; shift
mount --bind "$root" "$root"
while (($#)); do mount --bind -o "$3" "$1" "$root$2"; shift 3; done
cd "$root"
mount -t proc proc proc; mount -t sysfs -o ro sysfs sys; mount -t tmpfs tmpfs dev/shm
pivot_root . mnt; hash -r; umount --lazy /mnt
echo ready; read -r
"""
_SWITCH = "set -e; ip link add switch type bridge; ip link set switch up; echo ready; read -r"


class Network:
    def __init__(self, folder, hosts):
        """`hosts` gives the address of each name that the machines know."""
        if os.geteuid() != 0:
            pytest.skip("needs root, for namespaces that have several users")
        self.folder, self.hosts, self._stack = folder, hosts, contextlib.ExitStack()
        self._stack.callback(os.umask, os.umask(0o022))  # The machines' users must get into their folders.
        self._switch = self.hold("unshare", "--net", "bash", "-c", _SWITCH)
        self._machines = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        processes = [process for machine in self._machines for process in machine.processes()]
        self._stack.close()
        self._switch.wait(60)
        for machine in self._machines:
            machine.collect()
        wait_for(lambda: not any(process.is_running() for process in processes), seconds=60)

    def hold(self, *command):
        """Starts a program that says when it is ready, and then lives until its input closes."""
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stack.callback(process.stdin.close)
        with process.stdout:
            assert process.stdout.readline() == b"ready\n"
        return process

    def ip(self, *arguments):
        command = ["nsenter", f"--target={self._switch.pid}", "--net", "ip", *map(str, arguments)]
        subprocess.run(command, check=True)

    def add(self, name, *, beside=None, shares=(), mounts=(), lent=()):
        """It `shares` those namespaces of `beside`. `mounts` are a source, a target and `ro` or `rw` each."""
        machine = Machine(self, name, beside, shares, mounts, lent)
        self._machines.append(machine)
        if "net" not in shares:
            self.ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", machine.init.pid)
            self.ip("link", "set", name, "master", "switch", "up")
            machine.run(f"""
                hostname {name}; ip link set lo up
                ip address add {machine.address}/24 dev eth0; ip link set eth0 up
            """)
        return machine


class Machine:
    def __init__(self, network, name, beside, shares, mounts, lent):
        self.name, self.root, self._network = name, network.folder / name, network
        self.address = beside.address if "net" in shares else network.hosts[name]
        self.user, self.environment = 0, {**_ENVIRONMENT, "HOME": "/home/admin"}
        self.group = None
        """By default the user's own."""
        self.capabilities = None
        """All that a container has been given. As in Kubernetes, only root gets them as effective ones."""
        self._numbers, self._started = itertools.count(), []
        self._lay_out()
        programs = {sys.prefix, sys.base_prefix, *_SOURCES, *map(str, lent), *_SYSTEM}
        mounts = [*((path, path, "ro") for path in sorted(programs) if os.path.exists(path)), *mounts]
        mounts += [(path, path, "rw") for path in DEVICES]
        for source, target, _ in mounts:
            self.path(target).parent.mkdir(parents=True, exist_ok=True)
            if not self.path(target).exists():
                self.path(target).mkdir() if os.path.isdir(source) else self.path(target).touch()
        enter = (
            ["nsenter", f"--target={beside.init.pid}", *(f"--{kind}" for kind in shares)] if shares else []
        )
        own = [f"--{kind}" for kind in _NAMESPACES if kind not in shares]
        boot = ["bash", "-c", _BOOT, "_", self.root, *itertools.chain(*mounts)]
        self._started.append(network.hold(*enter, "unshare", *own, "--fork", *boot))
        self.init = self._started[0].children(recursive=True)[-1]

    def _lay_out(self):
        for folder in (
            "dev/shm",
            "home/admin",
            "mnt",
            "opt",
            "proc",
            "run",
            "sys",
            "tmp",
            "var/lib",
            "var/log",
        ):
            self.path(folder).mkdir(parents=True)
        self.path("tmp").chmod(0o1777)
        self.path("dev/fd").symlink_to("/proc/self/fd")
        self.write("/etc/passwd", "root:x:0:0::/home/admin:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n")
        self.write("/etc/group", "root:x:0:\nnogroup:x:65534:\n")
        self.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        names = "".join(f"{address} {name}\n" for name, address in self._network.hosts.items())
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{names}")

    def path(self, inside):
        """Where the test finds a file of the machine's own."""
        return self.root / str(inside).lstrip("/")

    def write(self, inside, text, mode=0o644):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        self.path(inside).chmod(mode)

    def _command(self, command):
        """`command` is a script or a list of words."""
        words = ["bash", "-euo", "pipefail", "-c", command] if isinstance(command, str) else command
        switch = ["setpriv", f"--reuid={self.user}", f"--regid={self.group or self.user}", "--clear-groups"]
        if self.capabilities is not None:
            kept = "".join(f",+{name.lower()}" for name in self.capabilities)
            switch += ["--no-new-privs", f"--bounding-set=-all{kept}"]
        enter = [shutil.which("nsenter"), f"--target={self.init.pid}", *(f"--{kind}" for kind in _NAMESPACES)]
        return [*enter, *switch, "env", f"--chdir={self.environment['HOME']}", *words]

    def attempt(self, command):
        options = {"env": self.environment, "stdin": subprocess.DEVNULL, "text": True, "timeout": 300}
        return subprocess.run(self._command(command), capture_output=True, errors="replace", **options)

    def run(self, command):
        result = self.attempt(command)
        assert result.returncode == 0, f"{self.name}: {command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def objects(self, command):
        return [json.loads(line) for line in self.run(command).splitlines()]

    def within_reach(self, *ray_address, first=""):
        """What its user can read of the service's own, or with an address what a task on each node can."""
        source = Path(__file__).with_name("reach.py").read_text()
        self.write("/opt/reach.py", source)
        return self.objects(f"{first} python /opt/reach.py {' '.join(ray_address)}")[-1]

    def until(self, command, condition=None):
        """Runs it until it succeeds, with lines of JSON that meet `condition` if there is one."""

        def answer():
            result = self.attempt(command)
            if result.returncode == 0:
                found = [json.loads(line) for line in result.stdout.splitlines()] if condition else [None]
                if found and (condition is None or condition(*found)):
                    return found
            time.sleep(1)  # Each try starts a process, which would take a core from those that we wait for.
            return None

        return wait_for(answer, seconds=240)

    def start(self, command, restart=False):
        """Returns the file that gets its output. With `restart`, it runs again whenever it fails."""
        if restart:
            command = ["bash", "-c", 'until "$@"; do sleep 1; done', "_", *command]
        log = self.path(f"var/log/{next(self._numbers)}.log")
        with log.open("w") as file:
            options = {"env": self.environment, "stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self._started.append(psutil.Popen(self._command(command), **options))
        return log

    def plug(self, is_in):
        self._network.ip("link", "set", self.name, "up" if is_in else "down")

    def processes(self):
        found = []
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += process.children(recursive=True)
        return found

    def collect(self):
        """Waits for its end, and prints its logs, which pytest shows if the test has failed."""
        for process in self._started:
            process.wait(60)
        for log in sorted(self.path("var/log").glob("*.log")):
            print(f"--- {self.name}: {log.name}\n{log.read_text(errors='replace')[-2000:]}")
