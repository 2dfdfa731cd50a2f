"""A model that an objective reads and never trains."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, SerializeAsAny, WithJsonSchema

from meshwright.families import Family
from meshwright.families.config import ModelSpec
from meshwright.schema.fields import Count, Section, Text
from meshwright.spec.model import parse_model
from meshwright.spec.urls import is_url

REFERENCE, TEACHER = FROZEN_KEYS = ("reference", "teacher")
"""The keys of `objective` that name a frozen model."""
START = "builtin:start"
"""The job's own model, as the run begins."""
BASE = "builtin:base"
"""The same without LoRA's updates."""


class FrozenSpec(Section):
    """A [frozen model](checkpoints.md#frozen-models). A text alone stands for its `path`."""

    path: Text
    """A Hugging Face name or folder, a checkpoint, a job's directory, `builtin:start` or `builtin:base`."""
    revision: Text | None = None
    """A branch, tag or commit of a Hugging Face name. A job stays with the commit that it began with."""
    step: Count | Literal["best"] | None = None
    """Which of a directory's checkpoints: a step, or `best` by evaluation loss. Default: the newest."""
    family: Text | None = None
    """`module:Name` in `code`, if the model is of a family of your own."""
    base: Literal["auto", "f32", "bf16", "f16", "int8", "nf4"] = "auto"
    """How its matrices are stored. `auto` keeps their type, or rounds f32 as a job in bf16 would."""
    model: Annotated[
        SerializeAsAny[ModelSpec | None], BeforeValidator(parse_model), WithJsonSchema({"type": "object"})
    ] = None
    """Its architecture and commit, which preparing fills in from its files. Leave it out."""

    @property
    def is_own(self) -> bool:
        """Whether it is the job's own model, and so has no files."""
        return self.path in (START, BASE)

    @property
    def is_hub_name(self) -> bool:
        return not (self.is_own or is_url(self.path) or os.path.isabs(self.path))

    @property
    def known_model(self) -> Family | None:
        """The model, once its files are read, if its family's class is at hand."""
        return self.model if isinstance(self.model, Family) else None


def _in_full(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


FrozenModel = Annotated[FrozenSpec, BeforeValidator(_in_full, json_schema_input_type=str | FrozenSpec)]
