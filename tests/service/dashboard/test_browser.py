"""In Chromium, with workers that say what the test tells them to."""

import math
import re

import pytest
from playwright.sync_api import expect

from meshwright.events import Evaluated, Exited, Failed, Output, Sampled, Saved, Started
from meshwright_service.dashboard import viewing_key
from tests.browsers import lines, signed_in, wait_until
from tests.service.dashboard.test_pages import MARKUP, TABS
from tests.service.fakes import GRPO, TOKEN, rewarded, routed, step

pytestmark = pytest.mark.system

# How far down the plot, from 0 to 1, the first bluish pixel is at a step.
HEIGHT_OF_LINE = """(canvas, step) => {
  const { scales, chartArea: { top, height }, ctx } = Chart.getChart(canvas);
  const { data } = ctx.getImageData(scales.x.getPixelForValue(step) - 1, top, 3, height);
  const index = data.findIndex((red, i) => i % 4 === 0 && data[i + 3] > 30 && data[i + 2] > red + 60);
  return index / data.length;
}"""


@pytest.fixture
def page(served):
    with signed_in(served.ports.dashboard_url, TOKEN) as page:
        yield page


def test_the_curve_grows_and_goes_back_with_the_job_and_markup_stays_text(served, page):
    job, gang = served.start(name=MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    gang.emit(Started(0), step(1, 5), step(2, 4), Saved(2, "/the/path", 10, [2]))
    wait_until(page, lambda: lines(page)["training"] == {1: 5, 2: 4})
    gang.emit(step(3, 3, metrics={MARKUP: 0.25, f"eval_{MARKUP}": 0.5}), Output(MARKUP))
    assert lines(page, MARKUP) == {"training": {3: 0.25}, "evaluation": {3: 0.5}}
    gang.finish(3, stopped=True)
    expect(page.locator("#summary")).to_contain_text("starting")
    served.gang(job).emit(Started(2))
    wait_until(page, lambda: lines(page)["training"] == {1: 5, 2: 4})
    marks = page.get_by_role("img", name="Loss by step").evaluate("canvas => Chart.getChart(canvas).marks")
    assert (marks["restarts"], marks["checkpoints"]) == ([2], [2])

    page.get_by_role("link", name="Logs").click()
    expect(page.locator(".log p:not(.mark) span")).to_have_text(MARKUP)
    served.gang(job).emit(step(3, math.nan), Failed("user_error", MARKUP), Exited(1))
    expect(page.locator("#summary .reason.failed")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_evaluations_start_at_step_0_with_one_chart_of_all_sources_and_answers_that_follow(served, page):
    def by_source(first, second):
        return {"eval_loss.wiki.txt": first, f"eval_loss.{MARKUP}": second}

    job, gang = served.start()
    page.goto(f"{served.ports.dashboard_url}jobs/{job.id}")
    gang.emit(Started(0), Evaluated(5.0, by_source(6.0, 4.0)), Sampled(0, [MARKUP], ["First."]))
    assert lines(page) == {"evaluation": {0: 5}}
    expect(page.get_by_text("best checkpoint", exact=True)).to_be_hidden()

    row = step(2, eval_loss=3.0, metrics=by_source(3.5, 2.5))
    gang.emit(row, Sampled(2, [MARKUP], [MARKUP]), Saved(2, "/2", 9, [2], best=2))

    expect(page.get_by_text("best checkpoint", exact=True)).to_be_visible()
    sources = {"wiki.txt": {0: 6, 2: 3.5}, MARKUP: {0: 4, 2: 2.5}}
    wait_until(page, lambda: lines(page, "Held-out loss of each source") == sources)
    expect(page.locator(".sample p")).to_have_text([MARKUP, MARKUP, "First."])
    page.get_by_role("navigation", name="Steps with answers").get_by_role("link", name="0").click()
    expect(page.locator(".sample p")).to_have_text([MARKUP, "First."])
    assert page.locator("main img").count() == 0


def test_a_job_with_rewards_leads_with_them_and_its_scored_answers_follow_it(served, page):
    job, gang = served.start(**GRPO)
    page.set_viewport_size({"width": 390, "height": 4000})
    page.goto(f"{served.ports.dashboard_url}jobs/{job.id}?log=on")
    gang.emit(Started(0), Evaluated(-0.0, {"eval_reward": 0.0}), *rewarded(1, MARKUP, MARKUP, eval_loss=-0.5))
    wait_until(page, lambda: lines(page, "Reward") == {"training": {1: 0.1}, "evaluation": {0: 0}})
    titles = ["Reward", "Answer length in tokens", "KL from the reference"]
    expect(page.locator("#charts h2")).to_have_text(titles)
    # On a log scale these would have no point. The evaluation loss is no part of the training loss's chart.
    assert (lines(page), lines(page, titles[2])) == ({"training": {1: -1e-9}}, {"training": {1: 0}})
    expect(page.locator("#figures")).to_contain_text(re.compile(r"Best eval reward\s*0.5000.*from 0.0000"))
    first, second = page.locator(".group").all()
    expect(first.locator(".prompt, .answer")).to_have_text([MARKUP, MARKUP, "Let me think"])
    expect(first.locator(".scores").last).to_have_text(
        re.compile(r"-1.00\s+is_right 0\s+is_short .\s+cut off")
    )
    expect(second).to_contain_text("equal rewards")
    assert page.locator("main img").count() == 0

    gang.emit(*rewarded(2, answer="x" * 3000))
    expect(page.locator("#scored h2")).to_have_text("Scored answers at step 2")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("#scored-1").click()
    expect(page.get_by_role("link", name="Follow the newest")).to_be_visible()
    gang.emit(*(event for number in range(3, 25) for event in rewarded(number)))
    expect(page.locator("#figures")).to_contain_text("2.4000")
    expect(page.locator("#scored h2")).to_have_text("Scored answers at step 1")
    page.reload()
    expect(page.locator("#scored .reason")).to_contain_text("step 1 are not kept")
    page.goto(served.ports.dashboard_url)
    expect(page.locator(f"#row-{job.id}")).to_contain_text(
        re.compile(r"grpo.*reward 2.4000.*eval 0.5000.*best reward 0.5000", re.DOTALL)
    )


def test_the_experts_get_one_chart_of_all_layers_and_a_heat_map_that_follows_the_job(served, page):
    job, gang = served.start()
    page.goto(f"{served.ports.dashboard_url}jobs/{job.id}")
    gang.emit(Started(0), *routed(1))
    heat = page.get_by_role("img", name="Heat map")
    expect(heat).to_have_accessible_name(re.compile("step 1. The busiest is expert 2 of layer 3, with 2.50"))
    assert lines(page, "Expert imbalance") == {"layer 1": {1: 1}, "layer 3": {1: 2.5}}

    page.get_by_text("As a table").click()
    gang.emit(*routed(5))
    expect(page.locator("#loads h2")).to_have_text("Expert loads at step 5")
    expect(page.locator("#loads tbody tr").last).to_contain_text("2.50")
    heat.hover(position={"x": 5, "y": heat.bounding_box()["height"] - 5})
    expect(page.locator("#loads .cell")).to_contain_text("Layer 3, expert 0: 5 tokens")
    # The second row of four: a little over the mean, none, far over it, and a quarter of it.
    _, idle, busy, quiet = (
        heat.evaluate("(canvas, x) => [...canvas.getContext('2d').getImageData(x, 1, 1, 1).data]", x)
        for x in range(4)
    )
    assert (max(idle[:3]) < 50, busy[0] > busy[2] + 60, quiet[2] > quiet[0] + 60) == (True, True, True)


def test_a_spike_of_one_step_shows_and_zooming_finds_the_steps_around_it(served, page):
    job, gang = served.start(training={"steps": 9000})
    gang.emit(Started(0), *(step(number, 8.0 if number == 4321 else 2.0) for number in range(1, 6001)))
    page.goto(f"{served.ports.dashboard_url}jobs/{job.id}")
    chart = page.get_by_role("img", name="to 2 at step 5,985, and highest 8 at step 4,321")
    page.get_by_label("Smoothing").fill("0.99")
    wait_until(page, lambda: "training, smoothed" in lines(page))
    assert chart.evaluate(HEIGHT_OF_LINE, 4321) < 0.1 < 0.9 < chart.evaluate(HEIGHT_OF_LINE, 1000)
    assert len(lines(page)["training"]) < 1300

    box = chart.bounding_box()
    for step_number, action in ((4000, page.mouse.down), (4600, page.mouse.up)):
        x = chart.evaluate("(c, step) => Chart.getChart(c).scales.x.getPixelForValue(step)", step_number)
        page.mouse.move(box["x"] + x, box["y"] + 50)
        action()
    wait_until(page, lambda: {4320, 4321, 4322} < lines(page)["training"].keys())
    page.get_by_label("Log scale").check()
    page.reload()
    assert 3980 < min(lines(page)["training"]) < 4020
    assert page.locator("canvas").first.evaluate("c => Chart.getChart(c).scales.y.type") == "logarithmic"
    page.get_by_role("button", name="Show all").click()
    wait_until(page, lambda: min(lines(page)["training"]) == 1)


def test_the_keyboard_alone_searches_compares_and_stops_while_the_page_changes(served, page):
    def tab_to(locator):
        expect(locator).to_be_visible()
        for _ in range(40):
            if locator.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        raise AssertionError("Tab never got there")

    served.finished(name="other")
    served.finished(name="run one")
    job, gang = served.start(name="run two")
    tab_to(page.get_by_role("searchbox"))
    page.keyboard.type("run")
    expect(page.locator("#jobs tbody tr")).to_have_count(2)
    for name in ("run two", "run one"):
        tab_to(box := page.get_by_label(f"Compare {name}"))
        page.keyboard.press("Space")
    served.finished(name="run three")
    gang.emit(Started(0), step(7))
    expect(page.locator("#jobs")).to_contain_text("run three")
    expect(page.locator("#jobs")).to_contain_text("7 / 10")
    assert box.evaluate("element => element === document.activeElement && element.checked")
    tab_to(page.get_by_role("button", name="Compare"))
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("link", name="run two"))
    assert page.locator("#compared tbody tr").count() == 2
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("button", name="Stop"))
    page.keyboard.press("Enter")
    wait_until(page, lambda: job.status().state == "stopping")


def test_ticks_outlast_a_search(served, page):
    for name in ("alpha", "beta"):
        served.finished(name=name)
    for name in ("alpha", "beta"):
        page.get_by_role("searchbox").fill(name)
        expect(page.locator("#jobs tbody tr")).to_have_text([re.compile(name)])
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare 2").click()
    expect(page.locator("#compared tbody a")).to_have_text(["alpha", "beta"])


def test_a_log_that_is_being_read_stays_and_a_selection_holds_up_nothing(served, page):
    job, gang = served.start()
    gang.emit(*(Output(f"old {number}") for number in range(200)))
    page.goto(f"{served.ports.dashboard_url}jobs/{job.id}/logs")
    expect(page.get_by_text("old 199")).to_be_in_viewport()
    page.get_by_text("old 7", exact=True).scroll_into_view_if_needed()
    page.get_by_text(job.id).dblclick()
    gang.emit(*(Output(f"new {number}") for number in range(300)), Started(0))
    expect(page.locator("h1")).to_contain_text("running")
    assert page.evaluate("String(getSelection())") == job.id
    expect(page.get_by_text("It is paused")).to_be_visible()
    expect(page.get_by_text("old 7", exact=True)).to_be_in_viewport()
    page.get_by_text("old 199").scroll_into_view_if_needed()
    expect(page.get_by_text("new 299")).to_be_in_viewport()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_from_windows_is_planned_and_submitted_and_an_edit_takes_the_plan_back(
    served, page, encoding
):
    text = "name: Läufe\r\nscript: {entry: 'mine:main'}\r\n"
    page.get_by_role("link", name="Submit", exact=True).click()
    file = {"name": "job.yaml", "mimeType": "text/plain", "buffer": text.encode(encoding)}
    page.wait_for_load_state("load")
    page.get_by_label("Open a job file").set_input_files(file)
    expect(page.locator("textarea")).to_have_value(re.compile("Läufe"))
    for _ in range(2):
        page.locator("textarea").press("Enter")
        assert page.get_by_role("button", name="Submit").count() == 0
        page.get_by_role("button", name="Show the plan").click()
        expect(page.get_by_role("button", name="Submit")).to_be_visible()
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1")).to_contain_text("Läufe")


def test_no_page_is_wider_than_a_phone_and_dark_is_dark(served):
    job = served.finished(Started(0), step(1), Output("x" * 500), Saved(1, "/y" * 99, 1, [1]), name="n" * 80)
    paths = ["", "queue", "cluster", "submit", f"compare?job={job.id}&job={served.start()[0].id}"]
    options = {"viewport": {"width": 360, "height": 640}, "color_scheme": "dark"}
    with signed_in(served.ports.dashboard_url, TOKEN, **options) as page:
        for path in paths + [f"jobs/{job.id}{tab}" for tab in TABS]:
            page.goto(served.ports.dashboard_url + path, wait_until="load")
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"


def test_a_viewer_is_told_to_sign_in_and_can_then_act(served):
    job, _ = served.start()
    with signed_in(served.ports.dashboard_url, viewing_key(TOKEN)) as page:
        page.get_by_role("link", name="tiny").click()
        expect(page.locator("h1")).to_contain_text("starting")
        assert page.locator("#stop").count() == 0
        page.get_by_role("link", name="sign in").click()
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="tiny").click()
        assert page.evaluate("document.cookie") == ""
        page.get_by_role("button", name="Stop").click()
        wait_until(page, lambda: job.status().state == "stopping")
