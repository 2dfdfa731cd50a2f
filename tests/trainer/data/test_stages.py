"""Runs of epochs, chosen lengths, and resumes that change the data."""

import collections
import re

import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.data.tokenizing import Share
from meshwright.events import Started
from meshwright.spec import InputError, parse_job
from meshwright.storage import CheckpointDirectory
from meshwright.training import run
from meshwright.training.schedule import learning_rate
from meshwright.worker.prepare import open_inputs, prepare
from tests.trainer.data.test_chats import chat
from tests.trainer.hub.folders import write_lines, write_tokenizer
from tests.trainer.jobs import attempt, losses_of, tiny_document, tiny_job


@pytest.fixture
def seen(monkeypatch):
    """The pairs that steps were given, in order."""
    found, real = [], run.run_steps

    def watched(program, state, batches, *rest):
        given = []

        def remembered():
            for batch in batches:
                given.append(np.asarray(batch.targets * (batch.weights > 0)))
                yield batch

        for done in real(program, state, remembered(), *rest):
            found.extend(re.findall(r"[a-z]\d+", bytes(given.pop(0).ravel().tolist()).decode()))
            yield done

    monkeypatch.setattr(run, "run_steps", watched)
    return found


def pairs(folder, letter, count):
    """One fills a row of 23."""
    records = [{"prompt": "?" * 16, "completion": f"{letter}{number}."} for number in range(count)]
    return write_lines(folder / f"{letter}.jsonl", records)


@pytest.fixture
def job(tmp_path):
    def make(train, settings, **mesh):
        return tiny_job(
            {"data.train": train, "checkpoint.directory": str(tmp_path / "run"), **settings}, **mesh
        )

    return make


def notes_of(spec):
    return " ".join(prepare(spec, open_splits(spec), None).notes)


@pytest.mark.slow
def test_with_two_epochs_each_example_is_trained_on_twice_across_meshes_and_resumes(job, tmp_path, seen):
    train, twice = pairs(tmp_path, "a", 45), {"training.epochs": 2}

    events = attempt(job(train, twice, fsdp=2, tensor=2), stop_after=1)
    assert events[-1].stopped
    events += attempt(job(train, twice))

    assert collections.Counter(seen) == {f"a{number}": 2 for number in range(45)}
    assert (list(losses_of(events)), events[-1].stopped) == (list(range(1, 13)), False)
    assert "Raise training.epochs" in notes_of(job(train, twice))
    events = attempt(job(train, {"training.epochs": 3}))
    assert (set(collections.Counter(seen).values()), events[-1].step) == ({3}, 18)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"training.epochs": 0.5}, 2), ({"training.batch_size": 21}, 2), ({"data.skip_steps": [[2, 3]]}, 4)],
)
def test_the_steps_are_counted_from_the_rows(job, tmp_path, settings, steps):
    spec = job(pairs(tmp_path, "a", 21), {"training.epochs": 2} | settings)
    assert prepare(spec, open_splits(spec), None).spec.steps == steps


def test_a_decay_that_ends_within_a_share_of_the_epochs_is_refused(job, tmp_path):
    settings = {"training.epochs": 2, "optimizer.warmup_fraction": 0.5, "optimizer.decay_steps": 2}
    with pytest.raises(InputError, match=r"must come after optimizer\.warmup_fraction\. Use 4 or more"):
        notes_of(job(pairs(tmp_path, "a", 24), settings))


def test_warm_up_is_a_share_of_the_run():
    spec = tiny_job({"training.steps": 40, "optimizer.warmup_fraction": 0.25})
    assert [float(learning_rate(spec, np.int32(step))) for step in (5, 10)] == pytest.approx([1.5e-3, 3e-3])


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("training", {"epochs": 2}, "training.epochs: training.steps is given too"),
        ("training", {"steps": None}, "training.steps: this key is required. Give it, or training.epochs"),
        ("optimizer", {"warmup_fraction": 0.1}, "warmup_steps is given too"),
    ],
)
def test_keys_that_stand_in_place_of_each_other_are_refused_together(section, values, message):
    document = tiny_document()
    with pytest.raises(InputError, match=message):
        parse_job(document | {section: document[section] | values})


@pytest.mark.parametrize(
    ("answer", "model", "length"),
    [
        (5, {}, 256),
        (400, {}, 512),
        (400, {"max_length": 300}, 300),
        (5, {"family": "gpt2", "kv_heads": 4, "max_length": 64}, 64),
    ],
)
def test_a_new_jobs_rows_hold_its_longest_chat_up_to_the_models_context(job, tmp_path, answer, model, length):
    train = write_lines(tmp_path / "a.jsonl", [{"messages": chat("a?", "x" * size)} for size in (3, answer)])
    settings = {
        "data.sequence_length": None,
        "data.tokenizer": write_tokenizer(tmp_path / "t"),
        "model.vocab_size": 300,
    }

    spec, _ = open_inputs(
        job(train, settings | {f"model.{key}": value for key, value in model.items()}), Share()
    )

    assert spec.document()["data"]["sequence_length"] == length


@pytest.mark.slow
def test_a_resume_keeps_its_length_and_with_another_begins_a_new_epoch(job, tmp_path, seen):
    train = pairs(tmp_path, "a", 20)
    attempt(job(train, {"training.steps": 4}))
    assert open_inputs(job(train, {"data.sequence_length": None}), Share())[0].data.sequence_length == 23
    longer = job(train, {"data.sequence_length": 40, "training.epochs": 2})
    assert "was 23, and is now 40. Each source begins a new epoch" in notes_of(longer)
    seen.clear()

    events = attempt(longer)

    assert (Started(4) in events, sorted(seen)) == (True, sorted(f"a{number}" for number in range(20)))


@pytest.mark.parametrize("first", [["a"], ["a", "b"]], ids=["alone", "mixed"])
@pytest.mark.slow
def test_a_source_joins_and_each_old_one_keeps_its_place(job, tmp_path, seen, first):
    def mixture(letters, steps):
        train = [{"path": pairs(tmp_path, letter, 24), "weight": 1} for letter in letters]
        return job(train if len(train) > 1 else train[0]["path"], {"training.steps": steps})

    attempt(mixture(first, len(first)))
    then = mixture(["c", *first], len(first) + 2 * (len(first) + 1))
    assert re.search(r"c\.jsonl joins the mixture after step \d", notes_of(then))

    attempt(then)

    assert sorted(x for x in seen if x[0] != "c") == sorted(f"{x}{n}" for x in first for n in range(24))
    assert len({x for x in seen if x[0] == "c"}) == 16


@pytest.mark.slow
def test_other_tokens_stop_a_resume_until_the_named_key_accepts_just_those(job, tmp_path, seen):
    attempt(job(pairs(tmp_path, "a", 12), {"training.steps": 2}))
    with pytest.raises(InputError, match="not the text") as refusal:
        attempt(job(edited := pairs(tmp_path, "b", 16), {"training.steps": 4}))
    key, value = re.search(r"set (data\.\w+)=(\w+)", str(refusal.value)).groups()
    seen.clear()

    events = attempt(job(edited, {"training.epochs": 1, key: value}))

    assert (Started(2) in events, sorted(seen)) == (True, sorted(f"b{number}" for number in range(16)))
    assert CheckpointDirectory(tmp_path / "run").starting_point().step == 4
    with pytest.raises(InputError, match="not the text"):
        attempt(job(pairs(tmp_path, "c", 16), {"training.steps": 6, key: value}))
