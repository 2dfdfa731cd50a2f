import concurrent.futures
import dataclasses
import shutil

import pytest

from meshwright.spec import InputError, parse_job
from meshwright.storage import (
    CheckpointDirectory,
    CheckpointError,
    Manifest,
    StorageError,
    StorageRoot,
    start_in,
)
from meshwright.storage import manifest as manifests


@pytest.fixture
def directory(tmp_path):
    return CheckpointDirectory(tmp_path / "run")


def manifest_at(claim, step, spec=None):
    (claim.checkpoint(step).path / "arrays").mkdir(parents=True)
    (claim.checkpoint(step).path / "arrays" / "data").write_text("values")
    return Manifest(step, spec or {}, 8 * step, "text", {}, {"arrays/data": 6})


def run(directory, start, *steps, job="", spec=None):
    claim = directory.claim(job=job)
    claim.start_from(directory.starting_point(start) if start else None)
    for step in steps:
        claim.commit(manifest_at(claim, step, spec))
    return claim


def listed(directory):
    return [(int(found.path.parent.name[-6:]), found.step) for found in directory.checkpoints()]


def test_newest_follows_the_highest_claim_and_not_the_highest_step(directory):
    run(directory, 0, 10, 20, 30)
    run(directory, 10)
    assert listed(directory) == [(1, 10)]

    run(directory, 10, 15)
    assert listed(directory) == [(1, 10), (3, 15)]


def test_an_attempt_that_died_before_it_started_sets_nothing_aside(directory):
    run(directory, 0, 10)
    directory.claim()
    assert directory.starting_point().step == 10


def test_claims_made_at_once_are_all_different(directory):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: directory.claim().number, range(32))) == list(range(1, 33))


def test_a_host_that_was_cut_off_neither_commits_nor_deletes(directory):
    old = run(directory, 0, 10, 20)
    run(directory, 20)

    with pytest.raises(CheckpointError, match="newer attempt"):
        old.commit(manifest_at(old, 30))
    with pytest.raises(CheckpointError, match="newer attempt"):
        old.prune(keep=1)
    assert listed(directory) == [(1, 10), (1, 20)]


def test_pruning_spares_other_peoples_files_and_set_aside_checkpoints(directory):
    first = run(directory, 0, 10, 20, 90)
    notes = first.checkpoint(10).path / "arrays" / "notes.txt"
    notes.write_text("mine")

    run(directory, 20, 30, 40).prune(keep=2)

    assert listed(directory) == [(2, 30), (2, 40)]
    assert [path for path in first.checkpoint(10).path.rglob("*") if path.is_file()] == [notes]
    assert not first.checkpoint(20).path.exists()
    assert first.checkpoint(90).manifest().step == 90
    directory.delete()
    assert [path for path in directory.path.rglob("*") if path.is_file()] == [notes]


def test_those_kept_for_good_stay_whatever_a_later_jobs_settings(directory):
    run(directory, 0, 2, 3, 4, 5, 6, spec={"checkpoint": {"keep_every_steps": 2}})
    assert run(directory, 6, 7).prune(keep=1, keep_every_steps=5) == [2, 4, 5, 6, 7]
    assert run(directory, 7, 8, 10, 11).prune(keep=1) == [2, 4, 5, 6, 11]


def test_retention_spares_what_is_held_for_as_long_as_it_is(directory):
    held = ["."]
    claim = dataclasses.replace(run(directory, 0, 1, 2, 3), held=lambda: held)
    assert claim.prune(keep=1) == [1, 2, 3]
    held = ["attempt-000001/step-000000002"]
    assert claim.prune(keep=1) == [2, 3]
    held = ["step-000000002"]
    assert claim.prune(keep=1) == [2, 3]
    held = []
    assert claim.prune(keep=1) == [3]


def test_a_checkpoint_that_was_set_aside_can_be_chosen_again_with_its_own_past(directory):
    run(directory, 0, 2, 4, 6, 8)
    run(directory, 2, 3, 5)
    with pytest.raises(InputError, match="Use 2, 3, 4, 5, 6 or 8"):
        directory.starting_point(7)
    assert (start_in(directory, 6).fork_step, start_in(directory, 3).fork_step) == (2, 3)

    run(directory, 6)
    assert listed(directory) == [(1, 2), (1, 4), (1, 6)]
    run(directory, 5, 7)
    assert listed(directory) == [(1, 2), (2, 3), (2, 5), (4, 7)]


def test_a_job_deletes_only_the_run_that_it_began_or_went_on_with(directory):
    run(directory, 0, 1, job="began")
    run(directory, 1, job="only looked")
    run(directory, 1, 2, job="went on")
    run(directory, 2, 3, job="came later")

    assert [directory.delete(job) for job in ("was refused", "only looked")] == [0, 0]
    assert listed(directory) == [(1, 1), (3, 2), (4, 3)]
    assert directory.delete("went on") == 2
    assert listed(directory) == [(4, 3)]


def test_a_crash_in_the_first_save_starts_again_but_lost_work_does_not(directory):
    manifest_at(run(directory, 0), 10)
    assert directory.starting_point() is None

    second = run(directory, 0, 10)
    run(directory, 10)
    shutil.rmtree(second.path)
    with pytest.raises(CheckpointError, match="held checkpoints, but none is whole"):
        directory.starting_point()


def test_a_step_with_no_checkpoint_is_refused_with_those_that_have_one(directory):
    run(directory, 0, 10, 20)
    with pytest.raises(InputError, match=r"no checkpoint at step 15\. Use 10 or 20"):
        directory.starting_point(15)


def test_a_checkpoints_own_folder_is_never_taken_for_an_empty_directory(directory):
    checkpoint = run(directory, 0, 10).checkpoint(10).path

    for path in (checkpoint, checkpoint.parent):
        with pytest.raises(InputError, match="only a part of a job's directory"):
            CheckpointDirectory(path).starting_point()


def test_an_altered_manifest_is_refused(directory):
    path = run(directory, 0, 10).checkpoint(10).path / "manifest.json"
    path.write_text(path.read_text().replace('"data_position": 80', '"data_position": 81'))

    with pytest.raises(CheckpointError, match="is damaged"):
        directory.starting_point().manifest()


def test_a_newer_format_is_refused_as_newer(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifests, "FORMAT", 3)
        checkpoint = run(directory, 0, 10).checkpoint(10)

    with pytest.raises(CheckpointError, match="format 3, from a newer Meshwright"):
        checkpoint.manifest()


def test_a_worker_that_was_replaced_while_it_started_cannot_shut_out_its_successor(directory):
    seen_at_its_start = directory.highest()
    successor = run(directory, 0)

    with pytest.raises(StorageError, match="while this one was starting"):
        directory.claim(after=seen_at_its_start)

    successor.commit(manifest_at(successor, 10))
    assert listed(directory) == [(1, 10)]


def test_nor_can_one_that_was_frozen_before_it_had_seen_the_directory(directory):
    successor = directory.claim(job="j1", attempt=3)

    with pytest.raises(StorageError, match="while this one was starting"):
        directory.claim(directory.highest(), "j1", 2)

    successor.commit(manifest_at(successor, 10))
    assert directory.claim(directory.highest(), "another job", 1).number == 2


def test_an_only_checkpoint_that_lost_its_manifest_is_not_taken_for_a_new_run(directory):
    (run(directory, 0, 10).checkpoint(10).path / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match="held checkpoints"):
        directory.starting_point()


def test_leftovers_of_a_killed_save_go_and_other_peoples_files_stay(directory):
    folder = run(directory, 0, 10).checkpoint(20).path
    for name in ("arrays/w/0.1", "arrays/w/.zarray", "host-1-0a2b/arrays/w/0.0.__lock", "arrays/w/notes.txt"):
        (folder / name).write_whole("text")

    run(directory, 10).remove_unfinished()

    assert folder.files() == ["arrays/w/notes.txt"]
    assert listed(directory) == [(1, 10)]


def test_storage_in_a_bucket_keeps_compiled_programs_in_each_hosts_home():
    root = StorageRoot("gs://bucket/team/")
    spec = root.with_default_paths(
        parse_job({"model": {}, "data": {"train": "/a"}, "training": {"steps": 1}}), "j1"
    )

    assert (spec.checkpoint.directory, spec.data.cache) == (
        "gs://bucket/team/checkpoints/j1",
        "gs://bucket/team/cache/data",
    )
    assert root.compile_cache == "cache/compiled"
