"""What a training worker does before its first step. It runs here, up to the loop."""

import collections
import shutil
import types

import jax
import pytest

from meshwright.events import Notice, Prepared
from meshwright.launch import Assignment
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, apply_overrides, parse_job
from meshwright.storage import CheckpointDirectory, Manifest, StorageError
from meshwright.worker import prepare, train
from tests.trainer.jobs import attempt, tiny_job

SETTINGS = {"training.steps": 4, "checkpoint.every_steps": 2}


def job(directory, overrides=None):
    return tiny_job(SETTINGS | {"checkpoint.directory": str(directory)} | (overrides or {}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A directory with checkpoints at steps 2 and 4."""
    attempt(job(folder := tmp_path_factory.mktemp("saved")))
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.fixture
def calls(monkeypatch):
    counts = collections.Counter()
    for owner, name in ((train, "prepare"), (prepare, "settle_model"), (Manifest, "read")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, name=name, real=real: counts.update([name]) or real(*x))
    return counts


@pytest.fixture
def start_worker(monkeypatch):
    """Gives the step that the loop would go on from, and the worker's events."""
    monkeypatch.setattr(train, "run_attempt", lambda program, splits, claim, start, *_: start and start.step)
    monkeypatch.setattr(train, "_prove_kernels", lambda *_: None)
    monkeypatch.setattr(train, "make_mesh", lambda *_, **__: make_mesh(devices=jax.devices()[:1]))

    def start(document, is_prepared=True):
        spec, events = parse_job(document, may_be_prepared=True), []
        assignment = Assignment("train", document, is_prepared=is_prepared)
        channel = types.SimpleNamespace(held=tuple, wants_to_stop=bool)
        return train._train(spec, assignment, 99, channel, events.append), events

    return start


def test_a_restart_prepares_nothing_and_reads_its_manifest_before_and_after_its_claim(
    run, calls, start_worker
):
    document = job(run, {"training.steps": 6}).document()

    step, events = start_worker(document)

    assert (step, events[0], calls) == (4, Prepared(document), {"read": 2})


def test_a_job_with_no_service_is_prepared_once(run, calls, start_worker):
    step, events = start_worker(job(run, {"training.steps": 6}).document(), is_prepared=False)

    assert (step, calls) == (4, {"prepare": 1, "settle_model": 1, "read": 2})
    assert sum(isinstance(event, Notice) and "Going on from step 4" in event.text for event in events) == 1


def test_a_job_from_an_earlier_release_is_prepared_again_if_it_leaves_a_key_open(run, calls, start_worker):
    document = job(run, {"training.steps": 6, "checkpoint.start_from.path": "/gone"}).document()

    step, events = start_worker(apply_overrides(document, {"model.dropout": None}))

    (prepared,) = (event.spec for event in events if isinstance(event, Prepared))
    assert (step, calls["prepare"], prepared["model"]["dropout"]) == (4, 1, 0)


def test_a_job_that_is_refused_leaves_a_running_attempt_its_claim(run, start_worker, monkeypatch):
    with pytest.raises(InputError, match=r"training\.seed: the job was trained with 0"):
        start_worker(job(run, {"training.steps": 6, "training.seed": 1}).document())
    assert CheckpointDirectory(run).highest() == 1

    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=1, free=0))
    with pytest.raises(StorageError, match="a checkpoint takes"):
        start_worker(job(run / "new").document())
    assert not (run / "new").exists()


@pytest.fixture
def late_run(saved, tmp_path, monkeypatch):
    """An empty directory, in which another run's checkpoints appear just before the claim."""
    monkeypatch.setattr(train, "check_room", lambda *_: shutil.copytree(saved, tmp_path / "late"))
    return tmp_path / "late"


def test_a_checkpoint_that_is_committed_just_before_the_claim_is_used(late_run, start_worker):
    assert start_worker(job(late_run, {"training.steps": 6}).document())[0] == 4


@pytest.mark.parametrize(
    ("overrides", "refusal"),
    [({"model.layers": 1}, r"model\.layers: the job was trained with 2"), ({"training.steps": 3}, "already")],
)
def test_a_checkpoint_that_is_committed_just_before_the_claim_is_checked(
    late_run, start_worker, overrides, refusal
):
    with pytest.raises(InputError, match=refusal):
        start_worker(job(late_run, overrides).document())


def test_a_late_checkpoint_that_changes_the_steps_of_the_epochs_costs_one_attempt(
    late_run, start_worker, monkeypatch
):
    epochs = {"training.steps": None, "training.epochs": 1, "training.batch_size": 4}
    document = job(late_run, epochs).document()
    with pytest.raises(StorageError, match="another run has just saved"):
        start_worker(document)

    monkeypatch.setattr(train, "check_room", lambda *_: None)
    assert start_worker(document)[0] == 4
