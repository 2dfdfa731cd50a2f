"""The race runs, and says when a peer does not. Nothing here is held to a time."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.processes]

JOB = """
model: {family: gpt2, layers: 1, width: 32, heads: 2, vocab_size: 300}
data: {train: "builtin:random", sequence_length: 32}
training: {steps: 1, batch_size: 2}
"""


def test_each_peer_gets_a_row_and_one_that_fails_stops_no_other(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    options = ["--rounds=1", "--precision=f32", "--document-tokens=10", "--torch-python=false"]
    command = [sys.executable, "-m", "benchmarks.step_speed", tmp_path / "job.yaml", *options]
    done = subprocess.run([*command, "--only", "eager", "scanned"], capture_output=True, text=True)

    rows = [line.split(" | ") for line in done.stdout.splitlines() if " | jax " in line]
    assert [row[0] for row in rows] == ["| Meshwright", "| plain JAX, scanned"]
    assert float(rows[0][2]) == pytest.approx(float(rows[1][2]), abs=0.1)
    assert (done.returncode, "PyTorch, eager failed" in done.stderr) == (1, True)


def test_a_model_that_the_peers_lack_is_refused(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB.replace("layers: 1", "layers: 1, dropout: 0.1"))
    command = [sys.executable, "-m", "benchmarks.step_speed", tmp_path / "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("model.dropout: ")
