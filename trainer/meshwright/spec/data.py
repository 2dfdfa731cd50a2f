"""The `data` section."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, JsonValue, Tag, field_validator

from meshwright.schema.fields import Count, Fraction, NonNegative, Section, Size, Text

RANDOM_DATA = "builtin:random"
PYTHON_DOCS = "builtin:python-docs"
BYTES = "bytes"
HUB = "hf://datasets/"

FieldName = Literal[
    "text",
    "messages",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "input_ids",
    "system",
    "tools",
    "label",
    "chosen",
    "rejected",
]
Fields = dict[FieldName, Text | None]

RENDERING_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
"""The variables that each rendering sets itself, and that `chat_template_kwargs` therefore cannot."""

_Path = Annotated[
    Text, AfterValidator(lambda path: path.lower() if path.lower().startswith("builtin:") else path)
]


def is_plain_text(path: str) -> bool:
    """Whether the path's name shows that it is plain text. A folder's name never does."""
    return path == PYTHON_DOCS or path.lower().endswith((".txt", ".md"))


def has_no_records(path: str) -> bool:
    return path == RANDOM_DATA or is_plain_text(path) or path.lower().endswith((".npy", ".bin"))


class SourceSpec(Section):
    """An entry of `data.train` or `data.eval` that says more than a path."""

    path: _Path
    """A file, folder, glob, URL, or `hf://datasets/OWNER/NAME`."""
    weight: NonNegative | None = None
    """Its share of the rows, relative to the others. Give every entry one, or none."""
    text_field: Text | None = None
    """Default: `data.text_field`."""
    fields: Fields | None = None
    """Default: `data.fields`."""
    split: Text | None = None
    """Of a data set with several. Default: `train`, and for `data.eval`, `validation` or else `test`."""
    subset: Text | None = None
    """Of a data set on the Hub. Default: its only one, or its default."""
    revision: Text | None = None
    """A branch, tag or commit of a data set on the Hub. The job keeps the commit that it finds."""

    @property
    def names_its_fields(self) -> bool:
        """If true, the entry inherits neither `text_field` nor `fields` from `data`."""
        return bool(self.text_field) or self.fields is not None


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


# Pydantic puts a tag in an error's path, from which those in brackets are dropped.
_Entry = Annotated[
    Annotated[_Path, Tag("[path]")] | Annotated[SourceSpec, Tag("[entry]")],
    Discriminator(lambda value: "[entry]" if isinstance(value, dict | SourceSpec) else "[path]"),
]
_Sources = Annotated[
    tuple[_Entry, ...],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=str | SourceSpec | list[str | SourceSpec]),
]

_Tokens = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=200)], ...],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]


class DataSpec(Section):
    """What the model learns from. See [data](data.md)."""

    train: _Sources
    """A file, folder, glob, URL or Hub data set, or a list; or `builtin:python-docs` or `builtin:random`."""
    eval: _Sources | None = None
    """Held-out data, in the same forms as `train`."""
    eval_fraction: Fraction = 0.0
    """Hold out this share, from the end of `train`, instead of giving `eval`."""
    text_field: Text | None = None
    """The field to train on. Default: that of whichever [kind of record](data.md#records) is there."""
    fields: Fields | None = None
    """Your names for a record's fields, such as `{prompt: question, completion: answer}`. Null hides one."""
    tokenizer: Text | None = None
    """A Hugging Face name, folder or `tokenizer.json`. Default: `start_from`'s, the model's, or `bytes`."""
    added_tokens: _Tokens | None = None
    """Texts to [add to the tokenizer](data.md#added-tokens), each as one token. The tables grow to suit."""
    chat_template: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """A Jinja template, or a file that holds one. Default: the tokenizer's."""
    chat_template_kwargs: dict[str, JsonValue] | None = None
    """Variables for the template, such as `{enable_thinking: false}`. A record's own come first."""
    sequence_length: Size = Field(default_factory=lambda: 256)
    """Tokens in a row. Default: the checkpoint's; else 256, or enough for any chat, pair or prompt."""
    accept_tokens: Text | None = None
    """Go on from a checkpoint with other tokens, from a new epoch. The refusal gives the value."""
    cache: Text | None = None
    """The folder or URL for tokenized data. Default: `cache/data` under the service's storage."""
    reads_per_second: Count | None = None
    """The job's first [rate of requests](data.md#reading-from-a-bucket) to a bucket. Default: 2,500."""
    skip_steps: Annotated[tuple[tuple[Count, Count], ...], Field(max_length=1000)] = ()
    """Ranges such as `[[500, 520]]`. The batches that those steps would get are passed over."""

    @field_validator("added_tokens")
    @classmethod
    def _are_distinct(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        for token, count in Counter(tokens).items():
            if count > 1:
                raise ValueError(f"{token!r} is listed {count} times. List it once")
        return tokens

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_not_ours(cls, values: dict[str, Any] | None) -> dict[str, Any] | None:
        if reserved := set(values or ()) & set(RENDERING_ARGUMENTS):
            raise ValueError(f"{min(reserved)} comes from each record. Leave it out")
        return values

    @field_validator("skip_steps", mode="before")
    @classmethod
    def _are_pairs(cls, ranges: Any) -> Any:
        lists = list | tuple
        if not isinstance(ranges, lists) or any(not isinstance(r, lists) or len(r) != 2 for r in ranges):
            raise ValueError("expected a list of first and last steps, such as [[500, 520], [900, 900]]")
        return ranges

    @field_validator("skip_steps")
    @classmethod
    def _run_forwards(cls, ranges: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
        for first, last in ranges:
            if last < first:
                raise ValueError(f"[{first}, {last}] ends before it begins. Use [{last}, {first}]")
        return ranges

    @property
    def entries(self) -> dict[str, tuple[str | SourceSpec, ...]]:
        """The entries of `data.train` and of `data.eval`, as they were given."""
        return {"data.train": self.train, "data.eval": self.eval or ()}

    @property
    def sources(self) -> dict[str, list[SourceSpec]]:
        """The entries of `data.train` and of `data.eval`, each in full."""

        def in_full(entry: str | SourceSpec) -> SourceSpec:
            source = SourceSpec(path=entry) if isinstance(entry, str) else entry
            if source.names_its_fields:
                return source
            return source.model_copy(update={"text_field": self.text_field, "fields": self.fields})

        return {key: [*map(in_full, entries)] for key, entries in self.entries.items()}

    @property
    def has_length(self) -> bool:
        """Whether `sequence_length` has been set. If not, it holds only the default for plain text."""
        return "sequence_length" in self.model_fields_set

    @property
    def paths(self) -> list[tuple[str, str]]:
        """The key and the path of every entry."""
        return [
            (key, entry if isinstance(entry, str) else entry.path)
            for key, entries in self.entries.items()
            for entry in entries
        ]
