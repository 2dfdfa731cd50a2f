"""Refuses a key that was written and would have no effect."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.families import Family
from meshwright.families.config import ModelSpec
from meshwright.schema.errors import InputError, one_of
from meshwright.schema.fields import Section
from meshwright.spec.data import DataSpec, SourceSpec, has_no_records
from meshwright.spec.job import JobSpec
from meshwright.spec.model import no_such_setting, parse_model, unused_keys_of
from meshwright.spec.optimizer import OptimizerSpec
from meshwright.spec.urls import is_url

_OPTIMIZERS_WITH = {"beta1": ("adamw", "lion", "muon", "sgd"), "beta2": ("adamw", "lion", "muon")}
_RECORD_KEYS = ("text_field", "fields")
_NO_RECORDS = "plain text and token ids have no records"


@dataclass(frozen=True)
class Unused:
    """A key whose value has no effect."""

    key: str
    """Such as `optimizer.beta2`."""
    value: Any
    reason: str
    was_written: bool


def check_effects(spec: JobSpec, before: JobSpec | None = None) -> None:
    """All that can be told from the job alone. A job that ran as `before` may keep the values that it had."""
    refuse_written(_in_job(spec), _in_job(before) if before else ())


def check_model_effects(model: ModelSpec, family: ModelSpec, before: ModelSpec | None = None) -> None:
    """Once a pretrained model or a checkpoint has given the family. `before` is the checkpoint's model."""
    refuse_written(_in_model(model, family), _in_model(before, family) if before else ())


def check_sized_effects(asked: ModelSpec, model: Family) -> None:
    """For the keys whose effect depends on the others. `model` is `asked` with a pretrained model's keys."""
    refuse_written(_in_sized_model(asked, model))


def refuse_written(found: Iterable[Unused], accepted: Iterable[Unused] = ()) -> None:
    kept = {(each.key, repr(each.value)) for each in accepted}
    for each in found:
        if each.was_written and (each.key, repr(each.value)) not in kept:
            raise InputError(f"{each.key}: this has no effect, since {each.reason}. Leave it out.")


def unused_in(name: str, section: Section, reasons: Mapping[str, str]) -> Iterator[Unused]:
    """The keys of `reasons` that the section gives."""
    for key, reason in reasons.items():
        if key in section.model_fields_set:
            yield Unused(f"{name}.{key}", getattr(section, key), reason, section.was_written(key))


def unused_by_optimizer(optimizer: OptimizerSpec) -> dict[str, str]:
    unused = {
        key: f"only {one_of(names)} uses it, and not {optimizer.name}"
        for key, names in _OPTIMIZERS_WITH.items()
        if optimizer.name not in names
    }
    if optimizer.schedule == "constant":
        unused |= dict.fromkeys(("final_learning_rate", "decay_steps"), "a constant schedule does not decay")
    return unused


def _in_job(spec: JobSpec) -> Iterator[Unused]:
    yield from unused_in("optimizer", spec.optimizer, unused_by_optimizer(spec.optimizer))
    if model := spec.model:
        yield from _in_model(model, None if spec.leaves_open("family") else model)
    yield from _in_objective(spec)
    # Once they are filled in, the keys of a pretrained model or a checkpoint look as if they were written.
    if (sized := spec.known_model) and not (sized.pretrained or spec.checkpoint.start_from):
        yield from _in_sized_model(sized, sized)
    if spec.data:
        yield from _in_data(spec, spec.data)
    for name, tracker in spec.tracking or ():
        if tracker and spec.script:
            yield Unused(f"tracking.{name}", tracker, "a script logs no steps", was_written=True)
    if spec.tracking and (wandb := spec.tracking.wandb) and wandb.offline:
        reasons = dict.fromkeys(("url", "secret"), "an offline run contacts no server")
        yield from unused_in("tracking.wandb", wandb, reasons)


def _in_objective(spec: JobSpec) -> Iterator[Unused]:
    objective = spec.objective
    yield from unused_in("objective", objective, objective.keys_without_effect())
    if spec.model and spec.model.dropout and not objective.has_dropout:
        yield from unused_in("model", spec.model, {"dropout": f"{objective.kind} trains without dropout"})


def _in_model(model: ModelSpec, family: ModelSpec | None) -> Iterator[Unused]:
    """`family` is a model of the job's family, or None while that is still to be read."""
    if family:
        unused = {key: no_such_setting(family.family, key) for key in unused_keys_of(family)}
        yield from unused_in("model", model, unused)
    if (scaling := model.rope_scaling) and scaling.kind == "linear":
        keys = ["low_frequency_factor", "high_frequency_factor"]
        if not scaling.is_filled_in:  # A pretrained model's config fills this in with a length of its own.
            keys.append("original_length")
        yield from unused_in(
            "model.rope_scaling", scaling, dict.fromkeys(keys, "linear slows all waves alike")
        )


def _in_sized_model(asked: ModelSpec, model: Family) -> Iterator[Unused]:
    """The keys of `asked` that the other keys of `model` make idle. A preset's own values are let through."""
    reasons = model.keys_without_effect()
    if (experts := model.experts) and not model.is_users_own:
        if not model.architecture().routers():
            reasons["experts"] = "no layer has experts"
        if asked.experts and model.lora and experts.balance == "bias" and experts.balance_weight:
            frozen = {"balance_weight": "LoRA leaves the routers' biases as they are"}
            yield from unused_in("model.experts", asked.experts, frozen)
    if reasons and asked.preset:
        preset = parse_model({"preset": asked.preset})
        reasons = {
            key: why for key, why in reasons.items() if getattr(preset, key, None) != getattr(model, key)
        }
    yield from unused_in("model", asked, reasons)


def _in_data(spec: JobSpec, data: DataSpec) -> Iterator[Unused]:
    has_records = uses_shared_names = False
    for key, entries in data.entries.items():
        for entry in entries:
            source = entry if isinstance(entry, SourceSpec) else None
            if not has_no_records(source.path if source else str(entry)):
                has_records = True
                uses_shared_names |= not (source and source.names_its_fields)
            elif source:
                # An entry with `fields: {}` only declines those of `data`.
                yield from unused_in(
                    key, source, {name: _NO_RECORDS for name in _RECORD_KEYS if getattr(source, name)}
                )
                if source.path.startswith("builtin:"):
                    yield from unused_in(key, source, {"split": f"{source.path} has no splits"})
    if not uses_shared_names:
        reason = "each entry with records names its own fields" if has_records else _NO_RECORDS
        yield from unused_in("data", data, dict.fromkeys(_RECORD_KEYS, reason))
    if data.cache and not is_url(data.cache):
        yield from unused_in("data", data, {"reads_per_second": "data.cache is not in a bucket"})
    # A built-in model keeps its template for sampling and export, and a checkpoint may hand one on.
    if spec.task and not has_records and not spec.checkpoint.start_from:
        yield from unused_in(
            "data", data, dict.fromkeys(("chat_template", "chat_template_kwargs"), _NO_RECORDS)
        )
