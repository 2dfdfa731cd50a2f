"""What a job with `checkpoint.start_from` takes from the checkpoint: its tokenizer and its model's keys."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from meshwright.families.config import EXPERT_SHAPE_KEYS, ORIGIN_KEYS, ModelSpec, overridden
from meshwright.families.table import PRESETS
from meshwright.spec import InputError, JobSpec
from meshwright.spec.mistakes import naming_mistakes
from meshwright.spec.model import parse_model, unused_keys_of
from meshwright.spec.unused_keys import check_model_effects
from meshwright.storage import CheckpointDirectory, DamageError, Start, locate, reaching, start_at, start_in
from meshwright.storage.checkpoint import BASE


@dataclass(frozen=True)
class Inheritance:
    spec: JobSpec
    """The job that saved the checkpoint."""
    files: dict[str, bytes]
    """The tokenizer's files, and a pretrained model's settings."""


def borrowed_start(spec: JobSpec) -> Start | None:
    """The checkpoint that `checkpoint.start_from` names."""
    if (source := spec.checkpoint.start_from) is None:
        return None
    try:
        with reaching("checkpoint.start_from.path"):
            start = start_at(locate(source.path), source.step)
    except InputError as error:
        key = "checkpoint.start_from." if str(error).startswith("step:") else "checkpoint.start_from.path: "
        raise InputError(f"{key}{error}") from None
    if start is None:
        raise InputError(
            f"checkpoint.start_from.path: {source.path} is no checkpoint, and holds none. Use a job's "
            "checkpoint.directory or a step-NNNNNNNNN folder in it, where the workers can see it."
        )
    return dataclasses.replace(start, is_borrowed=True, weights_only=source.weights_only)


def inheritance_of(spec: JobSpec) -> Inheritance:
    """Reads the job's own checkpoint once it has one, so that the other run may then be deleted."""
    with reaching("checkpoint.directory"):
        own = start_in(CheckpointDirectory(spec.checkpoint.directory)) if spec.checkpoint.directory else None
    start = own or borrowed_start(spec)
    assert start is not None
    with reaching("checkpoint.directory" if own else "checkpoint.start_from.path"):
        while True:
            try:
                return inheritance_in(start)
            except DamageError as damage:
                start = start.before(damage)


def inheritance_in(start: Start) -> Inheritance:
    files = {name: content for name, content in start.checkpoint.model_files().items() if name != BASE}
    return Inheritance(JobSpec.model_validate(start.checkpoint.manifest().spec), files)


def inherit(spec: JobSpec) -> JobSpec:
    """The job with the checkpoint's values for the keys that it leaves out."""
    if not (spec.checkpoint.start_from and spec.data):
        return spec
    before = inheritance_of(spec).spec
    has_own_template = spec.data.tokenizer or spec.data.chat_template
    if before.data and spec.data.chat_template_kwargs is None and not has_own_template:
        spec = spec.replace("data", chat_template_kwargs=before.data.chat_template_kwargs)
    if spec.model and before.model:
        model = (
            before.model if spec.objective.has_dropout else before.model.model_copy(update={"dropout": 0.0})
        )
        spec = spec.model_copy(update={"model": _model(spec.model, model)})
    return spec


def _model(asked: ModelSpec, before: ModelSpec) -> ModelSpec:
    if before.is_users_own and not asked.is_users_own:  # A checkpoint does not choose what is imported.
        raise InputError(f"model.family: checkpoint.start_from has {before.family}. Give that, and its code.")
    check_model_effects(asked, before, before)
    given = asked.model_dump(exclude_unset=True, exclude_none=True, exclude={"preset"})
    # The checkpoint stands alone, so the job does not come to need the model that the other run began with.
    values: dict[str, Any] = before.model_dump(exclude=set(ORIGIN_KEYS), exclude_none=True)
    had, _ = (values.get("lora", {}).pop(key, None) for key in ("adapter", "adapter_revision"))
    if asked.lora and asked.lora.adapter not in (None, had):
        raise InputError(
            "model.lora.adapter: this has no effect, since checkpoint.start_from gives the weights. "
            "Keep one of the two."
        )
    # Where the job names an architecture, its shapes are later compared with the checkpoint's.
    if asked.pretrained:
        values = {
            key: value
            for key, value in values.items()
            if key not in (*before.shape_keys, *unused_keys_of(before))
        }
        if asked.pretrained == before.pretrained:  # Added tokens may have grown the tables since.
            values["vocab_size"] = before.vocab_size
        for key in EXPERT_SHAPE_KEYS:
            values.get("experts", {}).pop(key, None)
    elif asked.preset and asked.preset != before.preset:
        values |= {key: value for key, value in PRESETS[asked.preset].items() if key in before.shape_keys}
        if experts := PRESETS[asked.preset].get("experts"):
            shapes = {key: value for key, value in experts.items() if key in EXPERT_SHAPE_KEYS}
            values["experts"] = values.get("experts", {}) | shapes
    else:
        values["preset"] = before.preset
    for key in ("lora", "rope_scaling"):
        if key in given and key in values and given[key].get("kind") in (None, values[key].get("kind")):
            given[key] = values[key] | given[key]
    if "experts" in given:
        given["experts"] = overridden(values.get("experts", {}), given["experts"])
    with naming_mistakes(ModelSpec, "model"):
        return parse_model(values | given)
