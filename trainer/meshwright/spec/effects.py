"""Refuses a key that was written and would have no effect."""

from collections.abc import Mapping

from meshwright.spec.data import DataSpec, SourceSpec, has_no_records
from meshwright.spec.errors import InputError, one_of
from meshwright.spec.fields import Section
from meshwright.spec.job import JobSpec
from meshwright.spec.model import FAMILIES_WITH, ModelSpec
from meshwright.spec.optimizer import OptimizerSpec

_OPTIMIZERS_WITH = {"beta1": ("adamw", "lion", "muon", "sgd"), "beta2": ("adamw", "lion", "muon")}
_RECORD_KEYS = ("text_field", "fields")
_NO_RECORDS = "plain text and token ids have no records"


def check_effects(spec: JobSpec) -> None:
    """All that can be told from the job alone."""
    refuse_written("optimizer", spec.optimizer, unused_by_optimizer(spec.optimizer))
    if model := spec.model:
        check_model_effects(model, None if "family" in spec.open_model_keys else model.family)
    if spec.data:
        _check_data(spec, spec.data)


def refuse_written(name: str, section: Section, unused: Mapping[str, str]) -> None:
    """`unused` has the reason for each key that has no effect."""
    for key, reason in unused.items():
        if section.was_written(key):
            raise InputError(f"{name}.{key}: this has no effect, since {reason}. Leave it out.")


def unused_by_optimizer(optimizer: OptimizerSpec) -> dict[str, str]:
    unused = {
        key: f"only {one_of(names)} uses it, and not {optimizer.name}"
        for key, names in _OPTIMIZERS_WITH.items()
        if optimizer.name not in names
    }
    if optimizer.schedule == "constant":
        unused |= dict.fromkeys(("final_learning_rate", "decay_steps"), "a constant schedule does not decay")
    return unused


def check_model_effects(model: ModelSpec, family: str | None) -> None:
    """`family` is None while a pretrained model or a checkpoint is still to give it."""
    unused = {
        key: f"{family} has no such setting. It is for {one_of(families)}"
        for key, families in FAMILIES_WITH.items()
        if family and family not in families
    }
    refuse_written("model", model, unused)
    if (scaling := model.rope_scaling) and scaling.kind == "linear":
        keys = ["low_frequency_factor", "high_frequency_factor"]
        if not scaling.is_filled_in:  # A pretrained model's config fills this in with a length of its own.
            keys.append("original_length")
        refuse_written("model.rope_scaling", scaling, dict.fromkeys(keys, "linear slows all waves alike"))


def _check_data(spec: JobSpec, data: DataSpec) -> None:
    has_records = uses_shared_names = False
    for key, entries in data.entries.items():
        for entry in entries:
            source = entry if isinstance(entry, SourceSpec) else None
            if not has_no_records(source.path if source else str(entry)):
                has_records = True
                uses_shared_names |= not (source and source.names_its_fields)
            elif source:
                # An entry with `fields: {}` only declines those of `data`.
                refuse_written(
                    key, source, {name: _NO_RECORDS for name in _RECORD_KEYS if getattr(source, name)}
                )
                if source.path.startswith("builtin:"):
                    refuse_written(key, source, {"split": f"{source.path} has no splits"})
    if not uses_shared_names:
        reason = "each entry with records names its own fields" if has_records else _NO_RECORDS
        refuse_written("data", data, dict.fromkeys(_RECORD_KEYS, reason))
    # A built-in model keeps its template for sampling and export, and a checkpoint may hand one on.
    if spec.task and not has_records and not spec.checkpoint.start_from:
        refuse_written("data", data, dict.fromkeys(("chat_template", "chat_template_kwargs"), _NO_RECORDS))
