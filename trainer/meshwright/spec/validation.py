"""Checks between keys. Each error offers a value that works."""

import dataclasses
import os
import re

from meshwright.families.config import ModelSpec
from meshwright.hardware import CHIPS
from meshwright.schema.errors import InputError, one_of
from meshwright.spec.data import BYTES, HUB, PYTHON_DOCS, RANDOM_DATA, DataSpec, SourceSpec
from meshwright.spec.documents import is_template
from meshwright.spec.job import MOST_DEVICES_PER_HOST, MOST_HOSTS, TRAINING_SECTIONS, JobSpec, ResourcesSpec
from meshwright.spec.meshes import check_given_mesh
from meshwright.spec.model import check_model, check_names, load_family
from meshwright.spec.objective_checks import check_frozen_models, check_positions
from meshwright.spec.urls import check_location, is_url

_BYTE_VALUES = 256


def check_job(spec: JobSpec) -> None:
    """All that can be checked before the number of devices is known."""
    _check_sections(spec)
    check_size(spec.resources)
    if spec.model:
        _check_origin(spec.model)
        if not (spec.model.is_users_own or spec.model.awaits_config or spec.checkpoint.start_from):
            load_family(spec.model)  # It refuses another family's keys.
    if spec.known_model:
        check_model(spec.known_model)
    if spec.data:
        _check_data(spec, spec.data)
    check_frozen_models(spec)
    check_positions(spec)
    _check_uses_of_evaluation(spec)
    if spec.training.sample_prompts:
        _check_samples(spec)
    if spec.task and spec.training.remat not in ("auto", "none", "full"):
        raise InputError(f"training.remat: only a built-in model has {spec.training.remat}. Use full.")
    if spec.task and spec.training.precision == "fp8":
        raise InputError("training.precision: only a built-in model has fp8. Use bf16.")
    if spec.resources.accelerator:
        check_precision(spec)
    optimizer = spec.optimizer
    if optimizer.final_learning_rate > optimizer.learning_rate and optimizer.schedule != "constant":
        raise InputError(
            f"optimizer.final_learning_rate: {optimizer.final_learning_rate:g} is above "
            f"optimizer.learning_rate. Use {optimizer.learning_rate:g} or less."
        )
    if optimizer.warmup_steps and optimizer.warmup_fraction is not None:
        raise InputError("optimizer.warmup_fraction: warmup_steps is given too. Keep one of the two.")
    check_decay(spec)
    if optimizer.cooldown_steps and optimizer.schedule != "wsd":
        raise InputError(
            "optimizer.cooldown_steps: only the wsd schedule has this. Leave it out, or use wsd."
        )
    check_location("checkpoint.directory", spec.checkpoint.directory or "")
    if source := spec.checkpoint.start_from:
        check_location("checkpoint.start_from.path", source.path)
    if is_url(spec.code or ""):
        raise InputError("code: a URL is not supported. Use a folder, which is sent with the job.")
    if (mesh := spec.parallelism.mesh) is not None:
        check_given_mesh(spec, mesh)


def check_precision(spec: JobSpec, compute_capability: float = 0.0) -> None:
    """A worker passes the `compute_capability` of its GPU, since the job may not say which kind that is."""
    chip = spec.resources.chip
    chip = dataclasses.replace(chip, compute_capability=compute_capability or chip.compute_capability)
    is_unknown = chip.platform == "gpu" and not chip.compute_capability
    if spec.training.precision == "fp8" and not (chip.has_fp8 or chip.platform == "cpu" or is_unknown):
        others = one_of(name for name, other in CHIPS.items() if other.has_fp8)
        raise InputError(f"training.precision: this {chip.name} has no FP8 products. Use bf16, or {others}.")


def check_size(resources: ResourcesSpec) -> None:
    """The scheduler and the planner do work for each host and each way to divide the devices."""
    for key, most in (
        ("slices", MOST_HOSTS),
        ("hosts", MOST_HOSTS),
        ("devices_per_host", MOST_DEVICES_PER_HOST),
    ):
        if (count := getattr(resources, key) or 0) > most:
            raise InputError(
                f"resources.{key}: {count:,} is more than a job may have. Use {most:,} or fewer."
            )


def check_decay(spec: JobSpec) -> None:
    """A warm-up that is a share of some epochs can be checked only once their steps are counted."""
    optimizer = spec.optimizer
    key = "warmup_fraction" if optimizer.warmup_fraction else "warmup_steps"
    warmup = optimizer.peak_step(spec.steps) if optimizer.warmup_fraction else optimizer.warmup_steps
    if optimizer.decay_steps is not None and optimizer.decay_steps <= warmup:
        raise InputError(
            f"optimizer.decay_steps: {optimizer.decay_steps} is the step at which the decay ends, so it must "
            f"come after optimizer.{key}. Use {warmup + 1} or more."
        )


def _check_sections(spec: JobSpec) -> None:
    kinds = [kind for kind in ("model", "task", "script") if getattr(spec, kind)]
    if not kinds:
        raise InputError("model: the job needs one of model, task and script. Give model: {family: llama}.")
    if len(kinds) > 1:
        raise InputError(f"{kinds[1]}: the job has a {kinds[0]} too. Keep one of the two.")
    if not spec.model and "objective" in spec.model_fields_set:
        raise InputError(f"objective: a {spec.kind} has its own loss. Leave it out, or use model.")
    if spec.script:
        for section in (name for name in TRAINING_SECTIONS if name in spec.model_fields_set):
            raise InputError(
                f"{section}: a script does not use this. Leave it out, or pass it in script.args."
            )
    elif spec.model and not spec.data:
        raise InputError("data: this key is required. Give data.train.")
    elif "training" not in spec.model_fields_set:
        raise InputError("training: this key is required. Give training.steps or training.epochs.")
    elif not (spec.training.steps or spec.training.epochs):
        raise InputError("training.steps: this key is required. Give it, or training.epochs.")
    elif spec.training.epochs and not spec.data:
        raise InputError("training.epochs: the rows of data.train are what is counted. Use training.steps.")
    if spec.model and spec.code and not spec.runs_user_code:
        raise InputError(
            "code: a built-in model runs none of it. Leave it out, or use task, script, objective.rewards, "
            "or a model.family or objective.kind of the form module:Name."
        )


def keys_that_compare_evaluations(spec: JobSpec) -> list[str]:
    values = {"training.patience": spec.training.patience, "checkpoint.keep_best": spec.checkpoint.keep_best}
    return [key for key, value in values.items() if value]


def _check_uses_of_evaluation(spec: JobSpec) -> None:
    """Whether a task has held-out rows of its own shows only once it is loaded."""
    for key in keys_that_compare_evaluations(spec):
        if spec.data and not (spec.data.eval or spec.data.eval_fraction):
            raise InputError(
                f"{key}: this goes by the evaluation loss, and nothing is held out. Set data.eval or "
                "data.eval_fraction, and training.eval_every_steps."
            )
        if not spec.training.eval_every_steps:
            raise InputError(
                f"{key}: this compares evaluations, and only the last step is evaluated. Set "
                "training.eval_every_steps."
            )


def _check_samples(spec: JobSpec) -> None:
    if spec.task:
        raise InputError("training.sample_prompts: only a built-in model can answer them. Leave it out.")
    if spec.data and not (spec.data.eval or spec.data.eval_fraction):
        raise InputError(
            "training.sample_prompts: they are answered at each evaluation, and nothing is held out. Set "
            "data.eval or data.eval_fraction."
        )


def _check_origin(model: ModelSpec) -> None:
    check_names(model)
    if model.pretrained and model.preset:
        raise InputError("model.preset: model.pretrained gives the architecture. Keep one of the two.")
    if model.revision and (not model.pretrained or os.path.isabs(model.pretrained)):
        raise InputError("model.revision: this is for a Hugging Face name in model.pretrained. Leave it out.")
    if is_url(model.pretrained or ""):
        raise InputError("model.pretrained: a URL is not supported. Use a name like org/model, or a folder.")


def _check_data(spec: JobSpec, data: DataSpec) -> None:
    check_location("data.cache", data.cache or "")
    model, template = spec.known_model, data.chat_template
    if is_url(data.tokenizer or ""):
        raise InputError("data.tokenizer: a URL is not supported. Use a name like org/model, or a path.")
    if template and not is_template(template) and (not os.path.isabs(template) or "\0" in template):
        raise InputError(f"data.chat_template: {template[:80]!r} is neither a Jinja template nor a file.")
    is_bytes = spec.tokenizer == BYTES and not spec.inherits_tokenizer
    for key, sources in data.entries.items():
        weights = [
            each.weight for each in sources if isinstance(each, SourceSpec) and each.weight is not None
        ]
        if weights and len(weights) < len(sources):
            raise InputError(
                f"{key}: only some entries have a weight. Write each as {{path: ..., weight: ...}}."
            )
        if weights and not any(weights):
            raise InputError(f"{key}: every weight is 0. Raise one.")
        if key == "data.train" and spec.training.epochs and len(weights) > 1:
            raise InputError(
                "training.epochs: with weights, each source has epochs of its own. Use training.steps."
            )
        for entry in sources:
            _check_place(key, entry)
            source = entry if isinstance(entry, str) else entry.path
            if source == RANDOM_DATA and key == "data.train" and spec.training.epochs:
                raise InputError(f"training.epochs: {RANDOM_DATA} has no end. Use training.steps.")
            if source.startswith("builtin:") and source not in (PYTHON_DOCS, RANDOM_DATA):
                raise InputError(f"{key}: {source!r} is not known. Use {PYTHON_DOCS} or {RANDOM_DATA}.")
            if source == RANDOM_DATA and len(sources) > 1:
                raise InputError(f"{key}: {RANDOM_DATA} has no end, so it must be the only source.")
            is_text = source == PYTHON_DOCS or source.endswith(".txt")
            if is_text and is_bytes and model and model.vocab_size < _BYTE_VALUES:
                raise InputError(
                    f"model.vocab_size: {model.vocab_size} is too small for the bytes tokenizer. "
                    f"Use {_BYTE_VALUES} or more."
                )
    if data.eval and data.eval_fraction:
        raise InputError("data.eval_fraction: data.eval is given too. Keep one of the two.")
    if data.eval_fraction and ("data.train", RANDOM_DATA) in data.paths:
        raise InputError(f"data.eval_fraction: {RANDOM_DATA} has no end. Use data.eval: {RANDOM_DATA}.")
    # A task may have a hook to call then, which shows only once it is loaded.
    if spec.training.eval_every_steps and not (data.eval or data.eval_fraction or spec.task):
        raise InputError(
            "training.eval_every_steps: there is nothing to evaluate on. Set data.eval or data.eval_fraction."
        )


def _check_place(key: str, entry: str | SourceSpec) -> None:
    path = entry if isinstance(entry, str) else entry.path
    if path.startswith("hf://"):
        if not re.fullmatch(rf"{HUB}[\w.-]+/[\w.-]+(@[^/]+)?(/.*)?", path):
            raise InputError(f"{key}: expected a data set as {HUB}OWNER/NAME, got {path[:200]}.")
        return
    check_location(key, path)
    for name in ("subset", "revision"):
        if getattr(entry, name, None):
            raise InputError(f"{key}.{name}: this is for a data set at {HUB}OWNER/NAME. Leave it out.")
