"""The base class and the value types that the job file's sections share."""

import functools
import typing
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

LARGEST_COUNT = 2**31 - 1
LONGEST_TEXT = 4096


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


_NUMBER = BeforeValidator(_not_a_bool)

Integer = Annotated[int, Field(le=LARGEST_COUNT), _NUMBER]
Natural = Annotated[int, Field(ge=0, le=LARGEST_COUNT), _NUMBER]
Count = Annotated[int, Field(ge=1, le=LARGEST_COUNT), _NUMBER]
Size = Annotated[int, Field(ge=1, le=2**24), _NUMBER]
ListedLayers = Annotated[int, Field(ge=1, le=1024), _NUMBER]
"""The depth of a model whose layers are described one by one."""
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Text = Annotated[str, Field(min_length=1, max_length=LONGEST_TEXT, pattern=r"^[^\x00-\x1f\x7f]*$")]


class Section(BaseModel):
    """A part of the job file. A key set to null is the same as a key left out.

    Case does not matter in a built-in name.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        # An unknown key stays, so that a misspelt one is reported whatever its value.
        names = _built_in_names(cls)
        return {
            key: _in_lower_case(value, names[key]) if names.get(key) else value
            for key, value in values.items()
            if value is not None or key not in names
        }

    @property
    def is_filled_in(self) -> bool:
        """Whether every key that has a value was given, as in the spec that a service stores and shows."""
        return all(value is None or key in self.model_fields_set for key, value in self)

    def was_written(self, key: str) -> bool:
        """Whether the user chose this value. In a section that is filled in, a default does not count."""
        if key not in self.model_fields_set or (value := getattr(self, key)) is None:
            return False
        field = type(self).model_fields[key]
        return not self.is_filled_in or value != field.get_default(
            call_default_factory=True, validated_data=dict(self)
        )


@functools.cache
def _built_in_names(section: type[Section]) -> dict[str, list[Any]]:
    return {key: _names_in(field.annotation) for key, field in section.model_fields.items()}


def _names_in(annotation: Any) -> list[Any]:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return list(parts)
    return [name for part in parts for name in _names_in(part)]


def _in_lower_case(value: Any, names: list[Any]) -> Any:
    if names and isinstance(value, list | tuple):
        return [_in_lower_case(item, names) for item in value]
    return value.lower() if isinstance(value, str) and value.lower() in names else value
