"""Turns each record of a file into a training example."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from meshwright.data.answer_labels import is_bad_record
from meshwright.data.chat_records import Record, instructed, is_system, said, system_before, template_inputs
from meshwright.data.chats import Chats
from meshwright.data.examples import Example, Pair, Skipped, Unfit
from meshwright.data.field_values import from_json, is_null, kind_of, spells_messages, text_from
from meshwright.data.files import BadRecord, RecordOptions
from meshwright.data.messages import messages_of
from meshwright.data.prompted_records import PromptedRecords
from meshwright.data.record_kinds import KINDS, Layout, check_columns, layout_of
from meshwright.data.text import HALF_A_PAIR, checked
from meshwright.data.token_ids import ids_of
from meshwright.hub.templates import ChatError, Message
from meshwright.hub.tokenizer import Tokenizer

BESIDE_TEXT = (
    "Records that are trained on by their text, though they also have answers in another field, "
    "which data.text_field could choose"
)


class Examples:
    """Converts the records of one file. `remarks` counts the oddities that the user should hear of."""

    def __init__(
        self, tokenizer: Tokenizer, options: RecordOptions, remarks: collections.Counter[str]
    ) -> None:
        self._options, self._remarks, self._chats = options, remarks, Chats(tokenizer, remarks)
        self._names_a_label = bool(dict(options.fields).get("label"))
        self._layouts: dict[tuple[str, ...], Layout | Unfit] = {}
        self._prompted = (
            None if options.records == "documents" else PromptedRecords(tokenizer, options, remarks)
        )

    def of(self, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Example]]:
        seen: Record = {}
        keys, column = Record().keys(), None
        for number, record in records:
            try:
                if isinstance(record, dict):
                    if record.keys() != keys:
                        keys, column = record.keys(), self._only_text(tuple(record))
                        if self._options.fields:
                            seen.update(record)
                    if column and type(text := record[column]) is str and text and not text.isspace():
                        yield number, text if text.isascii() else checked(text)
                    else:
                        yield number, self._example(record)
                elif isinstance(record, str | None):
                    yield number, self._bare(record)
                else:
                    raise Unfit(f"expected an object with fields, got {kind_of(record)}.")
            except UnicodeEncodeError:
                raise BadRecord(number, HALF_A_PAIR) from None
            except RecursionError:
                raise BadRecord(number, "it is nested too deep.") from None
            except (ChatError, Unfit) as error:
                raise BadRecord(number, str(error)) from None
        try:
            if seen:
                check_columns(seen, self._options)
        except Unfit as error:
            raise BadRecord(0, str(error)) from None

    def _only_text(self, names: tuple[str, ...]) -> str | None:
        """The text field, if records with these fields are plain documents. That common case must be fast."""
        if isinstance(layout := self._layout(names), Unfit) or self._names_a_label:
            return None
        return layout.columns["text"] if layout.kind == "text" and not layout.has_unused_answers else None

    def _bare(self, text: str | None) -> Example:
        """A record that is a text alone, with no fields."""
        if self._prompted is None or text is None:
            return self._text({"text": text})
        if self._options.records == "pairs":
            raise Unfit("expected an object with chosen and rejected, got text.")
        return self._example({"prompt": text})

    def _example(self, record: Record) -> Example:
        if self._prompted:
            if isinstance(layout := self._layout(tuple(record)), Unfit):
                raise layout
            return self._prompted.example(record, layout)
        # A table that was joined from several gives each record the others' fields, as nulls.
        filled = tuple(name for name, value in record.items() if value is not None)
        if isinstance(layout := self._layout(filled), Unfit):
            layout = self._layout(tuple(record))
        if isinstance(layout, Unfit):
            if len(KINDS.keys() & record.keys()) > 1 and KINDS.keys().isdisjoint(filled):
                return Skipped.EMPTY
            raise layout
        if layout.has_unused_answers:
            self._remarks[BESIDE_TEXT] += 1
        values = {name: record[column] for name, column in layout.columns.items()}
        # A document's label is usually its class, as in a set of reviews.
        is_document = layout.kind == "text" and not isinstance(values["text"], list)
        if (not is_document or self._names_a_label) and is_bad_record(values):
            return Skipped.MARKED_AS_BAD
        return _READERS[layout.kind](self, values)

    def _layout(self, names: tuple[str, ...]) -> Layout | Unfit:
        if names not in self._layouts:
            if len(self._layouts) > 1024:
                self._layouts.clear()
            try:
                self._layouts[names] = layout_of(names, self._options)
            except Unfit as error:
                self._layouts[names] = error
        return self._layouts[names]

    def _text(self, record: Record) -> Example:
        if isinstance(value := record["text"], str):
            return checked(value) if value and not value.isspace() else Skipped.EMPTY
        if is_null(value) or value == []:
            return Skipped.EMPTY
        if not isinstance(value, list):
            name = self._options.text_field or "text"
            raise Unfit(f"{name} is {kind_of(value)}. Use text, a list of messages or a list of token ids.")
        if isinstance(value[0], int):
            return ids_of({"input_ids": value})
        return self._chat(record, [], messages_of("messages", value))

    def _messages(self, record: Record) -> Example:
        messages = messages_of("messages", from_json("messages", record["messages"], list) or [])
        prompt = record.get("prompt")
        # Some data sets keep the question only in `prompt`. In others, `prompt` repeats a message.
        if not (messages and prompt) or any(message["role"] == "user" for message in messages):
            return self._chat(record, [], messages)
        if isinstance(prompt, list) or spells_messages(prompt):
            return self._chat(record, messages_of("prompt", from_json("prompt", prompt, list)), messages)
        asked = [{"role": "user", "content": text_from("prompt", prompt)}]
        systems = list(itertools.takewhile(is_system, messages))
        return self._chat(record, systems + asked, messages[len(systems) :])

    def _pair(self, record: Record) -> Example:
        prompt, completion = record["prompt"], record["completion"]
        if spells_messages(prompt) and (is_null(completion) or spells_messages(completion)):
            prompt, completion = from_json("prompt", prompt, list), from_json("completion", completion, list)
        if isinstance(completion, list) and isinstance(prompt, list | None):
            return self._chat(
                record, messages_of("prompt", prompt or []), messages_of("messages", completion)
            )
        if isinstance(prompt, list) and is_null(completion):
            return Skipped.EMPTY
        if isinstance(prompt, list) or isinstance(completion, list):
            raise Unfit("prompt and completion must both be text, or both be lists of messages.")
        prompt, completion = text_from("prompt", prompt), text_from("completion", completion)
        if text_from("system", record.get("system")).strip() not in prompt:
            raise Unfit(
                "a pair of texts has no place for its system field. To make it a chat, set data.fields to "
                "{instruction: prompt, output: completion}. To leave the field out, use {system: null}."
            )
        return Pair(checked(prompt), checked(completion)) if completion.strip() else Skipped.EMPTY

    def _instruction(self, record: Record) -> Example:
        asked = instructed(record)
        if not (output := text_from("output", record["output"])).strip():
            return Skipped.EMPTY
        return self._chat(record, [], [*asked, said("assistant", output)])

    def _ids(self, record: Record) -> Example:
        lists = {name: from_json(name, value, list) for name, value in record.items()}
        return ids_of(lists) if lists["input_ids"] else Skipped.EMPTY

    def _chat(self, record: Record, prompt: list[Message], answered: list[Message]) -> Example:
        if not answered:
            return Skipped.EMPTY
        prompt = system_before(record, (prompt or answered)[0]) + prompt
        tools, variables = template_inputs(record, self._options)
        found = self._chats.transcripts(prompt + answered, tools, variables, len(prompt))
        for transcript in found:
            checked(transcript.text)
        return found or Skipped.NO_ANSWER


_READERS: dict[str, Callable[[Examples, Record], Example]] = {
    "text": Examples._text,
    "messages": Examples._messages,
    "completion": Examples._pair,
    "output": Examples._instruction,
    "input_ids": Examples._ids,
}
