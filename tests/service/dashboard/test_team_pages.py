"""The pages and forms for a team and for sweeps, without a browser."""

import html
import json
import re
import time

import pytest

from meshwright.events import Started
from meshwright.spec import InputError
from meshwright_service.dashboard import pages, rendering, team_pages, viewing_key
from meshwright_service.dashboard.sweep_form import runs_in
from meshwright_service.dashboard.sweep_plots import scale_of
from meshwright_service.jobs import checkpoints
from meshwright_service.store import Holding, Order, Snapshot
from tests.service.dashboard.test_pages import MARKUP, TABS, names, text
from tests.service.fakes import SCRIPT, TOKEN, document, step, wait_for
from tests.service.test_quotas import run_four_jobs
from tests.service.test_sweeps import JOB, RATE, Workers


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def buttons(response):
    assert response.status_code == 200, response.text
    return re.findall(r"<button.*?>([^<>]*)</button>", response.text.partition("<main")[2])


def rows(*pairs):
    return {
        f"{name}.{index}": value
        for index, pair in enumerate(pairs)
        for name, value in zip(("key", "values"), pair, strict=True)
        if value
    }


def test_someone_who_works_alone_sees_nothing_of_a_team(served, owner, tmp_path):
    job, _ = served.start(resources={"hosts": 2})
    waiting = served.client.submit(document())
    served.gang(waiting, "prepare").prepare()
    wait_for(lambda: waiting.status().reason)
    sweep = served.client.submit_sweep(document(), {RATE: [1e-3, 1e-2]})
    paths = ["/", "/queue", "/cluster", "/submit", "/usage", "/sweeps", "/sweeps/new", f"/sweeps/{sweep.id}"]
    paths += [f"/jobs/{waiting.id}", *(f"/jobs/{job.id}{tab}" for tab in TABS)]

    def with_a_team_word():
        shown = {path: text(owner.get(path)).replace(str(tmp_path), "") for path in paths}
        return [
            path for path in paths if re.search(r"\b(admin|owner|users?|quota|member)\b", shown[path], re.I)
        ]

    assert with_a_team_word() == []
    served.client.users.add("ada")
    assert with_a_team_word() == paths


def test_each_caller_gets_the_buttons_for_what_they_may_do(served, owner):
    ada = served.member("ada")
    users = served.client.users
    ended, running = ada.submit(document()), ada.submit(document())
    preparing = served.gang(ended, "prepare")
    ended.stop(now=True)
    preparing.obey_kill()
    ended.wait(60)
    sweep = ada.submit_sweep(document(), {RATE: [1e-3, 1e-2]})
    tokens = {
        "admin": TOKEN,
        "ada": users.set("ada", new_token=True).token,
        "bo": users.add("bo").token,
        "cy": users.add("cy", "viewer").token,
        "view token": viewing_key(TOKEN),
    }
    for path, button, allowed in (
        (f"/jobs/{running.id}", "Stop", ["admin", "ada"]),
        (f"/jobs/{ended.id}/checkpoints", "Resume", ["admin", "ada"]),
        (f"/sweeps/{sweep.id}", "Stop", ["admin", "ada"]),
        (f"/sweeps/{sweep.id}", "Delete the sweep", ["admin", "ada"]),
        ("/submit", "Show the plan", ["admin", "ada", "bo"]),
        ("/sweeps/new", "Show the runs", ["admin", "ada", "bo"]),
        ("/users", "Add the user", ["admin"]),
    ):
        found = {name: buttons(owner.get(path, headers=bearer(token))) for name, token in tokens.items()}
        assert [name for name in found if button in found[name]] == allowed, path
    for path in ("/audit", "/users/ada", "/users/nobody"):
        assert [
            name for name in tokens if owner.get(path, headers=bearer(tokens[name])).status_code != 403
        ] == ["admin"]
    users.set("ada", grant=["HF_TOKEN"])
    shown = {name: owner.get("/users", headers=bearer(token)).text for name, token in tokens.items()}
    assert [name for name in shown if "<code>HF_TOKEN" in shown[name]] == ["admin", "ada"]


def test_the_list_is_filtered_and_sorted_and_its_next_page_keeps_both(served, owner, monkeypatch):
    run_four_jobs(served, tags_of_b=["x", "c++"])

    def listed(**query):
        return "".join(names(owner, **query))

    assert [listed(sort=key) for key in ("best_eval_loss", "owner", "name")] == ["bdac", "dcab", "abcd"]
    assert [listed(owner="ada"), listed(tags="x"), listed(tags="x, c++")] == ["dca", "db", "b"]
    assert [listed(loss_below="2.5"), listed(loss_below="", owner="", tags="")] == ["db", "dcba"]
    assert re.search(r"x c\+\+ admin succeeded .* eval 9.0000 1.0000 step 5", text(owner.get("/?q=b")))
    assert 'href="/?tags=c%2B%2B"' in owner.get("/").text
    assert "No job matches" in text(owner.get("/?owner=nobody"))
    for name, value in (
        ("sort", "size"),
        ("loss_below", "nan"),
        ("loss_below", "low"),
        ("tags", " ".join("abcdefghijklmnopqrstu")),
    ):
        refused = owner.get("/", params={name: value})
        assert (refused.status_code, f">{name}: " in refused.text) == (400, True)

    monkeypatch.setattr(pages, "_JOBS_ON_A_PAGE", 2)
    first = owner.get("/?owner=ada&sort=best_eval_loss").text
    second = owner.get(html.unescape(re.search(r'href="([^"]*)">Next', first)[1])).text
    assert [re.findall(r'"Compare (\w)"', page) for page in (first, second)] == [["d", "a"], ["c"]]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (-5, "within a minute"),
        (70, "in about a minute"),
        (5000, "in about 83 min"),
        (3 * 86_400, "in about 3 d"),
    ],
)
def test_a_forecast_is_rounded(seconds, words):
    assert rendering._until(time.time() + seconds) == words


def test_a_sweeps_names_keys_and_values_stay_text(served, owner):
    job = document(name=MARKUP, task={"entry": "mine:task"})
    key, secret = f"task.args.{MARKUP.partition('=')[0]}>", "https://ada:hunter2@host.invalid/x"
    fields = {"job": json.dumps(job), **rows((key, f"{json.dumps(MARKUP)}, '{secret}'"))}
    preview = owner.post("/actions/preview-sweep", json=fields).json()["html"]
    fields["request_id"] = re.search(r'name="request_id" value="(\w+)"', preview)[1]
    (path,) = {owner.post("/actions/start-sweep", json=fields).json()["location"] for _ in range(2)}
    (status,) = served.client.sweeps()
    first = min(served.client.sweep(status.id).status().runs, key=lambda run: run.index).job
    served.gang(first, "prepare").prepare()
    served.gang(first).emit(Started(0), step(1, 2.0))
    wait_for(lambda: "2.0000" in owner.get(path).text)

    shown = [preview, *(owner.get(each).text for each in (path, "/sweeps", "/audit", "/users/admin"))]
    shown += [owner.get(f"/sweeps/new?job={first.id}").text, owner.get("/users/" + MARKUP).text]
    shown += [owner.get("/", params={name: MARKUP}).text for name in ("owner", "tags", "sweep", "loss_below")]
    shown += [owner.get("/audit", params={name: MARKUP}).text for name in ("user", "subject")]
    for page in shown:
        assert "&lt;img src=x" in page
        assert "<img src=x" not in page
        assert "hunter2" not in page
    plots = json.loads(re.search(r"data-plots='(.*?)'", shown[1])[1])
    (axis,) = plots["axes"]
    assert (axis["key"], axis["scale"], axis["values"][0], axis["places"]) == (key, "category", MARKUP, [0])
    assert plots["runs"] == [{"id": first.id, "score": 2.0, "step": 1, "finished": False}]


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1e-4, 3e-4, 1e-3], "logarithmic"),
        ([32, 64, 128, 256], "logarithmic"),
        ([1e-5, 1e-5, 2e-4, 7e-4, 1e-2], "logarithmic"),
        (list(range(1, 101)), "linear"),
        ([0.9, 0.99, 0.999], "linear"),
        ([0, 0.01, 0.1], "linear"),
        ([-1, -100], "linear"),
        ([True, False], "category"),
        ([1, None], "category"),
        (["adamw", "muon"], "category"),
        ([1, 10**400], "category"),
    ],
)
def test_an_axis_is_logarithmic_where_that_spreads_its_values(values, scale):
    assert scale_of(values) == scale


def test_the_forms_rows_make_a_grid_or_seeded_draws():
    fields = rows(("a", "1, 2"), ("", ""), ("b", " x,y ")) | {"runs": "3"}
    assert runs_in(fields) == [{"a": a, "b": b} for a in (1, 2) for b in "xy"]
    fields = rows(("a", "log:1e-4..1")) | {"search": "random", "runs": "5"}
    assert runs_in(fields) == runs_in(fields | {"seed": "0"}) != runs_in(fields | {"seed": "1"})
    assert len(runs_in(fields)) == 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Keys: a sweep needs a key"),
        (rows(("a", "1")), "Keys: these values make only one run"),
        (rows(("a", "")), "a: it has no values"),
        (rows(("", "1,2")), "Keys: the values '1,2' have no key"),
        (rows(("a=1", "2")), "a=1: a key has no '='"),
        (rows(("a", "1"), ("a", "2")), "a: it is given twice"),
        (rows(("a", "[1, 2")), "a, line 1: not valid YAML"),
        (rows(("a", "0..1")), "a: a range needs a random search"),
        (
            rows(("a", "0..99:100"), ("b", "0..99:100")),
            "Keys: the grid has 10,000 runs.* or search at random",
        ),
        (rows(("a", "1, " + "x" * 2000)), "a: on a page, a value may have at most 1,000"),
        (rows(*((f"k{n}", "1") for n in range(21))), "Keys: a page takes at most 20"),
        (rows(("a", "1,2")) | {"search": "random"}, "Runs: a random search needs the number"),
        (rows(("a", "1,2")) | {"search": "random", "runs": "3"}, "Runs: expected 2 to 2"),
        (
            rows(("a", "1,2")) | {"search": "random", "runs": "2", "seed": "x"},
            "seed: expected a whole number",
        ),
    ],
)
def test_a_wrong_sweep_form_is_refused_in_the_forms_own_words(fields, message):
    with pytest.raises(InputError, match=f"^{message}") as refusal:
        runs_in(fields)
    assert "--" not in str(refusal.value)


def test_a_users_form_changes_only_what_was_edited_in_it(served, owner):
    users = served.client.users
    users.add("ada", quota=4, max_priority=5, grant=["A", "B"])
    opened = owner.get("/users/ada").text
    form = {"role": "member"} | dict(re.findall(r'<input [^>]*?name="([\w.]+)"[^>]*? value="(.*?)"', opened))
    users.set("ada", "viewer", max_priority=1, withdraw=["A"])

    def saved(**edits):
        assert owner.post("/actions/set-user/ada", json=form | edits).status_code == 200
        ada = next(user for user in users.list() if user.name == "ada")
        return ada.role, ada.quota, ada.max_priority, ada.secrets

    assert saved(quota="0") == ("viewer", 0, 1, ("B",))
    assert saved(quota="", secrets="A C,D") == ("viewer", None, 1, ("C", "D"))
    assert saved(role="admin") == ("admin", None, 1000, ("C", "D"))
    for edits, message in (
        ({"quota": "1.5"}, "quota: expected a whole"),
        ({"role": "root"}, "role: expected"),
    ):
        assert owner.post("/actions/set-user/ada", json=form | edits).json()["error"].startswith(message)


def test_the_record_is_filtered_and_paged(served, owner, monkeypatch):
    monkeypatch.setattr(team_pages, "_ACTIONS_ON_A_PAGE", 2)
    served.member("ada").submit(document(name="hers"))
    for quota in (1, 2):
        served.client.users.set("ada", quota=quota)
    first = owner.get("/audit?user=admin")
    assert re.search("admin set user ada quota 2 .* admin set user ada quota 1 Older", text(first))
    second = text(owner.get(html.unescape(re.search(r'href="([^"]*)">Older', first.text)[1])))
    assert re.search(r"Details [^a-z]* admin add user ada role member, new token Newest$", second)
    assert re.search(r"Details [^a-z]* ada submit j\w+ hers$", text(owner.get("/audit?user=ada")))


@pytest.mark.parametrize("days", ["0", "nan", "1e9", "week"])
def test_usage_refuses_a_period_that_is_none(owner, days):
    refused = owner.get("/usage", params={"days": days})
    assert (refused.status_code, ">days: " in refused.text) == (400, True)


def test_usage_has_each_users_and_each_tags_chip_hours_and_goodput(served, owner, monkeypatch):
    ada, now = served.client.users.add("ada", quota=4), time.time()
    held = [
        Holding("j1", "ada", ("x", "y"), "h100", 8, now - 7200, now - 3600, 2700),
        Holding("j2", "gone", (), "cpu", 2, now - 3 * 86_400, now - 3 * 86_400 + 3600, None),
    ]
    monkeypatch.setattr(Snapshot, "holdings", lambda _, since: [each for each in held if each.ended > since])
    shown = text(owner.get("/usage", headers=bearer(ada.token))).replace("\N{EN DASH}", "-")
    assert "Your chip-hours 8.00 80.0% of all Your chips now 0 / 4" in shown
    assert "ada 1 job 0 / 4 8.00 75.0% 1 gone 1 job removed 2.00 - 1" in shown
    assert "x 1 job 8.00 75.0% 1 y 1 job 8.00 75.0% 1 No tag 1 job 2.00 - 1" in shown
    assert "Chip-hours 8.00 since" in text(owner.get("/usage?days=1"))


def test_a_sweep_of_scripts_is_shown_stopped_at_once_and_deleted(served, owner):
    sweep = served.client.submit_sweep(document(script=SCRIPT), {"script.args.x": [[2], {"a": None}]})
    jobs, path = [served.client.job(run.job.id) for run in sweep.status().runs], f"/sweeps/{sweep.id}"
    assert all(value in text(owner.get(path)) for value in ("[2]", '{"a":null}', "0 / 2"))
    assert "is running" in owner.post(f"/actions/delete-sweep/{sweep.id}").json()["error"]
    for job in jobs:
        served.gang(job, "prepare").prepare()
    gangs = [served.gang(job) for job in jobs]
    assert owner.post(f"/actions/stop-sweep/{sweep.id}", json={"now": "yes"}).status_code == 200
    for gang in gangs:
        wait_for(lambda gang=gang: gang.gang.order is Order.KILL)
        gang.obey_kill()
    wait_for(lambda: sweep.status().ended)
    assert [len(names(owner, sweep=id)) for id in (sweep.id, "another")] == [2, 0]
    for job in jobs:
        job.delete()
    assert "All of its runs have been deleted" in text(owner.get(path))
    assert "No score yet" in text(owner.get("/sweeps"))
    assert "checkpoints stay" in owner.post(f"/actions/delete-sweep/{sweep.id}").json()["notes"][0]
    assert "No sweeps yet" in text(owner.get("/sweeps"))


@pytest.mark.parametrize("fields", [{}, {"checkpoints": "on"}])
def test_a_sweeps_checkpoints_are_deleted_only_if_the_box_is_ticked(served, owner, monkeypatch, fields):
    deleted = []
    monkeypatch.setattr(checkpoints, "delete_checkpoints", lambda job, *_: deleted.append(job.id) or 1)
    sweep = served.client.submit_sweep(JOB, {RATE: [1e-3, 1e-2]})
    Workers().work(served, lambda: sweep.status().ended)
    runs = [run.job.id for run in sweep.status().runs]
    assert owner.post(f"/actions/delete-sweep/{sweep.id}", json=fields).json()["location"] == "/sweeps"
    assert deleted == (runs if fields else [])
