"""The commands that serve other tools: CSV, the schema, completion and profiles."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest

from meshwright.events import Progress, Started
from meshwright.launch.profiles import ProfileError
from meshwright.spec import InputError, read_document
from meshwright_client import ServiceError
from tests.service.command_line import in_process, one_line
from tests.service.fakes import TOKEN, step, wait_for

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _found(served, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_ADDRESS", served.ports.api_address)
    monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)


def test_metrics_as_csv(served):
    job = served.finished(step(1, 1 / 3), step(2, eval_loss=0.5, metrics={"a,b": 7.0}, memory_bytes=2**40))
    first, second = csv.DictReader(io.StringIO(in_process("metrics", job.id, "--csv").stdout))
    assert (float(first["loss"]), first["eval_loss"], first["metrics.a,b"]) == (1 / 3, "", "")
    assert (second["step"], second["metrics.a,b"], second["memory_bytes"]) == ("2", "7.0", str(2**40))
    assert "--csv" in one_line(in_process("metrics", job.id, "--csv", "--json"), 2)


def test_the_schema_takes_the_examples_and_not_a_misspelt_key():
    validator = jsonschema.Draft202012Validator(json.loads(in_process("schema").stdout))
    jobs = [read_document(path) for path in (ROOT / "examples").rglob("*.yaml")]
    assert [list(validator.iter_errors(job)) for job in jobs] == [[]] * 10
    assert not validator.is_valid(jobs[0] | {"trainign": {}})


def test_bash_completes_commands_flags_and_job_ids(served, tmp_path):
    job = served.finished(name="$(touch ran)")

    def complete(*words, **variables):
        script = (
            'meshwright --install-completion >/dev/null; source ~/.bashrc; COMP_WORDS=(meshwright "$@"); '
        )
        script += 'COMP_CWORD=$#; _meshwright_completion meshwright; echo "${COMPREPLY[*]}"'
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"HOME": str(tmp_path), "PATH": path} | variables
        command = ["bash", "-c", script, "bash", *words]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.stderr == ""
        return result.stdout.split()

    assert complete("pro") == ["profile"]
    assert complete("metrics", "--c") == ["--csv"]
    assert complete("status", "j") == [job.id]
    assert complete("status", "j", MESHWRIGHT_ADDRESS="127.0.0.1:1") == []


def test_a_profile_lasts_three_steps_and_is_laid_out_for_xprof_and_perfetto(served, tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("host.xplane.pb", b"planes")
        archive.writestr("host.trace.json.gz", gzip.compress(b'{"metadata": {}, "traceEvents": [1]}'))
    served.cluster.profile_pieces = [file.getvalue()[:50], file.getvalue()[50:]]
    job, gang = served.start(resources={"hosts": 2})
    gang.emit(Progress("stepping", 1, step_seconds=4.0), Started(0))
    wait_for(lambda: job.status().state == "running")

    folder = job.profile(tmp_path / "logs", rank=1)

    assert (served.cluster.profiled, folder.parent) == ((1, 12), tmp_path / "logs" / "plugins" / "profile")
    assert (folder / "host.xplane.pb").read_bytes() == b"planes"
    assert json.loads(gzip.decompress((folder / "perfetto.json.gz").read_bytes())) == {"traceEvents": [1]}


def test_a_profile_that_cannot_be_had_says_why_and_leaves_no_folder(served, tmp_path):
    job, gang = served.start()
    with pytest.raises(ServiceError, match=r"is starting\. Only a running job"):
        job.profile(tmp_path / "logs")
    gang.emit(Started(0))
    wait_for(lambda: job.status().state == "running")
    for options, field in (({"rank": 1}, "rank"), ({"seconds": 61}, "seconds"), ({"seconds": -1}, "seconds")):
        with pytest.raises(InputError, match=f"^{field}: "):
            job.profile(tmp_path / "logs", **options)
    served.cluster.profile_pieces = ProfileError("The worker ended.")
    assert (
        one_line(in_process("profile", job.id, "--out", tmp_path / "logs"), 1)
        == "error: Rank 0: The worker ended.\n"
    )
    assert not (tmp_path / "logs").exists()
