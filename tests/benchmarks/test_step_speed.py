"""The race runs, and says when a peer does not. Nothing here is held to a time."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.step_speed.work import prepare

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


def test_flops_count_attention_only_within_documents(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    whole, packed = (prepare(str(tmp_path / "job.yaml"), "f32", 1, mean, tmp_path) for mean in (None, 6))
    segments = np.load(packed.rows)["segment_ids"].reshape(-1, 32)
    earlier = (
        np.tril((segments[:, :, None] == segments[:, None]) & (segments[:, None] > 0), -1).sum(-1).mean()
    )

    # A pair of tokens costs two products of width 32, at 6 FLOPs each. In a whole row, `earlier` is 15.5.
    assert whole.flops_per_token == whole.spec.model.architecture().flops_per_token(32)
    assert (whole.flops_per_token - packed.flops_per_token) / (12 * 32) == pytest.approx(
        15.5 - earlier, abs=1e-6
    )
    assert earlier < 8
