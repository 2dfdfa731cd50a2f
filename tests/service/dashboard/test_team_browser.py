"""In Chromium, an admin and two members share a service whose workers say what the test tells them to."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from meshwright.events import Exited, Planned, Saved, Started
from meshwright_service.store import Order
from tests.browsers import allow_status, chromium, signed_in, wait_until
from tests.service.dashboard.test_pages import MARKUP
from tests.service.fakes import TOKEN, document, plan, step, wait_for
from tests.service.test_sweeps import JOB, RATE, Workers, loss_of

pytestmark = pytest.mark.system

PLOT = """canvas => {
  const { scales, data } = Chart.getChart(canvas);
  const sorted = (points) => points.map(({ x, y }) => [x, y]).sort(([a], [b]) => a - b);
  const points = Object.fromEntries(data.datasets.map((set) => [set.label, sorted(set.data)]));
  return { scale: scales.x.type, ticks: scales.x.ticks.map((tick) => tick.label), ...points };
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_as(served, browser):
    """Signs a browser of its own in with a token."""
    url = served.ports.dashboard_url
    with contextlib.ExitStack() as stack:
        yield lambda token, **options: stack.enter_context(
            signed_in(url, token, browser, base_url=url, **options)
        )


def go(page, name):
    page.get_by_role("navigation", name="Site").get_by_role("link", name=name).click()
    expect(page.locator("#site [aria-current]")).to_have_text(name)
    page.wait_for_load_state("load")


def press(page, name):
    page.wait_for_load_state("load")
    page.get_by_role("button", name=name, exact=True).click()


def take_token(page, name):
    box = page.get_by_role("status").filter(has_text=f"The token of {name}")
    token = box.locator("code").inner_text()
    box.get_by_role("button", name="Done").click()
    return token


def add_user(page, name):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Quota of chips").fill("1")
    press(page, "Add the user")
    return take_token(page, name)


def show_plan(served, page, job):
    go(page, "Submit")
    page.get_by_label("Job file", exact=True).fill(json.dumps(job))
    earlier = set(served.cluster.gangs)
    press(page, "Show the plan")
    (planner,) = wait_until(
        page, lambda: [fake for name, fake in served.cluster.gangs.copy().items() if name not in earlier]
    )
    planner.emit(Planned(plan()), Exited(0))


def submit(served, page):
    press(page, "Submit")
    page.wait_for_url(re.compile("/jobs/"))
    job = served.client.job(page.url.rpartition("/")[2])
    served.gang(job, "prepare").prepare()
    return job


def share_the_chips(served, admin, ada, bo):
    """Ada borrows the chip of Bo, who takes it back."""
    jobs = []
    for name, loss in (("own", 2.0), (MARKUP, 1.0)):
        show_plan(served, ada, document(name=name, tags=["vision"], time_limit_hours=2))
        expect(ada.locator("#answer")).to_contain_text("it would displace no job")
        jobs.append(submit(served, ada))
        served.gang(jobs[-1]).emit(Started(0), step(1, eval_loss=loss, step_seconds=100.0))
        expect(ada.locator(".traits")).to_contain_text(
            re.compile(r"by ada.*2 h, 1 h \d+ min left.*vision", re.S)
        )
    own, borrowed = jobs
    wait_for(lambda: borrowed.status().step)

    go(bo, "Submit")
    bo.get_by_label("Job file", exact=True).fill(json.dumps(document(priority=5)))
    press(bo, "Show the plan")
    expect(bo.get_by_role("alert")).to_contain_text("5 is above the highest that bo may take")
    allow_status(bo, 403)
    show_plan(served, bo, document(name="his", tags=["text"]))
    expect(bo.locator("#displaced li")).to_have_text([f"{MARKUP} of ada"])
    his = submit(served, bo)
    wait_for(lambda: served.gang(borrowed).gang.order is Order.SAVE_AND_STOP)
    served.gang(borrowed).emit(Saved(1, "/1", 1, [1]))
    served.gang(borrowed).finish(1, stopped=True)
    served.gang(his).emit(Started(0), step(1, eval_loss=3.0, step_seconds=200.0))

    # Her other job has 9 steps of 100 s to go.
    held = "Its owner's quota has no room for it. It should start in about 15 min."
    expect(ada.locator("#wait")).to_have_text(held)
    go(bo, "Queue")
    expect(bo.locator("#queue li")).to_contain_text([re.compile(f"displaced.*ada.*{held}", re.S)])

    go(bo, "Jobs")
    listed = bo.locator("#jobs td.text > a:first-child:not(.plain)")
    bo.get_by_label("Sort by").select_option("Best eval loss")
    expect(listed).to_have_text([MARKUP, "own", "his"])
    bo.get_by_label("Best eval below").fill("2.5")
    expect(listed).to_have_text([MARKUP, "own"])
    bo.get_by_role("link", name="vision").first.click()
    expect(bo.get_by_role("combobox", name="Tags")).to_have_value("vision")
    bo.wait_for_load_state("load")
    bo.get_by_role("combobox", name="Tags").fill("")
    bo.get_by_role("combobox", name="Owner").select_option("bo")
    expect(listed).to_have_text(["his"])

    bo.goto(f"jobs/{own.id}")
    assert bo.get_by_role("button", name="Stop").count() == 0
    press(ada, "Stop")
    expect(ada.locator("h1 .state")).to_have_text("stopped")
    admin.goto(f"jobs/{his.id}")
    press(admin, "Stop")
    wait_until(admin, lambda: his.status().state == "stopping")
    served.gang(his).finish(1, stopped=True)
    served.gang(own).finish(10)
    wait_for(lambda: not served.cluster.gangs)
    return his


def sweep(served, ada, bo):
    go(ada, "Sweeps")
    ada.get_by_role("link", name="New sweep").click()
    ada.wait_for_load_state("load")
    ada.get_by_label("Job file", exact=True).fill(json.dumps(JOB | {"name": "rates", "tags": ["search"]}))
    ada.get_by_label("Values").fill("log:1e-4..1e-2:3")
    press(ada, "Add a key")
    ada.get_by_label("Key", exact=True).last.fill("environment.variables.NOTE")
    ada.get_by_label("Values").last.fill(f"plain, {json.dumps(MARKUP)}")
    ada.get_by_label("At random").check()
    ada.get_by_label("Runs", exact=True).fill("4")
    press(ada, "Show the runs")
    expect(ada.locator("#answer tbody tr")).to_have_count(4)
    ada.get_by_label("Whole grid").check()
    assert ada.get_by_role("button", name="Start").count() == 0
    ada.get_by_label("Halving").check()
    press(ada, "Show the runs")
    press(ada, "Start 6 runs")
    expect(ada.locator("#runs tbody tr")).to_have_count(6)

    go(bo, "Sweeps")
    bo.get_by_role("link", name="rates").click()
    workers, made = Workers(), served.client.sweep(ada.url.rpartition("/")[2])
    workers.work(served, lambda: workers.steps >= 60)
    by_rate = bo.get_by_role("img", name=f"Best eval loss by {RATE}")
    expect(by_rate).to_be_visible()
    assert bo.locator("main button").count() == 0

    press(ada, "Stop")
    wait_until(ada, lambda: any(run.job.reason_code == "sweep_stopped" for run in made.status().runs))
    workers.work(served, lambda: made.status().ended)
    press(ada, "Resume")
    expect(ada.locator("h1 .state")).to_have_text("running")
    workers.work(served, lambda: made.status().ended)

    # His page has stayed open all along.
    expect(bo.locator("h1 .state")).to_have_text("succeeded")
    expect(bo.locator("#runs td:nth-child(3)")).to_have_text(["0.001"] * 2 + ["0.0001"] * 2 + ["0.01"] * 2)
    best = [1e-3, loss_of(1e-3, 90)]
    assert by_rate.evaluate(PLOT) == {
        "scale": "logarithmic",
        "ticks": ["1e-4", "1e-3", "1e-2"],
        "best": [best],
        "finished": [best],
        "unfinished": [[rate, loss_of(rate, 30)] for rate in (1e-4, 1e-4, 1e-2, 1e-2)],
    }
    by_note = bo.get_by_role("img", name="by environment.variables.NOTE").evaluate(PLOT)
    assert (by_note["ticks"][0], [place for place, _ in by_note["unfinished"]]) == ("plain", [0, 0, 1, 1])
    assert bo.locator("main img").count() == 0
    point = by_rate.evaluate("c => Chart.getChart(c).getDatasetMeta(0).data[0].getCenterPoint()")
    by_rate.click(position=point)
    bo.get_by_role("link", name=made.id).click()
    expect(bo.locator("h1")).to_contain_text("rates succeeded")

    press(ada, "Delete the sweep")
    expect(ada.locator("#notes")).to_contain_text(f"Deleted sweep {made.id}")
    expect(bo.locator("h1")).to_have_text("Not found")
    for page in (ada, bo):
        page.goto("")
        allow_status(page, 404)


def test_an_admin_and_two_members_share_a_service(served, open_as):
    admin = open_as(TOKEN)
    expect(admin.locator("#site a")).to_have_text(["Jobs", "Sweeps", "Queue", "Cluster", "Submit"])
    admin.goto("users")
    tokens = [add_user(admin, name) for name in ("ada", "bo")]
    expect(admin.locator("#who")).to_have_text("admin")
    ada, bo = map(open_as, tokens)
    expect(ada.locator("#who")).to_have_text("ada member")
    expect(ada.locator("#site a")).to_have_text(["Jobs", "Sweeps", "Queue", "Cluster", "Usage", "Submit"])

    his = share_the_chips(served, admin, ada, bo)
    sweep(served, ada, bo)

    go(bo, "Usage")
    bo.get_by_label("Week").check()
    for table, expected in (
        ("user", {"ada": "8", "bo": "1"}),
        ("tag", {"vision": "2", "text": "1", "search": "6"}),
    ):
        cells = (row.split("\t") for row in bo.locator(f"#by-{table} tbody tr").all_inner_texts())
        assert {row[0].strip(): row[-1] for row in cells} == expected

    go(admin, "Users")
    admin.get_by_role("link", name="bo", exact=True).click()
    admin.get_by_label("Role").select_option("viewer")
    press(admin, "Save")
    expect(bo.locator("#who")).to_have_text("bo viewer")
    admin.get_by_role("link", name="bo", exact=True).click()
    press(admin, "Revoke the token")
    expect(bo.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(admin.locator("h1")).to_contain_text("token revoked")
    press(admin, "New token")
    renewed = take_token(admin, "bo")
    for token, heading in ((tokens[1], "Sign in"), (renewed, "Usage")):
        with bo.expect_navigation():
            bo.get_by_label("Token").fill(token)
            bo.keyboard.press("Enter")
        expect(bo.locator("h1")).to_have_text(heading)
    admin.goto("users/ada")
    press(admin, "Remove the user")
    expect(admin.locator("#users tbody a")).to_have_text(["admin", "bo"])
    expect(ada.get_by_role("heading", name="Sign in")).to_be_visible()

    admin.get_by_role("link", name="Who did what").click()
    admin.wait_for_load_state("load")
    admin.get_by_label("Done to").fill(his.id)
    expect(admin.locator("#actions tbody tr")).to_contain_text(
        [re.compile(r"admin\s+stop"), re.compile(r"bo\s+submit")]
    )
    assert "mw_" not in admin.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
    allow_status(admin, 404)
    for page in (ada, bo):
        allow_status(page, 401)


def test_an_admin_who_renews_their_own_token_has_time_to_copy_it(served, open_as):
    page = open_as(
        served.client.users.add("cy", "admin").token, permissions=["clipboard-read", "clipboard-write"]
    )
    page.goto("users/cy")
    press(page, "New token")
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.status == 401)
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    token = page.evaluate("navigator.clipboard.readText()")
    assert token == take_token(page, "cy")
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("cy")
    assert token not in page.content()
    allow_status(page, 401)


def test_no_page_of_a_team_is_wider_than_a_phone(served, open_as):
    name, long = "u" * 64, "x" * 64
    member = served.member(name, grant=[long.upper()])
    job = JOB | {"name": long, "tags": [long]}
    made = member.submit_sweep(job, {RATE: [1e-3, 1e-2], f"environment.variables.{long}": [long, "y"]})
    Workers().work(served, lambda: made.status().ended)
    run = made.status().best.job
    served.client.users.set(name, "admin")
    page = open_as(
        served.client.users.set(name, new_token=True).token, viewport={"width": 360, "height": 640}
    )
    paths = [
        f"?sweep={made.id}",
        "sweeps",
        "sweeps/new",
        f"sweeps/{made.id}",
        "usage",
        "users",
        f"users/{name}",
    ]
    for path in (*paths, "audit", f"jobs/{run.id}"):
        page.goto(path)
        too_wide = """[...document.querySelectorAll("html, #site, .card")]
            .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.id || each.tagName)"""
        assert page.evaluate(too_wide) == [], path
