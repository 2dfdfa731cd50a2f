"""PlanJob, and the plan that is kept with a job, through a real service on a fake cluster."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import grpc
import pytest

from meshwright.events import Exited, Failed, Output, Planned, Started
from meshwright.spec import InputError, JobPlan, parse_job
from meshwright_client import Plan, ServiceError
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from meshwright_service.scheduler import carried_over, planning
from meshwright_service.store import Order
from tests.service.fakes import (
    SCRIPT,
    TOKEN,
    FakeCluster,
    document,
    gpu_node,
    plan,
    serving,
    wait_for,
    write_files,
)

COMPILED = {
    "compiled_peak_bytes": 5,
    "compiled_fits": False,
    "compiled_flops": 1e9,
    "compiled_collective_bytes": 0,
    "compiled_sampling_bytes": 3,
}


def planner(served):
    return wait_for(lambda: served.cluster.gang_of("plan-", "plan"))


def ask(served, *events, job=None, **options):
    """What the client gets if the worker says `events`, and that worker."""
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(served.client.plan, job or document(), **options)
        wait_for(lambda: answer.done() or served.cluster.gangs)
        if answer.done():
            answer.result()
        (worker := planner(served)).emit(*events)
        return answer.result(60), worker


def as_reported(found):
    return json.loads(json.dumps({**found.document(), "version": 1}))


def test_the_client_and_the_api_have_every_field_of_a_plan():
    fields = JobPlan.model_fields.keys() - {"version"}
    assert fields == Plan.__dataclass_fields__.keys() == set(pb.Plan.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    "changes", [{}, {"fits": False, "notes": ["Ask for more."], "limit_bytes": None, "mfu": None}]
)
def test_a_plan_arrives_as_the_worker_made_it_and_leaves_nothing_behind(served, changes):
    reported = plan(**COMPILED, **changes)
    found, worker = ask(served, Planned(reported), Exited(0), compile=True)
    assert as_reported(found) == reported
    assert (worker.assignment.action, worker.assignment.compile) == ("plan", True)
    assert list(served.client.jobs()) == []
    wait_for(lambda: not served.cluster.gangs)


def test_a_size_beyond_64_bits_still_gets_an_answer(served):
    found, _ = ask(served, Planned(plan(peak_bytes=2**70, fits=False)), Exited(0))
    assert (found.peak_bytes, found.compiled_fits) == (2**63 - 1, None)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, ("h100", 1, 4)),
        ({"accelerator": "h100", "hosts": 2}, ("h100", 2, 4)),
        ({"accelerator": "b200"}, ("b200", 1, 8)),
        ({"accelerator": "v6e", "topology": "4x4"}, ("v6e", 4, 4)),
    ],
)
def test_planning_takes_no_chip_and_may_be_for_chips_that_the_cluster_lacks(tmp_path, asked, expected):
    with serving(tmp_path, FakeCluster([gpu_node("g", 4)])) as served:
        _, worker = ask(served, Planned(plan()), Exited(0), job=document(resources=asked))
    resources = worker.assignment.spec["resources"]
    assert (resources["accelerator"], resources["hosts"], resources["devices_per_host"]) == expected
    assert [(rank.cpus, rank.chips) for rank in worker.gang.ranks] == [(0, 0)]


def test_a_task_is_planned_with_its_code(served, tmp_path):
    job = document(task={"entry": "mine:build"}, code=write_files(tmp_path / "code", {"mine.py": "x = 1"}))
    _, worker = ask(served, Planned(plan()), Exited(0), job=job)
    assert zipfile.ZipFile(BytesIO(worker.code)).read("mine.py") == b"x = 1"


def test_mistakes_are_bad_input_whoever_finds_them(served):
    with pytest.raises(InputError, match="script: only a model or a task"):
        ask(served, job=document(script=SCRIPT))
    with pytest.raises(InputError, match=r"task\.entry: wrong"):
        ask(served, Failed("bad_input", "task.entry: wrong"), Exited(1))


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([Failed("user_error", "KeyError", "File mine.py"), Exited(1)], "KeyError\nFile mine.py"),
        ([Output("Oh no"), Exited(-9)], "killed by SIGKILL. Its last line was: Oh no"),
    ],
)
def test_a_planner_that_fails_says_why(served, events, message):
    with pytest.raises(ServiceError, match=message) as caught:
        ask(served, *events)
    assert caught.value.code == "FAILED_PRECONDITION"


def test_a_planner_whose_host_is_lost_is_not_waited_for(served):
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(served.client.plan, document())
        planner(served).lost[0] = "The node died."
        assert "The planner on host-a is gone" in str(answer.exception(60))


def test_a_plan_that_takes_too_long_is_killed(served, monkeypatch):
    monkeypatch.setattr(planning, "PLAN_SECONDS", 0.3)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(served.client.plan, document())
        worker = planner(served)
        wait_for(lambda: worker.gang.order is Order.KILL)
        worker.obey_kill()
        assert answer.exception(60).code == "DEADLINE_EXCEEDED"
        assert "The plan took over" in str(answer.exception())


def test_callers_take_turns_and_one_that_gives_up_ends_its_worker(served, monkeypatch):
    monkeypatch.setattr(planning, "MOST_WAITING", 1)
    request = pb.PlanJobRequest(spec_json=json.dumps(document()))
    with grpc.insecure_channel(served.ports.api_address) as channel:
        method = jobs_pb2_grpc.JobsStub(channel).PlanJob
        calls = [method.future(request, metadata=[("authorization", f"Bearer {TOKEN}")]) for _ in range(4)]
        (refused,) = wait_for(lambda: [call for call in calls if call.done()])
        assert refused.code().name == "RESOURCE_EXHAUSTED"
        assert len(served.cluster.gangs) == 2
        for call in calls:
            call.cancel()
    for worker in list(served.cluster.gangs.values()):
        wait_for(lambda worker=worker: worker.gang.order is Order.KILL)
        worker.obey_kill()
    wait_for(lambda: not served.cluster.gangs)


def test_a_jobs_plan_is_in_its_status_and_history_and_outlives_the_service(tmp_path):
    reported = plan(**COMPILED)
    with serving(tmp_path) as served:
        job_id = served.planned(reported).id
    with serving(tmp_path) as served:
        job = served.client.job(job_id)
        assert as_reported(job.status().plan) == reported
        assert [as_reported(event) for event in job.watch() if isinstance(event, Plan)] == [reported]
        assert [status.plan for status in served.client.jobs()] == [None]


def test_a_plan_that_cannot_be_read_does_not_fail_the_job(served):
    status = served.planned({"version": 2}).status()
    assert (status.state, status.plan) == ("succeeded", None)


def test_a_job_that_does_not_fit_fails_before_it_has_hosts_until_it_is_forced(served):
    job = served.client.submit(document())
    preparing = served.gang(job, "prepare")
    preparing.emit(Planned(plan(fits=False)), Failed("does_not_fit", "Ask for 2 hosts."), Exited(1))
    status = job.wait(60)
    assert (status.reason_code, status.reason, status.attempt) == ("does_not_fit", "Ask for 2 hosts.", 0)
    assert (status.plan.fits, preparing.assignment.force) == (False, False)
    wait_for(lambda: not served.cluster.gangs)
    job.resume(force=True)
    served.gang(job, "prepare").prepare()
    assert served.gang(job).assignment.force


def once_running(served, job):
    served.gang(job).emit(Started(0))
    return wait_for(lambda: (status := job.status()).state == "running" and status)


def test_a_resume_that_keeps_its_choices_keeps_its_plan_and_stays_forced(served):
    job = served.planned(plan(), force=True)
    job.resume({"training.steps": 30, "optimizer.learning_rate": 1e-4, "resources.min_hosts": 1})
    served.gang(job, "prepare").prepare()
    assert served.gang(job).assignment.force
    kept = once_running(served, job).plan
    assert (kept.peak_bytes, kept.total_seconds) == (6 * 2**30, 30 * 0.5)


@pytest.mark.parametrize(
    ("overrides", "stays_forced"),
    [
        ({"resources.hosts": 2}, False),
        ({"training.batch_size": 32}, False),
        ({"training.remat": "full"}, True),
        ({"training.microbatch_size": 4}, True),
    ],
)
def test_a_resume_that_changes_the_step_drops_the_plan_and_takes_a_new_one(served, overrides, stays_forced):
    for new_plan in ([], [Planned(plan(peak_bytes=7))]):
        job = served.planned(plan(), force=True)
        job.resume(overrides)
        served.gang(job, "prepare").emit(*new_plan)
        served.gang(job, "prepare").prepare()
        status = once_running(served, job)
        assert (status.plan and status.plan.peak_bytes, status.force) == (
            7 if new_plan else None,
            stays_forced,
        )
        served.gang(job).finish(10)


@pytest.mark.parametrize("choice", [{"remat": "full"}, {"microbatch_size": 4}])
def test_a_checkpoint_with_other_choices_drops_the_plan(served, choice):
    job = served.planned(plan(**choice))
    assert job.resume().status.plan is not None
    served.gang(job, "prepare").prepare()
    assert once_running(served, job).plan is None


def test_a_users_chip_travels_with_the_job_and_runs_on_nodes_of_the_chip_that_it_is_like(
    tmp_path, monkeypatch
):
    (tmp_path / "chips.yaml").write_text("small: {like: h100, memory_bytes: 40e9}")
    monkeypatch.setenv("MESHWRIGHT_CHIPS", str(tmp_path / "chips.yaml"))
    with serving(tmp_path / "home", FakeCluster([gpu_node("a", 4, "a100"), gpu_node("h", 2)])) as served:
        job, gang = served.start(resources={"accelerator": "small"})
        assert [(rank.node, rank.chips) for rank in gang.gang.ranks] == [("h", 2)]
        gang.finish(10)
        job.wait(60)
        (tmp_path / "chips.yaml").unlink()
        job.resume({"training.steps": 20})
        assert served.gang(job, "prepare").assignment.spec["resources"]["custom_chip"]["memory_bytes"] == 40e9


@pytest.mark.parametrize(("mesh", "holds"), [({"fsdp": -1}, False), ({"fsdp": -1, "context": 2}, True)])
def test_a_plan_with_an_optional_axis_holds_only_for_a_mesh_that_has_it(mesh, holds):
    stored = JobPlan.model_validate(plan(mesh={"data": 1, "fsdp": 2, "context": 2, "tensor": 1}))
    spec = parse_job(document(parallelism={"mesh": mesh}))
    assert (carried_over(stored, spec) is not None) == holds
