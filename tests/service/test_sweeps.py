"""Sweeps, on a real service whose workers follow a known loss curve."""

import asyncio
import itertools
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshwright.events import Exited, Failed, Planned, Saved, Started
from meshwright.spec import InputError
from meshwright_client import Range, ServiceError
from meshwright_client.search_space import parse_over, runs_of
from meshwright_service.jobs import Jobs
from meshwright_service.store import Order
from tests.service.command_line import objects, one_line
from tests.service.fakes import (
    SCRIPT,
    FakeCluster,
    cpu_node,
    document,
    plan,
    serving,
    step,
    wait_for,
    write_files,
)

RATE = "optimizer.learning_rate"
JOB = document(training={"steps": 90, "eval_every_steps": 10}, data={"eval_fraction": 0.1})
RATES = Range(1e-5, 1.0, log=True, points=16)


def loss_of(rate, at):
    """It is lowest at a rate of 1e-3."""
    return abs(math.log10(rate) + 3.01) + 10 / at


class Workers:
    """Carries out the fake cluster's gangs, one at a time and in a seeded order."""

    def __init__(self, seed=0, failing=(), start=0):
        """`start` is the step of the checkpoint in `checkpoint.start_from`."""
        self.draws, self.failing, self.done = random.Random(seed), failing, set()
        self.saved, self.steps, self.start = {}, 0, start

    def work(self, served, until):
        def advance():
            if gangs := [gang for name, gang in list(served.cluster.gangs.items()) if name not in self.done]:
                self.carry_out(self.draws.choice(gangs))
            return until()

        wait_for(advance)

    def carry_out(self, gang):
        self.done.add(gang.gang.name)
        job, rate = gang.assignment.job, gang.assignment.spec["optimizer"]["learning_rate"]
        first, last = self.saved.get(job, self.start), gang.assignment.until_step or 90
        if gang.gang.order is not Order.RUN:
            gang.obey_kill()
        elif gang.gang.action == "prepare":
            gang.prepare()
        elif rate in self.failing:
            gang.emit(Failed("not_finite", "The loss is NaN."), Exited(1))
        elif first >= last:
            gang.emit(Started(first, is_borrowed=job not in self.saved))
            gang.finish(first, stopped=True)
        else:
            rows = (step(n, eval_loss=loss_of(rate, n)) for n in range(first + 10, last + 1, 10))
            gang.emit(Started(first, is_borrowed=first == self.start > 0), *rows, Saved(last, "p", 1, [last]))
            gang.finish(last, stopped=last < 90)
            self.saved[job], self.steps = last, self.steps + last - first


def external(cpus=2):
    return FakeCluster([cpu_node(cpus=cpus)], embedded=False)


def steps_by_rank(sweep):
    return [run.job.step for run in sweep.status().runs]


@pytest.mark.parametrize(("seed", "cpus"), [(0, 1), (1, 16)])
def test_halving_keeps_the_best_third_whatever_the_order(tmp_path, seed, cpus):
    with serving(tmp_path, external(cpus)) as served:
        sweep, workers = served.client.submit_sweep(JOB, {RATE: RATES}, halving=True), Workers(seed)
        workers.work(served, lambda: sweep.status().ended)
        status = sweep.status()
        assert (status.state, status.metric, status.best.values) == (
            "succeeded",
            "best_eval_loss",
            {RATE: 1e-3},
        )
        assert status.best.job.name == "tiny/learning_rate=0.001"
        assert steps_by_rank(sweep) == [90] * 2 + [30] * 4 + [10] * 10
        assert workers.steps == 2 * 90 + 4 * 30 + 10 * 10
        assert {run.job.reason_code for run in status.runs[2:]} == {"halved"}
        assert [job.id for job in served.client.jobs(sweep=sweep.id, sort="best_eval_loss")] == [
            run.job.id for run in status.runs
        ]

        halved = served.client.job(status.runs[-1].job.id)
        halved.resume()
        workers.work(served, lambda: halved.status().ended)
        assert (halved.status().state, halved.status().step) == ("succeeded", 90)


def test_a_run_that_passes_a_rung_goes_to_the_back_of_the_line_and_displaces_none(tmp_path):
    with serving(tmp_path, external(1)) as served:
        sweep, workers = (
            served.client.submit_sweep(JOB, {RATE: [1e-3, 1e-2, 1e-1, 1.0]}, halving=True),
            Workers(),
        )
        best, *_, last = runs = [served.client.job(run.job.id) for run in sweep.status().runs]
        for run in runs:  # So they get their hosts in this order.
            workers.carry_out(served.gang(run, "prepare"))
        wait_for(lambda: all(run.status().state != "preparing" for run in runs))
        workers.work(served, lambda: workers.steps == 3 * 30)
        gang = served.gang(last)

        wait_for(lambda: best.status().reason_code not in (None, "waiting_for_sweep"))

        assert (best.status().reason_code, gang.gang.order) == ("waiting_for_hosts", Order.RUN)
        assert last.status().state == "starting"


def test_runs_that_fail_give_their_places_to_others(tmp_path):
    with serving(tmp_path, external()) as served:
        sweep = served.client.submit_sweep(JOB, {RATE: [1e-3, 1e-2, 1e-1, 1.0]}, halving=True)
        Workers(failing=[1e-3]).work(served, lambda: sweep.status().ended)
        found = [(run.values[RATE], run.job.state, run.job.step) for run in sweep.status().runs]
        assert found == [
            (1e-2, "succeeded", 90),
            (1e-1, "succeeded", 90),
            (1.0, "stopped", 30),
            (1e-3, "failed", 0),
        ]


@pytest.mark.parametrize(("start", "rung"), [(60, 70), (20, 40)])
def test_the_rungs_of_runs_that_start_from_a_checkpoint_divide_the_steps_that_are_left(tmp_path, start, rung):
    with serving(tmp_path, external()) as served:
        job = JOB | {"checkpoint": {"start_from": {"path": "/runs/base"}}}
        sweep = served.client.submit_sweep(job, {RATE: [1e-3, 1e-2, 1e-1]}, halving=True)
        workers = Workers(start=start)
        workers.work(served, lambda: sweep.status().ended or len(workers.done) > 20)

        assert (sweep.status().state, steps_by_rank(sweep)) == ("succeeded", [90, rung, rung])
        events = served.client.job(sweep.status().best.job.id).watch()
        assert "restarting" not in {getattr(event, "state", None) for event in events}


def test_halving_stops_runs_even_if_the_job_is_evaluated_only_at_its_end(tmp_path):
    with serving(tmp_path, external()) as served:
        over, rarely = {RATE: [1e-3, 1e-2, 1e-1]}, {"training.eval_every_steps": 90}
        sweep = served.client.submit_sweep(JOB, over, rarely, halving=True)
        Workers().work(served, lambda: sweep.status().ended)

        assert steps_by_rank(sweep) == [90, 30, 30]


def test_a_run_that_is_resumed_alone_does_not_wait_for_its_stopped_sweep(tmp_path):
    with serving(tmp_path, external()) as served:
        sweep = served.client.submit_sweep(JOB, {RATE: [1e-3, 1e-2, 1e-1]}, halving=True)
        sweep.stop()
        wait_for(lambda: all(gang.gang.order is Order.KILL for gang in list(served.cluster.gangs.values())))
        (workers := Workers()).work(served, lambda: sweep.status().ended)
        alone = served.client.job(sweep.status().runs[0].job.id)

        alone.resume()
        workers.work(served, lambda: alone.status().ended)
        assert (alone.status().state, sweep.status().state) == ("succeeded", "stopped")

        sweep.resume()
        workers.work(served, lambda: sweep.status().ended)
        assert steps_by_rank(sweep) == [90, 30, 30]


def test_no_run_is_compared_until_all_of_a_sweep_are_resumed(tmp_path, monkeypatch):
    resume, may_go_on, calls = Jobs.resume, threading.Event(), itertools.count()

    async def slowly(*arguments):
        if next(calls):
            await asyncio.to_thread(may_go_on.wait, 60)
        return await resume(*arguments)

    monkeypatch.setattr(Jobs, "resume", slowly)
    with serving(tmp_path, external()) as served, ThreadPoolExecutor() as threads:
        sweep = served.client.submit_sweep(JOB, {RATE: [1e-1, 1e-2, 1e-3]}, halving=True)
        worst = served.client.job(sweep.stop().runs[0].job.id)
        wait_for(lambda: all(gang.gang.order is Order.KILL for gang in list(served.cluster.gangs.values())))
        (workers := Workers()).work(served, lambda: sweep.status().ended)

        resuming = threads.submit(sweep.resume)
        workers.work(served, lambda: worst.status().step == 30)
        time.sleep(0.2)
        may_go_on.set()
        resuming.result()
        workers.work(served, lambda: sweep.status().ended)

        assert (worst.status().reason_code, steps_by_rank(sweep)) == ("halved", [90, 30, 30])


def test_a_sweep_outlives_the_service_and_is_stopped_and_resumed_as_one(tmp_path):
    workers = Workers()
    with serving(tmp_path, external()) as served:
        id = served.client.submit_sweep(JOB, {RATE: RATES}, halving=True).id
        workers.work(served, lambda: workers.steps >= 50)
        wait_for(lambda: sum(steps_by_rank(served.client.sweep(id))) == workers.steps)
    with serving(tmp_path, external()) as served:
        sweep = served.client.sweep(id)
        workers.work(served, lambda: workers.steps >= 180)
        wait_for(lambda: sum(steps_by_rank(sweep)) == workers.steps)
        with pytest.raises(ServiceError, match="Only a sweep that has ended"):
            sweep.delete()
        sweep.stop()
        wait_for(
            lambda: all(gang.gang.order is not Order.RUN for gang in list(served.cluster.gangs.values()))
        )
        workers.work(served, lambda: sweep.status().ended)
        assert sweep.status().state == "stopped"
        assert {run.job.reason_code for run in sweep.status().runs} == {"halved", "sweep_stopped"}
        assert sweep.resume() == ()
        workers.work(served, lambda: sweep.status().ended)
        assert (sweep.status().state, steps_by_rank(sweep)) == ("succeeded", [90] * 2 + [30] * 4 + [10] * 10)
        with pytest.raises(ServiceError, match="has no stopped run to resume"):
            sweep.resume()
        assert [each.act for each in served.client.users.actions(subject=id)] == ["resume", "stop", "submit"]
        sweep.delete()
        assert (list(served.client.sweeps()), list(served.client.jobs())) == ([], [])


def test_of_the_runs_that_share_a_step_one_compiles_it_first(tmp_path):
    with serving(tmp_path, external(8)) as served:
        sweep = served.client.submit_sweep(JOB, {"model.width": [32, 64], "training.seed": [1, 2, 3]})
        jobs = [served.client.job(run.job.id) for run in sweep.status().runs]
        for job in jobs:
            served.gang(job, "prepare").prepare()

        def states():
            return "".join(job.status().state[0] for job in jobs)

        wait_for(lambda: states() == "sqqsqq")
        assert (jobs[1].status().name, jobs[1].status().wait.held_by) == ("tiny/width=32,seed=2", "sweep")
        served.gang(jobs[0]).emit(Started(0), step(1))
        served.gang(jobs[3]).emit(Failed("bad_input", "No."), Exited(1))
        wait_for(lambda: states() == "rssfsq")


def test_one_run_tokenizes_for_all_and_one_plans_for_those_with_its_step(tmp_path):
    with serving(tmp_path, external()) as served:
        over = {"optimizer.name": ["adamw", "sgd"], "optimizer.beta1": [0.9, 0.5, 0]}
        jobs = [run.job for run in served.client.submit_sweep(JOB, over).status().runs]

        def preparing():
            return [index for index, job in enumerate(jobs) if served.cluster.gang_of(job.id, "prepare")]

        served.gang(jobs[0], "prepare").emit(Failed("bad_input", "No."), Exited(1))
        wait_for(lambda: preparing() == [1])
        served.gang(jobs[1], "prepare").emit(Planned(plan(remat="full", microbatch_size=4)))
        served.gang(jobs[1], "prepare").prepare(remat="full", microbatch_size=4)
        # SGD with no momentum has a step of its own.
        wait_for(lambda: preparing() == [2, 3, 5])

        borrower, other = (served.gang(jobs[index], "prepare") for index in (2, 3))
        assert (borrower.assignment.is_planned, other.assignment.is_planned) == (True, False)
        borrower.prepare()
        spec = served.gang(jobs[1]).assignment.spec
        served.gang(jobs[1]).emit(Started(0), step(1))
        own = served.gang(jobs[2]).assignment.spec
        assert (own["training"], own["optimizer"]["beta1"]) == (spec["training"], 0)
        assert served.client.job(jobs[2].id).status().plan.remat == "full"


def test_runs_share_one_copy_of_the_code_and_get_directories_of_their_own(served, tmp_path):
    code = write_files(tmp_path / "code", {"mine.py": "def build(): ..."})
    job = document(task={"entry": "mine:build"}, code=code, checkpoint={"directory": str(tmp_path / "runs")})
    sweep = served.client.submit_sweep(job, {"task.args.width": [1, 2]}, request_id="r")
    assert served.client.submit_sweep(job, {"task.args.width": [1, 2]}, request_id="r").id == sweep.id
    runs = [run.job for run in sweep.status().runs]
    assert [run.checkpoint_directory for run in runs] == [f"{tmp_path}/runs/{sweep.id}-{n}" for n in (0, 1)]
    first, second = (served.gang(run, "prepare") for run in runs)
    assert first.code == second.code != b""
    assert second.assignment.spec["task"]["args"] == {"width": 2}


def test_no_run_gets_anything_of_the_first_runs_values(served):
    over = {"model.experts.count": [4, None], "training.epochs": [1, None]}
    *_, last = served.client.submit_sweep(JOB, over).status().runs
    spec = served.client.job(last.job.id).spec()

    assert last.job.name == "tiny/count=null,epochs=null"
    assert ("experts" in spec["model"], spec["training"]["steps"]) == (False, 90)


def test_a_name_that_is_cut_short_shows_no_part_of_a_password(served):
    urls = [f"{'x' * length} https://ada:{'hush' * 10}@example.com" for length in (160, 0)]
    status = served.client.submit_sweep(JOB, {"environment.variables.INDEX": urls}).status()

    assert (status.name, status.runs[1].job.name) == ("tiny", "tiny/INDEX= https://[CREDENTIALS]@example.com")
    assert "hush" not in repr((status, list(served.client.users.actions())))


@pytest.mark.parametrize(
    ("job", "over", "message"),
    [
        (JOB, {RATE: [1e-3, -1]}, r"optimizer\.learning_rate: .*In the run with learning_rate=-1"),
        (JOB, {"optimizer.rate": [1, 2]}, r"optimizer\.rate"),
        (JOB, {RATE: [1e-3]}, "a sweep has 2 to 1,000 runs, and this has 1"),
        (
            JOB,
            {RATE: [1, 2], "optimizer": [{"name": "sgd"}]},
            "optimizer.learning_rate: it is a part of optimizer",
        ),
        (JOB, {"name": ["a", "b"]}, "name: a sweep cannot vary this"),
        (JOB, {"checkpoint": [{"directory": "/a"}, {"directory": "/b"}]}, "checkpoint: a sweep cannot vary"),
        (document(script=SCRIPT), {"script.args.x": [1, 2]}, "halving: a script has no loss"),
    ],
)
def test_a_sweep_with_a_wrong_run_makes_no_job(served, job, over, message):
    with pytest.raises(InputError, match=message):
        served.client.submit_sweep(job, over, halving=True)
    assert list(served.client.jobs()) == []


def test_a_grid_has_every_combination():
    over = parse_over(
        ["a.b=1e-3, 2,x", "c=[q],[q,v]", "d=log:1e-4..1e-2:3", "e=0..10:2", "f=0..0.5:2", "g=1,1"]
    )
    runs = runs_of(over)
    assert len(runs) == 3 * 2 * 3 * 2 * 2
    assert {key: list({repr(run[key]): run[key] for run in runs}.values()) for key in over} == {
        "a.b": [1e-3, 2, "x"],
        "c": [["q"], ["q", "v"]],
        "d": [1e-4, 1e-3, 1e-2],
        "e": [0, 10],
        "f": [0.0, 0.5],
        "g": [1],
    }


def test_a_narrow_range_keeps_its_ends_and_its_points():
    assert [run["a"] for run in runs_of(parse_over(["a=0.9999..0.99999:3"]))] == [0.9999, 0.999945, 0.99999]
    assert all(run["a"] < 1 for run in runs_of(parse_over(["a=0.999..0.99999"]), random=200))


def test_random_runs_differ_and_follow_from_the_seed():
    over = parse_over(["rate=log:1e-6..1e-2", "seed=1,2"])
    runs = runs_of(over, random=400, seed=3)
    assert runs == runs_of(over, random=400, seed=3) != runs_of(over, random=400, seed=4)
    assert all(1e-6 <= run["rate"] <= 1e-2 for run in runs)
    assert 160 < sum(run["rate"] < 1e-4 for run in runs) < 240
    assert sorted(run["a"] for run in runs_of({"a": range(50)}, random=50)) == list(range(50))


@pytest.mark.parametrize(
    ("texts", "count", "message"),
    [
        ([], None, "a sweep needs a key"),
        (["a"], None, "expected KEY=VALUES"),
        (["a=1", "a=2"], None, "given twice"),
        (["a=[1,2"], None, "--over a"),
        (["a=0..1"], None, "a range needs --random"),
        (["a=log:0..1:3"], None, "with log from above 0"),
        (["a=0..1e999:3"], None, "from low to high"),
        (["a=0..1:999999999"], None, "2 to 1,000 points"),
        (["a=0..99:100", "b=0..99:100"], None, "the grid has 10,000 runs"),
        (["a=0..1:5"], None, r"only 2 different whole numbers.*0\.\.1\.0"),
        (["a=1,2,3"], 4, "--random: expected 2 to 3"),
        (["a=1..3"], 4, "only about 3 different runs"),
    ],
)
def test_values_that_make_no_sweep_are_refused(texts, count, message):
    with pytest.raises(InputError, match=message):
        runs_of(parse_over(texts), count)


def test_the_sweep_commands(tmp_path):
    with serving(tmp_path / "home", external()) as served:
        path = f"{write_files(tmp_path, {'job.yaml': str(JOB)})}/job.yaml"
        (made,) = objects(served.command("sweep", path, "--over", f"{RATE}=1e-2,1e-3", "--json"))
        assert (list(made), len(made["jobs"])) == (["id", "jobs"], 2)
        Workers().work(served, lambda: served.client.sweep(made["id"]).status().ended)
        lines = served.command("watch", made["id"]).stdout.splitlines()
        assert lines[0] == f"Sweep {made['id']} (tiny) of admin: succeeded, 2 of 2 runs ended."
        assert [line.split()[:4] for line in lines[1:3]] == [
            ["RANK", "ID", RATE, "BEST_EVAL_LOSS"],
            ["1", made["jobs"][1], "0.001", "0.1211"],
        ]
        assert served.command("sweeps").stdout.split()[-2:] == ["0.1211", "tiny/learning_rate=0.001"]
        (shown,) = objects(served.command("status", made["id"], "--json"))
        assert [(run["job"]["sweep"], run["index"]) for run in shown["runs"]] == [
            (made["id"], 1),
            (made["id"], 0),
        ]
        assert "--set: a sweep goes on as it was" in one_line(
            served.command("resume", made["id"], "--set", "a=1"), 2
        )
        assert served.command("delete", made["id"]).returncode == 0
        assert "There is no sweep" in one_line(served.command("stop", made["id"]), 1)
