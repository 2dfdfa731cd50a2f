"""The tutorial, as it is written, in a shell with nothing but loopback."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.processes import LOOPBACK_ONLY, one_cluster_at_a_time
from tests.examples.test_docs import ROOT, blocks

pytestmark = [pytest.mark.system, pytest.mark.processes, one_cluster_at_a_time]

# What the reader does between two blocks: wait until the curve grows.
WATCH = """
steps() { meshwright metrics $ID --json | wc -l; }
seen=$(steps)
until [ $(steps) -gt $seen ]; do sleep 1; done
meshwright status $ID --json >> seen.jsonl
"""


def test_the_tutorial_runs(tmp_path):
    page = ROOT / "docs" / "tutorials" / "first-job.md"
    serve, submit, look, resume, clean_up = blocks("sh", page)
    (tmp_path / "job.yaml").write_text(*blocks("yaml", page))
    (client,) = blocks("python", ROOT / "docs" / "reference" / "api.md")
    (tmp_path / "client.py").write_text(client.replace("examples/", f"{ROOT}/examples/"))
    start = f'{serve.strip()} > served & trap "kill $!; wait" EXIT\n'
    start += "until grep -qs Serving served; do sleep 1; done"
    script = "\n".join([start, submit, WATCH, look, resume, WATCH, clean_up, "python client.py > printed"])
    variables = {
        "MESHWRIGHT_HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    result = subprocess.run(
        [*LOOPBACK_ONLY, "timeout", "800", "bash", "-e", "-c", script],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    before, after = (tmp_path / "seen.jsonl").read_text().splitlines()
    assert ('"fsdp": 2' in before, '"tensor": 2' in after) == (True, True)
    rows = list(csv.DictReader((tmp_path / "first.csv").read_text().splitlines()))
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert len(list(tmp_path.glob("profile-*/plugins/profile/*/*.xplane.pb"))) == 1
    assert (tmp_path / "printed").read_text().split()[-2] == "succeeded"
