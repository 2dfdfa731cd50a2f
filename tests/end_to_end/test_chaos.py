"""Samples of the chaos run and of the hostile jobs, each in namespaces of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.processes import one_cluster_at_a_time

pytestmark = [pytest.mark.processes, pytest.mark.system, pytest.mark.timeout(1800), one_cluster_at_a_time]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kinds", "flags"), [("11", []), ("7", ["--bucket"])])
def test_after_one_fault_of_each_kind_the_losses_are_those_of_an_undisturbed_run(kinds, flags):
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults", kinds, "--steps", "500", *flags]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()  # Unlike a kill, this lets it end its cluster.

    assert process.returncode == 0, output
    assert f"{kinds} faults in" in output


@pytest.mark.exhaustive
def test_hostile_jobs_are_refused_or_fail_alone_beside_a_healthy_one():
    command = [sys.executable, "-m", "benchmarks.hostile_jobs", "--jobs", "30", "--untimed"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "The healthy job has a row for each" in done.stdout
