"""A model that an objective reads and never trains."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from meshwright.schema.fields import Section, Text


class FrozenSpec(Section):
    """A teacher or a reference. A text alone stands for its `path`."""

    path: Text
    """A Hugging Face name or folder, a checkpoint, or a job's directory."""


def _in_full(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


FrozenModel = Annotated[FrozenSpec, BeforeValidator(_in_full, json_schema_input_type=str | FrozenSpec)]
