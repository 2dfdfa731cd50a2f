"""Compiles are counted by the programs that XLA dumps as it compiles them."""

import dataclasses
import errno
import os
import re
import shutil

import jax
import pytest

from meshwright.events import Exited, Step
from meshwright.launch import Assignment, Group, free_port
from meshwright.sharding import make_mesh
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright.training import precompiled
from meshwright.worker.compile_cache import Entries
from tests.trainer.jobs import tiny_document
from tests.trainer.workers import Worker, standbys_in


def test_an_entry_that_is_cut_short_or_flipped_is_missing_until_it_is_written_again(tmp_path):
    entries = Entries(tmp_path)
    entries.write("key", lambda: b"program")
    whole = (tmp_path / "key.program").read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        (tmp_path / "key.program").write_bytes(damaged)
        assert entries.read("key") is None
    entries.write("key", lambda: b"program")
    assert entries.read("key") == b"program"


def test_a_full_disk_costs_the_entry_and_leaves_no_file(tmp_path):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    Entries(tmp_path).write("key", fill)
    assert list(tmp_path.iterdir()) == []


def test_a_write_under_way_is_left_alone_and_one_that_was_abandoned_is_done_again(tmp_path):
    entries = Entries(tmp_path)
    (tmp_path / "key.partial").touch()
    entries.write("key", lambda: b"program")
    assert entries.read("key") is None
    os.utime(tmp_path / "key.partial", (0, 0))
    entries.write("key", lambda: b"program")
    assert entries.read("key") == b"program"


def test_a_program_is_found_again_by_the_same_job_under_another_name_and_by_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(precompiled, "_shelf", Entries(tmp_path))
    mesh = make_mesh(devices=jax.devices()[:1])

    def run(number, settings):
        build = jax.jit(lambda: number).lower().compile
        return int(precompiled.precompiled("step", parse_job(tiny_document(settings)), mesh, build)())

    assert [run(1, {}), run(2, {"name": "other"}), run(3, {"training.seed": 9})] == [1, 1, 3]
    monkeypatch.setattr(precompiled, "OWN_SOURCE", "upgraded")
    assert run(4, {}) == 4


@pytest.mark.slow
@pytest.mark.processes
def test_no_rank_compiles_twice_and_hosts_with_unlike_caches_get_the_same_losses(tmp_path):
    settings = {"resources.hosts": 2, "resources.devices_per_host": 1, "training.steps": 4, "model.layers": 1}
    settings |= {"checkpoint.directory": str(tmp_path / "run"), "checkpoint.every_steps": 2}
    settings |= {"data.eval_fraction": 0.2, "parallelism.mesh": {"fsdp": 2}, "training.log_every_steps": 1}
    spec = resolve(resolve_resources(parse_job(tiny_document(settings))))
    caches, dumps = [tmp_path / "cache-0", tmp_path / "cache-1"], tmp_path / "dumps"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["XLA_FLAGS"] += f" --xla_dump_to={dumps} --xla_dump_hlo_as_text"

    def attempt(from_step=None):
        """Its losses, and the names of the programs that either rank compiled."""
        shutil.rmtree(dumps, ignore_errors=True)
        if from_step is None:
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
        job = Assignment("train", spec.document(), from_step=from_step)
        coordinator = f"127.0.0.1:{free_port('127.0.0.1')}"
        assignments = [
            dataclasses.replace(job, group=Group(rank, 2, coordinator), compile_cache=str(cache))
            for rank, cache in enumerate(caches)
        ]
        workers = [Worker(standbys, assignment, environment) for assignment in assignments]
        events = [worker.until(Exited) for worker in workers]
        assert [own[-1] for own in events] == [Exited(0)] * 2, "\n".join(map(str, events[0] + events[1]))
        losses = {event.step: (event.loss, event.eval_loss) for event in events[0] if isinstance(event, Step)}
        return losses, {re.split(r"\.", path.name)[1] for path in dumps.glob("*before_optimizations.txt")}

    with standbys_in(tmp_path) as (standbys, _):
        losses, compiled = attempt()
        assert {"jit_step", "jit_evaluate"} < compiled
        # Without JAX's entries for the step, only a restart that does not trace it can avoid compiling it.
        for cache in caches:
            next(cache.glob("jit_step-*")).unlink()
        assert attempt(from_step=2) == ({step: losses[step] for step in (3, 4)}, set())

        # Rank 0 has only torn copies of the step and evaluation. Rank 1 lacks the rest, and cannot write it.
        large = ("jit_step-", "step-", "jit_evaluate-", "evaluate-")
        for entry in caches[0].iterdir():
            if entry.name.startswith(large):
                entry.write_bytes(entry.read_bytes()[:1000])
        for entry in list(caches[1].iterdir()):
            if not entry.name.startswith(large):
                entry.unlink()
                entry.mkdir()
        assert attempt() == (losses, compiled)
