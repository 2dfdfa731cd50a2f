"""Compiles are counted by the programs that XLA dumps as it compiles them."""

import contextlib
import dataclasses
import errno
import os
import pickle
import re
import shutil
import time

import jax
import pytest
from jax._src import compiler
from jax.experimental import serialize_executable

from meshwright.compile_cache import by_hlo, by_job
from meshwright.compile_cache.by_hlo import cache_on_every_rank, dropping_failed_programs
from meshwright.compile_cache.folder import CompileCache
from meshwright.events import Exited, Failed, Step, progress
from meshwright.launch import Assignment, Group, free_port
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright.spec.code import EnvironmentSpec
from tests.trainer.jobs import tiny_document, tiny_job
from tests.trainer.workers import Worker, standbys_in


def test_an_entry_that_is_cut_short_or_flipped_is_missing_until_it_is_written_again(tmp_path):
    entries = CompileCache(tmp_path)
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

    CompileCache(tmp_path).write("key", fill)
    assert list(tmp_path.iterdir()) == []


def test_a_write_under_way_is_left_alone_and_one_that_was_abandoned_is_done_again(tmp_path):
    entries = CompileCache(tmp_path)
    (tmp_path / "key.partial").touch()
    entries.write("key", lambda: b"program")
    assert entries.read("key") is None
    os.utime(tmp_path / "key.partial", (0, 0))
    entries.write("key", lambda: b"program")
    assert entries.read("key") == b"program"


def test_a_program_is_found_again_by_the_same_job_under_another_name_and_by_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(CompileCache, "current", CompileCache(tmp_path))
    mesh = make_mesh(devices=jax.devices()[:1])

    def run(number, settings):
        build = jax.jit(lambda: number).lower().compile
        return int(by_job.precompiled("step", tiny_job(settings), mesh, build)())

    assert [run(1, {}), run(2, {"name": "other"}), run(3, {"model.dropout": 0.1})] == [1, 1, 3]
    assert run(5, {"training.seed": 9, "optimizer.learning_rate": 0.5, "optimizer.clip_norm": 0}) == 1
    plain = [{"optimizer.name": "sgd", "optimizer.beta1": momentum} for momentum in (0.9, 0.5, 0)]
    assert [run(6 + index, settings) for index, settings in enumerate(plain)] == [6, 6, 8]
    monkeypatch.setattr(by_job, "OWN_SOURCE", "upgraded")
    assert run(4, {}) == 4


@pytest.mark.parametrize(
    "update",
    [{"code": "/mine"}, {"environment": EnvironmentSpec(pip=["einops"])}, {"model": None}],
    ids=["code", "pip", "no built-in model"],
)
def test_a_job_that_may_run_the_users_code_is_traced_every_time(tmp_path, monkeypatch, update):
    monkeypatch.setattr(CompileCache, "current", CompileCache(tmp_path))
    job, mesh = tiny_job().model_copy(update=update), make_mesh(devices=jax.devices()[:1])

    def run(number):
        return int(by_job.precompiled("step", job, mesh, jax.jit(lambda: number).lower().compile)())

    assert [run(1), run(2)] == [1, 2]


@pytest.fixture
def as_worker(tmp_path, monkeypatch):
    """Has this process compile as a worker does, with `tmp_path` as its cache. Gives what it compiles."""
    monkeypatch.setattr(compiler, "compile_or_get_cached", compiler.compile_or_get_cached)
    monkeypatch.setattr(serialize_executable, "_JaxPjrtPickler", serialize_executable._JaxPjrtPickler)
    monkeypatch.setattr(CompileCache, "current", None)
    monkeypatch.setattr(by_hlo, "Path", lambda _: tmp_path)
    compiled, real = [], compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *x: compiled.append(x[1]) or real(*x))

    @contextlib.contextmanager
    def worker():
        compiled.clear()
        cache_on_every_rank("cpu")
        with dropping_failed_programs():
            yield compiled

    return worker


def get_step(name="step"):
    def double(x):
        return 2 * x

    mesh, build = make_mesh(devices=jax.devices()[:1]), lambda: jax.jit(double).lower(1.0).compile()
    return by_job.precompiled(name, tiny_job(), mesh, build)


def replace_entry(path, change):
    """With a checksum that is right."""
    entries, key = CompileCache(path.parent), path.name.removesuffix(".program")
    entries.write(key, lambda: change(entries.read(key)))


def stored(folder):
    return sorted(path.name.partition("-")[0] for path in folder.iterdir())


def test_an_entry_that_does_not_load_is_compiled_again_at_once(as_worker, tmp_path):
    with as_worker():
        get_step()
    for prefixes in (["step"], ["step", "jit_double"]):
        for prefix in prefixes:
            replace_entry(next(tmp_path.glob(f"{prefix}-*")), lambda _: b"\x80junk")
        with as_worker() as compiled:
            assert (get_step()(4.0), len(compiled)) == (8.0, len(prefixes) - 1)
    with as_worker() as compiled:
        assert (get_step()(4.0), compiled) == (8.0, [])


def test_a_program_that_fails_its_first_run_is_dropped_with_the_entry_that_it_was_built_from(
    as_worker, tmp_path
):
    with as_worker():
        get_step()
    with pytest.raises(TypeError), as_worker():
        get_step()(4.0, 5.0)
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (jax.errors.JaxRuntimeError("INTERNAL: a peer has died"), []),
        (ValueError("INTERNAL: a peer has died"), []),
        (ValueError("The user's own mistake."), ["jit_triple"]),
        (InputError("data.train: it is empty."), ["jit_triple"]),
    ],
)
def test_a_failure_costs_only_the_programs_that_it_may_be_due_to(as_worker, tmp_path, error, kept):
    def triple(x):
        return 3 * x

    def halve(x):
        return x / 2

    def work():
        step, _ = get_step(), get_step("evaluate")
        jax.jit(halve)(1.0)
        step(1.0)
        jax.jit(triple)(1.0)
        raise error

    with pytest.raises(type(error)), as_worker():
        work()
    assert stored(tmp_path) == sorted(["evaluate", "jit_double", "jit_halve", "step", *kept])


def test_a_scripts_programs_pass_their_trial_with_time(as_worker, tmp_path, monkeypatch):
    monkeypatch.setattr(by_hlo, "_SCRIPT_TRIAL_SECONDS", 0.01)
    with as_worker():
        assert jax.jit(lambda x: 5 * x)(1.0) == 5.0
        assert CompileCache.current.on_trial()
        monkeypatch.setattr(progress, "_position", (progress.Stage.SCRIPT, 0, 0))
        while CompileCache.current.on_trial():
            time.sleep(0.01)


def test_a_program_from_another_toolchain_is_not_found(as_worker, monkeypatch):
    for tag, count in (("-00000001", 1), ("-00000002", 1), ("-00000001", 0)):
        monkeypatch.setattr(by_hlo, "toolchain_tag", lambda _, tag=tag: tag)
        with as_worker() as compiled:
            get_step()
            assert len(compiled) == count


def test_a_worker_evicts_the_programs_of_others_and_keeps_its_own_beyond_the_limit(
    as_worker, tmp_path, monkeypatch
):
    monkeypatch.setenv("MESHWRIGHT_COMPILE_CACHE_GB", "0")
    with as_worker():
        get_step("earlier")
    with as_worker():
        assert float(get_step()(4.0)) == 8.0  # Comparing an array would compile one more program.
    assert stored(tmp_path) == ["jit_double", "step"]


class Crash:
    def __reduce__(self):
        return os._exit, (139,)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("fault", ["crash", pytest.param("first run", marks=pytest.mark.exhaustive)])
def test_a_step_that_fails_on_one_host_costs_one_attempt(tmp_path, fault):
    settings = {"resources.hosts": 2, "resources.devices_per_host": 1, "training.steps": 2, "model.layers": 1}
    settings |= {"checkpoint.directory": str(tmp_path / "run"), "parallelism.mesh": {"fsdp": 2}}
    spec = resolve(resolve_resources(parse_job(tiny_document(settings))))
    caches = [tmp_path / "cache-0", tmp_path / "cache-1"]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}

    def attempt():
        """The losses, or else the events of rank 1. Rank 0 is then killed, as the scheduler would do."""
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        coordinator = f"127.0.0.1:{free_port('127.0.0.1')}"
        assignments = [
            Assignment("train", spec.document(), Group(rank, 2, coordinator), compile_cache=str(cache))
            for rank, cache in enumerate(caches)
        ]
        lead, other = (Worker(standbys, assignment, environment) for assignment in assignments)
        if (events := other.until(Exited))[-1] != Exited(0):
            lead.process.kill()
            return events
        return [event.loss for event in lead.until(Exited) if isinstance(event, Step)]

    def replace_step(program):
        path = next(caches[1].glob("step-*"))
        replace_entry(path, lambda entry: pickle.dumps((pickle.loads(entry)[0], program)))
        return [caches[1] / name for name in (path.name, *read_entry(path)[0])]

    def read_entry(path):
        return pickle.loads(CompileCache(path.parent).read(path.name.removesuffix(".program")))

    with standbys_in(tmp_path) as (standbys, _):
        losses = attempt()
        assert len(losses) == 2

        if fault == "crash":
            replace_step(pickle.dumps(Crash()))
            assert attempt()[-1] == Exited(139)
        else:
            paths = replace_step(read_entry(next(caches[1].glob("init-*")))[1])
            assert any(isinstance(event, Failed) for event in attempt())
            assert [path.exists() for path in paths] == [False, False]
        assert attempt() == losses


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
