"""In Chromium: what the pages say is so, and what the user did is kept. All share a browser and a service."""

import json
import re
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from meshwright.events import Exited, Failed, Notice, Output, Placed, Progress, Saved, Started
from meshwright.spec import InputError, parse_job
from meshwright.storage import Checkpoint, check_sources, locate
from meshwright_service.dashboard import viewing_key
from meshwright_service.jobs import Jobs, vitals
from meshwright_service.store import Order, Store, StoreFull
from tests.browsers import allow_status, chromium, lines, sign_in, signed_in, wait_until
from tests.service.fakes import SCRIPT, TOKEN, FakeCluster, cpu_node, document, serving, step, wait_for

pytestmark = pytest.mark.system

COLOURED = "\x1b[1;31mred\x1b[0m \x1b]8;;file:///a\x07<b>\x1b(B\x1b[K"
TICKS = "canvas => Chart.getChart(canvas).scales.y.ticks.map(tick => tick.label)"
STEPS_SHOWN = "canvas => { const { min, max } = Chart.getChart(canvas).scales.x; return [min, max]; }"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("home"), FakeCluster([cpu_node("a", 64)], embedded=False)) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_page(served, browser):
    with signed_in(served.ports.dashboard_url, TOKEN, browser, base_url=served.ports.dashboard_url) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    yield shared_page
    shared_page.evaluate("sessionStorage.clear()")
    problems, shared_page.problems[:] = list(shared_page.problems), []
    assert problems == []


@pytest.fixture
def own_page(served, browser):
    with signed_in(served.ports.dashboard_url, TOKEN, browser, base_url=served.ports.dashboard_url) as page:
        yield page
        allow_status(page, 401)


def zoom(page, first, last):
    page.get_by_label("First step shown").fill(str(first))
    page.get_by_label("Last step shown").fill(str(last))
    page.keyboard.press("Tab")


def stop_status(served, job, cookies, key):
    with httpx.Client(base_url=served.ports.dashboard_url, trust_env=False) as client:
        client.cookies = {cookie["name"]: cookie["value"] for cookie in cookies}
        return client.post(f"/actions/stop/{job.id}", headers={"x-meshwright-key": key}).status_code


def test_the_view_token_cannot_act_with_the_key_of_an_earlier_sign_in(served, own_page):
    page, (job, _), ended = own_page, served.start(), served.finished()
    key = page.evaluate("localStorage.meshwright_key")
    page.context.clear_cookies()
    page.reload()
    sign_in(page, viewing_key(TOKEN))
    for path in (f"jobs/{job.id}", f"jobs/{ended.id}/checkpoints", "submit"):
        page.goto(path)
        expect(page.get_by_role("link", name="View only")).to_be_visible()
        assert page.locator("main button", has_text=re.compile("Stop|Resume|plan")).count() == 0
    assert stop_status(served, job, page.context.cookies(), key) == 403


def test_after_signing_out_back_shows_no_page_and_the_cookie_and_key_are_dead(served, own_page):
    page, (job, _) = own_page, served.start()
    cookies, key = page.context.cookies(), page.evaluate("localStorage.meshwright_key")
    # A page that seems hidden does not refresh itself, so only the browser could notice.
    page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
    page.goto("submit")
    page.get_by_label("Job file", exact=True).fill("name: private")
    page.goto("cluster")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.evaluate("history.go(-2)")
    wait_until(page, lambda: page.url.endswith("/submit"))
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0
    assert stop_status(served, job, cookies, key) == 401


def test_a_stale_step_has_its_age_and_no_speed_or_time_left(served, page, monkeypatch):
    monkeypatch.setattr(vitals, "_LEAST_STALE_SECONDS", 3600)
    job, gang = served.start(training={"steps": 1000})
    gang.emit(Started(0), step(100, step_seconds=2.0, mfu=0.42), Progress("stepping", 101), at=time.time())
    page.goto(f"jobs/{job.id}")
    expect(page.locator("#figures")).to_contain_text(
        re.compile(r"last step [\d.]+ s ago.*42.0% MFU.*30 min", re.S)
    )
    monkeypatch.setattr(vitals, "_LEAST_STALE_SECONDS", 0)
    monkeypatch.setattr(vitals, "_STALE_STEPS", 0)
    for path, part in ((f"jobs/{job.id}", "#figures"), (f"?q={job.id}", "#jobs tbody")):
        page.goto(path)
        expect(page.locator(part)).to_contain_text("no step for")
        expect(page.locator(part)).not_to_contain_text(re.compile("MFU|30 min"))


@pytest.mark.parametrize("steps", [200, 4000], ids=["steps", "summaries"])
def test_zooming_leaves_a_smoothed_line_as_it_was(served, page, steps):
    rows = (step(number, 2 + 100 / number + number % 2) for number in range(1, steps + 1))
    job = served.finished(Started(0), *rows)
    page.goto(f"jobs/{job.id}?smoothing=0.8")
    whole = lines(page)["training, smoothed"]
    zoom(page, 100, 150)
    wait_until(page, lambda: list(lines(page)["training"]) == list(range(100, 151)))
    assert lines(page)["training, smoothed"] == whole
    page.reload()
    assert lines(page)["training, smoothed"] == whole


def test_a_zoom_between_steps_shows_the_nearest_and_a_backward_one_is_refused(served, page):
    rows = [
        step(number, number, metrics={"eval_a": 1.0} if number == 900 else {})
        for number in range(100, 1000, 100)
    ]
    page.goto(f"jobs/{served.finished(Started(0), *rows).id}")
    chart = page.get_by_role("img", name="Loss by step")
    for (first, last), nearest in (
        ((410, 420), [400, 500]),
        ((950, 960), [800, 900]),
        ((300, 300), [200, 300, 400]),
    ):
        zoom(page, first, last)
        wait_until(page, lambda nearest=nearest: list(lines(page)["training"]) == nearest)
        assert chart.evaluate(STEPS_SHOWN) == [nearest[0], max(last, nearest[-1])]
        expect(page.get_by_role("heading", name="a", exact=True)).to_be_visible()
    zoom(page, 500, 100)
    expect(page.locator("#range-problem")).to_contain_text("Step 500 comes after step 100")
    assert chart.evaluate(STEPS_SHOWN) == [200, 400]
    zoom(page, 500, 700)
    expect(page.locator("#range-problem")).to_be_hidden()


def test_ticks_differ_for_a_loss_that_moves_in_its_seventh_digit(served, page):
    job = served.finished(Started(0), *(step(number, 1000 + number / 1000) for number in range(1, 10)))
    for query in ("", "?log=on"):
        page.goto(f"jobs/{job.id}{query}")
        labels = page.get_by_role("img", name="Loss by step").evaluate(TICKS)
        assert len(set(labels)) == len(labels) > 1
        assert all(1000 <= float(label.replace(",", "")) <= 1000.01 for label in labels)


def test_a_lower_bound_of_lost_steps_and_a_skipped_checkpoint_are_called_so(served, page):
    job, gang = served.start(training={"steps": 1000})
    gang.emit(Started(0), Saved(20, "/20", 1, [20]), Saved(50, "/50", 1, [20, 50]), step(100))
    gang.emit(Progress("stepping", 176), Exited(-9))
    wait_for(lambda: job.status().attempt == 2)
    damage = Checkpoint(50, locate("/50")).damage("a file is missing")
    wait_for(lambda: served.gang(job) is not gang)
    served.gang(job).emit(Notice(f"{damage} It is set aside."), Started(20))
    for tab in ("", "/checkpoints", "/time"):
        page.goto(f"jobs/{job.id}{tab}")
        expect(page.locator("main")).to_contain_text(
            "Attempt 2 skipped a damaged checkpoint, and went on from step 20. /50 is damaged"
        )
    expect(page.locator("#attempts")).to_contain_text("at least 153 lost")


def test_a_restart_before_the_first_save_is_from_step_0_and_the_log_marks_each_attempt(served, page):
    job, gang = served.start()
    gang.emit(Started(0), step(3), Output(COLOURED), Exited(-9))
    wait_for(lambda: served.gang(job) is not gang)
    served.gang(job).emit(Started(0))
    for tab, part in (("", "#summary"), ("/time", "#attempts")):
        page.goto(f"jobs/{job.id}{tab}")
        expect(page.locator(part)).to_contain_text("starts again from step 0")
        expect(page.locator(part)).not_to_contain_text("newest checkpoint")
    page.goto(f"jobs/{job.id}/logs?rank=0")
    marks = ["Attempt 1 starts on", "Attempt 1 has ended. Rank 0 .*SIGKILL", "Attempt 2 starts on"]
    expect(page.locator(".log .mark span")).to_have_text([re.compile(mark) for mark in marks])
    assert page.locator(".log p:not(.mark) span").all_text_contents() == ["red <b>"]


def test_a_displaced_job_is_called_so_and_links_to_the_one_ahead(browser, tmp_path):
    with serving(tmp_path, FakeCluster([cpu_node("a", 1)], embedded=False)) as served:
        url, (job, gang) = served.ports.dashboard_url, served.start(name="pushed")
        gang.emit(Started(0), step(2))
        ahead = served.client.submit(document(priority=1))
        served.gang(ahead, "prepare").prepare()
        wait_for(lambda: gang.gang.order is Order.SAVE_AND_STOP)
        gang.emit(Saved(2, "/2", 1, [2]))
        gang.finish(2, stopped=True)
        wait_for(lambda: "It waits for" in (job.status().reason or ""))
        with signed_in(url, TOKEN, browser, base_url=url) as page:
            for path, part in (
                ("?q=pushed", "#jobs"),
                ("queue", "#queue"),
                (f"jobs/{job.id}/time", "#summary"),
            ):
                page.goto(path)
                expect(page.locator(f"{part} .state")).to_have_text("displaced")
                link = page.locator(part).get_by_role("link", name=ahead.id)
                expect(link).to_have_attribute("href", f"/jobs/{ahead.id}")
            expect(page.locator("#attempts .legend")).to_contain_text("displaced")


def test_every_page_has_a_banner_while_the_stores_disk_is_full(served, page, monkeypatch):
    job, full = served.finished(), StoreFull(Path("/home/store.sqlite"))
    banner = page.get_by_role("status").filter(has_text="store is full (/home)")

    def refuse(*arguments):
        raise full

    page.goto("submit")
    with monkeypatch.context() as patch:
        patch.setattr(Jobs, "trouble", str(full))
        patch.setattr(Store, "create", refuse)
        expect(banner).to_be_visible()
        assert "is full" not in httpx.get(page.url, trust_env=False).text
        for path in ("", "queue", "cluster", f"compare?job={job.id}", f"jobs/{job.id}/logs", "submit"):
            page.goto(path)
            assert banner.is_visible()
        page.get_by_label("Job file", exact=True).fill(json.dumps(document(script=SCRIPT)))
        page.get_by_role("button", name="Show the plan").click()
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("alert")).to_have_text(str(full))
    expect(banner).to_be_hidden()
    allow_status(page, 507)


def test_a_resume_shows_no_change_until_it_starts_and_says_if_it_never_does(served, page):
    job = served.finished(Started(0), Saved(4, "/4", 1, [4]), step(10), Saved(10, "/10", 1, [4, 10]))
    job.resume({"name": "changed", "resources.hosts": 2, "resources.accelerator": "h100"}, step=4)
    served.gang(job, "prepare").prepare()
    page.goto("queue")
    expect(page.locator("#queue li", has=page.locator(f"[href$={job.id}]"))).to_contain_text("2 hosts")
    page.goto(f"jobs/{job.id}/time")
    expect(page.locator("#summary")).to_contain_text(re.compile("tiny queued.*1 host.*being resumed", re.S))
    expect(page.locator("#attempts")).not_to_contain_text("lost")
    job.stop()

    job.resume({"training.steps": 20})
    served.gang(job, "prepare").prepare()
    gang = served.gang(job)
    job.stop()
    gang.obey_kill()
    expect(page.locator("#attempts td.text", has_text="Stopped.")).to_have_count(1)
    expect(page.locator("#attempts td.text", has_text="Succeeded.")).to_have_count(1)

    page.get_by_role("link", name="Checkpoints").click()
    page.get_by_label("Its step").fill("7")
    page.get_by_role("button", name="Resume").click()
    preparing = served.gang(job, "prepare")
    assert preparing.assignment.from_step == 7
    preparing.emit(Failed("does_not_fit", "It needs more memory."), Exited(2))
    page.wait_for_url(re.compile(f"{job.id}$"))
    expect(page.locator("#summary .reason.failed")).to_contain_text("Resume refused: It needs more memory.")
    expect(page.locator("h1 .state")).to_have_text("succeeded")
    page.get_by_role("link", name="Checkpoints").click()
    expect(page.get_by_label("Go ahead even if")).to_be_visible()


def test_an_error_of_the_service_is_not_called_the_jobs(served, page, monkeypatch):
    monkeypatch.setattr(served.cluster, "launch", lambda gang, work: 1 / 0)
    job = served.client.submit(document())
    page.goto(f"?q={job.id}")
    expect(page.locator("#jobs tbody")).to_contain_text("service error")
    page.goto(f"jobs/{job.id}")
    expect(page.locator("#summary")).to_contain_text("The service could not handle this job")


def test_submit_keeps_what_was_typed_and_reopens_a_jobs_file(served, page):
    job = served.finished(name="010", script=SCRIPT | {"args": {"rate": 1e-5, "text": "</textarea>\r\n"}})
    text = page.get_by_label("Job file", exact=True)
    page.goto("submit")
    text.fill("name: mine")
    page.reload()
    expect(text).to_have_value("name: mine")
    page.goto(f"jobs/{job.id}/spec")
    page.get_by_role("link", name="Open in Submit").click()
    expect(text).to_have_value(re.compile("entry: mine:main"))
    assert text.input_value() == page.request.get(f"jobs/{job.id}/job.yaml").text()
    page.get_by_role("button", name="Show the plan").click()
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url(re.compile("/jobs/"))
    again = served.client.job(page.url.rpartition("/")[2])
    assert again.id != job.id
    assert (again.spec()["name"], again.spec()["script"]) == ("010", job.spec()["script"])
    for name in ("Cluster", "Submit"):
        page.get_by_role("link", name=name, exact=True).click()
    expect(text).to_have_value("name: mine")


def test_a_plan_says_that_the_data_is_missing_until_the_file_is_mended(served, page, tmp_path):
    page.goto("submit")
    text = page.get_by_label("Job file", exact=True)
    text.fill(json.dumps(document(data={"train": str(tmp_path / "missing.txt")})))
    page.get_by_role("button", name="Show the plan").click()
    planning = wait_for(lambda: served.cluster.gang_of("", "plan"))
    assert planning.assignment.checks_data
    with pytest.raises(InputError) as refusal:  # As the worker then does.
        check_sources(parse_job(planning.assignment.spec))
    planning.emit(Failed("bad_input", str(refusal.value)), Exited(2))
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"data\.train: .*missing\.txt"))
    assert page.get_by_role("button", name="Submit").count() == 0
    text.fill(json.dumps(document()))
    expect(page.get_by_role("alert")).to_be_hidden()
    allow_status(page, 400)


def test_a_resume_with_one_axis_works_or_gets_advice_for_the_form(served, page):
    saved = Saved(4, "/4", 1, [4])
    sections = {"resources": {"hosts": 2}, "parallelism": {"mesh": {"fsdp": 2}}}
    job = served.finished(Started(0), saved, training={"steps": 20}, **sections)
    page.goto(f"jobs/{job.id}/checkpoints")
    page.get_by_label("tensor").fill("4")
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("alert")).to_contain_text("Mesh: tensor 4 does not fit the job's 2 devices")
    page.get_by_label("tensor").fill("2")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_role("button", name="Resume").click()
    mesh = served.gang(job, "prepare").assignment.spec["parallelism"]["mesh"]
    assert mesh == {"data": 1, "fsdp": 1, "tensor": 2}
    page.wait_for_url(re.compile(f"{job.id}$"))
    allow_status(page, 400)


def test_ticks_outlast_one_too_many_and_a_deletion_and_so_does_a_comparison(served, page):
    jobs = [served.finished(name="ticked") for _ in range(9)]
    page.goto("?q=ticked")
    expect(page.locator("#states")).to_contain_text("All 9 Running 0 Waiting 0 Succeeded 9")
    for box in page.get_by_role("checkbox").all():
        box.check()
    expect(page.get_by_role("button", name="Compare 9")).to_be_disabled()
    expect(page.locator("#compare")).to_contain_text("Untick 1")
    jobs[0].delete()
    page.get_by_role("button", name="Compare 8").click()
    expect(page.locator("#compared tbody tr")).to_have_count(8)
    jobs[1].delete()
    expect(page.locator("main")).to_contain_text(f"There is no job {jobs[1].id}")
    expect(page.locator("#compared tbody tr")).to_have_count(7)
    page.goto("?q=ticked")
    expect(page.get_by_role("button", name="Compare 7")).to_be_enabled()
    allow_status(page, 404)


def test_jobs_of_one_name_are_told_apart_by_id_and_a_phone_keeps_the_score(served, page):
    ids = [
        served.finished(Started(0), step(1, eval_loss=score), optimizer={"beta1": score}).id
        for score in (0.25, 0.5)
    ]
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"compare?job={ids[0]}&job={ids[1]}")
    assert {f"tiny ({each})" for each in ids} < lines(page).keys()
    expect(page.locator("#differences thead code")).to_have_text(ids)
    expect(page.get_by_text("eval 0.2500")).to_be_visible()
    assert page.locator("#compared").evaluate("card => card.scrollWidth <= card.clientWidth")


def test_a_failed_job_promises_nothing_to_come(served, page):
    job, gang = served.start()
    gang.emit(Failed("user_error", COLOURED, COLOURED), Exited(1))
    job.wait(60)
    for tab in ("", "/time", "/checkpoints"):
        page.goto(f"jobs/{job.id}{tab}")
        assert not re.search(r"\byet\b|It shows|\x1b", page.locator("main").text_content())


def test_an_array_that_is_cut_in_two_dimensions_is_drawn_as_a_grid(served, page):
    mesh = {"data": 1, "fsdp": 2, "tensor": 2}
    job, gang = served.start(resources={"devices_per_host": 4}, parallelism={"mesh": mesh})
    array = {"name": "query", "shape": [1, 32, 2, 16], "bytes": 4096, "axes": [[], ["fsdp"], ["tensor"], []]}
    gang.emit(Placed(mesh, [0] * 4, [array]))
    page.goto(f"jobs/{job.id}/mesh")
    expect(page.locator(".array i")).to_have_count(4)
    boxes = [tile.bounding_box() for tile in page.locator(".array i").all()]
    assert (len({box["x"] for box in boxes}), len({box["y"] for box in boxes})) == (2, 2)
