"""Submitting, resuming and deleting, through a real service on a fake cluster."""

import shutil

import pytest

from meshwright.events import Exited, Failed, Saved, Started
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory, Manifest
from meshwright_client import Checkpoint, ServiceError
from tests.service.fakes import FakeCluster, cpu_node, document, gpu_node, serving, tpu_slice


def saved_job(served, directory, **sections):
    """An ended job with real manifests at steps 5 and 10."""
    claim = CheckpointDirectory(directory).claim()
    claim.start_from(0)
    for step in (5, 10):
        claim.checkpoint(step).path.mkdir()
        claim.commit(Manifest(step, {}, 0, "", {}, {"arrays/a": 7}))
    events = (Started(0), Saved(10, "reported", 7, [10]))
    return served.finished(*events, checkpoint={"directory": str(directory)}, **sections)


@pytest.mark.parametrize(
    ("nodes", "asked", "expected"),
    [
        ([cpu_node()], {}, ("cpu", 1, 1, None)),
        ([cpu_node(), gpu_node("g")], {}, ("h100", 1, 8, None)),
        ([gpu_node("g")], {"accelerator": "cpu"}, ("cpu", 1, 1, None)),
        ([gpu_node("g", 4)], {"accelerator": "gpu"}, ("gpu", 1, 4, None)),
        (tpu_slice("t"), {}, ("v6e", 4, 4, "4x4")),
        (tpu_slice("t", "2x4", hosts=2), {}, ("v6e", 2, 4, "2x4")),
        (tpu_slice("t", "2x4", hosts=1, chips=8), {}, ("v6e", 1, 8, "2x4")),
    ],
)
def test_a_job_gets_what_is_there_where_it_does_not_say(tmp_path, nodes, asked, expected):
    with serving(tmp_path, FakeCluster(nodes)) as served:
        resources = served.client.submit(document(resources=asked)).spec()["resources"]
    assert tuple(map(resources.get, ("accelerator", "hosts", "devices_per_host", "topology"))) == expected


def test_a_second_live_job_on_a_directory_is_refused_even_through_a_link(served, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    ended = served.finished(checkpoint={"directory": str(tmp_path / "c")})
    live = served.client.submit(document(checkpoint={"directory": str(tmp_path / "c")}))
    with pytest.raises(ServiceError, match=rf"checkpoint\.directory: job {live.id}"):
        served.client.submit(document(checkpoint={"directory": str(tmp_path / "link" / "c")}))
    with pytest.raises(ServiceError, match=live.id):
        ended.resume()


def test_a_live_job_can_be_neither_resumed_nor_deleted(served):
    job, _ = served.start()
    for operation in (job.resume, job.delete):
        with pytest.raises(ServiceError, match="is starting") as caught:
            operation()
        assert caught.value.code == "FAILED_PRECONDITION"


def test_resume_changes_what_was_asked_so_that_defaults_follow(served, tmp_path):
    job = saved_job(served, tmp_path / "c")
    resumed = job.resume({"optimizer.learning_rate": 0.5, "resources.hosts": 2}, step=5)
    assert "reshapes the learning-rate schedule" in resumed.notes[0]
    assignment = served.gang(job, "prepare").assignment
    assert (assignment.from_step, assignment.spec["optimizer"]["final_learning_rate"]) == (5, 0.05)
    assert "mesh" not in assignment.spec["parallelism"]


def test_resume_keeps_the_kind_of_chip_when_the_cluster_gains_another(served):
    job = served.finished()
    served.cluster.nodes.append(gpu_node("g"))
    job.resume()
    assert job.spec()["resources"]["accelerator"] == "cpu"


def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(served, tmp_path):
    job = saved_job(served, tmp_path / "c")
    before = job.spec()
    for overrides, step, message in [
        ({"model.layers": 2}, None, "model.layers: the job was trained with 1"),
        ({"training.stepz": 2}, None, "Did you mean steps"),
        ({"checkpoint.directory": "elsewhere"}, None, "stays with its checkpoints"),
        ({}, 7, "Use 5 or 10"),
    ]:
        with pytest.raises(InputError, match=message):
            job.resume(overrides, step=step)
    shutil.rmtree(tmp_path / "c")
    with pytest.raises(ServiceError, match="no longer in"):
        job.resume()
    assert (job.status().state, job.spec()) == ("succeeded", before)


def test_a_job_that_did_not_match_its_directory_can_be_put_right(served, tmp_path):
    saved_job(served, tmp_path / "c")
    job = served.client.submit(document(model={"layers": 2}, checkpoint={"directory": str(tmp_path / "c")}))
    served.gang(job, "prepare").emit(Failed("bad_input", "model.layers: it was 1."), Exited(2))
    job.wait(60)
    assert job.resume({"model.layers": 1}).status.state == "preparing"


def test_checkpoints_come_from_the_directory_where_it_is_visible(served, tmp_path):
    assert [(each.step, each.bytes) for each in saved_job(served, tmp_path / "c").checkpoints()] == [
        (5, 7),
        (10, 7),
    ]


def test_a_service_that_cannot_see_the_files_goes_by_what_workers_report(tmp_path):
    with serving(tmp_path, FakeCluster(embedded=False)) as served:
        saves = [Saved(2, "a", 1, [2]), Saved(4, "b", 1, [2, 4]), Saved(6, "c", 1, [4, 6])]
        job = served.finished(Started(0), *saves, data={"train": "/only/on/workers.txt"})
        assert job.checkpoints() == [Checkpoint(4, "b", 1), Checkpoint(6, "c", 1)]
        with pytest.raises(InputError, match="Use 4 or 6"):
            job.resume(step=2)
        with pytest.raises(ServiceError, match="cannot see"):
            job.delete(checkpoints=True)
        assert job.resume(step=4).status.state == "preparing"


def test_delete_takes_checkpoints_only_when_asked_and_from_no_other_job(served, tmp_path):
    directory = tmp_path / "c"
    first = saved_job(served, directory)
    second = served.finished(checkpoint={"directory": str(directory)})
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(ServiceError, match=second.id):
        first.delete(checkpoints=True)
    second.delete()
    assert len(first.checkpoints()) == 2
    first.delete(checkpoints=True)
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]
    assert list(served.client.jobs()) == []
