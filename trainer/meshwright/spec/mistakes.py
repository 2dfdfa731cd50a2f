"""One clear line for the first mistake that pydantic finds in a section."""

import contextlib
import difflib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError, WithJsonSchema
from pydantic.fields import FieldInfo

from meshwright.schema.errors import InputError, one_of
from meshwright.spec.credentials import hide_credentials
from meshwright.spec.json_values import dotted

_TAGS = ("[path]", "[entry]", "[key]")
_NAMES_ELSEWHERE = {
    "type": "kind",
    "name": "kind",
    "loss_type": "variant",
    "ref_model": "reference",
    "teacher_model": "teacher",
    "pretrained": "path",
    "reward_funcs": "rewards",
    "function": "entry",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "scale_rewards": "scale_advantages",
    "mask_truncated_completions": "cut_off_answers",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
}
"""Our keys under `objective`, by the names that TRL and others have for them."""
_PROBLEMS = {
    "model_type": "expected a section of keys",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "int_from_float": "expected a whole number",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "string_type": "expected text",
    "string_too_short": "expected some text",
    "too_short": "expected at least one entry",
}


@contextlib.contextmanager
def naming_mistakes(root: type[BaseModel], *place: str, **sections: type[BaseModel]) -> Iterator[None]:
    """Raises `InputError` in place of pydantic's. `root` is the section, and `place` its key in the job.

    `sections` has the class of each of its keys whose class depends on the values.
    """
    try:
        yield
    except ValidationError as failure:
        raise InputError(_first_mistake(failure, list(_keys(root, sections)), place)) from None


def _first_mistake(failure: ValidationError, keys: list[tuple[str, ...]], place: tuple[str, ...]) -> str:
    errors = [error for error in failure.errors() if error["type"] != "default_factory_not_called"]
    # A misspelt key also makes the right one missing, and the spelling is what helps.
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    parts = [part for part in error["loc"] if isinstance(part, str) and part not in _TAGS]
    key = dotted((*place, *parts))
    given = hide_credentials(repr(error["input"]))[:80]
    match error["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_suggest(keys, parts)}"
        case "invalid-json-value":
            return f"{key}: expected text, a number, a list or a dictionary, got {given}."
        case "missing":
            return f"{key}: this key is required."
        case "value_error":
            return f"{key}: {error['ctx']['error']}."
        case "literal_error":
            return f"{key}: {given} is not known. Use {error['ctx']['expected'].replace(chr(39), '')}."
        case "string_pattern_mismatch" if parts[-1] == "topology":
            return f"{key}: expected a shape such as 4x4 or 2x2x4, got {given}."
        case "string_pattern_mismatch" if parts[-1] == "pip":
            return f"{key}: expected a requirement such as einops==0.8, and no option of pip's, got {given}."
        case "string_pattern_mismatch":
            return f"{key}: control characters are not allowed, got {given}."
        case kind:
            problem = _PROBLEMS.get(kind, error["msg"].replace("Input should", "must"))
            return f"{key}: {problem}, got {given}."


def _suggest(keys: list[tuple[str, ...]], parts: list[str]) -> str:
    section, name = parts[:-1], parts[-1][:100]
    siblings = [key[-1] for key in keys if list(key[:-1]) == section]
    if f"{name}s" in siblings:  # `training.step` is meant for `steps`, though another section has a `step`.
        return f"Did you mean {name}s?"
    if (ours := _NAMES_ELSEWHERE.get(name)) in siblings and section[:1] == ["objective"]:
        return f"Did you mean {ours}?"
    if elsewhere := [key for key in keys if list(key[-len(name.split(".")) :]) == name.split(".")]:
        *parents, last = min(elsewhere, key=len)
        return f"Did you mean {last}, {'under ' + '.'.join(parents) if parents else 'at the top level'}?"
    if close := difflib.get_close_matches(name.lower(), siblings, n=1):
        return f"Did you mean {close[0]}?"
    return f"Use {one_of(siblings)}."


def _keys(
    section: type[BaseModel], sections: Mapping[str, type[BaseModel]] = {}
) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        if inner := sections.get(name) or inner_section(field):
            yield from ((name, *key) for key in _keys(inner))


def inner_section(field: FieldInfo) -> type[BaseModel] | None:
    """The section that a user writes under this key. One with a schema of its own is for preparing."""
    is_hidden = any(isinstance(each, WithJsonSchema) for each in field.metadata)
    return None if is_hidden else _section_in(field.annotation)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
