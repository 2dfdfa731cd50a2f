"""Checkpoints and data on a real S3 server."""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import meshwright as mw
from benchmarks.data_speed.bucket import take_steps, write_corpus
from benchmarks.data_speed.proxy import delaying
from meshwright.data import open_splits
from meshwright.data.batches import shuffled
from meshwright.events import Notice
from meshwright.spec import InputError
from meshwright.storage import (
    BucketPath,
    CheckpointDirectory,
    CheckpointError,
    Manifest,
    StorageError,
    find_files,
    locate,
)
from meshwright.storage.sources import find_objects
from tests.seaweedfs import BUCKET
from tests.trainer.data.corpora import data_job, pieces
from tests.trainer.jobs import attempt, losses_of, tiny_document, tiny_job

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("s3")]


def test_one_of_many_claims_wins_each_number_and_an_old_attempt_changes_nothing(server):
    directory = CheckpointDirectory(f"{BUCKET}/claims")
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        claims = sorted(pool.map(lambda _: directory.claim(), range(6)), key=lambda claim: claim.number)
    for step in (1, 2):
        claims[-1].commit(Manifest(step, {}, 0, "", {}, {}))
    (directory.path / "notes.txt").write_whole("mine")

    for harm in (lambda: claims[0].commit(Manifest(3, {}, 0, "", {}, {})), lambda: claims[0].prune(1)):
        with pytest.raises(CheckpointError, match="newer attempt"):
            harm()

    assert [claim.number for claim in claims] == [1, 2, 3, 4, 5, 6]
    assert [checkpoint.step for checkpoint in directory.checkpoints()] == [1, 2]
    directory.delete()
    assert directory.path.files() == ["notes.txt"]


def test_a_source_names_the_same_files_as_it_would_in_a_folder(server, tmp_path):
    names = ["a.txt", "a/z.txt", "b 100%2F.txt", "c.md", "deep/er/d.txt", ".hidden", "deep/.git/e.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    locate(f"{BUCKET}/globs").take(tmp_path, names)

    for source in ("", "/a.txt", "/*.txt", "/**/*.txt", "/d*", "/[ab]*", "/deep/"):
        found, _ = find_objects("data.train", locate(f"{BUCKET}/globs{source}"))
        expected, _ = find_files("data.train", f"{tmp_path}{source}")
        assert [each.path.read_bytes() for each in found] == [path.read_bytes() for path in expected], source
    with pytest.raises(InputError, match=r"data\.train: .*/glob matches no object"):
        find_objects("data.train", locate(f"{BUCKET}/glob"))


def test_sorted_parquet_files_give_mixed_batches_and_a_host_reads_little_but_its_rows(
    server, tmp_path, monkeypatch
):
    for source in range(200):
        table = pyarrow.table({"text": [chr(0x100 + source) * (150 + 7 * i) for i in range(40)]})
        pyarrow.parquet.write_table(table, tmp_path / f"{source:03d}.parquet")
    locate(f"{BUCKET}/sorted").take(tmp_path, os.listdir(tmp_path))
    spec = data_job(f"{BUCKET}/sorted", cache=f"{BUCKET}/cache", sequence_length=2048)
    first, read, real = open_splits(spec), [], BucketPath.read_range
    monkeypatch.setattr(BucketPath, "read_range", lambda *a: read.append((a[0], len(x := real(*a)))) or x)
    monkeypatch.setattr(BucketPath, "take", lambda *_: pytest.fail("A restart wrote to the cache."))

    splits = open_splits(spec)
    at_start, order = sum(size for _, size in read), shuffled(len(splits.train), seed=0)
    # This host has 8 of each batch's 32 rows.
    batches = [splits.train.read([order(32 * step + row) for row in range(8)]) for step in range(20)]

    assert splits.fingerprint == first.fingerprint
    assert not any("sorted" in path.key for path, _ in read)
    assert at_start < 20_000
    assert 1 < (sum(size for _, size in read) - at_start) / (20 * 8 * 2048) < 1.1
    texts = [[bytes(tokens).decode(errors="ignore") for tokens, _ in pieces(rows)] for rows in batches]
    sources = [[ord(text[0]) - 0x100 for text in batch if text] for batch in texts]
    assert all(len(set(batch)) > 0.75 * len(batch) and 60 < np.mean(batch) < 140 for batch in sources)
    assert len(set().union(*sources)) > 185


def test_steps_make_at_most_one_request_for_each_piece_and_none_for_the_index(server, tmp_path, monkeypatch):
    spec = write_corpus(tmp_path, f"{BUCKET}/counted", 10**6, document_tokens=300, length=64)
    open_splits(spec)

    with delaying(server.environment["AWS_ENDPOINT_URL"], 0, tmp_path / "log") as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        run = take_steps(spec, proxy, steps=5, step_seconds=0)

    assert 0 < len(run.requests) <= run.pieces
    assert run.index_requests == 0 < sum("/rows/" in request.target for request in run.opening)


def test_the_store_keeps_a_part_uncompressed_so_that_a_range_of_it_is_cheap(server, tmp_path):
    def stored_bytes():
        return sum(path.stat().st_size for path in server._folder.glob("*.dat"))

    (tmp_path / "part").write_bytes(bytes(size := 2**25 + 5))
    before = stored_bytes()

    locate(f"{BUCKET}/plain").take(tmp_path, ["part"])

    assert stored_bytes() - before >= size


@pytest.mark.processes
def test_a_job_outlives_the_store_and_resumes_from_it_on_another_mesh(server, tmp_path):
    run = f"{BUCKET}/runs/a"
    settings = {"data.train": f"{BUCKET}/text", "checkpoint.directory": run, "checkpoint.every_steps": 4}
    two_hosts = {"resources.hosts": 2, "parallelism.mesh": {"fsdp": 2}, "training.steps": 16}
    (tmp_path / "job.json").write_text(json.dumps(tiny_document(settings | two_hosts)))
    command = [Path(sys.executable).with_name("meshwright"), "train", tmp_path / "job.json", "--json"]
    after = tiny_job(settings, data=2, fsdp=2, tensor=2)

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "step-000000004" in line)
            server.kill()
            next(line for line in process.stderr if "Cannot save" in line)
            with pytest.raises(StorageError):
                attempt(after)
            server.start()
            output, errors = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 0, errors
    before = {row["step"]: row["loss"] for row in map(json.loads, output.splitlines())}

    resumed = losses_of(attempt(after))
    expected = losses_of(attempt(tiny_job({"checkpoint.directory": str(tmp_path / "whole")})))
    assert list(resumed) == [17, 18, 19, 20]
    assert before | resumed == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(
        mw.restore(run)["embedding"], mw.restore(tmp_path / "whole")["embedding"], atol=1e-4
    )

    newest = CheckpointDirectory(run).starting_point()
    newest.verify()
    newest.path.remove(["arrays/step/0"])
    again = attempt(after)
    assert again[0] == Notice(f"{newest.path} is damaged: arrays/step/0 is missing. It is set aside.")
    assert losses_of(again) == resumed


def test_credentials_come_from_a_profile_and_wrong_ones_are_an_outage(server, tmp_path, monkeypatch):
    key, secret = (server.environment[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    (tmp_path / "profiles").write_text(f"[team]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    (tmp_path / "large").write_bytes(content := os.urandom(2**26 + 5))  # It goes up in three parts.
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match=r"checkpoint\.directory: cannot use s3://"):
        attempt(tiny_job({"checkpoint.directory": f"{BUCKET}/refused"}))

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "profiles"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    locate(BUCKET).take(tmp_path, ["large"])

    assert locate(f"{BUCKET}/large").read_bytes() == content
