"""Batches from a cache in a bucket, which is obstore's store in memory."""

import contextlib
import errno
import itertools
import math
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from obstore.store import MemoryStore

from meshwright.data import Batch, cached_rows, open_splits, read_ahead, reader
from meshwright.data.batches import Feed, mixed
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.read_ahead import ReadAhead
from meshwright.data.skip_steps import Positions
from meshwright.sharding import make_mesh
from meshwright.spec import InputError
from meshwright.storage import BucketPath, StorageError, buckets
from meshwright.training.loading import load_feeds
from tests.trainer.data.corpora import GRPO, data_job, opened
from tests.trainer.hub.folders import chats, write_lines, write_tokenizer

CACHE = "s3://memory/cache"
UNLIMITED = 10**9


class Bucket:
    """Notes each ranged read as it begins, and then calls `before` with its path."""

    def __init__(self):
        self.reads, self.before = [], lambda path: None

    def reads_of(self, folder):
        return [size for path, size in self.reads if path.parent.name == folder]


@pytest.fixture
def bucket(monkeypatch):
    bucket, store, real = Bucket(), MemoryStore(), BucketPath.read_range

    def read_range(path, start, size):
        bucket.reads.append((path, size))
        bucket.before(path)
        return real(path, start, size)

    monkeypatch.setattr(buckets, "client_for", lambda *_: store)
    monkeypatch.setattr(BucketPath, "read_range", read_range)
    monkeypatch.setattr(reader, "_RETRY_SECONDS", 0.01)
    yield bucket
    wait_until(lambda: not reading_threads())


@pytest.fixture
def letters(bucket, tmp_path):
    """Held-out rows, which are not shuffled. Each has one piece, in a part of its own: a, b, and so on."""
    for letter in "abcdefghij":
        write_lines(tmp_path / "letters" / f"{letter}.jsonl", [{"text": letter * 9}])
    splits = opened(tmp_path / "letters", eval=str(tmp_path / "letters"), cache=CACHE, sequence_length=8)
    return splits.held_out, [path for path, _ in splits.held_out_sources[0].parts]


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("data-")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def texts(path, count, longest=90):
    return write_lines(path, [{"text": f"{i} ".ljust(6 + i * 37 % longest, "x")} for i in range(count)])


def on_devices(count=8):
    return NamedSharding(make_mesh(data=count, devices=jax.devices()[:count]), PartitionSpec("data"))


def ahead_of(rows, batch_size, count, asked=None):
    """Reads the rows in order, and notes the batches that it asks about."""

    def numbers_of(batch):
        if asked is not None:
            asked.append(batch)
        return list(range(batch * batch_size, (batch + 1) * batch_size))

    rows.hold_index(limiter := RateLimiter(UNLIMITED))
    return contextlib.closing(ReadAhead(rows, limiter, numbers_of, count))


def letter_of(rows):
    return chr(rows[0].tokens[0])


def fail(path):
    raise OSError(errno.EIO, "the store does not answer", str(path))


@pytest.mark.parametrize("index_bytes", [2**29, 1500, 0], ids=["whole index", "some index", "no index"])
def test_batches_from_a_bucket_have_the_rows_that_a_folder_gives_one_at_a_time(
    bucket, tmp_path, monkeypatch, index_bytes
):
    monkeypatch.setattr(cached_rows, "_INDEX_BYTES", index_bytes)
    monkeypatch.setattr(cached_rows, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(reader, "REQUESTS_AT_ONCE", 4)
    np.save(tmp_path / "ids.npy", np.arange(3000, dtype=np.uint16).reshape(-1, 50) % 251)
    paths = [texts(tmp_path / "a.jsonl", 150), write_lines(tmp_path / "b.jsonl", chats(40))]
    sources = [{"path": x, "weight": n} for n, x in enumerate([*paths, str(tmp_path / "ids.npy")], 1)]
    data = {"eval": sources, "tokenizer": write_tokenizer(tmp_path / "tokenizer"), "sequence_length": 70}
    local, spec = opened(sources, **data), data_job(sources, cache=CACHE, **data)

    feed, held_out = load_feeds(spec, None, open_splits(spec))
    bucket.reads.clear()
    trained = list(feed.for_training(3, Positions(0, 1000, 16), 30, on_devices(), end=1475))
    evaluated = list(held_out.in_order(0, held_out.rows // 8, 8, on_devices(4)))

    def check(batches, rows, size):
        rows += [Batch.padding(70)] * (size - len(rows))
        np.testing.assert_equal(
            [*map(np.concatenate, zip(*batches, strict=True))], [*zip(*rows, strict=True)]
        )

    check(trained, [local.train[row] for row in map(mixed(local.mixture, 3), range(1000, 1475))], 480)
    check(evaluated, list(local.held_out), held_out.rows)
    assert bool(bucket.reads_of("rows")) == (index_bytes < 2**29)


def test_a_hosts_rows_are_requested_together_and_some_batches_ahead_and_no_further(bucket, letters):
    rows, _ = letters
    feed, all_begun = Feed.of(rows), threading.Barrier(10, timeout=60)
    bucket.before = lambda _: all_begun.wait()
    assert len(list(feed.in_order(0, 2, 8, on_devices()))) == 2

    bucket.before = lambda _: None
    bucket.reads.clear()
    with ahead_of(rows, 1, 10, asked := []) as ahead:
        ahead.take()
        wait_until(lambda: len(bucket.reads) >= 5)
    wait_until(lambda: not reading_threads())
    assert (asked, len(bucket.reads)) == ([0, 1, 2, 3, 4], 5)


def test_few_pieces_are_read_exactly_and_neighbours_or_many_share_requests(bucket, tmp_path):
    splits = opened(texts(tmp_path / "a.jsonl", 3000), eval=str(tmp_path / "a.jsonl"), cache=CACHE)

    def reads_for(rows, numbers):
        bucket.reads.clear()
        pieces = sum(row.segment_ids.max() for row in rows.read(numbers))
        return pieces, len(bucket.reads_of("parts")), sum(bucket.reads_of("parts"))

    pieces, requests, size = reads_for(splits.train, [5, 300])
    assert (requests, size) == (pieces, 2 * 200 + pieces)
    pieces, requests, size = reads_for(splits.held_out, range(100))
    assert requests == 1
    assert size <= 100 * 200 + pieces
    pieces, requests, _ = reads_for(splits.train, range(100))
    assert (pieces > 400, requests) == (True, 1)


def test_a_prompt_with_its_record_takes_one_request_and_its_row_leaves_the_record_unread(bucket, tmp_path):
    records = [{"prompt": f"{n:03}", "tests": "t" * 1000} for n in range(50)]
    rows = opened(write_lines(tmp_path / "a.jsonl", records), job=GRPO, cache=CACHE).train
    feed = Feed.of(rows)

    bucket.reads.clear()
    assert [(x.prompt, len(x.fields["tests"])) for x in rows.prompts([40, 7])] == [
        ("040", 1000),
        ("007", 1000),
    ]
    assert len(bucket.reads) == 2
    bucket.reads.clear()
    feed.read(np.array([40, 7]))
    assert [size for _, size in bucket.reads] == [3 * 4] * 2


def test_requests_in_flight_are_bounded_and_each_waits_for_its_turn(bucket, letters, monkeypatch):
    monkeypatch.setattr(reader, "REQUESTS_AT_ONCE", 3)
    (rows, _), go_on, turns = letters, threading.Event(), []
    rows.hold_index(limiter := RateLimiter())
    monkeypatch.setattr(limiter, "reserve", lambda is_waited_for: turns.append(is_waited_for) or 0)
    bucket.reads.clear()
    bucket.before = lambda _: go_on.wait(60)

    wait_until(lambda: not reading_threads())

    with contextlib.closing(reader.Reader(limiter)) as source:
        requested = rows.request(range(10), source)
        wait_until(lambda: len(bucket.reads) >= 3)
        assert len(reading_threads()) == len(bucket.reads) == 3
        go_on.set()
        assert "".join(letter_of([requested.take(place)]) for place in range(10)) == "abcdefghij"
    assert turns == [False] * 10


def test_late_batches_widen_the_window_up_to_its_bound_and_keep_their_rows(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_WINDOW_TOKENS", 16 * 2 * 200)
    path = texts(tmp_path / "a.jsonl", 1000)
    rows, local, sizes = opened(path, cache=CACHE).train, opened(path).train, []
    real = rows.request
    monkeypatch.setattr(rows, "request", lambda numbers, to: sizes.append(len(numbers)) or real(numbers, to))

    def windows(is_ready):
        monkeypatch.setattr(cached_rows.RequestedRows, "are_ready", lambda *_: is_ready)
        sizes.clear()
        with ahead_of(rows, 2, 100) as ahead:
            np.testing.assert_equal([row for _ in range(100) for row in ahead.take()], local.read(range(200)))
        return [size // 2 for size in sizes]

    assert windows(is_ready=True) == [1] * 100
    assert windows(is_ready=False) == [1] * 17 + [2, 4, 8, 16, 16, 16, 16, 5]


def test_a_failed_request_raises_in_the_batch_that_needs_it_and_names_its_file(bucket, letters, monkeypatch):
    monkeypatch.setattr(reader, "_OUTAGE_SECONDS", 0)
    rows, parts = letters
    parts[7].write_bytes(parts[7].read_bytes()[:2050])
    parts[3].parent.remove([parts[3].name])

    for first, good, error, message in (
        (0, b"abc", StorageError, f"data.cache: cannot use {parts[3]}: it has been removed"),
        (4, b"efg", InputError, f"data.cache: {parts[7]} is cut short"),
    ):
        batches = Feed.of(rows).in_order(first, 6, 1, on_devices(1))
        assert bytes(int(batch.tokens[0, 0]) for batch in itertools.islice(batches, 3)) == good
        with pytest.raises(error, match=message):
            next(batches)


def test_an_outage_counts_only_from_when_a_batch_waits(bucket, letters, monkeypatch):
    (rows, parts), is_down = letters, True
    bucket.before = lambda path: fail(path) if is_down and path == parts[2] else None

    with ahead_of(rows, 1, 4) as ahead:
        assert letter_of(ahead.take()) == "a"
        monkeypatch.setattr(reader, "_OUTAGE_SECONDS", 0)
        wait_until(lambda: sum(path == parts[2] for path, _ in bucket.reads) > 5)
        monkeypatch.setattr(reader, "_OUTAGE_SECONDS", math.inf)
        is_down = False
        assert [letter_of(ahead.take()) for _ in range(3)] == list("bcd")


@pytest.mark.parametrize("index_bytes", [2**29, 0])
def test_a_long_outage_fails_the_batch_as_a_fault_of_storage(bucket, letters, monkeypatch, index_bytes):
    monkeypatch.setattr(cached_rows, "_INDEX_BYTES", index_bytes)
    monkeypatch.setattr(reader, "_OUTAGE_SECONDS", 0.05)
    feed, bucket.before = Feed.of(letters[0]), fail

    with pytest.raises(StorageError, match=f"data.cache: cannot use {CACHE}.*: the store does not answer"):
        next(feed.in_order(0, 10, 1, on_devices(1)))


def test_a_stop_waits_for_no_request_and_begins_no_other(bucket, letters, monkeypatch):
    monkeypatch.setattr(reader, "REQUESTS_AT_ONCE", 2)
    (rows, parts), go_on = letters, threading.Event()
    batches = Feed.of(rows).in_order(0, 10, 1, on_devices(1))
    bucket.reads.clear()
    bucket.before = lambda path: path == parts[0] or go_on.wait(60)
    next(batches)
    wait_until(lambda: len(bucket.reads) == 3)

    batches.close()

    assert sum(thread.name == "data-reader" for thread in reading_threads()) >= 2
    go_on.set()
    wait_until(lambda: not reading_threads())
    assert len(bucket.reads) == 3


def test_a_process_ends_while_its_reads_ahead_meet_an_outage():
    program = """
import errno, threading
from meshwright.data import ranges, rate_limit, reader
from meshwright.storage import BucketPath
tried = threading.Event()
def fail(*_):
    tried.set()
    raise OSError(errno.EIO, "down")
BucketPath.read_range = fail
reader.Reader(rate_limit.RateLimiter()).request([ranges.Range(BucketPath("s3", "a", "b"), 0, 1)])
tried.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
