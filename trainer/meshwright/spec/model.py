"""From the `model` section's keys to its family's class, and the checks that all families share."""

import inspect
import os
from typing import Any

from meshwright.families import Attention, Family
from meshwright.families.config import OPTIONAL_KEYS, ModelSpec, overridden
from meshwright.families.table import FAMILIES, PRESETS
from meshwright.schema.divisors import divisors, nearest
from meshwright.schema.errors import InputError, one_of
from meshwright.spec.code import ENTRY, import_named
from meshwright.spec.mistakes import naming_mistakes
from meshwright.spec.urls import is_url

_OWN_KEYS = {key for family in FAMILIES.values() for key in family.model_fields} - set(ModelSpec.model_fields)


def parse_model(values: Any) -> Any:
    """The section as its built-in family's class, or as a plain `ModelSpec` for `load_family` to check later.

    That is for a user's own family, and for the keys of a family that a checkpoint or a config is to name.
    """
    if not isinstance(values, dict):
        return values
    values = {key: value for key, value in values.items() if value is not None or key not in _OWN_KEYS}
    for key in ("preset", "family"):
        if isinstance(name := values.get(key), str) and name.lower() in {*FAMILIES, *PRESETS}:
            values[key] = name.lower()
    for key, value in PRESETS.get(str(values.get("preset")), {}).items():
        if values.get(key) is None:
            values[key] = value
        elif isinstance(value, dict) and isinstance(values[key], dict):
            values[key] = overridden(value, values[key])
    family = FAMILIES.get(str(values.get("family") or ModelSpec.model_fields["family"].default))
    if family is None or _OWN_KEYS & (values.keys() - family.model_fields.keys()):
        return ModelSpec.model_validate(values)
    return family.model_validate(values)


def load_family(model: ModelSpec) -> Family:
    """The section as its family's class. This imports a user's own family, so the service never calls it."""
    if isinstance(model, Family):
        return model
    family = FAMILIES.get(model.family) or import_family(model.family)
    for key in (model.model_extra or {}).keys() & _OWN_KEYS - family.model_fields.keys():
        raise InputError(f"model.{key}: {no_such_setting(model.family, key)}.")
    with naming_mistakes(family, "model"):
        return family.model_validate(model.model_dump(exclude_unset=True))


def import_family(name: str) -> type[Family]:
    found, (module, _, attribute) = import_named("model.family", name), name.partition(":")
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise InputError(f"model.family: {module} has no subclass of Family that is called {attribute}.")
    if inspect.isabstract(found):
        raise InputError(f"model.family: {name} needs an architecture method.")
    return found


def check_names(model: ModelSpec) -> None:
    """All that can be checked before the family is known."""
    if model.preset and model.preset not in PRESETS:
        raise InputError(f"model.preset: {model.preset[:80]!r} is not known. Use {one_of(PRESETS)}.")
    if model.family not in FAMILIES and (not ENTRY.fullmatch(model.family) or ".py:" in model.family):
        known = one_of([*FAMILIES, "module:Name"])
        raise InputError(f"model.family: {model.family[:80]!r} is not known. Use {known}.")
    if model.lora and model.lora.targets and not model.is_users_own:
        names = dict.fromkeys(
            name for x in FAMILIES.values() for name in x().architecture().projection_names()
        )
        for name in sorted(set(model.lora.targets) - names.keys()):
            raise InputError(f"model.lora.targets: {name[:80]!r} is not known. Use {one_of(names)}.")
    _check_adapter(model)


def _check_adapter(model: ModelSpec) -> None:
    if (lora := model.lora) is None:
        return
    if lora.adapter and not model.pretrained:
        raise InputError("model.lora.adapter: give the model that it was trained on as model.pretrained.")
    if is_url(lora.adapter or ""):
        raise InputError("model.lora.adapter: a URL is not supported. Use a name like org/name, or a folder.")
    if lora.adapter_revision and os.path.isabs(lora.adapter or "/"):
        raise InputError(
            "model.lora.adapter_revision: this is for a Hugging Face name in adapter. Leave it out."
        )


def no_such_setting(family: str, key: str) -> str:
    users = [
        name
        for name, other in FAMILIES.items()
        if key in (other.optional_keys if key in OPTIONAL_KEYS else other.model_fields)
    ]
    if ":" in family:
        return f"{family} has no such setting among its fields and optional_keys"
    return f"{family} has no such setting. It is for {one_of(users)}"


def unused_keys_of(model: ModelSpec) -> list[str]:
    """The shared keys that the model's family does without, if its class is at hand."""
    family = type(model) if isinstance(model, Family) else FAMILIES.get(model.family)
    return [key for key in OPTIONAL_KEYS if family and key not in family.optional_keys]


def check_model(model: Family) -> None:
    for key in unused_keys_of(model):
        if key != "rope_theta" and getattr(model, key):  # Every spec that is filled in has a `rope_theta`.
            raise InputError(f"model.{key}: {no_such_setting(model.family, key)}.")
    if (experts := model.experts) and experts.active > experts.count:
        raise InputError(
            f"model.experts.active: {experts.active} is more than count. Use {experts.count} or fewer."
        )
    if experts and model.mlp_bias:
        raise InputError("model.mlp_bias: experts have no biases. Leave it out.")
    model.check()
    architecture = model.architecture()
    architecture.check()
    names = architecture.projection_names()
    for name in sorted(set((model.lora and model.lora.targets) or ()) - set(names)):
        raise InputError(f"model.lora.targets: {model.family} has no {name}. Use {one_of(names)}.")
    for each in architecture.parameters() if model.lora and model.lora.base == "nf4" else ():
        if architecture.storage_of(each) == "nf4" and each.shape[-1] % 2:
            raise InputError(
                f"model.lora.base: nf4 pairs up outputs, and {each.name} has {each.shape[-1]}. Use int8."
            )
    if "head_width" not in model.model_fields_set and model.width % model.heads:
        raise InputError(
            f"model.heads: {model.heads} does not divide model.width ({model.width}). "
            f"Use {one_of(nearest(divisors(model.width), model.heads))}, or set model.head_width."
        )
    for part in architecture.parts():
        if isinstance(part, Attention) and part.heads % part.kv_heads:
            raise InputError(
                f"model.kv_heads: {part.kv_heads} does not divide model.heads ({part.heads}). "
                f"Use {one_of(nearest(divisors(part.heads), part.kv_heads))}."
            )
        if part.rotary and (width := part.rotary.width) % 2:
            raise InputError(
                f"model.head_width: rotary positions need an even size, not {width}. Use {width + 1}."
            )
    if (scaling := model.rope_scaling) and scaling.high_frequency_factor <= scaling.low_frequency_factor:
        raise InputError(
            "model.rope_scaling.high_frequency_factor: it must be above low_frequency_factor. "
            f"Use {4 * scaling.low_frequency_factor:g}."
        )
