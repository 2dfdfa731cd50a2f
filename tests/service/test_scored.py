"""Scored answers and rewards, from a worker's events to the store, the client, the commands and sweeps."""

import dataclasses
import json
import math

import pytest

from meshwright.events import Finished, Prepared, Saved, Scored, ScoredSample, Started, decode, encode
from meshwright.launch.redaction import Redactor
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright_client import ServiceError
from meshwright_service.cli import train, views, watch
from meshwright_service.cluster.spool import Spool
from tests.service.fakes import GRPO, TOKEN, FakeCluster, cpu_node, document, plan, rewarded, serving, step
from tests.service.test_agent import read_all
from tests.service.test_expert_loads import read
from tests.service.test_store import add
from tests.service.test_sweeps import RATE, Workers


def scored(number, **texts):
    return rewarded(number, **texts)[1]


def kept(store):
    return read(store, lambda snapshot: snapshot.scored("j", 0, 1000))


def test_a_group_has_its_best_answer_first_and_those_with_no_reward_last():
    rewards = [("a", -1), ("a", math.nan), ("a", 2), ("b", 3)]
    event = Scored(1, [ScoredSample(prompt, str(x), {}, x, 0, False) for prompt, x in rewards])
    assert [[sample.answer for sample in group] for group in event.groups()] == [["2", "-1", "nan"], ["3"]]


def test_a_long_run_keeps_only_its_newest_steps(store):
    add(store, *(event for number in range(1, 51) for event in rewarded(number)))
    assert kept(store) == [scored(number) for number in range(31, 51)]
    assert [x.event for x in store.history("j", 0, 1000) if isinstance(x.event, Scored)] == kept(store)
    list(store.delete("j"))
    assert kept(store) == []


def test_an_attempt_that_goes_back_takes_the_later_answers_with_it(store):
    add(store, *(event for number in range(1, 6) for event in rewarded(number)), attempt=1)
    add(store, Started(3), attempt=2)
    assert kept(store) == [scored(1), scored(2), scored(3)]
    add(store, *rewarded(2, answer="Another."), attempt=3)
    assert kept(store) == [scored(1), scored(2, answer="Another.")]


def test_an_agent_keeps_the_newest_and_shortens_them_once(store):
    sample = ScoredSample("a" * 5000 + "?", "\udc80" + "b" * 9000 + "= 4", {}, 0, 0, False)
    events, long = Spool(), Scored(99, [sample] * 512)
    for event in (*map(scored, range(1, 99)), long):
        events.add(event)

    *others, last = read_all(events)

    assert others == list(map(scored, range(80, 99)))
    prompt, answer = last.samples[0].prompt, last.samples[0].answer
    assert (len(last.samples), len(prompt), prompt[-2:]) == (32, 999, "a?")
    assert (len(answer), answer[:7], answer[-4:]) == (3999, r"\udc80b", "b= 4")
    add(store, last)
    assert kept(store) == [last]


def test_secrets_are_taken_out_and_a_newer_workers_fields_are_passed_over():
    redact = Redactor({"KEY": "a-long-secret"}).event
    leaky = scored(1, prompt="a-long-secret?", answer="a-long-secret!")
    assert redact(leaky) == scored(1, prompt="[KEY]?", answer="[KEY]!")
    assert decode(encode(scored(1)).replace('"reward"', '"entropy": 1, "reward"')) == scored(1)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("scored"), FakeCluster([cpu_node(cpus=2)], embedded=False)
    ) as served:
        yield served


RUN = [Started(0), *(event for number in range(1, 10) for event in rewarded(number, answer="4\n\x1b[2J"))]


def test_the_client_and_the_commands_have_the_answers_and_the_reward(service, monkeypatch, capfd):
    job, plain = service.finished(*RUN, **GRPO), service.finished(Started(0), *rewarded(1))
    expected = [event for event in RUN if isinstance(event, Scored)]
    assert job.scored() == [event for event in job.watch() if isinstance(event, Scored)] == expected
    listed = {status.id: status for status in service.client.jobs()}
    for status in (job.status(), listed[job.id]):
        assert (status.objective, status.reward) == ("grpo", 0.9)
    for status in (plain.status(), listed[plain.id]):
        assert (status.objective, status.reward) == ("next_token", None)
    with pytest.raises(ServiceError, match="no job"):
        service.client.job("missing").scored()

    monkeypatch.setenv("MESHWRIGHT_ADDRESS", service.ports.api_address)
    monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)
    watch.report_end(watch.follow(job, False), False)
    views.status(job.id, False)
    printed = capfd.readouterr().out
    assert (
        "The best and the worst of 2 answers at step 9:\n  > What is 2 + 2?\n"
        "    reward 1.5: 4 \\x1b[2J\n    reward 0, cut off: Let me think\n"
    ) in printed
    assert "at step 10 of 10, reward 0.9000, loss 0.0000." in printed
    assert "objective    grpo\n" in printed
    assert "reward       0.9000\nloss         0.0000\n" in printed


def test_the_client_has_the_memory_that_sampling_takes(service):
    found = (
        service.planned(plan(sampling_bytes=7, compiled_sampling_bytes=8), **GRPO).status().plan.document()
    )
    assert (found["sampling_bytes"], found["compiled_sampling_bytes"]) == (7, 8)


def test_train_shows_answers_once_in_each_tenth_of_the_run_and_keeps_json_to_steps(
    tmp_path, monkeypatch, capfd
):
    job = document(**GRPO, training={"steps": 40})

    def events(run):
        yield Prepared(resolve(resolve_resources(parse_job(job))).document())
        yield from (*RUN, Finished(40, stopped=False))

    (tmp_path / "job.json").write_text(json.dumps(job))
    monkeypatch.setattr(train.LocalRun, "events", events)
    monkeypatch.setattr(train.signal, "signal", lambda number, handler: None)

    assert train.train(tmp_path / "job.json", {}, force=False, json_output=True) == 0

    rows, notes = capfd.readouterr()
    assert [json.loads(row)["step"] for row in rows.splitlines()] == list(range(1, 10))
    assert [line[-2] for line in notes.splitlines() if line.startswith("The best and")] == ["1", "4", "8"]
    assert " with grpo on " in notes


class Rewarded(Workers):
    """The run with the highest reward has the highest loss too."""

    def carry_out(self, gang):
        if gang.gang.action == "prepare":
            return super().carry_out(gang)
        self.done.add(gang.gang.name)
        job, rate = gang.assignment.job, gang.assignment.spec["optimizer"]["learning_rate"]
        first, last = self.saved.get(job, 0), gang.assignment.until_step or 90
        row = dataclasses.replace(step(last, rate), metrics={"reward": rate - 0.25})
        gang.emit(Started(first), row, Saved(last, "p", 1, [last]))
        self.saved[job] = last
        return gang.finish(last, stopped=last < 90)


def test_a_sweep_with_no_held_out_data_keeps_the_runs_with_the_highest_reward(service):
    job = document(**GRPO, training={"steps": 90})
    sweep = service.client.submit_sweep(job, {RATE: [0.25, 0.5, 0.125]}, halving=True)
    Rewarded().work(service, lambda: sweep.status().ended)
    status = sweep.status()
    assert status.metric == "reward"
    assert [(run.score, run.job.step) for run in status.runs] == [(0.25, 90), (0, 30), (-0.125, 30)]
