"""Stands in for systemctl on a test machine. It refuses settings that it does not know."""

import collections
import contextlib
import ctypes
import os
import pwd
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

_OBEYED = {
    "User",
    "StateDirectory",
    "StateDirectoryMode",
    "WorkingDirectory",
    "Environment",
    "EnvironmentFile",
}
_OBEYED |= {"ExecStartPre", "ExecStart", "Restart", "RestartSec", "KillMode"}
_IGNORED = {"Description", "Wants", "After", "StartLimitIntervalSec", "WantedBy"}
_IGNORED |= {"OOMPolicy", "LimitNOFILE", "LimitMEMLOCK", "TasksMax", "TimeoutStopSec"}
_PR_SET_CHILD_SUBREAPER = 36


def read(name):
    settings = collections.defaultdict(list)
    text = Path(f"/etc/systemd/system/{name}.service").read_text().replace("\\\n", " ")
    for key, value in re.findall(r"^(\w+)=(.*)", text, re.MULTILINE):
        assert key in _OBEYED | _IGNORED, key
        settings[key].append(value)
    assert settings["KillMode"] == ["mixed"]
    return settings


def launcher(settings):
    user = pwd.getpwnam(*settings["User"])
    state = Path("/var/lib", *settings["StateDirectory"])
    state.mkdir(exist_ok=True)
    state.chmod(int(*settings["StateDirectoryMode"] or ["755"], 8))
    os.chown(state, user.pw_uid, user.pw_gid)
    pairs = [pair for line in settings["Environment"] for pair in shlex.split(line)]
    pairs += [line for file in settings["EnvironmentFile"] for line in Path(file).read_text().splitlines()]
    variables = {**os.environ, "HOME": user.pw_dir, **dict(pair.split("=", 1) for pair in pairs)}
    (folder,) = settings["WorkingDirectory"]

    def launch(line):
        words = [
            re.sub(r"\$\{(\w+)\}", lambda found: variables[found[1]], word) for word in shlex.split(line)
        ]
        return subprocess.Popen(
            words, env=variables, cwd=folder, user=user.pw_uid, group=user.pw_gid, extra_groups=[]
        )

    return launch


def supervise(settings):
    """Until SIGTERM, which the main process gets too. Whatever that leaves behind is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        launch = launcher(settings)
        for line in settings["ExecStartPre"]:
            assert launch(line).wait() == 0, line
        main = launch(*settings["ExecStart"])
        try:
            while os.wait()[0] != main.pid:
                pass
        finally:
            main.terminate()
            main.wait()
            while left := psutil.Process().children(recursive=True):
                for process in left:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                os.wait()
        if settings["Restart"] != ["always"]:
            return
        time.sleep(float(*settings["RestartSec"]))


def start(name):
    read(name)
    with open(f"/var/log/{name}.log", "a") as log:
        command = [sys.executable, __file__, "supervise", name]
        supervisor = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    Path(f"/run/{name}.pid").write_text(str(supervisor.pid))


def stop(name):
    supervisor = psutil.Process(int(Path(f"/run/{name}.pid").read_text()))
    supervisor.terminate()
    supervisor.wait(90)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["enable", "--now", *names] | ["start", *names]:
            for each in names:
                start(each)
        case ["stop", unit]:
            stop(unit)
        case ["restart", unit]:
            stop(unit)
            start(unit)
        case ["supervise", unit]:
            supervise(read(unit))
        case other:
            sys.exit(f"Not known: {other}")
