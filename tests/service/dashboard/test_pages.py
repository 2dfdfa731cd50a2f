import csv
import html
import json
import math
import re

import jax
import numpy as np
import pytest

from meshwright.events import (
    Described,
    Evaluated,
    Exited,
    Failed,
    Output,
    Placed,
    Planned,
    Progress,
    Sampled,
    Saved,
    Started,
)
from meshwright.spec import parse_job
from meshwright.training.placement_event import placement
from meshwright_service.dashboard.mesh_picture import picture
from meshwright_service.store import Job
from tests.service.fakes import GRPO, document, gpu_node, plan, routed, step, wait_for
from tests.service.test_evaluations import ended_early
from tests.trainer.jobs import program_for, tiny_job

MARKUP = "\"'><img src=x onerror=alert(1)>"
TABS = ("", "/time", "/logs", "/data", "/mesh", "/checkpoints", "/spec")


def text(response):
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def names(owner, /, **query):
    return re.findall(r'aria-label="Compare (.*?)"', html.unescape(owner.get("/", params=query).text))


def description(words):
    counts = {"documents": 2, "rows": 1, "tokens": 4000, "trained_tokens": 1000}
    source = {"key": "data.train", "path": words, **counts, "padding": 0.25, "lengths": {"longest": 2500}}
    shown = {"notices": [words], "examples": [[(words, False), (f"said {words}", True)]]}
    return Described(
        **counts,
        **shown,
        steps_per_epoch=1,
        sequence_length=4096,
        padding=0.25,
        sources=[source],
        held_out_in_training=0,
    )


def test_the_data_of_a_job_with_rewards_is_prompts_with_no_trained_tokens(served, owner):
    job, described = served.client.submit(document(**GRPO)), description("tide")
    described.sources[0]["records"] = "prompts"
    served.gang(job, "prepare").emit(described)
    wait_for(lambda: "Prompts 2 Tokens 4,000 Rows 1" in text(owner.get(f"/jobs/{job.id}/data")))


def test_a_job_of_epochs_shows_its_data_once_that_is_prepared(served, owner):
    job = served.client.submit(document() | {"training": {"epochs": 2}})
    assert ("2 epochs" in text(owner.get("/")), job.status().total_steps) == (True, 0)

    served.gang(job, "prepare").emit(description("tide"))

    wait_for(lambda: "Trained tokens 1,000 25" in text(owner.get(f"/jobs/{job.id}/data")))
    assert "tide<mark>said tide</mark>" in owner.get(f"/jobs/{job.id}/data").text
    served.gang(job, "prepare").prepare(steps=6)
    wait_for(lambda: job.status().total_steps == 6)
    assert parse_job(job.spec()).training.epochs == 2


def test_a_run_that_ended_early_shows_its_evaluations_answers_and_best_checkpoint(served, owner):
    job = ended_early(served)

    page = text(owner.get(f"/jobs/{job.id}"))

    assert "It ended early, since its last 2 evaluations were no better" in page
    assert "Best eval loss 3.5000 at step 2, from 5.0000" in page
    assert "Before training Best, at step 2 Last, at step 6 loss 5.0000 3.5000 4.0000 perplexity 148" in page
    assert "Why? At step 6 One. Two. Before training Because 0." in page
    assert "At step 4 Because 4." in text(owner.get(f"/jobs/{job.id}?answers=4"))
    assert "Answers at step 6" in text(owner.get(f"/jobs/{job.id}?answers=5"))
    assert "succeeded ended early 6 / 10" in text(owner.get("/"))
    assert "6 4.0000 9 B /6 2 best 3.5000" in text(owner.get(f"/jobs/{job.id}/checkpoints"))
    curves = owner.get(f"/jobs/{job.id}/curves").json()
    assert curves["series"]["eval_loss"]["points"] == [[0, 5.0], [2, 3.5], [4, 3.75], [6, 4.0]]
    assert (curves["series"]["loss"]["points"][0], curves["best"]) == ([2, 3.0], 2)

    action = f"/actions/resume/{job.id}"
    assert "Raise it to 3 or more" in owner.post(action, json={}).text
    assert owner.post(action, json={"training.patience": "3"}).status_code == 200


def test_markup_stays_text_on_every_page(served, owner):
    job = served.client.submit(document(name=MARKUP, environment={"variables": {"A": MARKUP}}))
    preparing = served.gang(job, "prepare")
    preparing.emit(Planned(plan(notes=[MARKUP], memory={MARKUP: 1})))
    preparing.emit(description(MARKUP))
    preparing.prepare()
    array = {"name": MARKUP, "shape": [4], "bytes": 16, "axes": [[]]}
    served.gang(job).emit(
        Placed({"data": 1, "fsdp": 1, "tensor": 1}, [0], [array]),
        Started(0),
        Evaluated(1.0, {f"eval_loss.{MARKUP}": 1.0}),
        *(Sampled(number, [MARKUP], [MARKUP]) for number in (0, 1)),
        Output(MARKUP),
        Saved(1, MARKUP, 1, [1]),
    )
    wait_for(job.checkpoints)
    waiting = served.client.submit(document(name=MARKUP, resources={"hosts": 8}))
    served.gang(waiting, "prepare").prepare()
    wait_for(lambda: waiting.status().state == "queued")
    pages = [
        owner.get(path) for path in ("/", "/queue", "/cluster", f"/compare?job={job.id}&job={waiting.id}")
    ]
    served.gang(job).emit(Failed("user_error", MARKUP, MARKUP), Exited(1))
    job.wait(60)
    pages += [owner.get(f"/jobs/{job.id}{tab}", params={"q": MARKUP, "array": MARKUP}) for tab in TABS]
    pages += [owner.get("/", params={"q": MARKUP}), owner.get("/compare", params={"job": MARKUP})]
    for page in pages:
        assert "&lt;img src=x" in page.text, page.url
        assert "<img src=x" not in page.text, page.url


@pytest.mark.parametrize(
    "sections", [{}, {"script": {"entry": "mine:main"}}, {"task": {"entry": "mine:task"}}]
)
def test_every_page_of_a_job_opens_before_it_is_prepared(served, owner, sections):
    job = served.client.submit(document(**sections))
    for tab in TABS:
        assert "preparing" in text(owner.get(f"/jobs/{job.id}{tab}"))


def test_the_list_is_searched_by_words_in_any_case_and_filtered_by_state(served, owner):
    first = served.finished(name="Große Läufe 100%")
    served.finished(name="sweep_1")
    served.start(name="sweep 2")
    assert names(owner) == ["sweep 2", "sweep_1", "Große Läufe 100%"]
    assert (
        names(owner, q="LÄUFE grosse")
        == names(owner, q="%")
        == names(owner, q=first.id)
        == ["Große Läufe 100%"]
    )
    assert names(owner, q="_") == names(owner, q="sweep", state="succeeded") == ["sweep_1"]
    assert names(owner, state="running") == ["sweep 2"]
    assert names(owner, q="' OR 1 --") == []
    refused = owner.get("/?state=odd")
    assert (refused.status_code, "state: Input should be" in refused.text) == (400, True)


def test_a_running_job_shows_its_speed_and_the_time_left(served, owner):
    job, gang = served.start(training={"steps": 1000})
    gang.emit(Started(0), *(step(number, step_seconds=2.0, mfu=0.42) for number in (10, 20, 100)))
    wait_for(lambda: job.status().step == 100)
    for path in ("/", f"/jobs/{job.id}"):
        assert all(part in text(owner.get(path)) for part in ("30 min 0 s", "42.0% MFU"))


def test_the_queue_is_in_the_order_of_the_line_with_each_reason(served, owner):
    served.start(resources={"hosts": 2}, priority=9)
    for name, hosts, priority in [("huge", 4, 0), ("urgent", 1, 5)]:
        job = served.client.submit(document(name=name, priority=priority, resources={"hosts": hosts}))
        served.gang(job, "prepare").prepare()
        wait_for(lambda job=job: job.status().reason)
    pattern = "1 urgent queued .* waits for 1 cpu host to be free.* 2 huge queued .* waits for nodes to join"
    assert re.search(pattern, text(owner.get("/queue")))


def test_the_cluster_shows_who_holds_which_chips(served, owner):
    served.cluster.nodes = [gpu_node("g")]
    served.start(name="holder", resources={"accelerator": "h100", "hosts": 1, "devices_per_host": 2})
    shown = text(owner.get("/cluster"))
    assert "h100 chips in use 2 / 8" in shown
    assert "host-g 6 of 8 h100 free holder · 2 chips" in shown


def test_logs_are_searched_by_rank_and_paged(served, owner):
    job, gang = served.start(resources={"hosts": 2})
    gang.emit(*(Output(f"line {number}.") for number in range(301)))
    gang.emit(Output("Überlauf in LINE 7_"), rank=1)
    wait_for(lambda: len(list(job.logs())) == 302)
    mark = "Attempt 1 starts on 2 cpu hosts."

    def lines(**query):
        return re.findall(r"</b><span>(.*?)</span>", owner.get(f"/jobs/{job.id}/logs", params=query).text)

    assert lines(rank=1) == [mark, "Überlauf in LINE 7_"]
    assert lines(q="überlauf") == lines(q="7_") == ["Überlauf in LINE 7_"]
    assert lines(q="Line 30", rank=0) == ["line 30.", "line 300."]
    before = re.search(r"before=(\d+)", owner.get(f"/jobs/{job.id}/logs?rank=0").text)[1]
    assert lines(rank=0, before=before) + lines(rank=0) == [mark, *(f"line {n}." for n in range(301))]


def test_the_rank_that_waits_least_is_named(served, owner):
    job, gang = served.start(resources={"hosts": 2})
    gang.emit(Started(0), step(1), Progress("stepping", 9, step_seconds=1.0, host_seconds=0.01))
    gang.emit(Progress("stepping", 9, step_seconds=1.0, host_seconds=0.05), rank=1)
    wait_for(lambda: "50 ms" in text(owner.get(f"/jobs/{job.id}/time")))
    assert "holds the others up" not in text(owner.get(f"/jobs/{job.id}/time"))
    gang.emit(Progress("stepping", 19, step_seconds=1.0, host_seconds=0.8), rank=1)
    wait_for(lambda: "rank 1 is slow" in text(owner.get("/")))
    assert "Rank 1 on host-b holds the others up" in text(owner.get(f"/jobs/{job.id}"))
    gang.finish(19, stopped=True)
    wait_for(lambda: job.status().attempt == 2)
    served.gang(job).emit(Started(19))
    wait_for(lambda: job.status().state == "running")
    assert "holds the others up" not in text(owner.get(f"/jobs/{job.id}"))


def test_the_picture_of_a_mesh_gives_each_device_the_part_that_jax_does():
    spec = tiny_job(data=2, fsdp=2, tensor=2)
    program = program_for(spec, jax.devices()[::-1])
    placed, job = placement(program), Job("j", {}, spec.document(), "", 0, 0)
    shards = set()
    for name in program.states.names:
        array = program.states.abstract[name]
        drawn = picture(job, placed, [], name.removeprefix("parameters."))
        parts = array.sharding.devices_indices_map(array.shape)
        whole = np.arange(math.prod(array.shape)).reshape(array.shape)
        for device in drawn.hosts[0].devices:
            place = tuple(device.place.get(axis, 0) for axis in program.mesh.axis_names)
            expected = whole[parts[program.mesh.devices[place]]]
            np.testing.assert_array_equal(eval(f"whole{device.ranges}"), expected)
        assert len({(each.shard, each.ranges) for each in drawn.hosts[0].devices}) == drawn.split.shards
        shards.add(drawn.split.shards)
    assert max(shards) == 4


def test_the_picture_of_five_axes_gives_each_device_the_rows_tokens_and_experts_that_jax_does():
    spec = tiny_job({"model.experts.count": 4, "data.sequence_length": 24}, fsdp=2, expert=2, context=2)
    program = program_for(spec)
    drawn = picture(Job("j", {}, spec.document(), "", 0, 0), placement(program), [], "layers.experts.up")
    weight = program.states.abstract["parameters.layers.experts.up"]
    weights = weight.sharding.devices_indices_map(weight.shape)
    tokens = program.layout.sharding(("batch", "sequence"), (8, 24)).devices_indices_map((8, 24))

    assert (drawn.split.shards, drawn.same_rows) == (8, ["context"])
    for shown, device in zip(drawn.hosts[0].devices, program.mesh.devices.flat, strict=True):
        (rows, part), experts = tokens[device], range(4)[weights[device][1]]
        assert shown.work == {"rows": range(8)[rows], "tokens": range(24)[part], "experts": experts}
        assert shown.ranges.startswith(f"[:, {experts.start}:{experts.stop}, ")


def test_an_expert_jobs_pages_have_its_axes_and_loads_and_a_dense_jobs_have_neither(served, owner, tmp_path):
    dense, mesh = served.finished(Started(0), step(1)), {"mesh": {"expert": 2, "context": 2}}
    job, gang = served.start(model={"experts": {"count": 4}}, parallelism=mesh)
    gang.emit(Started(0), *routed(1))
    wait_for(job.expert_loads)
    shown = text(owner.get(f"/jobs/{job.id}/mesh"))
    assert "The 4 experts of a layer are split over expert, 2 to a device." in shown
    assert "expert 1 · context 0 rows 8-15 tokens 0-7 experts 2-3".replace("-", "\N{EN DASH}") in shown
    assert owner.get(f"/jobs/{job.id}/expert-loads.json").json() == vars(routed(1)[1])
    assert owner.get(f"/jobs/{job.id}/metrics.csv").text.endswith(",2.5,1.0,2.5\n")
    assert re.findall(r"^meshwright_job_expert_imbalance.* (.*)", owner.get("/metrics").text, re.M) == ["2.5"]

    for path in (*TABS, "/curves", "/metrics.csv"):
        page = owner.get(f"/jobs/{dense.id}{path}").text.replace(str(tmp_path), "")
        assert not re.search(r'expert|"layers":', page), path
    assert 'name="context" placeholder="1"' in owner.get(f"/jobs/{dense.id}/checkpoints").text


def test_a_jobs_mesh_page_sets_the_plan_against_the_limit(served, owner):
    shown = text(owner.get(f"/jobs/{served.planned(plan()).id}/mesh"))
    assert "6.00 GiB on a device at its fullest, which is 75.0% of the limit of 8.00 GiB" in shown
    assert "has no plan" in text(owner.get(f"/jobs/{served.finished().id}/mesh"))


def test_comparing_lists_only_the_keys_that_differ(served, owner):
    ids = [served.finished(optimizer={"beta1": value}).id for value in (0.8, 0.85)]
    shown = text(owner.get("/compare", params={"job": ids}))
    assert "optimizer.beta1 0.8 0.85" in shown
    assert "optimizer.beta2" not in shown
    assert owner.get("/compare", params={"job": list("abcdefghi")}).status_code == 400


def test_csv_has_every_step_with_every_digit(served, owner):
    last = step(2501, math.nan, eval_loss=0.1 + 0.2, metrics={'=a,"b"': 0.5})
    job = served.finished(Started(0), *(step(number, 1 / number) for number in range(1, 2501)), last)
    rows = list(csv.DictReader(owner.get(f"/jobs/{job.id}/metrics.csv").text.splitlines()))
    assert [float(row["loss"]) for row in rows[:-1]] == [1 / number for number in range(1, 2501)]
    assert [rows[-1][key] for key in ("loss", "eval_loss", 'metrics.=a,"b"')] == [
        "nan",
        repr(0.1 + 0.2),
        "0.5",
    ]
    assert rows[0]["eval_loss"] == ""


@pytest.mark.parametrize(
    ("job_file", "message"),
    [
        ("name: [", "The job, line 1: not valid YAML"),
        ("", "The job: the job file is empty"),
        ("a: " + "b" * 300_000, "A job file may have at most 256 KiB"),
        ("a: " + "b" * 900_000, "A job file may have at most 256 KiB"),
        (json.dumps(document(training={"stesp": 1})), "training.stesp: unknown key. Did you mean steps?"),
        (json.dumps(document(data={"train": "mine.txt"})), "data.train: mine.txt is relative"),
        (json.dumps(document(code="/src")), "code: a page cannot send a folder"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_job_file_is_refused_by_its_field_or_line(served, owner, job_file, message):
    for action in ("plan", "submit"):
        response = owner.post(f"/actions/{action}", json={"job": job_file})
        assert (response.status_code, response.json()["error"][: len(message)]) == (400, message)
    assert list(served.client.jobs()) == []


def test_submitting_one_plan_twice_makes_one_job(served, owner):
    fields = {"job": json.dumps(document()), "request_id": "of-the-plan"}
    assert len({owner.post("/actions/submit", json=fields).json()["location"] for _ in range(2)}) == 1


def test_an_empty_axis_keeps_its_size_when_another_is_given(served, owner):
    job = served.finished(resources={"hosts": 2}, parallelism={"mesh": {"fsdp": 2}})
    owner.post(f"/actions/resume/{job.id}", json={"resources.hosts": "4", "data": "2"}).raise_for_status()
    mesh = served.gang(job, "prepare").assignment.spec["parallelism"]["mesh"]
    assert mesh == {"data": 2, "fsdp": 2, "tensor": 1}


def test_resuming_on_other_hardware_leaves_an_empty_mesh_to_the_planner(served, owner):
    saves = [Saved(number, f"/{number}", 1, [4, 8]) for number in (4, 8)]
    job = served.finished(Started(0), *saves, resources={"hosts": 2}, parallelism={"mesh": {"fsdp": 2}})
    path = f"/actions/resume/{job.id}"
    assert (
        owner.post(path, json={"step": "5"}).json()["error"].endswith("no checkpoint at step 5. Use 4 or 8.")
    )
    assert (
        owner.post(path, json={"fsdp": "1.5"}).json()["error"] == "fsdp: expected a whole number, got '1.5'."
    )
    fields = {"step": "4", "resources.hosts": "1", "fsdp": "", "more": "\r\noptimizer.beta1=0.5\r\n"}
    assert owner.post(path, json=fields).json()["location"] == f"/jobs/{job.id}"
    work = served.gang(job, "prepare").assignment
    assert (work.from_step, work.spec["resources"]["hosts"], work.spec["optimizer"]["beta1"]) == (4, 1, 0.5)
    assert not work.spec["parallelism"].get("mesh")
