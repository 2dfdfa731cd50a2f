"""Quotas, time limits, what a waiting job says, and what users have used."""

import dataclasses
from datetime import UTC, datetime

import pytest

from meshwright.events import Saved, Started
from meshwright_service.jobs.usage import usage_of
from meshwright_service.scheduler import Shares, forecast
from meshwright_service.store import Order, RecentUse
from meshwright_service.store.ledger import HALF_LIFE_SECONDS, holdings
from tests.service.command_line import objects
from tests.service.fakes import SCRIPT, FakeCluster, cpu_node, document, step, wait_for

PATIENT = {"start_timeout_seconds": 1e6, "step_timeout_seconds": 1e6}


def test_idle_chips_are_lent_and_taken_back_through_a_checkpoint(world):
    world.add_users(ada=1, bo=1)
    own, borrowed = (world.run(name, hosts=1, owner="ada", priority=9) for name in "ab")
    world.queue("c", hosts=1, owner="bo")
    assert [own.gang.order, borrowed.gang.order] == [Order.RUN, Order.SAVE_AND_STOP]
    borrowed.finish(3, stopped=True)
    assert [world.state("b"), world.state("c")] == ["restarting displaced", "starting"]
    assert world.reason("b") == (
        "Job c is ahead of it, and took back the hosts that it had borrowed. "
        "It would take ada past their quota of 1. It waits to borrow 1 cpu host."
    )
    world.start("c").finish(10)
    assert world.state("b") == "starting displaced"


def test_a_script_never_borrows(world):
    world.add_users(ada=1)
    first = world.run("a", hosts=1, owner="ada")
    world.queue("b", hosts=1, sections={"script": SCRIPT}, owner="ada")
    assert world.state("b") == "queued over_quota"
    first.finish(10)
    assert world.state("b") == "starting"


def test_an_elastic_job_keeps_the_part_that_its_quota_covers(world):
    world.restart(FakeCluster([cpu_node(cpus=4)]))
    world.add_users(ada=2, bo=2)
    gang = world.run("a", hosts=4, owner="ada", resources={"min_hosts": 1})
    world.queue("b", hosts=4, owner="bo")
    assert (len(gang.gang.ranks), gang.gang.order) == (4, Order.RUN)
    world.queue("c", hosts=2, owner="bo")
    gang.finish(3, stopped=True)
    assert [len(world.start(name).gang.ranks) for name in "ac"] == [2, 2]


def test_whoever_has_used_less_lately_goes_first_and_deleting_a_job_changes_nothing(world):
    world.add_users(ada=None, bo=None, cy=None)
    gang = world.run("a", owner="ada", recovery=PATIENT)
    world.now += 3600
    gang.finish(10)
    world.settle()
    list(world.store.delete("a"))
    gang = world.run("b", owner="cy")
    world.queue("next", owner="cy")
    world.queue("c", owner="ada")
    world.queue("d", owner="bo")
    world.queue("e", owner="bo", sections={"priority": -1})
    waits = forecast(world.store.live_jobs(), world.cluster.capacity(), Shares.of(world.store), world.now)
    held_by = [(name, wait.held_by) for name, wait in waits.items()]
    assert held_by == [("next", "hosts"), ("d", "age"), ("c", "use"), ("e", "priority")]
    gang.finish(10)
    world.start("next").finish(10)
    assert [world.state("c"), world.state("d")] == ["queued waiting_for_hosts", "starting"]


def test_use_counts_half_after_a_half_life():
    hour = RecentUse().plus(chips=8, began=0, ended=3600)
    assert hour.at(3600) == pytest.approx(8 * 3600, rel=0.01)
    assert hour.at(3600 + HALF_LIFE_SECONDS) == pytest.approx(hour.at(3600) / 2)
    assert RecentUse().plus(8, 1800, 3600).plus(8, 0, 1800).at(9000) == pytest.approx(hour.at(9000))


def test_no_node_is_asked_for_that_a_job_would_only_borrow(world):
    world.restart(FakeCluster([cpu_node(cpus=1)], embedded=False))
    world.add_users(ada=3)
    world.queue("a", hosts=4, owner="ada")
    world.queue("b", hosts=2, owner="ada")
    assert [world.state(name) for name in "ab"] == ["queued over_quota", "queued cluster_too_small"]
    assert [need.job for need in world.cluster.needs] == ["b"]


def test_one_users_many_jobs_do_not_keep_another_from_being_prepared(world):
    world.add_users(ada=None, bo=None)
    for number in range(8):
        world.submit(f"a{number}", owner="ada")
    world.submit("b", owner="bo")
    world.cluster.gang_of("a0", "prepare").prepare()
    world.settle()
    assert world.cluster.gang_of("b", "prepare")


def test_a_time_limit_counts_only_the_time_on_hosts_and_ends_with_a_checkpoint(world):
    gang = world.run("a", time_limit_hours=1, recovery=PATIENT)
    world.now += 2400
    world.queue("urgent", sections={"priority": 1, "recovery": PATIENT})
    gang.finish(3, stopped=True)
    urgent = world.start("urgent")
    world.now += 10_000
    urgent.finish(10)
    gang = world.start("a", at=3)
    world.now += 1199
    assert world.state("a") == "running displaced"
    world.now += 1
    assert (world.state("a"), gang.gang.order) == ("stopping", Order.SAVE_AND_STOP)
    gang.finish(7, stopped=True)
    assert (world.state("a"), world.reason("a")) == (
        "stopped time_limit",
        "It has held its hosts for 1 h (time_limit_hours).",
    )


def test_a_waiting_job_says_about_when_it_will_start(world):
    world.add_users(ada=1)
    world.run("a", hosts=1, training={"steps": 101}).emit(step(1, step_seconds=10.0))
    world.run("b", hosts=1, owner="ada", time_limit_hours=0.5)
    world.queue("c", hosts=2, sections={"time_limit_hours": 1})
    world.queue("d", hosts=2)
    world.queue("e", hosts=2)
    waits = forecast(world.store.live_jobs(), world.cluster.capacity(), Shares.of(world.store), world.now)
    assert {name: wait.start for name, wait in waits.items()} == {"c": 1800, "d": 5400, "e": None}


def test_usage_adds_up_chip_hours_and_counts_lost_steps_against_goodput(world):
    world.add_users(ada=None)
    gang = world.run("a", owner="ada", tags=["x", "y"], recovery=PATIENT, training={"steps": 100})
    gang.emit(*(step(n, step_seconds=100.0) for n in range(1, 31)), Saved(20, "p", 1, [20]))
    world.now += 3600
    gang.lost[0] = "The node died."
    gang.obey_kill()
    world.settle()
    world.now += 5
    gang = world.start("a", at=20)
    gang.emit(*(step(n, step_seconds=100.0) for n in range(22, 39)))
    world.now += 1795
    world.settle()
    # The first attempt's 30 steps took 2,900 s, since step 1 was logged before with no time.
    kept = 20 * 2900 / 30 + 1700

    def usage(since):
        return usage_of(holdings(world.store._database, since), since, world.now)

    (ada,) = usage(0).users
    assert (ada.name, ada.jobs, ada.chip_hours, ada.by_accelerator) == ("ada", 1, 3, {"cpu": 3})
    assert ada.goodput == pytest.approx(kept / 5400)
    assert usage(0).tags == [dataclasses.replace(ada, name=tag) for tag in "xy"]
    assert usage(1800).users[0].chip_hours == pytest.approx(2)


def test_submit_says_whom_a_job_would_displace_and_status_what_holds_it(served):
    ada, bo = served.member("ada", quota=1), served.member("bo", quota=1)
    jobs = [ada.submit(document(name=name, tags="x")) for name in ("own", "borrowed")]
    for job in jobs:
        served.gang(job, "prepare").prepare()
        served.gang(job).emit(Started(0), step(1, step_seconds=100.0))
    wait_for(lambda: jobs[1].status().step)
    assert [(each.id, each.name, each.owner) for each in bo.submit(document()).displaces] == [
        (jobs[1].id, "borrowed", "ada")
    ]
    late = ada.submit(document())
    assert late.displaces == ()
    served.gang(late, "prepare").prepare()
    wait_for(lambda: late.status().reason_code == "over_quota")
    wait = late.status().wait
    assert (wait.held_by, (wait.start - datetime.now(UTC)).total_seconds()) == (
        "quota",
        pytest.approx(900, abs=60),
    )
    shown = served.command("status", late.id).stdout
    assert "held by      Its owner's quota has no room for it. (quota)\nstarts       in about 1" in shown
    rows = objects(served.command("usage", "--json"))
    assert [(row.get("user"), row.get("tag"), row["jobs"]) for row in rows] == [
        ("ada", None, 2),
        (None, "x", 2),
    ]
    assert served.command("usage").stdout.splitlines()[1].split()[:3] == ["USER", "JOBS", "CHIP_HOURS"]


def run_four_jobs(served, tags_of_b):
    ada = served.member("ada")
    for client, name, tags, loss in (
        (ada, "a", ["y"], 3.0),
        (served.client, "b", tags_of_b, 1.0),
        (ada, "c", None, None),
        (ada, "d", ["x"], 2.0),
    ):
        job = client.submit(document(name=name, tags=tags))
        served.gang(job, "prepare").prepare()
        served.gang(job).emit(Started(0), step(5, eval_loss=loss), step(10, eval_loss=loss and 9.0))
        served.gang(job).finish(10)
        job.wait(60)


def test_lists_are_filtered_and_sorted_by_owner_tags_and_best_loss(served):
    run_four_jobs(served, tags_of_b=["x", "y"])

    def names(*flags):
        return "".join(job["name"] for job in objects(served.command("list", "--json", *flags)))

    assert [names("--sort", key) for key in ("newest", "best_eval_loss", "owner", "tags", "name")] == [
        *("dcba", "bdac", "dcab", "bdac", "abcd")
    ]
    assert [names("--owner", "ada"), names("--tag", "x"), names("--tag", "x", "--tag", "y")] == [
        "dca",
        "db",
        "b",
    ]
    assert names("--loss-below", "2.5", "--owner", "ada") == "d"
    header, first, *_ = map(str.split, served.command("list", "--sort", "best_eval_loss").stdout.splitlines())
    assert (header[-4:], first[-3:]) == (["BEST_EVAL", "OWNER", "TAGS", "REASON"], ["1.0000", "admin", "x,y"])
    assert "sort: expected newest" in served.command("list", "--sort", "x").stderr
