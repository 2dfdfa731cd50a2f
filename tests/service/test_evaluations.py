"""Evaluations, from a worker's events to the store, the client and the commands."""

import contextlib
import itertools
import json
import math
import sqlite3

import pytest

from meshwright.events import Evaluated, Finished, HeldOutSince, Prepared, Sampled, Saved, Started, Step
from meshwright.launch.redaction import Redactor
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright_client import Checkpoint, ServiceError
from meshwright_service.cli import control, train, views, watch
from meshwright_service.cluster.spool import Spool
from meshwright_service.store import Selection, Store, listing
from meshwright_service.store.migrations import MIGRATIONS
from tests.service.fakes import TOKEN, FakeCluster, document, serving, step
from tests.service.test_agent import read_all
from tests.service.test_expert_loads import read
from tests.service.test_store import add

PATIENT = {
    "data": {"eval": "builtin:python-docs"},
    "training": {"eval_every_steps": 2, "patience": 2},
}


def answered(number, answer=None):
    return Sampled(number, ["Why?"], [answer or f"Because {number}."])


def overfitting():
    """A run of 10 steps that is best at step 2, and out of patience at step 6."""
    return [
        *(Started(0), Evaluated(5.0, {"eval_perplexity": 148.0}), answered(0)),
        *(step(2, 3.0, eval_loss=3.5), answered(2), Saved(2, "/2", 9, [2], best=2)),
        *(step(4, 2.0, eval_loss=3.75), answered(4)),
        *(step(6, 1.0, eval_loss=4.0), answered(6, "One\x1b[2J.\nTwo."), Saved(6, "/6", 9, [2, 6], best=2)),
    ]


def figures(store):
    (listed,), whole = listing.page(store._database, Selection(), None, 1)[0], store.job("j")
    found = [(job.initial_eval_loss, job.best_eval_loss, job.best_step) for job in (listed, whole)]
    assert repr(found[0]) == repr(found[1])
    return found[0]


def samples(store):
    return read(store, lambda snapshot: snapshot.samples("j", 0, 1000))


def best_checkpoint(store):
    return read(store, lambda snapshot: snapshot.best_checkpoint("j"))


def test_the_best_is_the_first_of_the_lowest_finite_losses_and_never_the_one_before_training(store):
    assert figures(store) == (None, None, None)
    add(store, Evaluated(1.0), step(1), step(2, eval_loss=math.nan), step(3, eval_loss=-math.inf))
    assert figures(store) == (1.0, None, None)
    add(store, *(step(number, eval_loss=loss) for number, loss in ((4, 3.0), (5, 2.0), (6, 2.0), (7, 2.5))))
    assert figures(store) == (1.0, 2.0, 5)
    add(store, Evaluated(math.nan))
    assert math.isnan(figures(store)[0])


def test_an_attempt_that_goes_back_takes_the_best_and_the_answers_with_it(store):
    add(store, *overfitting(), step(8, eval_loss=3.0), Saved(8, "/8", 9, [2, 6, 8], best=8), attempt=1)
    assert (figures(store), best_checkpoint(store)) == ((5.0, 3.0, 8), 8)

    add(store, Started(2), attempt=2)
    assert (figures(store), best_checkpoint(store)) == ((5.0, 3.5, 2), 2)
    assert samples(store) == [answered(0), answered(2)]

    add(store, Started(0), attempt=3)
    assert (figures(store), best_checkpoint(store), samples(store)) == ((None, None, None), None, [])


def test_steps_of_another_branch_take_the_place_of_the_answers_too(store):
    add(store, *overfitting(), attempt=1)
    add(store, step(4, eval_loss=1.0), Started(4), attempt=2)
    assert (figures(store), samples(store)) == ((5.0, 1.0, 4), [answered(0), answered(2)])


def test_where_the_best_checkpoint_of_an_earlier_save_is_gone_the_best_that_is_left_is_marked(store):
    add(store, *overfitting(), step(8, eval_loss=3.0), Saved(8, "/8", 9, [6, 8], best=8), attempt=1)
    add(store, Started(6), attempt=2)
    assert best_checkpoint(store) == 6


def test_a_watcher_gets_the_first_evaluation_once_however_often_it_is_reported(store):
    add(store, *overfitting(), attempt=1)
    add(store, overfitting()[1], Started(6), attempt=2)
    assert [entry.event for entry in store.history("j", 0, 100)] == [*overfitting(), Started(6)]


def test_a_long_run_keeps_answers_that_are_spread_over_it_and_those_of_its_best_step(store):
    add(store, answered(0))
    rows = ((step(number, eval_loss=abs(number - 77)), answered(number)) for number in range(1, 401))
    add(store, *(event for pair in rows for event in pair))

    kept = [each.step for each in samples(store)]

    assert len(kept) == 50
    assert {0, 77, 400} <= set(kept)
    assert max(after - before for before, after in itertools.pairwise(kept)) <= 2 * 400 / 50
    list(store.delete("j"))
    assert samples(store) == []


def test_long_texts_are_shortened_once_and_an_agent_keeps_the_first_and_the_newest_answers(store):
    events, long = Spool(), Sampled(0, ["a" * 5000 + "?"], ["b" * 9000])
    for event in (long, *map(answered, range(1, 100))):
        events.add(event)

    first, *others = read_all(events)

    assert others == list(map(answered, range(51, 100)))
    assert (len(first.prompts[0]), first.prompts[0][-2:]) == (999, "a?")
    assert (len(first.answers[0]), first.answers[0][-7:]) == (3999, "b [...]")
    for event in (long, first):
        add(store, event)
        assert samples(store) == [first]


def test_a_secret_is_taken_out_of_answers_and_of_the_names_of_metrics():
    redact = Redactor({"KEY": "a-long-secret"}).event
    assert redact(Sampled(1, ["a-long-secret?"], ["a-long-secret!"])) == Sampled(1, ["[KEY]?"], ["[KEY]!"])
    assert redact(Evaluated(1.0, {"eval_a-long-secret": 2.0})) == Evaluated(1.0, {"eval_[KEY]": 2.0})


def test_a_store_of_format_2_gives_its_jobs_their_best_loss_and_takes_new_evaluations(store, tmp_path):
    add(store, step(1, eval_loss=3.0), step(2, eval_loss=2.0), step(3, eval_loss=2.5), Saved(3, "/3", 9, [3]))
    with contextlib.closing(sqlite3.connect(tmp_path / "old")) as old, old:
        old.executescript(f"{MIGRATIONS[0]}; {MIGRATIONS[1]}; PRAGMA user_version = 2")
        old.execute("ATTACH ? AS new", [str(tmp_path / "store")])
        for table in ("jobs", "metrics", "checkpoints"):
            columns = ", ".join(column[1] for column in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} SELECT {columns} FROM new.{table}")

    with contextlib.closing(Store(tmp_path / "old")) as migrated:
        assert (figures(migrated), best_checkpoint(migrated)) == ((None, 2.0, 2), None)
        add(migrated, step(4, eval_loss=1.0), answered(4), Saved(4, "/4", 9, [3, 4], best=4))
        assert (figures(migrated), best_checkpoint(migrated)) == ((None, 1.0, 4), 4)
        assert samples(migrated) == [answered(4)]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("evaluations"), FakeCluster(embedded=False)) as served:
        yield served


def ended_early(served):
    job, gang = served.start(**PATIENT)
    gang.emit(*overfitting())
    gang.finish(6)
    job.wait(60)
    return job


@pytest.fixture(scope="module")
def job(service):
    return ended_early(service)


def test_a_run_that_patience_ends_has_succeeded_and_is_not_started_again(job):
    status = job.status()
    assert (status.state, status.reason_code, status.attempt) == ("succeeded", "ended_early", 1)
    assert (status.step, status.total_steps, job.result()) == (6, 10, None)
    assert (status.initial_eval_loss, status.best_eval_loss, status.best_step) == (5.0, 3.5, 2)


def test_the_client_has_each_event_and_the_step_rows_have_no_step_0(service, job):
    kinds = Evaluated | Sampled | Step
    assert [x for x in job.watch() if isinstance(x, kinds)] == [
        x for x in overfitting() if isinstance(x, kinds)
    ]
    assert [(x.step, x.is_best) for x in job.watch() if isinstance(x, Checkpoint)] == [(2, True), (6, False)]
    assert [row.step for row in job.metrics()] == [2, 4, 6]
    assert job.initial_evaluation() == Evaluated(5.0, {"eval_perplexity": 148.0})
    assert job.checkpoints() == [Checkpoint(2, "/2", 9, None, 3.5, True), Checkpoint(6, "/6", 9, None, 4.0)]
    with pytest.raises(ServiceError, match="no job"):
        service.client.job("missing").samples()


def test_answers_come_in_pages_and_a_hook_alone_gives_no_loss(service):
    events = list(map(answered, range(9)))
    job = service.finished(Started(0), Evaluated(None, {"eval_a": 1.0}), *events)
    assert (job.samples(), job.initial_evaluation()) == (events, Evaluated(None, {"eval_a": 1.0}))
    assert (job.status().initial_eval_loss, job.status().reason_code) == (None, None)


def test_the_commands_show_the_evaluations_and_keep_json_to_steps(service, job, monkeypatch, capfd):
    monkeypatch.setenv("MESHWRIGHT_ADDRESS", service.ports.api_address)
    monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)

    def printed(command, *arguments):
        command(*arguments)
        return capfd.readouterr().out

    watched = printed(watch.follow, job, False)
    assert "Before training: eval loss 5.0000  eval_perplexity 148\n" in watched
    assert "Answers at step 6:\n  > Why?\n    One\\x1b[2J.\n    Two.\n" in watched
    assert watched.count("the best checkpoint") == 1
    assert [json.loads(line)["step"] for line in printed(watch.follow, job, True).splitlines()] == [2, 4, 6]
    ending = printed(watch.report_end, job.status(), False)
    assert (
        "succeeded at step 6 of 10, loss 1.0000, eval loss 4.0000, best 3.5000 at step 2. It ended early"
        in ending
    )
    assert "initial eval 5.0000\nbest eval    3.5000 at step 2\n" in printed(views.status, job.id, False)
    status = json.loads(printed(views.status, job.id, True))
    assert (status["initial_eval_loss"], status["best_eval_loss"], status["best_step"]) == (5.0, 3.5, 2)
    assert printed(views.checkpoints, job.id, False, False).splitlines()[1].endswith("3.5000 best")
    first = json.loads(printed(views.checkpoints, job.id, False, True).splitlines()[0])
    assert first == {"step": 2, "path": "/2", "bytes": 9, "eval_loss": 3.5, "is_best": True}


def test_train_shows_the_same_with_no_service(tmp_path, monkeypatch, capfd):
    def events(run):
        yield Prepared(resolve(resolve_resources(parse_job(document(**PATIENT)))).document())
        yield from (*overfitting(), Finished(6, stopped=False))

    (tmp_path / "job.json").write_text(json.dumps(document(**PATIENT)))
    monkeypatch.setattr(train.LocalRun, "events", events)
    monkeypatch.setattr(train.signal, "signal", lambda number, handler: None)

    assert train.train(tmp_path / "job.json", {}, force=False, json_output=True) == 0

    rows, notes = capfd.readouterr()
    assert [json.loads(row)["step"] for row in rows.splitlines()] == [2, 4, 6]
    assert "Before training: eval loss 5.0000" in notes
    assert "Answers at step 0:\n  > Why?\n    Because 0.\n" in notes
    assert notes.endswith(
        "Ended early at step 6 of 10 (training.patience).\nThe best checkpoint is that of step 2.\n"
    )


@pytest.mark.parametrize("overrides", [{}, {"training.steps": 20}, {"training.patience": 1}])
def test_a_resume_that_is_still_out_of_patience_is_refused(job, overrides):
    with pytest.raises(InputError, match=r"training\.patience: the job ended early at step 6.* 3 or more"):
        job.resume(overrides)


def resumed(served, job, overrides, first, *events, **options):
    job.resume(overrides, **options)
    served.gang(job, "prepare").prepare()
    served.gang(job).emit(Started(first), *events)
    served.gang(job).finish(10)
    return job.wait(60)


@pytest.mark.parametrize(
    ("overrides", "first"), [({"training.patience": 3}, 6), ({"training.patience": None}, 6), ({}, 2)]
)
def test_with_more_patience_or_from_an_earlier_step_it_goes_on_and_keeps_its_evaluations(
    service, overrides, first
):
    job = ended_early(service)
    status = resumed(service, job, overrides, first, step(10, eval_loss=4.5), step=first)
    assert (status.state, status.reason, status.initial_eval_loss, status.best_step) == (
        "succeeded",
        None,
        5.0,
        2,
    )


def test_a_resume_can_name_the_best_checkpoint(service, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_ADDRESS", service.ports.api_address)
    monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)
    job, unranked = ended_early(service), service.finished(Started(0), Saved(4, "/4", 9, [4]))
    mistakes = [(job, text, f"'{text}' is not a step") for text in ("worst", str(2**31))]
    for target, text, message in (*mistakes, (unranked, "best", "none is best")):
        with pytest.raises(InputError, match=message):
            control.resume(target.id, text, {}, False, False)

    control.resume(job.id, "best", {}, False, False)

    preparing = service.gang(job, "prepare")
    assert preparing.assignment.from_step == 2
    preparing.prepare()
    service.gang(job).finish(10)
    job.wait(60)


@pytest.mark.parametrize(
    ("overrides", "changes", "best"),
    [
        ({"data.sequence_length": 48}, [HeldOutSince(6)], (6.0, 8)),
        ({"data.eval": "/moved.txt"}, [], (3.5, 2)),
    ],
)
def test_the_worker_says_whether_earlier_losses_were_on_the_same_data(service, overrides, changes, best):
    job = ended_early(service)
    status = resumed(service, job, overrides, 6, *changes, step(8, eval_loss=6.0), step(10, eval_loss=7.0))
    assert (status.best_eval_loss, status.best_step) == best
