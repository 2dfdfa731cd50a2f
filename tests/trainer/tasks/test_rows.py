"""A task's own rows: their random keys, and reading them in several threads."""

import functools
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import meshwright as mw
from meshwright.data.batches import Feed
from meshwright.data.row_keys import keys_at, takes_keys
from meshwright.data.skip_steps import Positions
from meshwright.spec import InputError
from meshwright.task.definition import as_task
from meshwright.training.loading import load_feeds
from tests.trainer.tasks.models import plain_task
from tests.trainer.tasks.runs import task_job


def over(devices):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("rows",))
    return NamedSharding(mesh, PartitionSpec("rows"))


def with_keys(rows, keys):
    return np.column_stack([rows.astype(np.uint32), keys])


def read(feed, seed=0, start=0, size=8, count=6, devices=1):
    batches = feed.for_training(seed, Positions(start // size, start, size), count, over(devices))
    return np.concatenate([np.asarray(batch) for batch in batches])


def test_the_keys_are_splitmix64s_published_outputs_and_suit_numpy_and_jax():
    keys = keys_at(0, np.arange(3))

    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [high << 32 | low for high, low in keys.tolist()] == published
    assert len({np.random.default_rng(key).random() for key in keys}) == 3
    assert len(set(jax.vmap(jax.random.uniform)(keys).tolist())) == 3


def test_a_row_has_a_new_key_in_each_epoch_whatever_the_mesh_threads_batch_size_or_start():
    feed = Feed(with_keys, 12)

    whole = read(feed)

    assert sorted(whole[:, 0]) == sorted([*range(12)] * 4)
    assert len({tuple(key) for key in whole[:, 1:]}) == 48
    np.testing.assert_array_equal(read(feed, devices=4), whole)
    np.testing.assert_array_equal(read(Feed(with_keys, 12, threads=3), devices=2), whole)
    np.testing.assert_array_equal(read(feed, start=24, size=4), whole[24:])
    np.testing.assert_array_equal(read(Feed(lambda rows: rows, 12)), whole[:, 0])
    assert not set(read(feed, seed=1)[:, 1]) & set(whole[:, 1])


def test_a_held_out_row_has_one_key_in_batches_of_any_size():
    feed = Feed(with_keys, 12)
    (whole,), parts = feed.in_order(0, 1, 12, over(1)), list(feed.in_order(4, 2, 4, over(2)))
    np.testing.assert_array_equal(np.concatenate(parts), np.asarray(whole)[4:])


def test_only_a_function_that_needs_a_second_argument_gets_keys():
    def wrapping(wrapper):
        return functools.wraps(with_keys)(wrapper)

    class Rows:
        def batch(self, rows):
            return rows

    without = [
        Rows().batch,
        np.arange(3).__getitem__,
        np.sin,
        lambda rows, keys=("x", "y"): rows,
        lambda *arguments: arguments[0],
        functools.partial(with_keys, keys=None),
        wrapping(lambda rows: with_keys(rows, None)),
    ]
    assert not any(map(takes_keys, without))
    assert all(map(takes_keys, [with_keys, jax.jit(with_keys), wrapping(lambda *x: with_keys(*x))]))


def test_a_tasks_threads_read_at_once_and_further_ahead_than_one_batch():
    all_begun = threading.Barrier(6, timeout=60)

    def batch(rows):
        if threading.current_thread() is not threading.main_thread():
            all_begun.wait()
        return rows

    task = as_task(plain_task(batch=batch, batch_threads=6))
    feed, held_out = load_feeds(task_job("plain_task", "/unused"), task, None)

    assert read(feed, size=2, count=9).tolist() == list(range(18))
    assert held_out.threads == 6


def test_without_threads_no_two_calls_overlap():
    alone = threading.Lock()

    def batch(rows):
        assert alone.acquire(blocking=False)
        time.sleep(0.002)  # Another thread would now come in.
        alone.release()
        return rows

    feed, _ = load_feeds(task_job("plain_task", "/unused"), plain_task(batch=batch), None)
    assert read(feed, devices=4).tolist() == list(range(48))


def test_an_error_in_a_thread_comes_at_its_own_batch():
    def batch(rows):
        if 9 in rows:
            raise KeyError("row 9")
        return rows

    batches = Feed(batch, None, threads=4).in_order(0, 5, 4, over(1))

    assert [int(next(batches)[0]) for _ in range(2)] == [0, 4]
    with pytest.raises(KeyError, match="row 9"):
        next(batches)


def test_pieces_that_are_padded_to_their_own_longest_row_are_refused():
    feed = Feed(lambda rows: {"ids": np.zeros((len(rows), rows.max() + 1))}, None, threads=2)
    with pytest.raises(InputError, match=r"a row of ids is \(2,\) here, and \(1,\) in row 0"):
        next(feed.in_order(0, 1, 4, over(1)))


@pytest.mark.parametrize("threads", [0, 257, True, 2.0, "8"])
def test_a_count_of_threads_is_checked(threads):
    with pytest.raises(InputError, match=r"Task\.batch_threads: expected a count from 1 to 256"):
        as_task(plain_task(batch_threads=threads))


def test_threads_need_a_batch_to_read():
    with pytest.raises(InputError, match=r"Task\.batch_threads: it needs Task\.batch too"):
        as_task(mw.Task(init=print, loss=print, batch_threads=2))
