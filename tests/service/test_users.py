"""Users, their tokens and limits, and the record of what they did."""

import contextlib
import sqlite3

import httpx
import pytest

from meshwright.events import Saved, Started
from meshwright.spec import InputError
from meshwright_client import Client, ServiceError
from tests.service.command_line import in_process, objects, one_line
from tests.service.fakes import SCRIPT, TOKEN, FakeCluster, cpu_node, document, gpu_node, serving, step


@contextlib.contextmanager
def refused(match, code="PERMISSION_DENIED"):
    with pytest.raises(ServiceError, match=match) as caught:
        yield
    assert caught.value.code == code


def test_a_token_is_stored_only_as_a_hash_and_outlasts_the_service(tmp_path):
    with serving(tmp_path) as served:
        token = served.client.users.add("ada").token
        assert [user.token for user in served.client.users.list()] == [None, None]
        with httpx.Client(base_url=served.ports.dashboard_url, trust_env=False) as browser:
            assert browser.get(f"/?token={token}").status_code == 303
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.name != "store.reserve")
        assert token.encode() not in stored
        assert TOKEN.encode() not in stored
    with serving(tmp_path) as served, Client(served.ports.api_address, token) as ada:
        assert ada.submit(document()).status().owner == "ada"


def test_revoking_a_token_ends_its_streams_and_its_browsers_sessions(served):
    job, gang = served.start()
    token = served.client.users.add("ada", "viewer").token
    with (
        Client(served.ports.api_address, token) as ada,
        httpx.Client(base_url=served.ports.dashboard_url, trust_env=False) as browser,
    ):
        browser.get(f"/?token={token}")
        events = ada.job(job.id).watch()
        next(event for event in events if getattr(event, "state", "") == "starting")
        assert browser.get("/").status_code == 200
        served.client.users.set("ada", revoke_token=True)
        gang.emit(Started(0), step(1))
        with refused("refused the token", "UNAUTHENTICATED"):
            next(events)
        assert browser.get("/").status_code == 401


def test_a_member_gets_only_the_secrets_that_were_granted(served, monkeypatch):
    monkeypatch.setenv("SET", "a value")
    ada = served.member("ada", grant=["UNSET"])
    for name in ("SET", "OTHER"):  # The answer does not tell which of them the service has.
        for call in (ada.submit, ada.plan):
            with refused(f"environment.secrets: {name} is not granted to ada"):
                call(document(environment={"secrets": [name]}))
    with pytest.raises(InputError, match="UNSET is not in the service's environment"):
        ada.submit(document(environment={"secrets": ["UNSET"]}))

    served.client.users.set("ada", grant=["SET"])
    job = ada.submit(document(environment={"secrets": ["SET"]}))
    preparing = served.gang(job, "prepare")
    served.client.users.set("ada", withdraw=["SET"])
    preparing.prepare()
    assert (preparing.withheld, served.gang(job).withheld) == ((), ("SET",))
    served.gang(job).finish(10)
    job.wait(60)
    with refused("SET is not granted to ada"):  # It is still ada's code that would get it.
        served.client.job(job.id).resume({"training.steps": 20})
    assert [user.secrets for user in served.member("bo").users.list()] == [(), (), ()]


def test_a_member_takes_no_priority_above_their_highest(served):
    ada = served.member("ada")
    with refused(r"priority: 1 is above the highest that ada may take\. Use 0 or less"):
        ada.submit(document(priority=1))
    served.client.users.set("ada", max_priority=5)
    job = ada.submit(document(priority=5))
    served.gang(job, "prepare").prepare()
    served.gang(job).finish(10)
    job.wait(60)
    with refused("priority: 6"):
        job.resume({"priority": 6, "training.steps": 20})
    with refused(r"priority: 7.*In the run with priority=7"):
        ada.submit_sweep(document(), {"priority": [0, 7]})
    assert served.client.job(job.id).resume({"priority": 6, "training.steps": 20}).status.owner == "ada"


def test_a_script_that_could_only_borrow_is_refused(served):
    with refused("the script needs 2 chips, and the quota of ada is 1"):
        served.member("ada", quota=1).submit(document(script=SCRIPT, resources={"hosts": 2}))


def test_a_member_cannot_write_where_another_keeps_checkpoints(tmp_path):
    with serving(tmp_path / "home", FakeCluster([cpu_node(cpus=4)], embedded=False)) as served:
        ada, bo, folder = served.member("ada"), served.member("bo"), tmp_path / "runs" / "first"
        job = ada.submit(document(checkpoint={"directory": str(folder)}))
        served.gang(job, "prepare").prepare()
        served.gang(job).emit(Started(0), Saved(10, str(folder / "x"), 1, [10]))
        served.gang(job).finish(10)
        job.wait(60)
        (tmp_path / "link").symlink_to(folder)
        own = bo.submit(
            document(checkpoint={"directory": f"{folder}-2", "start_from": {"path": str(folder)}})
        )
        served.gang(own, "prepare").prepare()
        served.gang(own).finish(0, stopped=True)
        own.stop(now=True)
        if not own.status().ended:
            served.gang(own, "train").obey_kill()
        own.wait(60)
        for is_deleted in (False, True):
            for path in (folder, folder / "attempt-000001", folder.parent, tmp_path / "link"):
                with refused(f"checkpoint.directory: ada keeps checkpoints in {folder}"):
                    bo.submit(document(checkpoint={"directory": str(path)}))
            for path in (folder, folder / own.id):
                with refused("ada keeps checkpoints"):
                    own.resume({"checkpoint.directory": str(path)})
            if not is_deleted:
                job.delete()
        assert ada.submit(document(checkpoint={"directory": str(folder)})).status().owner == "ada"


def test_a_users_cpu_hosts_are_not_added_to_their_accelerators(tmp_path):
    with serving(tmp_path, FakeCluster([cpu_node(cpus=2), gpu_node("g")], embedded=False)) as served:
        ada, held = served.member("ada"), []
        for resources in ({"accelerator": "cpu", "hosts": 1}, {"accelerator": "h100", "devices_per_host": 8}):
            job = ada.submit(document(resources={"hosts": 1} | resources))
            served.gang(job, "prepare").prepare()
            served.gang(job)
            held += [user.chips for user in ada.users.list() if user.name == "ada"]
    assert held == [1, 8]


def test_each_user_has_request_ids_of_their_own(served):
    clients = [served.client, served.member("ada"), served.member("bo")]
    first, again = ([client.submit(document(), request_id="r").id for client in clients] for _ in range(2))
    assert (len(set(first)), again) == (3, first)


def test_each_action_is_recorded_with_who_did_it(served):
    ada = served.member("ada", quota=2)
    job = ada.submit(document(name="https://me:password@example.invalid"))
    served.gang(job, "prepare").prepare()
    gang = served.gang(job)
    served.client.job(job.id).stop(now=True)
    gang.obey_kill()
    job.wait(60)
    assert "admin has stopped the job." in [line.text for line in job.logs()]
    job.resume({"training.steps": 20})
    served.gang(job, "prepare").prepare()
    served.gang(job).finish(20)
    job.wait(60)
    job.delete()
    served.client.users.remove("ada")
    name = "https://[CREDENTIALS]@example.invalid"
    assert [(each.user, each.act, each.subject, each.detail) for each in served.client.users.actions()][
        ::-1
    ] == [
        ("admin", "add user", "ada", "role member, quota 2, new token"),
        ("ada", "submit", job.id, name),
        ("admin", "stop", job.id, "without a checkpoint"),
        ("ada", "resume", job.id, "training.steps"),
        ("ada", "delete", job.id, name),
        ("admin", "remove user", "ada", ""),
    ]
    assert [each.act for each in served.client.users.actions(user="admin", subject=job.id)] == ["stop"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["add", "ADA"], 1, "There is a user ada already"),
        (["add", "a b"], 2, "name: 'a b' cannot be a user's"),
        (["add", "bo", "--role", "root"], 2, "role: expected admin, member or viewer, got 'root'"),
        (["add", "bo", "--quota", "-1"], 2, "--quota: expected a number of chips or none"),
        (["add", "bo", "--grant", "MESHWRIGHT_TOKEN"], 2, "belongs to the service"),
        (["add", "bo", "--grant", "hf_a-value"], 2, "grant: entry 1 is not a variable's name"),
        (["set", "ada"], 2, "Give something to change"),
        (["set", "ada", "--withdraw", "X"], 2, "'X' is not granted to ada"),
        (["set", "bo", "--quota", "1"], 1, "There is no user 'bo'"),
        (["set", "admin", "--role", "viewer"], 1, "stays an admin"),
        (["set", "admin", "--revoke-token"], 1, "change MESHWRIGHT_TOKEN"),
        (["remove", "admin"], 1, "cannot be removed"),
    ],
)
def test_a_mistake_about_a_user_is_one_line_and_changes_nothing(served, arguments, status, message):
    served.client.users.add("ada")
    before = served.client.users.list()
    assert message in one_line(served.command("user", *arguments), status)
    assert served.client.users.list() == before


def test_the_user_commands(served):
    added = served.command("user", "add", "ada", "--role", "member", "--quota", "4", "--grant", "A", "--json")
    (made,) = objects(added)
    assert (list(made), made["role"]) == (["name", "role", "token"], "member")
    assert "any job can run code as the service's own user" in added.stderr
    denied = in_process(
        "user", "add", "bo", MESHWRIGHT_ADDRESS=served.ports.api_address, MESHWRIGHT_TOKEN=made["token"]
    )
    assert one_line(denied, 1) == "error: You are signed in as ada, a member. Only an admin may add user.\n"
    assert served.command("user", "list").stdout.splitlines()[1].split() == [
        "ada",
        "member",
        "0",
        "4",
        "0",
        "valid",
        "A",
    ]
    (changed,) = objects(served.command("user", "set", "ada", "--role", "admin", "--quota", "none", "--json"))
    assert (changed["quota"], changed["max_priority"], changed["secrets"]) == (None, 1000, ["A"])
    assert served.client.users.set("ada", "member").max_priority == 0
    assert served.command("user", "set", "ada", "--new-token").stdout.strip() not in ("", made["token"])
    assert served.command("user", "remove", "ada").returncode == 0
    assert [each["act"] for each in objects(served.command("audit", "--limit", "2", "--json"))] == [
        "remove user",
        "set user",
    ]


def test_a_user_is_never_changed_without_a_record(served, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "home" / "store.sqlite")) as raw:
        raw.execute("CREATE TRIGGER no BEFORE INSERT ON actions BEGIN SELECT raise(ABORT, 'refused'); END")
    with refused("refused", "INTERNAL"):
        served.client.users.add("ada")
    assert [user.name for user in served.client.users.list()] == ["admin"]
