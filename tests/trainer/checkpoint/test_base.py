"""LoRA's frozen weights and the model's files are saved once, in a base that the checkpoints share."""

import dataclasses
import errno
import shutil

import jax
import numpy as np
import obstore.store
import pytest
from safetensors.numpy import load_file

import meshwright as mw
from meshwright.checkpoint import Saver, restore_arrays
from meshwright.checkpoint.base import Base
from meshwright.events import Notice, Saved
from meshwright.inference.export import export
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory, CheckpointError, Claim, DamageError, buckets, locate
from meshwright.worker.prepare import prepare
from meshwright_service.jobs.checkpoints import JobFiles, list_checkpoints
from tests.trainer.checkpoint.test_recovery import flip, of_kind, step
from tests.trainer.jobs import attempt, losses_of, tiny_job
from tests.trainer.models.test_export import opened

pytestmark = pytest.mark.xdist_group("base")

TOKENIZER = "model/tokenizer.json"


def job(directory, steps, overrides=None, **mesh):
    settings = {"model.lora": {"rank": 32}, "training.steps": steps, "checkpoint.every_steps": 2}
    return tiny_job(settings | {"checkpoint.directory": str(directory)} | (overrides or {}), **mesh)


def bases_in(run):
    return sorted(run.glob("attempt-*/base-*"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with checkpoints at steps 2 and 4, and the losses of one that went on to step 6."""
    run = tmp_path_factory.mktemp("lora") / "run"
    losses = losses_of(attempt(job(run, 6)))
    shutil.rmtree(step(run, 6))
    return run, {number: losses[number] for number in (5, 6)}


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_a_checkpoint_holds_the_adapter_and_its_moments_and_the_base_all_else(original):
    (base,) = bases_in(original[0])
    own, shared = ({x.name for x in folder.glob("arrays/*/")} for folder in (step(original[0], 4), base))
    model = mw.restore(original[0])
    adapter = sum(x.nbytes for path, x in jax.tree.leaves_with_path(model) if "_lora_" in path[-1].key)

    assert {name for name in own if "_lora_" not in name} == {"step"}
    assert {"parameters.embedding", "parameters.layers.mlp.up"} <= shared
    assert not own & shared
    assert sum(x.stat().st_size for x in step(original[0], 4).rglob("*") if x.is_file()) <= 4 * adapter


def test_a_resume_writes_no_second_base_and_pruning_leaves_the_first(run, original):
    (base,) = bases_in(run)

    events = attempt(job(run, 6, {"checkpoint.keep": 1}))

    assert losses_of(events) == original[1]
    assert (bases_in(run), list(run.glob("attempt-000001/step-*"))) == ([base], [])
    CheckpointDirectory(run).starting_point().verify()


def test_a_job_that_starts_from_another_has_a_base_of_its_own(run, original, tmp_path):
    borrow, frozen = {"checkpoint.start_from": {"path": str(run), "step": 2}}, mw.restore(run)["embedding"]
    assert list(losses_of(attempt(job(tmp_path / "new", 4, borrow)))) == [3, 4]
    shutil.rmtree(run)

    assert losses_of(attempt(job(tmp_path / "new", 6, borrow))) == original[1]
    export(opened(tmp_path / "new"), tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], frozen)


def test_a_step_that_was_copied_alone_says_what_to_copy_and_opens_once_that_is_done(run, tmp_path):
    alone, (base,) = shutil.copytree(step(run, 4), tmp_path / "copy" / "mine"), bases_in(run)
    advice = f"lacks its base.* Copy attempt-000001/{base.name} from .* to {alone.parent / base.name}, or"
    starting = job(tmp_path / "new", 6, {"checkpoint.start_from.path": str(alone)})

    for read in (
        mw.restore,
        lambda x: export(opened(x), tmp_path / "out"),
        lambda _: prepare(starting, None, None),
    ):
        with pytest.raises(CheckpointError, match=advice):
            read(alone)
    with pytest.raises(InputError, match="is a base, which holds only"):
        mw.restore(base)

    shutil.copytree(base, alone.parent / base.name)
    np.testing.assert_equal(*(jax.device_get(mw.restore(x)) for x in (alone, run)))


def test_damage_to_the_base_is_named_by_a_resume_and_by_the_services_list(run):
    (base,) = bases_in(run)
    flip(base / "arrays" / "parameters.embedding" / "0.0")
    stored = JobFiles("j", 1, str(run), has_bucket_settings=False, reported=[], shares_files=True)
    damage = f"{base} is damaged: arrays/parameters.embedding/0.0 does not match its checksum."

    with pytest.raises(CheckpointError, match=f"No checkpoint in .* is whole.*{damage}"):
        attempt(job(run, 6))

    assert [each.damage for each in list_checkpoints(True, stored)] == [damage] * 2
    shutil.rmtree(base)
    assert ["lacks its base" in each.damage for each in list_checkpoints(False, stored)] == [True] * 2


class Run:
    """Saves one frozen array, one trained one and a tokenizer, as an attempt does."""

    def __init__(self, path, job="", frozen=1.0, tokenizer=b"{}"):
        self.directory, self.events, self.frozen = CheckpointDirectory(path), [], frozen
        start, self.claim = self.directory.starting_point(), self.directory.claim(job=job)
        self.claim.start_from(start)
        spec, base = tiny_job({"checkpoint.keep": 2}), Base.of(start, self.claim)
        self.saver = Saver(
            self.claim,
            spec,
            "",
            self.events.append,
            (),
            lambda: {TOKENIZER: tokenizer},
            frozen=["f"],
            base=base,
        )

    def save(self, *steps):
        for number in steps:
            self.saver.save(number, 0, jax.device_put(values(number, self.frozen), split(4)))
            self.saver.wait()
        return self


def values(number, frozen=1.0):
    return {"f": frozen * np.arange(8, dtype="f4"), "w": np.full(8, number, "f4")}


def split(devices):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], ("x",)), jax.P("x"))


def restored(checkpoint, devices=4):
    like = jax.ShapeDtypeStruct((8,), "f4", sharding=split(devices))
    return jax.device_get(restore_arrays(checkpoint, {"f": like, "w": like}))


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_base_restores_on_another_mesh_and_goes_with_the_last_job_that_needs_it(
    is_bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(buckets, "client_for", lambda *_, store=obstore.store.MemoryStore(): store)  # noqa: B008
    path = locate("s3://in-memory/run" if is_bucket else tmp_path / "run")
    Run(path, "first").save(1, 2)
    directory = Run(path, "second").save(3).directory

    assert directory.delete("first") == 1

    np.testing.assert_equal(restored(last := directory.starting_point(), devices=2), values(3))
    assert last.model_files() == {"tokenizer.json": b"{}"}
    assert sum(name.endswith(("tokenizer.json", "f/.zarray")) for name in path.files()) == 2
    directory.delete("second")
    assert path.files() == []


def test_a_checkpoint_refuses_another_runs_base_in_the_place_of_its_own(tmp_path):
    mine, _ = Run(tmp_path / "a").save(1), Run(tmp_path / "b", frozen=2.0).save(1)
    (own,), (other,) = bases_in(tmp_path / "a"), bases_in(tmp_path / "b")
    shutil.rmtree(own)
    other.rename(own)

    with pytest.raises(DamageError, match=r"is not the base that .*step-000000001 was saved with"):
        restored(mine.directory.starting_point())


def test_a_manifest_cannot_name_a_base_outside_the_directory(tmp_path):
    checkpoint = Run(tmp_path).save(1).directory.starting_point()
    crafted = dataclasses.replace(checkpoint.manifest().base, path="../other/base-00")
    dataclasses.replace(checkpoint.manifest(), base=crafted).write(checkpoint.path)

    with pytest.raises(DamageError, match="names no base"):
        CheckpointDirectory(tmp_path).starting_point().base()


def test_a_changed_file_goes_into_the_checkpoint_and_changed_arrays_into_a_new_base(tmp_path):
    Run(tmp_path).save(1)
    first, second = Run(tmp_path, tokenizer=b"[]").save(2).directory.checkpoints()
    assert [x.attachment(TOKENIZER) for x in (first, second)] == [b"{}", b"[]"]
    assert len(bases_in(tmp_path)) == 1

    second, third = Run(tmp_path, frozen=2.0).save(3).directory.checkpoints()

    np.testing.assert_equal([restored(second), restored(third)], [values(2), values(3, 2.0)])


@pytest.mark.parametrize("lost", ["step-*/manifest.json", "*/manifest.json"])
def test_the_base_of_an_attempt_that_was_killed_in_its_first_save_is_removed(lost, tmp_path):
    folder = Run(tmp_path).save(1).claim.path
    for path in [*folder.glob(lost), folder / "saved"]:
        path.unlink()

    again = Run(tmp_path).save(1)

    assert [base.parent for base in bases_in(tmp_path)] == [again.claim.path]
    np.testing.assert_equal(restored(again.directory.starting_point()), values(1))


@pytest.mark.parametrize("failing", ["commit_base", "commit"])
def test_a_failed_save_leaves_a_whole_base_or_none_and_the_next_makes_up_for_it(
    failing, tmp_path, monkeypatch
):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Claim, failing, fail)
        run = Run(tmp_path).save(1)
    assert (len(bases_in(tmp_path)), run.directory.every_save()) == (failing == "commit", [])

    run.save(2)

    assert sum("share the frozen weights" in notice.text for notice in of_kind(Notice, run.events)) == 1
    np.testing.assert_equal(restored(run.directory.starting_point()), values(2))


def test_a_base_that_is_removed_while_the_job_runs_is_written_again(tmp_path):
    run = Run(tmp_path).save(1)
    shutil.rmtree(*bases_in(tmp_path))

    run.save(2, 3)

    assert [saved.step for saved in of_kind(Saved, run.events)] == [1, 3]
    np.testing.assert_equal(restored(run.directory.starting_point()), values(3))


def test_an_attempt_that_was_replaced_commits_no_base_and_takes_none_from_its_successor(tmp_path):
    old, new = Run(tmp_path), Run(tmp_path).save(1)

    with pytest.raises(CheckpointError, match="A newer attempt has claimed"):
        old.save(2)

    assert list(old.claim.path.rglob("manifest.json")) == []
    np.testing.assert_equal(restored(new.directory.starting_point()), values(1))


def test_a_checkpoint_that_was_set_aside_keeps_its_base(tmp_path):
    aside = Run(tmp_path).save(1).directory.starting_point()
    CheckpointDirectory(tmp_path).claim().start_from(aside)
    Run(tmp_path, frozen=2.0).save(2)
    (directory := CheckpointDirectory(tmp_path)).claim().start_from(aside)

    Run(tmp_path).save(5, 6, 7)

    np.testing.assert_equal(restored(directory.starting_point(2)), values(2, 2.0))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_goes_on_from_its_base_on_another_mesh(run, original):
    assert losses_of(attempt(job(run, 6, fsdp=2, tensor=2))) == pytest.approx(original[1], abs=1e-5)
