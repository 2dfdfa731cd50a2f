import json
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

from meshwright.events import Exited, Failed, FailureCode, Saved, Started
from meshwright_client import ServiceError
from meshwright_service.cli import deliveries
from meshwright_service.store import StoreFull
from meshwright_service.store.deliveries import DeliveryTable
from tests.service.fakes import TOKEN, FakeCluster, cpu_node, document, serving, step, wait_for
from tests.service.tracking.servers import Listener, notice, notices

PATH = "/services/T000/s3cr3t-part"


@pytest.fixture
def served(tmp_path, listener):
    with serving(tmp_path, FakeCluster(embedded=False), {listener.host}) as served:
        yield served


def events(listener, count):
    wait_for(lambda: len(listener.accepted) >= count)
    return [message["event"] for message in listener.accepted]


def test_a_restart_and_the_end_are_posted_once_each_with_text_that_calls_no_one(served, listener):
    job, gang = served.start(name="<!channel> @here & [a](b)", tags=["vision"], notify=listener.url + PATH)
    served.cluster.nodes = [cpu_node("b", 0)]  # While it waits, the restart's reason changes.
    gang.emit(Started(0), step(4, 2.5), Exited(-9))
    wait_for(lambda: job.status().state == "restarting")
    served.cluster.nodes = [cpu_node()]
    wait_for(lambda: job.status().attempt == 2)
    served.gang(job).emit(Started(0), step(10, 1.25))
    served.gang(job).finish(10)
    job.wait(60)
    job.delete()  # It waits for the webhook.

    restart, end = listener.accepted
    assert (restart["event"], restart["job"]["step"], restart["job"]["attempt"]) == ("restarted", 4, 1)
    assert "is restarting after step 4, with loss 2.5." in restart["text"]
    assert end["text"] == (
        f"Job &lt;!channel&gt; @\u200bhere &amp; [a] (b) ({job.id}) of admin has succeeded after step 10, "
        "with loss 1.25."
    )
    assert end["job"]["name"] == "<!channel> @here & [a](b)"
    assert (end["job"]["state"], end["job"]["tags"], end["job"]["loss"]) == ("succeeded", ["vision"], 1.25)
    assert restart["id"] != end["id"]
    assert {(x.path, x.headers["Content-Type"]) for x in listener.requests} == {(PATH, "application/json")}


def test_only_the_chosen_events_are_posted_and_none_from_before_the_webhook_was_added(served, listener):
    job, gang = served.start()
    gang.emit(Failed(FailureCode.BAD_INPUT, "The first failure."), Exited(1))
    job.wait(60)
    job.resume({"notify": {"url": listener.url, "events": ["failed", "succeeded"]}})
    served.gang(job, "prepare").prepare()
    served.gang(job).emit(Started(0), Exited(-9))
    wait_for(lambda: job.status().attempt == 3)
    served.gang(job).emit(Started(0), step(1, float("nan")), Failed(FailureCode.BAD_INPUT, "NaN."), Exited(1))

    assert events(listener, 1) == ["failed"]
    assert listener.accepted[0]["text"].endswith("has failed after step 1. Rank 0 on host-a: NaN.")


def test_posts_outlast_an_outage_and_the_service_in_their_order_and_the_owner_is_told_once(
    tmp_path, listener
):
    listener.status = 503
    with serving(tmp_path, hosts={listener.host}) as served:
        job, gang = served.start(notify=listener.url + PATH)
        gang.emit(Started(0), Exited(-9))
        wait_for(lambda: job.status().attempt == 2)
        served.gang(job).finish(10)
        job.wait(60)
        wait_for(lambda: len(listener.requests) > 2)
    with serving(tmp_path) as served:
        notice(served.client.job(job.id), f"notify.url: the service may not send to {listener.host}.")
    listener.status = 200
    with serving(tmp_path, hosts={listener.host}) as served:
        assert events(listener, 2) == ["restarted", "succeeded"]
        down, _, back = notices(served.client.job(job.id))
        served.client.job(job.id).delete()

    assert down.startswith(f"notify: {listener.host} has answered with status 503. What is unsent is kept")
    assert back == "notify works again."
    assert len(listener.accepted) == 2


def test_a_post_that_hangs_holds_up_no_job_and_no_other_webhook(tmp_path, listener):
    listener.may_answer.clear()
    with Listener() as other, serving(tmp_path, hosts={listener.host, other.host}) as served:
        served.finished(notify=listener.url)
        wait_for(lambda: listener.requests)
        served.finished(notify=other.url)

        assert events(other, 1) == ["succeeded"]
        assert (len(listener.requests), listener.accepted) == (1, [])


def test_a_redirect_or_a_refusal_drops_the_message(served, listener):
    listener.location = f"{listener.url}/elsewhere"
    for status, answer in [
        (302, "a redirect, which is not followed"),
        (307, "a redirect"),
        (404, "a refusal"),
    ]:
        listener.status = status
        said = notice(served.finished(notify=listener.url + PATH), answer)
        assert said.endswith(f"({status}), so the `succeeded` message is dropped.")

    assert [request.path for request in listener.requests] == [PATH] * 3


@pytest.mark.parametrize("is_short", [True, False])
def test_the_path_reaches_no_worker_page_call_or_log(served, listener, caplog, is_short):
    caplog.set_level("DEBUG")
    listener.status, url = 500, listener.url + PATH
    job, gang = served.start(notify=url if is_short else {"url": url})
    gang.emit(Started(0), Saved(4, "/c/4", 1, [4]))
    gang.finish(10)
    notice(job, "status 500")

    def page(path):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{served.ports.dashboard_url}{path}", headers=headers)
        ) as answer:
            return answer.read().decode()

    paths = [f"jobs/{job.id}/spec", f"jobs/{job.id}/job.yaml", f"submit?job={job.id}"]
    with_host = [json.dumps(gang.assignment.spec), json.dumps(job.spec()), *map(page, paths)]
    others = [
        *notices(job),
        served.command("audit").stdout,
        json.dumps(listener.requests[0].body),
        caplog.text,
    ]
    assert all(f"{listener.url}/[CREDENTIALS]" in text for text in with_host)
    assert not any("s3cr3t" in text for text in with_host + others)
    with pytest.raises(ValueError, match=r"notify: a URL has .* where the service hid its own"):
        served.client.submit(job.spec())

    listener.status = 200
    job.resume({"training.steps": 20})
    job.stop()
    served.gang(job, "prepare").obey_kill()
    assert len(events(listener, 2)) == 2
    assert listener.requests[-1].path == PATH


def test_a_url_in_a_secret_needs_a_grant_at_each_post(served, listener, monkeypatch):
    monkeypatch.setenv("LAB_HOOK", listener.url + PATH)
    ada, job = served.member("ada"), document(notify={"secret": "LAB_HOOK"})
    with pytest.raises(ServiceError, match=r"notify\.secret: LAB_HOOK is not granted to ada"):
        ada.submit(job)
    served.client.users.set("ada", grant=["LAB_HOOK"])
    preparing = served.gang(job := ada.submit(job), "prepare")
    served.client.users.set("ada", withdraw=["LAB_HOOK"])
    job.stop()
    preparing.obey_kill()

    notice(job, "LAB_HOOK is not granted to ada")
    assert listener.requests == []
    served.client.users.set("ada", grant=["LAB_HOOK"])
    assert events(listener, 1) == ["stopped"]
    assert listener.requests[0].path == PATH


def test_a_full_disk_does_not_make_a_post_repeat(served, listener, monkeypatch):
    def full(*arguments):
        raise StoreFull(Path("store"))

    monkeypatch.setattr(DeliveryTable, "put", full)
    job, gang = served.start(notify=listener.url)
    gang.emit(Started(0), Exited(-9))
    wait_for(lambda: job.status().attempt == 2)
    served.gang(job).finish(10)

    assert events(listener, 2) == ["restarted", "succeeded"]


def test_run_waits_for_what_is_owed_and_says_what_it_leaves_unsent(monkeypatch, capsys):
    monkeypatch.setattr(deliveries, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(deliveries, "_MOST_MINUTES", 0.01)
    deliveries.wait_until_delivered(SimpleNamespace(owed=[("notify", "notify: Connection refused.")]))

    trouble, waiting, warning = capsys.readouterr().err.splitlines()
    assert (trouble, waiting[:13]) == ("notify: Connection refused.", "Waiting up to")
    assert warning == "warning: notify: not all was delivered, and the rest is lost."
