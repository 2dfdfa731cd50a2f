"""`meshwright data`, and the figures behind it."""

import json

import pytest

from meshwright.data import open_splits
from meshwright.data.description import describe
from tests.service.command_line import meshwright, objects, one_line
from tests.trainer.data.corpora import data_job
from tests.trainer.hub.folders import write_lines

PAIRS = [{"prompt": "when? ", "completion": text} for text in ("six", "ten\x1b[2J", "", "x" * 30, "six")]


def described(train, **data):
    spec = data_job(train, **data)
    return describe(spec, open_splits(spec), examples=2)


def test_the_figures_are_those_of_the_rows(tmp_path):
    found = described(write_lines(tmp_path / "a.jsonl", PAIRS), sequence_length=20)

    assert (found.documents, found.tokens, found.trained_tokens) == (4, 9 + 13 + 21 + 9, 3 + 7 + 15 + 3)
    assert (found.rows, found.steps_per_epoch, found.padding) == (3, 1, pytest.approx(1 - 48 / 60))
    assert found.sources[0]["lengths"] == {"shortest": 9, "median": 9, "90%": 36, "99%": 36, "longest": 36}
    assert found.notices[0].endswith("skipped: 1 empty. Records cut short at data.sequence_length: 1.")
    assert found.examples[0] == [("when? ", False), ("six", True)]


def test_held_out_documents_that_are_also_trained_on_are_counted(tmp_path):
    train = write_lines(tmp_path / "a.jsonl", PAIRS)
    held_out = write_lines(tmp_path / "b.jsonl", [PAIRS[1], {"prompt": "when? ", "completion": "two"}])
    (tmp_path / "one.txt").write_text("a text that is divided " * 9)

    assert described(train, eval=held_out).notices[-1].startswith("1 of 2 held-out documents are also in")
    assert described(train, eval_fraction=0.14).held_out_in_training == 1
    assert described(tmp_path / "one.txt", eval_fraction=0.5).held_out_in_training == 0


@pytest.mark.processes
def test_the_command_shows_the_figures_and_then_the_examples(tmp_path):
    write_lines(tmp_path / "a.jsonl", PAIRS)
    job = {"model": {}, "data": {"train": "a.jsonl"}, "training": {"epochs": 1}}
    (path := tmp_path / "job.json").write_text(json.dumps(job))

    figures, *examples = objects(meshwright("data", path, "--json", "--examples", 2))
    shown = meshwright("data", path).stdout

    assert (figures["documents"], figures["trained_tokens"], len(examples)) == (4, 43, 2)
    assert examples[0] == {"text": "when? six", "trained": "six"}
    assert "when? \u27e6ten\\x1b[2J\u27e7" in shown
    assert "reads no files" in one_line(
        meshwright("data", path, "--set", "data.train=builtin:random", "--set", "training.steps=1"), 2
    )
