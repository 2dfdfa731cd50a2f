"""Which kind a record is, going by the names of its fields."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.data.answer_labels import RECORD_MARKS
from meshwright.data.examples import Unfit
from meshwright.data.field_values import listed
from meshwright.data.files import RecordOptions
from meshwright.data.token_ids import ID_COMPANIONS

_OF_CHATS = ("system", "tools", "chat_template_kwargs", *RECORD_MARKS)
_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "output": ("response",),
    "tools": ("functions",),
}
_REPLACED_BY = {"context": "input", "kto_tag": "label", "weight": "label"}
"""A field on the left is not read if `data.fields` names the one on the right."""
_PREFERENCES = ("chosen", "rejected")
_HOLDERS_OF_PROMPTS = ("prompt", "messages", "instruction", "input")
_OF_PROMPTS = (*_HOLDERS_OF_PROMPTS, "context", "history", "system", "tools", "chat_template_kwargs")
_OTHER_NAMES_WITH_PROMPTS = _OTHER_NAMES | {
    "instruction": ("question", "problem"),
    "chosen": ("chosen_response", "preferred_output"),
    "rejected": ("rejected_response", "non_preferred_output"),
}
USE_DPO = "To train on such pairs, set objective.kind to dpo."


@dataclass(frozen=True)
class Kind:
    needs: tuple[str, ...]
    """The fields that mark such a record. The last holds what is trained on."""
    takes: tuple[str, ...]


KINDS = {
    "text": Kind(("text",), _OF_CHATS),
    "messages": Kind(("messages",), ("prompt", *_OF_CHATS)),
    "completion": Kind(("prompt", "completion"), _OF_CHATS),
    "output": Kind(("instruction", "output"), ("input", "context", "history", *_OF_CHATS)),
    "input_ids": Kind(("input_ids",), ID_COMPANIONS),
}
"""The kinds of record, each named after the field that is trained on."""
_FIELDS = [name for kind in KINDS.values() for name in (*kind.needs, *kind.takes)]
FIELDS_OF = {"documents": _FIELDS, "pairs": [*_PREFERENCES, *_OF_PROMPTS], "prompts": [*_OF_PROMPTS]}
"""The fields that are read, for each value of an objective's `records`."""


@dataclass(frozen=True)
class Layout:
    """How to read the records that have a given set of fields."""

    kind: str
    """One of `KINDS`, or `pairs` or `prompts`."""
    columns: Mapping[str, str]
    """The stored name of each of the kind's fields."""
    has_unused_answers: bool

    @property
    def needs_several_fields(self) -> bool:
        return self.kind == "pairs" or (self.kind in KINDS and len(KINDS[self.kind].needs) > 1)


def layout_of(names: Collection[str], options: RecordOptions) -> Layout:
    asked, found = dict(options.fields), _columns(names, options)
    if options.records != "documents":
        return _layout_with_prompt(names, options, found)
    if (chosen := options.text_field) is None:
        main = next((name for name in KINDS if asked.get(name)), None) or _main_field(names, found, asked)
    elif chosen not in names:
        raise Unfit(f"it has no field {chosen!r}. Its fields are {listed(names)}.")
    else:
        fitting = (
            name for name, kind in KINDS.items() if found.get(name) == chosen and {*kind.needs} <= {*found}
        )
        found[main := next(fitting, "text")] = chosen
    kind = KINDS[main]
    if name := next((name for name in kind.needs if name not in found), ""):
        column = asked.get(name) or name
        raise Unfit(f"it has no field {column!r}. Its fields are {listed(names)}. Set data.fields.{name}.")
    if found[main].lower() == "rejected":
        raise Unfit("its rejected answers are marked as bad, so they cannot be trained on.")
    others = [name for name in ("messages", "output") if name != main and {*KINDS[name].needs} <= {*found}]
    columns = {name: found[name] for name in (*kind.needs, *kind.takes) if name in found}
    return Layout(main, columns, main == "text" and not chosen and "text" not in asked and bool(others))


def _columns(names: Collection[str], options: RecordOptions) -> dict[str, str]:
    """The stored name of each field that is there."""
    stored = {name.strip().lower(): name for name in names} | {name: name for name in names}
    asked = dict(options.fields)
    other_names = _OTHER_NAMES if options.records == "documents" else _OTHER_NAMES_WITH_PROMPTS
    usual = [name for name in FIELDS_OF[options.records] if _REPLACED_BY.get(name) not in asked]
    found = {
        name: stored[other]
        for name in usual
        for other in reversed((name, *other_names.get(name, ())))
        if other in stored and name not in asked and stored[other] not in asked.values()
    }
    return found | {name: column for name, column in asked.items() if column is not None and column in names}


def _layout_with_prompt(names: Collection[str], options: RecordOptions, found: dict[str, str]) -> Layout:
    asked = dict(options.fields)
    named = [name for name in _HOLDERS_OF_PROMPTS[:3] if asked.get(name)]
    if named:
        found = {name: x for name, x in found.items() if name in named or name not in _HOLDERS_OF_PROMPTS[:3]}
    for name in (*named, *_PREFERENCES):
        if asked.get(name) and name not in found:
            raise Unfit(
                f"it has no field {asked[name]!r}, which data.fields.{name} names. Its fields are "
                f"{listed(names)}."
            )
    if options.records == "pairs" and not {*_PREFERENCES} <= {*found}:
        raise Unfit(
            f"it is no preference pair, with chosen and rejected. Its fields are {listed(names)}. Name them "
            "in data.fields, as {prompt: A, chosen: B, rejected: C}. For texts or chats with one answer, set "
            "objective.kind to next_token."
        )
    if options.records == "prompts" and found.keys().isdisjoint(_HOLDERS_OF_PROMPTS):
        raise Unfit(
            f"it has no prompt, messages or instruction. Its fields are {listed(names)}. Name one in "
            "data.fields: {instruction: A} for a question in a chat, or {prompt: A} for plain text."
        )
    return Layout(options.records, found, False)


def check_columns(names: Collection[str], options: RecordOptions) -> None:
    """Raises if `data.fields` names a field that none of a file's records has."""
    for name, column in options.fields:
        if column is not None and column not in names:
            raise Unfit(
                f"it has no field {column!r}, which data.fields.{name} names. Its fields are {listed(names)}."
            )


def columns_to_read(names: Collection[str], options: RecordOptions) -> list[str]:
    """The table's columns that are used. If its kind is unknown, all of them, so the error can list them."""
    known = {*_FIELDS, *_PREFERENCES, *(name for others in _OTHER_NAMES.values() for name in others)}
    asked = {options.text_field, *(column for _, column in options.fields)}
    with contextlib.suppress(Unfit):
        if options.records == "prompts":  # Reward functions get every field.
            return list(names)
        if options.records == "pairs":
            return [name for name in names if name in (*asked, *layout_of(names, options).columns.values())]
        if not (layout := layout_of(names, options)).has_unused_answers and layout.kind == "text":
            return [name for name in names if name in (*asked, *layout.columns.values())]
        return [name for name in names if name.strip().lower() in known or name in asked]
    return list(names)


def _main_field(names: Collection[str], found: Mapping[str, str], asked: Mapping[str, Any]) -> str:
    if all(name in {each.lower() for each in names} for name in _PREFERENCES):
        raise Unfit(
            f"it is a preference pair, with chosen and rejected. {USE_DPO} To "
            "use the chosen answers alone, set data.fields to {messages: chosen} if they are lists of "
            "messages, or to {instruction: A, output: chosen} if they are texts that answer the field A."
        )
    fitting = [name for name, kind in KINDS.items() if {*kind.needs} <= {*found}]
    fitting = [name for name in fitting if set(asked) & set(KINDS[name].needs)] or fitting
    # Prefer a field with its usual name to one found by an alias, or to Alpaca's `output`.
    fitting = [name for name in fitting if name != "output" and found[name].lower() == name] or fitting
    fitting = [name for name in fitting if found[name] == name] or fitting
    if len(fitting) > 1:
        raise Unfit(
            f"it has {' and '.join(found[name] for name in fitting)}. Choose one with data.text_field."
        )
    if not fitting:
        raise Unfit(
            "it has no text, messages, prompt and completion, instruction and output, or input_ids. Its "
            f"fields are {listed(names)}. Name them in data.fields: {{instruction: A, output: B}} for a "
            "question and its answer, {messages: A} for a chat, or {text: A} if one holds a whole document."
        )
    return fitting[0]
