"""Curves from summaries, against the steps themselves."""

import asyncio
import contextlib
import math
import random
import sqlite3

import pytest

from meshwright.events import Started
from meshwright.spec import parse_job, resolve_resources
from meshwright_service.store import Job, Store, Update, summaries
from meshwright_service.store.migrations import MIGRATIONS
from tests.service.fakes import document, step
from tests.service.test_store import add


def blocks(store, first=0, last=10**9):
    return asyncio.run(store.reports.read(lambda snapshot: snapshot.blocks("j", first, last)))


@pytest.mark.parametrize("seed", range(3))
def test_after_any_restarts_the_blocks_tile_the_steps_with_their_extremes_and_means(store, seed, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_STEPS", 40)
    monkeypatch.setattr(summaries, "_MOST_BLOCKS", 10)
    draw, losses = random.Random(seed), {}
    for _ in range(12):
        start = max(max(losses, default=0) - draw.choice([0, 1, 30, 700]), 0)
        new = {n: draw.choice([math.nan, *[draw.gauss(0, 1)] * 30]) for n in range(start + 3, start + 900, 3)}
        losses = {number: loss for number, loss in losses.items() if number <= start} | new
        add(store, Started(start), *(step(*pair) for pair in new.items()))

        for first, last in ((0, 10**9), sorted(draw.sample(range(max(losses)), 2))):
            found, covered = blocks(store, first, last), []
            assert len(found) <= 40
            for block in found:
                covered += (inside := [n for n in losses if block.first_step <= n <= block.last_step])
                if not (finite := {n: losses[n] for n in inside if not math.isnan(losses[n])}):
                    assert block.series["loss"] is None
                    continue
                low, high = min(finite, key=finite.get), max(finite, key=finite.get)
                mean = sum(finite.values()) / len(finite)
                assert block.series["loss"] == pytest.approx(
                    (finite[low], low, finite[high], high, mean, len(finite))
                )
            assert [n for n in covered if n >= first] == [n for n in losses if first <= n <= last]


def test_a_store_of_format_1_opens_with_its_steps_summarised(tmp_path):
    with contextlib.closing(Store(tmp_path / "new")) as new:
        spec = resolve_resources(
            parse_job(document(resources={"hosts": 2, "devices_per_host": 4}))
        ).document()
        new.create(Update(Job("j", document(), spec, "/c", 1.0, 1.0, attempt=1, step=3999), 1.0))
        add(new, *(step(number, number) for number in range(1, 4000)))
    with contextlib.closing(sqlite3.connect(tmp_path / "old")) as old, old:
        old.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        old.execute("ATTACH ? AS new", [str(tmp_path / "new")])
        for table in ("jobs", "metrics"):
            columns = ", ".join(column[1] for column in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} SELECT {columns} FROM new.{table}")

    with contextlib.closing(Store(tmp_path / "old")) as migrated:
        assert migrated.metrics("j", 0, 5000) == [step(number, number) for number in range(1, 4000)]
        assert len(blocks(migrated)) == 3999 // 16 + 3999 % 16
        add(migrated, step(4000, step_seconds=2.0))
        (attempt,) = asyncio.run(migrated.reports.read(lambda snapshot: snapshot.attempts("j")))
        assert (attempt.devices, attempt.last_step, attempt.seconds) == (8, 4000, 2.0)
