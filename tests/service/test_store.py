import contextlib
import math
import sqlite3

import pytest

from meshwright.events import Notice, Output, Saved, Started
from meshwright_service.store import (
    Gang,
    Order,
    Rank,
    Selection,
    Store,
    StoreError,
    Update,
    database,
    listing,
    volume,
)
from meshwright_service.store.migrations import MIGRATIONS
from tests.service.fakes import step


def add(store, *events, **fields):
    update = Update(store.job("j"), 2.0)
    update.set(**fields)
    for event in events:
        update.add(event)
    store.save(update)


def test_a_job_and_its_gang_survive_reopening(store, tmp_path):
    gang = Gang("j-1", "train", (Rank("n", "h", chips=4, slice=1, pid=7, cursor=3),), Order.SAVE_AND_STOP)
    add(store, gang=gang, reason="'; DROP TABLE jobs; --")
    with contextlib.closing(Store(tmp_path / "store")) as again:
        assert (again.job("j").gang, again.job("j").reason) == (gang, "'; DROP TABLE jobs; --")
        assert again.id == store.id


def test_a_new_attempt_hides_the_steps_and_checkpoints_past_its_start(store):
    add(store, step(1, 3.0, eval_loss=3.5), Saved(1, "a", 9, [1]), step(2, 2.0), attempt=1)
    add(store, step(3, 1.0, eval_loss=1.5), Saved(3, "b", 9, [1, 3]))
    add(store, Started(1), attempt=2)
    assert (store.job("j").loss, store.job("j").eval_loss) == (3.0, 3.5)
    assert [checkpoint.step for checkpoint in store.checkpoints("j")] == [1]
    add(store, step(2, 2.5))
    assert [(row.step, row.loss) for row in store.metrics("j", 0, 10)] == [(1, 3.0), (2, 2.5)]
    assert step(2, 2.0) not in [entry.event for entry in store.history("j", 0, 10)]


def test_numbers_that_are_not_finite_come_back(store):
    add(store, step(1, math.inf), step(2, math.nan, eval_loss=math.nan))
    first, second = store.metrics("j", 0, 10)
    assert (first.loss, first.eval_loss) == (math.inf, None)
    assert math.isnan(second.loss)
    assert math.isnan(second.eval_loss)


def test_a_page_and_the_live_jobs_follow_every_change(store):
    for events, losses in (
        ([], "None None"),
        ([step(1, 3.0, eval_loss=2.0), step(2, math.inf)], "inf 2.0"),
        ([step(3, math.nan, eval_loss=math.nan)], "nan nan"),
        ([Started(1)], "3.0 2.0"),
    ):
        add(store, *events)
        for job in (*listing.page(store._database, Selection(), None, 1)[0], *store.live_jobs()):
            assert (job.name, job.kind, f"{job.loss} {job.eval_loss}") == ("tiny", "model", losses)


def test_history_in_small_pages_has_every_entry_once_and_in_order(store):
    events = [Started(0), step(1), step(2), step(3), Notice("n"), step(4), Saved(4, "p", 1, [4])]
    add(store, Output("only in the log"), *events)
    found, cursor = [], 0
    while page := store.history("j", cursor, 2):
        found += [entry.event for entry in page]
        cursor = page[-1].cursor
    assert found == events


def test_an_update_that_fails_halfway_leaves_nothing(store):
    with pytest.raises(sqlite3.IntegrityError):
        add(store, step(1), Saved(1, None, 1, [1]), step=1)
    assert (store.metrics("j", 0, 10), store.job("j").step) == ([], 0)


def test_deleting_a_job_deletes_its_rows(store, tmp_path):
    add(store, step(1), Notice("n"), Saved(1, "p", 1, [1]))
    list(store.delete("j"))
    with contextlib.closing(sqlite3.connect(tmp_path / "store")) as raw:
        for table in ("jobs", "events", "metrics", "logs", "checkpoints"):
            assert raw.execute(f"SELECT * FROM {table}").fetchall() == []


def test_a_long_history_is_deleted_in_parts(store):
    add(store, *map(step, range(1, 2003)))

    next(parts := store.delete("j"))
    assert [row.step for row in store.metrics("j", 0, 10)] == [2001, 2002]
    list(parts)
    assert store.job("j") is None


def test_code_is_stored_in_parts_and_that_of_a_job_which_was_never_made_goes(store, tmp_path):
    code = bytes(range(256)) * 10_000
    assert [len(list(store.add_code(name, code))) for name in ("j", "never made")] == [3, 3]
    with contextlib.closing(Store(tmp_path / "store")) as again:
        assert (again.code("j"), again.code("never made")) == (code, b"")


def test_a_store_from_before_measured_links_gets_their_table(tmp_path):
    with_archives = next(index for index, script in enumerate(MIGRATIONS) if "TABLE archives" in script)
    with contextlib.closing(sqlite3.connect(tmp_path / "old")) as old:
        for script in MIGRATIONS[: with_archives + 1]:
            old.executescript(script)
        old.executescript(f"DROP TABLE IF EXISTS links; PRAGMA user_version = {with_archives + 1}")
    with contextlib.closing(Store(tmp_path / "old")) as migrated:
        assert migrated.links() == ()


def test_a_migration_is_applied_whole_or_not_at_all(store, tmp_path, monkeypatch):
    addition = "ALTER TABLE jobs ADD COLUMN extra"
    monkeypatch.setattr(database, "MIGRATIONS", [*MIGRATIONS, f"{addition}; SELECT * FROM nowhere"])
    with pytest.raises(StoreError, match="nowhere"):
        Store(tmp_path / "store")
    monkeypatch.setattr(database, "MIGRATIONS", [*MIGRATIONS, addition])
    with contextlib.closing(Store(tmp_path / "store")) as newer:
        assert newer.job("j").directory == "/checkpoints"
    monkeypatch.undo()
    with pytest.raises(StoreError, match=f"has format {len(MIGRATIONS) + 1}.*Upgrade"):
        Store(tmp_path / "store")


def test_past_its_limit_a_log_loses_its_oldest_lines_and_counts_them(store, monkeypatch):
    monkeypatch.setattr(volume, "MOST_LOG_BYTES", 3 * (64 + 2))
    add(store, *map(Output, "éàè"))
    assert [entry.event.text for entry in store.logs("j", 0, 10)] == list("éàè")
    add(store, Output("ù"), step(1))
    add(store, *map(Output, "âê"))
    for entries in (store.logs("j", 0, 10), store.history("j", 0, 10, output=True)):
        first, *rest = (entry.event.text for entry in entries if isinstance(entry.event, Output))
        assert (first.startswith("[3 earlier lines were dropped"), rest) == (True, list("ùâê"))


def test_past_their_limit_the_oldest_notices_go_and_other_events_stay(store, monkeypatch):
    monkeypatch.setattr(volume, "MOST_NOTICES", 2)
    add(store, Started(0), *map(Notice, "abc"))
    add(store, *map(Notice, "de"))
    assert [entry.event for entry in store.history("j", 0, 10)] == [
        Started(0),
        *map(Notice, ["[3 earlier notices were dropped: a job keeps 2]", "d", "e"]),
    ]
