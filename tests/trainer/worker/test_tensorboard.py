"""Read back by TensorBoard's own code."""

import math
import resource
import signal

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from meshwright.events import Evaluated, Started, Step
from meshwright.storage import CheckpointDirectory, event_files
from meshwright.worker.tensorboard import also_to_tensorboard
from tests.seaweedfs import BUCKET, serving_s3


def scalars(folder, tag="loss"):
    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]


def log(directory, *events):
    heard = []
    with also_to_tensorboard(heard.append, directory.claim()) as report:
        for event in events:
            report(event)
    assert heard == list(events)


def row(number, loss, **measures):
    return Step(number, loss, math.nan, 1.0, 1.0, **measures)


def test_a_later_attempt_takes_the_place_of_the_steps_that_it_goes_back_on(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    log(directory, Started(0), row(1, 5), row(2, 4), row(3, 3), row(4, 2))
    log(directory, row(2, 4), Started(2), row(3, 3.5, eval_loss=0.5, metrics={"top.5": 1e300}))

    assert scalars(tmp_path / "tensorboard") == [(1, 5), (2, 4), (3, 3.5)]
    assert scalars(tmp_path / "tensorboard", "eval_loss") == [(3, 0.5)]
    assert scalars(tmp_path / "tensorboard", "metrics/top.5") == [(3, math.inf)]


def test_the_evaluation_before_training_is_step_0_once_however_often_the_job_begins(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    log(directory, Started(0), Evaluated(9, {"eval_loss.a": 7}), row(1, 5, eval_loss=4))
    log(directory, Started(0), initial := Evaluated(8, {"eval_loss.a": 6}), row(1, 5, eval_loss=3))
    log(directory, initial, Started(1), row(2, 4, eval_loss=2))

    assert scalars(tmp_path / "tensorboard", "eval_loss") == [(0, 8), (1, 3), (2, 2)]
    assert scalars(tmp_path / "tensorboard", "metrics/eval_loss.a") == [(0, 6)]


def test_deleting_removes_our_files_and_no_others(tmp_path):
    log(directory := CheckpointDirectory(tmp_path), Started(0), row(1, 5))
    (theirs := tmp_path / "tensorboard" / "events.out.tfevents.1.host").touch()
    directory.delete()
    assert list(tmp_path.rglob("*")) == [theirs.parent, theirs]


def test_a_full_disk_leaves_no_half_record(tmp_path):
    files, limits = (
        event_files.EventFiles(CheckpointDirectory(tmp_path).path, 1, b""),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    files.append([b""])
    (path,) = (tmp_path / "tensorboard").iterdir()
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
    try:
        with pytest.raises(OSError, match="full"):
            files.append([bytes(2**26)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.stat().st_size == 2 * 16


@pytest.mark.system
def test_in_a_bucket_files_grow_to_a_limit_and_then_others_follow(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_OBJECT_BYTES", 100)
    (copy := tmp_path / "copy").mkdir()
    with serving_s3(tmp_path):
        directory = CheckpointDirectory(f"{BUCKET}/job")
        files = event_files.EventFiles(directory.path, directory.claim().number, b"")
        for _ in range(8):
            files.append([b""])
        log(directory, Started(0), row(1, 5), row(2, 4))
        for name in (folder := directory.path / "tensorboard").names():
            (copy / name).write_bytes((folder / name).read_bytes())
        directory.delete()
        assert directory.path.files() == []
    assert [path.stat().st_size for path in sorted(copy.iterdir())][:2] == [7 * 16, 3 * 16]
    assert scalars(copy) == [(1, 5), (2, 4)]
