"""The sections for a job that runs the user's own code."""

import functools
import importlib
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_serializer,
    field_validator,
    model_validator,
)

from meshwright.schema.errors import InputError
from meshwright.schema.fields import Section, Text
from meshwright.spec.argument_keys import with_real_keys, with_spelt_keys

_NAME = r"[^\W\d]\w*"
ENTRY = re.compile(rf"{_NAME}(\.{_NAME})*:{_NAME}(\.{_NAME})*")
RESERVED_PREFIXES = ("MESHWRIGHT_", "RAY_")
_LONGEST_VARIABLE = 2**17 - 2
"""Linux starts no process with a longer name and value."""

_Argument = Annotated[JsonValue, BeforeValidator(with_spelt_keys), AfterValidator(with_real_keys)]


def import_named(key: str, entry: str) -> Any:
    """What `module:name` names, or None if the module has no such name. The service never calls this."""
    module, _, path = entry.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and one that it imports is not.
        raise InputError(
            f"{key}: there is no module {module}. Set code to the folder that holds it, or name "
            "its package in environment.pip."
        ) from None
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), found)


class EntrySpec(Section):
    """A function of yours, and what it is called with."""

    entry: Text
    """`module:function`. The module is in `code`, or installed on the workers."""
    args: dict[str, _Argument] = Field(default_factory=dict)
    """Keyword arguments. A key inside one may be a number, which JSON spells as `"!!int 0"`."""

    @field_serializer("args")
    def _as_json(self, args: dict[str, Any]) -> dict[str, Any]:
        return with_spelt_keys(args)

    @field_validator("entry", mode="before")
    @classmethod
    def _can_be_imported(cls, entry: Any) -> Any:
        if callable(entry):
            entry = f"{getattr(entry, '__module__', '__main__')}:{getattr(entry, '__qualname__', '<object>')}"
        if isinstance(entry, str) and (entry.startswith("__main__:") or "<" in entry.partition(":")[2]):
            raise ValueError(
                f"{entry[:200]} exists only in this notebook or script, out of the workers' reach. "
                "Move it to the top level of a .py file, set code to its folder, and use file:function"
            )
        if isinstance(entry, str) and (not ENTRY.fullmatch(entry) or ".py:" in entry):
            raise ValueError(f"expected module:function, such as my_model:build, got {entry[:80]!r}")
        return entry


class EnvironmentSpec(Section):
    """What the workers need besides the code."""

    pip: tuple[Annotated[Text, Field(pattern=r"^[^-]")], ...] = ()
    """Requirements, or paths of wheels. JAX and Ray stay at the cluster's versions."""
    variables: dict[str, Annotated[str, Field(pattern=r"^[^\x00]*$")]] = Field(default_factory=dict)
    """Environment variables. They are stored and shown with the job."""
    secrets: tuple[str, ...] = ()
    """Names of variables that are passed on from the service's environment, and never stored or shown."""

    @field_validator("pip", "secrets", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("pip")
    @classmethod
    def _are_not_files(cls, requirements: tuple[str, ...]) -> tuple[str, ...]:
        if name := next((name for name in requirements if name.endswith(".txt")), None):
            raise ValueError(f"{name} is a file of requirements. List the requirements themselves")
        return requirements

    @field_validator("variables", mode="before")
    @classmethod
    def _as_text(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if floats := [name for name, value in values.items() if isinstance(value, float)]:
            raise ValueError(f"put quotes around the value of {floats[0][:80]}, or 1.10 would become 1.1")
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in values.items() if v is not None}

    @field_validator("variables", "secrets")
    @classmethod
    def _are_names(cls, names: Any) -> Any:
        for position, name in enumerate(names, 1):
            # The entry is not quoted: it may be a secret's value, given by mistake.
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"entry {position} is not a variable's name. Use one like HF_TOKEN")
            if name.startswith(RESERVED_PREFIXES):
                raise ValueError(f"{name[:80]} belongs to the service. Use another name")
        return names

    @field_validator("variables")
    @classmethod
    def _fit_a_process(cls, values: dict[str, str]) -> dict[str, str]:
        for name, value in values.items():
            if len(name) + len(value.encode()) > _LONGEST_VARIABLE:
                raise ValueError(f"{name[:80]} may have at most 128 KiB. Put its value in a file")
        return values

    @model_validator(mode="after")
    def _secrets_have_no_value(self) -> "EnvironmentSpec":
        if both := self.variables.keys() & set(self.secrets):
            raise ValueError(f"{min(both)} is a secret, so its value must not be in variables")
        return self
