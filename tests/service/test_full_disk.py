"""A service whose store is on a real file system that fills up."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from meshwright.events import Output, Started
from meshwright_client import ServiceError
from tests.service.fakes import TOKEN, document, serving, step, wait_for


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as file:
        for size in (2**20, 1):
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(size))


def stop_and_delete_on_a_full_disk(disk):
    with serving(disk / "home") as served:
        (job, gang), (other, its_gang) = served.start(), served.start()
        for each in (gang, its_gang):
            each.emit(Started(0), step(1))
        wait_for(lambda: job.status().step == other.status().step == 1)
        fill(disk)
        lines = [f"{number:01000}" for number in range(6000)]  # More than the store's files have room for.
        its_gang.emit(*map(Output, lines), step(2))
        wait_for(lambda: job.status().reason_code == "store_full")
        assert "store is full" in job.status().reason
        with pytest.raises(ServiceError, match="is full"):
            served.client.submit(document())
        with httpx.Client(base_url=served.ports.dashboard_url, trust_env=False) as browser:
            browser.post("/", data={"token": TOKEN})
            assert "store is full" in browser.get("/").text

        fill(disk)
        job.stop(now=True)
        wait_for(lambda: gang.gang.order == "kill")
        gang.obey_kill()
        assert job.wait(60).state == "stopped"
        fill(disk)
        job.delete()
        assert [status.id for status in served.client.jobs()] == [other.id]

        os.remove(disk / "filler")
        wait_for(lambda: (status := other.status()).step == 2 and status.reason_code is None)
        assert [line.text for line in other.logs()] == lines


@pytest.mark.system
@pytest.mark.processes
def test_a_job_can_be_stopped_and_deleted_and_the_others_lose_nothing(tmp_path):
    script = 'mount -t tmpfs -o size=64m tmpfs "$1" && exec "$0" -m "$2" "$1"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        sys.executable,
        tmp_path,
        __name__,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    stop_and_delete_on_a_full_disk(Path(sys.argv[1]))
