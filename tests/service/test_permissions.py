"""Every call and every action of a page, tried by every kind of caller."""

import inspect
import json
from dataclasses import dataclass

import grpc
import httpx
import pytest

from meshwright_client import Client
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from meshwright_service.dashboard import Health, Keys, make_dashboard, viewing_key
from meshwright_service.jobs import Jobs, Operations, Sweeps, Users
from tests.service.fakes import TOKEN, Served, document, serving

CALLERS = ("first admin", "admin", "owner", "member", "viewer", "demoted owner")
UNKNOWN = ("revoked", "replaced", "removed")
EVERYONE = set(CALLERS)
ADMINS = {"first admin", "admin"}
OWNER = ADMINS | {"owner"}
MEMBERS = OWNER | {"member"}

# A request that is allowed must change nothing that the next caller needs, so most are refused for their
# content. That happens only after the caller has been checked.
RPCS = {
    "SubmitJob": (MEMBERS, lambda job, sweep: {"spec_json": "{}"}),
    "PlanJob": (MEMBERS, lambda job, sweep: {"spec_json": "{}"}),
    "SubmitSweep": (MEMBERS, lambda job, sweep: {"spec_json": "{}"}),
    **dict.fromkeys(
        ("GetJob", "WatchJob", "StreamLogs", "GetMetrics", "ListCheckpoints"),
        (EVERYONE, lambda job, sweep: {"id": job}),
    ),
    **dict.fromkeys(
        ("GetSamples", "GetScored", "GetExpertLoads"),
        (EVERYONE, lambda job, sweep: {"id": job}),
    ),
    **dict.fromkeys(
        ("ListJobs", "GetCluster", "ListSweeps", "GetUsage", "ListUsers"), (EVERYONE, lambda job, sweep: {})
    ),
    "GetSweep": (EVERYONE, lambda job, sweep: {"id": sweep}),
    **dict.fromkeys(
        ("StopJob", "ResumeJob", "DeleteJob", "ProfileJob"), (OWNER, lambda job, sweep: {"id": job})
    ),
    **dict.fromkeys(("StopSweep", "ResumeSweep", "DeleteSweep"), (OWNER, lambda job, sweep: {"id": sweep})),
    "KeepLinks": (ADMINS, lambda job, sweep: {"check": job}),
    "ForgetLinks": (ADMINS, lambda job, sweep: {"check": "all"}),
    "AddUser": (ADMINS, lambda job, sweep: {"name": "no name"}),
    "SetUser": (ADMINS, lambda job, sweep: {"name": "owner"}),
    "RemoveUser": (ADMINS, lambda job, sweep: {"name": "admin"}),
    "ListActions": (ADMINS, lambda job, sweep: {}),
}
FILE = {"job": "name: lacks-a-model"}
ACTIONS = {
    "/actions/plan": (MEMBERS, FILE),
    "/actions/submit": (MEMBERS, FILE),
    "/actions/stop/{job_id}": (OWNER, {}),
    "/actions/resume/{job_id}": (OWNER, {}),
    "/actions/preview-sweep": (MEMBERS, FILE),
    "/actions/start-sweep": (MEMBERS, FILE | {"key.0": "training.seed", "values.0": "1, 2"}),
    "/actions/stop-sweep/{sweep_id}": (OWNER, {}),
    "/actions/resume-sweep/{sweep_id}": (OWNER, {}),
    "/actions/delete-sweep/{sweep_id}": (OWNER, {}),
    "/actions/add-user": (ADMINS, {"name": "no name"}),
    "/actions/set-user/{name}": (ADMINS, {"quota": "5"}),
    "/actions/renew-token/{name}": (ADMINS, {}),
    "/actions/revoke-token/{name}": (ADMINS, {}),
    "/actions/remove-user/{name}": (ADMINS, {}),
}


@dataclass
class Team:
    served: Served
    tokens: dict[str, str]

    def subjects(self, caller):
        """A job and a sweep that have ended. They are the caller's own for the two owners."""
        name = caller.replace(" ", "-") if caller.endswith("owner") else "owner"
        users = self.served.client.users
        users.set(name, "member")
        with Client(self.served.ports.api_address, self.tokens[name.replace("-", " ")]) as client:
            sweep = client.submit_sweep(document(), {"training.seed": [1, 2]})
        self.served.client.sweep(sweep.id).stop(now=True)
        sweep = self.served.client.sweep(sweep.id)
        while not (status := sweep.status()).ended:
            for gang in list(self.served.cluster.gangs.values()):
                gang.obey_kill()
        users.set("demoted-owner", "viewer")
        return status.runs[0].job.id, sweep.id

    def spare_user(self):
        return self.served.client.users.add(f"spare-{len(self.record())}").name

    def record(self):
        return list(self.served.client.users.actions())


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("home")) as served:
        users, tokens = served.client.users, {"first admin": TOKEN}
        roles = {"admin": "admin", "viewer": "viewer"}
        for caller in (*CALLERS[1:], *UNKNOWN):
            name = "second-admin" if caller == "admin" else caller.replace(" ", "-")
            tokens[caller] = users.add(
                name, "admin" if caller in UNKNOWN else roles.get(caller, "member")
            ).token
        users.set("demoted-owner", "viewer")
        users.set("revoked", revoke_token=True)
        users.set("replaced", new_token=True)
        users.remove("removed")
        yield Team(served, tokens)


def status_of(team, name, token, fields):
    method = pb.DESCRIPTOR.services_by_name["Jobs"].methods_by_name[name]
    request = getattr(pb, method.input_type.name)(**fields)
    with grpc.insecure_channel(team.served.ports.api_address) as channel:
        call = getattr(jobs_pb2_grpc.JobsStub(channel), name)
        try:
            answer = call(request, metadata=(("authorization", f"Bearer {token}"),))
            list(answer) if method.server_streaming else None
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_every_rpc_and_every_action_of_a_page_has_a_rule(tmp_path):
    assert set(RPCS) == set(pb.DESCRIPTOR.services_by_name["Jobs"].methods_by_name)
    app = make_dashboard(Operations(None, None, None), Keys(TOKEN, "view"), Health(lambda: 0), tmp_path / "s")
    assert set(ACTIONS) == {
        route.path for route in app.routes if getattr(route, "methods", {"GET"}) != {"GET"}
    }


def test_every_operation_takes_its_caller():
    exceptions = {"Sweeps.tend", "Users.holder_of"}
    for kind in (Jobs, Sweeps, Users):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and method.__qualname__ not in exceptions:
                assert list(inspect.signature(method).parameters)[1] == "caller", name


@pytest.mark.parametrize("name", RPCS)
def test_an_rpc_answers_only_those_who_may_make_it(team, name):
    allowed, fields = RPCS[name]
    subjects = team.subjects("owner")
    for caller in (*UNKNOWN, *reversed(CALLERS)):
        if caller == "demoted owner" or (caller in allowed and allowed is OWNER):
            own = team.subjects(caller)
        else:
            own = subjects
        before, code = team.record(), status_of(team, name, team.tokens[caller], fields(*own))
        if caller in allowed:
            assert code in ("OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"), caller
        else:
            assert code == ("UNAUTHENTICATED" if caller in UNKNOWN else "PERMISSION_DENIED"), caller
            assert team.record() == before
    assert status_of(team, name, viewing_key(TOKEN), fields(*subjects)) == "UNAUTHENTICATED"


@pytest.mark.parametrize("path", ACTIONS)
def test_a_pages_action_is_taken_only_for_those_who_may(team, path):
    allowed, fields = ACTIONS[path]
    tokens = team.tokens | {"view token": viewing_key(TOKEN)}
    with httpx.Client(base_url=team.served.ports.dashboard_url, trust_env=False, timeout=60) as browser:
        for caller, token in tokens.items():
            job, sweep = team.subjects(caller) if "_id}" in path else ("", "")
            # An admin acts on a user whom no test needs. Of the others, "owner" tries it on themselves.
            name = team.spare_user() if "{name}" in path and caller in allowed else "owner"
            browser.cookies.clear()
            key = browser.post("/sign-in", data={"token": token}).cookies.get("meshwright_key", "")
            address, before = path.format(job_id=job, sweep_id=sweep, name=name), team.record()
            for headers in ({"x-meshwright-key": key}, {"authorization": f"Bearer {token}"}):
                status = browser.post(address, content=json.dumps(fields), headers=headers).status_code
                if caller in allowed:
                    assert status in (200, 400, 404, 409), caller
                else:
                    assert status == (401 if caller in UNKNOWN else 403), caller
                    assert team.record() == before
