import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from meshwright.data import digests, files, open_splits, tokenizing, work_units
from meshwright.data.splits import help_tokenize
from meshwright.data.tokenizing import Share
from meshwright.events import Tokenizing
from meshwright.spec import InputError
from tests.trainer.data.corpora import data_job, opened
from tests.trainer.hub.folders import write_lines


@pytest.fixture
def corpus(tmp_path):
    for number in range(6):
        write_lines(
            tmp_path / "corpus" / f"{number}.jsonl", [{"text": f"{number} and {i}"} for i in range(50)]
        )
    return tmp_path / "corpus"


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files that are tokenized, in order."""
    names = []

    def watched(settings, unit, advance):
        work_units.tokenize(settings, unit, advance)
        names.append(unit.files[0].path.stem)

    monkeypatch.setattr(tokenizing, "tokenize", watched)
    return names


def test_only_what_the_cache_lacks_is_tokenized(corpus, tmp_path, tokenized):
    cache = {"cache": str(tmp_path / "cache")}
    whole = (corpus / "4.jsonl").read_bytes()
    (corpus / "4.jsonl").write_text("broken")
    with pytest.raises(InputError):
        opened(corpus, **cache)
    (corpus / "4.jsonl").write_bytes(whole)
    first = opened(corpus, **cache)
    assert tokenized == list("012345")

    moved = opened(shutil.move(corpus, tmp_path / "moved"), **cache, sequence_length=50)
    assert (len(tokenized), moved.fingerprint) == (6, first.fingerprint)

    first.train.parts[2][0].unlink()
    first.train.parts[3][0].write_bytes(first.train.parts[3][0].read_bytes()[:-1])
    assert opened(tmp_path / "moved", **cache).fingerprint == first.fingerprint
    assert tokenized[6:] == ["2", "3"]


def test_helpers_take_their_shares_and_the_lead_all_that_is_left(corpus, tmp_path, tokenized):
    spec = data_job(corpus, cache=str(tmp_path / "cache"))

    help_tokenize(spec, Share(1, 3, only_helps=True))
    splits = open_splits(spec, Share(0, 3))

    assert tokenized == list("140352")
    np.testing.assert_equal(list(splits.train), list(opened(corpus).train))


def test_a_large_file_is_read_for_its_digest_once_until_it_changes(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_WORTH_A_NOTE_BYTES", 0)
    monkeypatch.setattr(files, "_SETTLED_SECONDS", -1)
    read, real = [], digests.hashlib.file_digest
    monkeypatch.setattr(digests.hashlib, "file_digest", lambda f, name: read.append(f.name) or real(f, name))
    before = [opened(corpus, cache=str(tmp_path / "cache")).fingerprint for _ in range(2)]
    assert len(read) == 6

    (corpus / "1.jsonl").write_text((corpus / "1.jsonl").read_text().replace("and", "not"))

    assert opened(corpus, cache=str(tmp_path / "cache")).fingerprint not in before
    assert read[6:] == [str(corpus / "1.jsonl")]


def test_a_file_that_changes_while_it_is_read_is_not_cached(corpus, tmp_path, monkeypatch):
    def late(settings, unit, advance):
        unit.files[0].path.write_text('{"text": "other"}\n')
        work_units.tokenize(settings, unit, advance)

    monkeypatch.setattr(tokenizing, "tokenize", late)
    with pytest.raises(InputError, match="changed while it was read"):
        opened(corpus, cache=str(tmp_path / "cache"))
    assert list(tmp_path.glob("cache/*/parts/*")) == []


@pytest.mark.processes
@pytest.mark.slow
def test_tokenizing_in_processes_goes_on_after_a_kill_and_tells_its_progress(tmp_path):
    for number in range(12):
        write_lines(
            tmp_path / "corpus" / f"{number}.jsonl", [{"text": f"{number} {i} " * 5} for i in range(60_000)]
        )
    spec = data_job(tmp_path / "corpus", cache=str(tmp_path / "cache"))
    program = (
        "import json, sys; from meshwright.data import open_splits; from meshwright.spec import parse_job; "
        "open_splits(parse_job(json.loads(sys.argv[1])))"
    )
    with subprocess.Popen([sys.executable, "-c", program, json.dumps(spec.document())]) as process:
        while not list(tmp_path.glob("cache/*/parts/[!.]*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    events = []

    splits = open_splits(spec, Share(report=events.append))

    total = sum(file.stat().st_size for file in (tmp_path / "corpus").iterdir())
    assert 0 < events[0].done_bytes < total
    assert events[-1] == Tokenizing("data.train", total, total)
    assert splits.train.facts["documents"] == 720_000
