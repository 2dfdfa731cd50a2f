"""All that can be checked and decided with the cluster's files but no accelerator. It loads no JAX."""

import contextlib
import os
from dataclasses import dataclass, replace

from meshwright.data import Splits, open_splits
from meshwright.data.sources import at_commits
from meshwright.data.splits import length_for
from meshwright.data.stages import stage_after
from meshwright.data.tokenizing import Share
from meshwright.events import Notice
from meshwright.hub.config import exported_as
from meshwright.hub.frozen import settle_frozen
from meshwright.hub.inherited_settings import borrowed_start, inheritance_in
from meshwright.hub.pretrained import check_tokenizer_fits, settle_model, with_base
from meshwright.hub.weights import PretrainedWeights
from meshwright.spec import InputError, JobSpec, check_change
from meshwright.spec.changes import changed_settings, check_weights_fit, late_skips
from meshwright.spec.credentials import without_credentials
from meshwright.spec.data import HUB
from meshwright.spec.objective_checks import within_positions
from meshwright.spec.validation import check_decay
from meshwright.storage import CheckpointDirectory, DamageError, LocalPath, Start, reaching, start_in
from meshwright.storage.manifest import Standing


@dataclass(frozen=True)
class Preparation:
    spec: JobSpec
    """The job, with its steps counted from `start`. Its precision and layout may still be open."""
    start: Start | None
    notes: list[str]
    previous: JobSpec | None = None
    """The job of the checkpoint, unless only its weights are used."""


def open_inputs(
    spec: JobSpec, share: Share, from_step: int | None = None, with_frozen: bool = True
) -> tuple[JobSpec, Splits | None]:
    """Decides the models' keys, the Hub's commits and the sequence length, and opens the data."""
    before, goes_on = _job_before(spec, from_step)
    if spec.model and not spec.model.revision and before and before.model:
        # A branch on the Hub may have moved since the job's checkpoints were made.
        is_same = before.model.pretrained == spec.model.pretrained
        spec = spec.replace("model", revision=before.model.revision) if is_same else spec
    spec, notes = settle_model(spec)
    spec = with_base(spec, lambda model: PretrainedWeights(model).matrix_type, before)
    if with_frozen:
        spec = settle_frozen(spec, before, goes_on, notes.append)
    spec = at_commits(spec, before if goes_on else None)
    if spec.data and not spec.data.has_length:
        if goes_on and before and before.data:
            length = before.data.sequence_length
        elif (length := within_positions(spec, length_for(spec, share))) != spec.data.sequence_length:
            notes.append(f"data.sequence_length is {length}, to suit the data and the model.")
        spec = spec.replace("data", sequence_length=length)
    for note in notes:
        share.report(Notice(note))
    return spec, open_splits(spec, share)


def prepare(spec: JobSpec, splits: Splits | None, from_step: int | None) -> Preparation:
    """`spec` has its resources resolved, and has been through `open_inputs`."""
    if spec.script:
        return Preparation(spec, None, [])
    preparation = check_start(newest_start(spec, from_step), spec, splits)
    check_decay(preparation.spec)
    if preparation.start is None and spec.known_model and spec.known_model.pretrained:
        PretrainedWeights(spec.known_model)  # It checks the files' headers.
    notes = [*(splits.notes if splits else ()), *_export_notes(spec), *preparation.notes]
    return replace(preparation, notes=notes)


def _export_notes(spec: JobSpec) -> list[str]:
    """Says before any training that the model's experts rule out an export, if they do."""
    if (model := spec.known_model) and model.experts and not model.is_users_own:
        try:
            exported_as(model)
        except InputError as refusal:
            return [str(refusal)]
    return []


@reaching("checkpoint.directory")
def newest_start(spec: JobSpec, from_step: int | None) -> Start | None:
    """The job's checkpoint at `from_step` or its newest, or else that of `checkpoint.start_from`."""
    return start_in(checkpoint_directory(spec), from_step) or borrowed_start(spec)


@reaching("checkpoint.directory")
def check_start(start: Start | None, spec: JobSpec, splits: Splits | None) -> Preparation:
    """Refuses a checkpoint that the job cannot go on from. A damaged one gives way to the one before it."""
    while True:
        try:
            return _from(start, spec, splits)
        except DamageError as damage:
            assert start is not None
            start = start.before(damage)


def _from(start: Start | None, spec: JobSpec, splits: Splits | None) -> Preparation:
    if start is None or start.weights_only:
        steps = stage_after(None, spec, splits).steps(spec)
        if spec.training.steps not in (None, steps):
            raise InputError(
                f"training.steps: training.epochs comes to {steps} steps, not {spec.training.steps}. "
                "Keep one of the two."
            )
        spec = spec.replace("training", steps=steps)
    if start is None:
        return Preparation(spec, None, [])
    previous, path = JobSpec.model_validate(start.checkpoint.manifest().spec), start.checkpoint.path
    start.checkpoint.base()  # A folder that was copied without it is refused before any chip is taken.
    if start.is_borrowed and spec.data and spec.data.tokenizer:
        check_tokenizer_fits(inheritance_in(start), spec)
    if start.weights_only:
        check_weights_fit(previous, spec)
        return Preparation(spec, start, [f"Starting from the weights in {path}."])
    remedy = (
        "set checkpoint.start_from.weights_only" if start.is_borrowed else "use another checkpoint.directory"
    )
    check_change(previous, spec, remedy)  # It goes first, since another model also has other tokens.
    stage = stage_after(start.checkpoint, spec, splits, remedy)
    spec = spec.replace("training", steps=stage.steps(spec))
    key = "training.epochs" if spec.training.epochs else "training.steps"
    if start.step < spec.steps and (standing := _used_up_patience(start, spec, splits)):
        ended = f"training.patience ended the run at step {start.step}, in {path}. {standing.summary}"
        advice = f"Set training.patience to {standing.misses + 1} or more"
        differences = [*changed_settings(previous, spec), *_other_run(previous, spec, start), *stage.notes]
        if differences or start.is_borrowed:
            problem = f"training.patience: this job has nothing to train, since {ended}"
            raise InputError(" ".join([problem, *differences, f"{advice}, leave it out, or {remedy}."]))
        return Preparation(spec, start, [f"{ended} {advice} to go further."], previous)
    if start.step < spec.steps:
        changes = [
            *check_change(previous, spec, remedy, step=start.step),
            *late_skips(previous, spec, start.step),
        ]
        notes = [f"Going on from step {start.step}, in {path}.", *stage.notes, *changes]
        return Preparation(spec, start, notes, previous)
    # Only the job that saved the checkpoint may end on it, as when it was killed after its last save.
    differences = [*changed_settings(previous, spec), *_other_run(previous, spec, start), *stage.notes]
    if differences or start.is_borrowed or start.step > spec.steps:
        problem = f"{key}: {path} is at step {start.step} already, so this job has nothing to train."
        advice = "Use more" if spec.training.epochs else f"Use {start.step + 1} or more"
        raise InputError(" ".join([problem, *differences, f"{advice}, or {remedy}."]))
    note = f"{path} is at step {start.step} already. Raise {key} to go further."
    return Preparation(spec, start, [note], previous)


def _used_up_patience(start: Start, spec: JobSpec, splits: Splits | None) -> Standing | None:
    """The checkpoint's standing, if it ends this job. Other held-out data begins the count again."""
    standing = start.checkpoint.manifest().standing
    if standing is None or (splits and splits.held_out_fingerprint != standing.held_out):
        return None
    return standing if standing.uses_up(spec.training.patience) else None


def _other_run(previous: JobSpec, spec: JobSpec, start: Start) -> list[str]:
    """How the two jobs differ in length and in `start_from`. That matters only if no step is left."""
    key = "epochs" if spec.training.epochs or previous.training.epochs else "steps"
    values = {f"training.{key}": [getattr(job.training, key) for job in (previous, spec)]}
    if spec.checkpoint.start_from and not start.is_borrowed:
        for name in ("path", "step", "weights_only"):
            sources = (job.checkpoint.start_from for job in (previous, spec))
            values[f"checkpoint.start_from.{name}"] = [getattr(source, name, None) for source in sources]
    return [
        f"{name} was {'left out' if was is None else was}, and is now {'left out' if now is None else now}."
        for name, (was, now) in without_credentials(values).items()
        if was != now
    ]


def checkpoint_directory(spec: JobSpec) -> CheckpointDirectory:
    """The job's directory. A folder is checked to be writable, and is not made yet."""
    assert spec.checkpoint.directory is not None
    directory = CheckpointDirectory(spec.checkpoint.directory)
    if isinstance(path := directory.path, LocalPath):
        with reaching("checkpoint.directory"):
            existing = next(filter(_is_there, (path, *path.parents)))
            if not existing.is_dir() or not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
                raise InputError(
                    f"checkpoint.directory: {existing} is not a folder that the workers can write in."
                )
    return directory


def _job_before(spec: JobSpec, from_step: int | None) -> tuple[JobSpec | None, bool]:
    """The starting checkpoint's job, if it has anything to decide, and whether this one goes on from it."""
    model, data = spec.model, spec.data
    sources = [source for each in data.sources.values() for source in each] if data else []
    follows_branch = (model and not model.revision and not os.path.isabs(model.pretrained or "/")) or any(
        source.path.startswith(HUB) and not source.revision for source in sources
    )
    has_open_base = model and model.lora and model.lora.base == "auto"
    objective = spec.objective
    has_frozen = objective.frozen_models or objective.needs_reference or objective.is_users_own
    has_open_keys = follows_branch or has_open_base or has_frozen or (data and not data.has_length)
    if not has_open_keys or (start := newest_start(spec, from_step)) is None:
        return None, False
    with reaching("checkpoint.directory"):
        return JobSpec.model_validate(start.checkpoint.manifest().spec), not start.weights_only


def _is_there(path: LocalPath) -> bool:
    """Unlike `os.path.lexists`, it raises for a file system that does not answer."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return bool(path.lstat())
    return False
