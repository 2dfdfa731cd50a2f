"""Submitting, resuming and deleting, through a real service on a fake cluster."""

import concurrent.futures
import shutil
import threading
import types

import pytest

from meshwright.events import Exited, Failed, Planned, Saved, Started
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory, Manifest
from meshwright_client import Checkpoint, JobError, ServiceError
from meshwright_service.jobs import intake
from meshwright_service.scheduler.holds import held_in
from tests.service.fakes import FakeCluster, cpu_node, document, gpu_node, plan, serving, tpu_slice, wait_for


def saved_job(served, directory, **sections):
    """An ended job with real manifests at steps 5 and 10."""
    job, gang = served.start(checkpoint={"directory": str(directory)}, **sections)
    claim = CheckpointDirectory(directory).claim(job=job.id, attempt=1)
    claim.start_from(None)
    for step in (5, 10):
        claim.checkpoint(step).path.mkdir()
        claim.commit(Manifest(step, {}, 0, "", {}, {"arrays/a": 7}))
    gang.emit(Started(0), Saved(10, "reported", 7, [10]))
    gang.finish(10)
    job.wait(60)
    return job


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
        ({}, None, "go on from step 10 and end at step 10, so it has nothing to train"),
        ({"training.steps": 4}, 5, "go on from step 5 and end at step 4"),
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
    assert job.resume({"model.layers": 1, "training.steps": 20}).status.state == "preparing"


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


def test_a_job_that_was_refused_deletes_nothing_of_the_run_that_it_pointed_at(served, tmp_path):
    saved_job(served, tmp_path / "c").delete()
    refused = served.client.submit(document(checkpoint={"directory": str(tmp_path / "c")}))
    served.gang(refused, "prepare").emit(Failed("bad_input", "model.layers: it was 1."), Exited(2))
    refused.wait(60)

    assert refused.delete(checkpoints=True) == 0
    assert [each.step for each in CheckpointDirectory(tmp_path / "c").checkpoints()] == [5, 10]


def test_the_step_that_a_waiting_job_names_is_held_from_retention():
    source = {"checkpoint": {"start_from": {"path": "/c", "step": 5}}}
    reader = types.SimpleNamespace(id="b", source="/c", spec=source, gang=None)

    assert held_in(types.SimpleNamespace(id="a", directory="/c"), [reader]) == ("step-000000005",)


def test_a_checkpoint_cannot_be_deleted_until_the_job_that_starts_from_it_has_its_own(served, tmp_path):
    first = saved_job(served, tmp_path / "c")
    (tmp_path / "link").symlink_to(tmp_path / "c")
    source = {"path": str(tmp_path / "link" / "attempt-000001" / "step-000000005")}
    branch, gang = served.start(checkpoint={"start_from": source})
    with pytest.raises(ServiceError, match=f"Job {branch.id} is starting, and starts from a checkpoint"):
        first.delete(checkpoints=True)

    gang.emit(Started(5, is_borrowed=True), Saved(6, "its own", 7, [6]))
    wait_for(lambda: branch.status().step == 6)
    assert first.delete(checkpoints=True) == 2


def as_it_is(job):
    status = job.status()
    return status.state, status.step, status.total_steps, status.plan, status.hosts, job.spec()


@pytest.mark.parametrize(
    "ending", ["refused", "stopped while preparing", "stopped while queued", "no epochs"]
)
def test_a_resume_that_never_starts_leaves_the_job_as_it_was(served, tmp_path, ending):
    job = saved_job(served, tmp_path / "c")
    before = as_it_is(job)
    served.start(resources={"hosts": 2}, priority=1)
    length = (
        {"training.steps": None, "training.epochs": 1} if ending == "no epochs" else {"training.steps": 20}
    )
    job.resume({**length, "resources.hosts": 2, "name": "changed"})
    preparing = served.gang(job, "prepare")
    preparing.emit(Planned(plan()))
    assert as_it_is(job) == ("preparing", *before[1:])

    if ending == "refused":
        preparing.emit(Failed("bad_input", "data.train: it is other text."), Exited(2))
    elif ending == "no epochs":
        preparing.prepare(steps=10)
    elif ending == "stopped while preparing":
        job.stop()
        preparing.obey_kill()
    else:
        preparing.prepare()
        wait_for(lambda: job.status().state == "queued")
        assert as_it_is(job) == ("queued", *before[1:])
        assert "changed" not in [each.name for each in served.client.jobs()]
        job.stop()
    status = job.wait(60)

    assert as_it_is(job) == before
    if ending.startswith("stopped"):
        assert (status.reason, job.result()) == (None, None)
    else:
        with pytest.raises(
            JobError, match=r"(other text|training\.epochs: .* nothing to train)\..* as it was"
        ):
            job.result()
    job.resume({"training.steps": 30})
    assert served.gang(job, "prepare").assignment.spec["name"] == "tiny"


def test_a_resumes_changes_show_once_its_attempt_has_started(served, tmp_path):
    job = saved_job(served, tmp_path / "c")
    job.resume({"training.steps": 20})
    served.gang(job, "prepare").prepare()
    gang = served.gang(job)
    assert job.status().total_steps == 10

    gang.emit(Started(10), Failed("not_finite", "The loss is NaN."), Exited(1))
    status = job.wait(60)
    assert (status.state, status.total_steps) == ("failed", 20)


def test_credentials_in_urls_reach_the_workers_and_are_never_shown(served):
    url = "https://ada:hunter2-hunter2@packages.example/simple"
    job = served.client.submit(document(environment={"variables": {"PIP_INDEX_URL": url}}))

    assert served.gang(job, "prepare").assignment.spec["environment"]["variables"] == {"PIP_INDEX_URL": url}
    shown = job.spec()
    assert shown["environment"]["variables"] == {
        "PIP_INDEX_URL": "https://[CREDENTIALS]@packages.example/simple"
    }
    with pytest.raises(InputError, match=r"environment: a URL has \[CREDENTIALS\]"):
        served.client.submit(shown)


def test_a_submission_that_waits_for_a_disk_holds_up_no_other_operation(served, tmp_path, monkeypatch):
    entered, freed = threading.Event(), threading.Event()
    ended = served.finished()

    def look(spec):
        if spec.name == "slow":
            entered.set()
            freed.wait(60)

    monkeypatch.setattr(intake, "look_briefly", look)
    same_directory = {"directory": str(tmp_path / "c")}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(served.client.submit, document(name="slow", checkpoint=same_directory))
        assert entered.wait(60)
        ended.delete()
        quick = served.client.submit(document(checkpoint=same_directory))
        assert not slow.done()
        freed.set()
        with pytest.raises(ServiceError, match=quick.id):
            slow.result()
