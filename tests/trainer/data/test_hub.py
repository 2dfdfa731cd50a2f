"""Data sets on the Hub."""

import json
import shutil

import pytest

from meshwright.data.sources import at_commits
from meshwright.data.tokenizing import Share
from meshwright.spec import InputError, parse_job
from meshwright.worker.prepare import open_inputs
from tests.trainer.data.corpora import data_job, opened, texts
from tests.trainer.jobs import attempt

NAME = "harbour/tides"
URL = f"hf://datasets/{NAME}"
CARD = b"""---
configs:
- config_name: north
  default: true
  data_files:
  - {split: train, path: n/a-*}
  - {split: validation, path: [n/b-0.jsonl]}
  - {split: test_hard, path: n/c-*}
- {config_name: south, data_dir: s}
---
About these tides.
"""


def named(*paths):
    return {path: json.dumps({"text": path}).encode() for path in paths}


def carded(data_files, *paths):
    card = f"---\nconfigs: [{{config_name: default, data_files: {data_files}}}]\n---\n"
    return {"README.md": card.encode()} | named(*paths)


WITH_CARD = {"README.md": CARD} | named(
    "n/a-0.jsonl", "n/a-1.jsonl", "n/b-0.jsonl", "n/c-0.jsonl", "s/train.jsonl", "s/test.jsonl"
)
WITHOUT = {"README.md": b"Tides.", "make.py": b"pass"} | named("data/train-0.jsonl", "data/test-0.jsonl")


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        (WITH_CARD, {}, ["n/a-0.jsonl", "n/a-1.jsonl"]),
        (WITH_CARD, {"split": "test_hard"}, ["n/c-0.jsonl"]),
        (WITH_CARD, {"subset": "south"}, ["s/train.jsonl"]),
        (WITH_CARD, {"subset": "south", "split": "test"}, ["s/test.jsonl"]),
        (WITH_CARD, {"path": f"{URL}@main/n/b*"}, ["n/b-0.jsonl"]),
        (WITHOUT, {}, ["data/train-0.jsonl"]),
        (named("all.jsonl"), {"split": "train"}, ["all.jsonl"]),
        (named("all.jsonl", "test.jsonl"), {}, ["all.jsonl"]),
        (named("train.jsonl", "sample.jsonl", "test.csv", "dev.csv"), {}, ["train.jsonl"]),
        (named("dev/a.jsonl", "ops/a.jsonl"), {"subset": "dev"}, ["dev/a.jsonl"]),
        (
            carded("{train: d/**.jsonl, test: t}", "d/a.jsonl", "d/e/b.jsonl"),
            {},
            ["d/a.jsonl", "d/e/b.jsonl"],
        ),
        (carded("[{split: train, path: d/*}]", "d/a.jsonl", "d/README.md", "d/b.png"), {}, ["d/a.jsonl"]),
    ],
)
def test_only_the_files_of_one_subsets_split_are_fetched(hub, tmp_path, files, source, expected):
    hub.push(NAME, files)

    assert texts(opened([{"path": URL, **source}], cache=str(tmp_path / "cache")).train) == expected
    assert {path.split("/", 6)[6] for path in hub.requests if "/resolve/" in path} - {"README.md"} == {
        *expected
    }


@pytest.mark.parametrize(("files", "expected"), [(WITH_CARD, "n/b-0.jsonl"), (WITHOUT, "data/test-0.jsonl")])
def test_evaluation_takes_the_validation_split_or_else_the_test_split(hub, files, expected):
    hub.push(NAME, files)
    assert texts(opened(URL, eval=URL).held_out) == [expected]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"train": [{"path": URL, "split": "dev"}]},
            "split: .* has no split dev. Use train, validation or test_hard",
        ),
        ({"train": [{"path": URL, "subset": "east"}]}, "subset: .* has no subset east. Use north or south"),
        ({"train": [{"path": URL, "revision": "v9"}]}, r"data\.train\.revision: .* has no revision v9"),
        ({"train": f"{URL}s"}, "does not give .*tidess. .* needs HF_TOKEN"),
        ({"train": URL, "eval": f"{URL}-plain"}, "has no validation or test split"),
        ({"train": "hf://harbour/tides"}, "expected a data set as hf://datasets/OWNER/NAME"),
    ],
)
def test_what_a_data_set_lacks_is_named(hub, data, message):
    hub.push(NAME, WITH_CARD)
    hub.push(f"{NAME}-plain", named("all.jsonl"))
    with pytest.raises(InputError, match=message):
        opened(**data)


def test_each_entry_of_one_data_set_keeps_its_own_commit(hub):
    old, new = (hub.push(NAME, named("train.jsonl", name)) for name in ("test.jsonl", "dev.jsonl"))
    asked = data_job(URL, eval=[{"path": URL, "revision": old}])
    first = at_commits(asked, None)
    hub.push(NAME, named("train.jsonl"))

    data = at_commits(asked, first).data

    assert (data.train[0].revision, data.eval[0].revision) == (new, old)


def test_a_job_keeps_its_commit_and_once_prepared_needs_no_hub(hub, tmp_path):
    commit = hub.push(NAME, named("first.jsonl"))
    asked = data_job(URL, sequence_length=23).replace("checkpoint", directory=str(tmp_path / "run"))
    prepared, _ = open_inputs(asked.replace("training", steps=1), Share())
    attempt(prepared)
    hub.push(NAME, named("second.jsonl"))
    hub.requests.clear()
    shutil.rmtree(tmp_path / "hub-cache")

    for spec in (parse_job(prepared.document()), asked):
        spec, splits = open_inputs(spec, Share())
        assert (spec.data.train[0].revision, texts(splits.train), hub.requests) == (
            commit,
            ["first.jsonl"],
            [],
        )
    assert texts(opened([{"path": URL, "revision": "main"}]).train) == ["second.jsonl"]
