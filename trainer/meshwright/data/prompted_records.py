"""Turns a record into a preference pair, or into a prompt with the fields that reward functions get."""

import collections
import itertools
import json
import os
from typing import Any

from meshwright.data.chat_records import Record, instructed, is_system, said, system_before, template_inputs
from meshwright.data.chats import Chats
from meshwright.data.examples import Preference, Question, Skipped, Transcript, Unfit
from meshwright.data.field_values import as_json_value, from_json, is_null, spells_messages, text_from
from meshwright.data.files import RecordOptions
from meshwright.data.messages import has_parts, holds_data, is_answer, messages_of, text_of
from meshwright.data.record_kinds import Layout
from meshwright.data.text import checked
from meshwright.hub.templates import Message
from meshwright.hub.tokenizer import Tokenizer

Turns = str | list[Message]
"""A plain text, or messages."""

IMPLICIT = "Pairs with no prompt field, whose prompt is all that their two texts begin with alike"
REPEATED = "Pairs whose two texts both begin with their prompt field, which is used once"
OTHER_QUESTIONS = "Pairs whose two sides differ before their answers"
REWRITTEN = "Answers of several turns that the template rewrites, so that only the last turns are trained on"
UNTEMPLATED = (
    "Prompts that are plain text, and so get no chat template unless data.fields.instruction names them"
)


class PromptedRecords:
    def __init__(
        self, tokenizer: Tokenizer, options: RecordOptions, remarks: collections.Counter[str]
    ) -> None:
        self._options, self._remarks, self._has_template = options, remarks, bool(tokenizer.templates)
        # The remarks on a chat are about its answers, and a prompt has none.
        self._chats = Chats(tokenizer, remarks if options.records == "pairs" else collections.Counter())

    def example(self, record: Record, layout: Layout) -> Preference | Question | Skipped:
        values = {name: record[column] for name, column in layout.columns.items()}
        if self._options.records == "pairs":
            return self._pair(values)
        return self._question(values, record, layout)

    def _question(self, values: Record, record: Record, layout: Layout) -> Question | Skipped:
        name, prompt = _prompt_of(values)
        if _is_blank(prompt):
            return Skipped.EMPTY
        if isinstance(prompt, str):
            _check_no_system(values, prompt, layout.columns["prompt"])
            self._remarks[UNTEMPLATED] += self._has_template
            rendered: str | Transcript = checked(prompt)
        elif prompt[-1]["role"] == "assistant":
            raise Unfit(
                "its prompt ends with the assistant's message. End it with the user's. If that message is "
                f"the expected answer, set data.fields to {{messages: {layout.columns[name]}}}."
            )
        else:
            # With some answer after it, a prompt is checked as any chat is: the template must lose nothing.
            probe = [{"type": "text", "text": "Probe"}] if has_parts(prompt[-1]) else "Probe"
            chat = self._transcript(values, prompt, [said("assistant", probe)])
            rendered = Transcript(chat.text[: chat.answers[0][0]], [], chat.separator)
            prompt = text_of(prompt[-1]) if name in ("instruction", "input") else prompt
        # The whole chat stays among the fields, since its last turn may be the expected answer.
        own = None if name == "messages" else layout.columns[name]
        fields = {column: value for column, value in record.items() if column != own}
        return Question(rendered, json.dumps(as_json_value([prompt, fields])).encode())

    def _pair(self, values: Record) -> Preference | Skipped:
        if isinstance(inputs := values.get("input"), dict) and "messages" in inputs:  # As OpenAI has it.
            values = values | {"input": None, "messages": inputs["messages"], "tools": inputs.get("tools")}
        name, prompt = _prompt_of(values)
        chosen, rejected = (_turns(side, values[side]) for side in ("chosen", "rejected"))
        if _is_blank(chosen) or _is_blank(rejected):
            return Skipped.EMPTY_ANSWER
        if chosen == rejected:
            return Skipped.SAME_ANSWERS
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise Unfit("chosen and rejected must both be text, or both be messages.")
        if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
            return self._pair_of_texts(values, name, prompt, chosen, rejected)
        first, second = ([said("assistant", x)] if isinstance(x, str) else x for x in (chosen, rejected))
        return self._pair_of_chats(values, name, "" if _is_blank(prompt) else prompt, first, second)

    def _pair_of_texts(
        self, values: Record, name: str, prompt: str, chosen: str, rejected: str
    ) -> Preference | Skipped:
        if not prompt.strip():
            # Beside an empty prompt field, answers begin alike only by chance.
            if name or not (prompt := _shared_beginning(chosen, rejected)).strip():
                return _without_prompt(name)
            self._remarks[IMPLICIT] += 1
        elif chosen.startswith(prompt) and rejected.startswith(prompt):
            self._remarks[REPEATED] += 1
        else:
            chosen, rejected = prompt + chosen, prompt + rejected
        _check_no_system(values, prompt, dict(self._options.fields).get("prompt") or "prompt")
        if not (chosen[len(prompt) :].strip() and rejected[len(prompt) :].strip()):
            return Skipped.EMPTY_ANSWER
        first, second = (Transcript(checked(x), [(len(prompt), len(x))]) for x in (chosen, rejected))
        return Preference(first, second, is_plain=True)

    def _pair_of_chats(
        self, values: Record, name: str, prompt: Turns, chosen: list[Message], rejected: list[Message]
    ) -> Preference | Skipped:
        lead = _lead(prompt, chosen, rejected)
        chats = [_joined(lead, side) for side in (chosen, rejected)]
        if not (lead and chosen[0]["role"] == rejected[0]["role"] == "assistant"):
            shared = itertools.takewhile(lambda two: two[0] == two[1], zip(*chats, strict=False))
            lead = [message for message, _ in shared][: min(map(len, chats)) - 1]
        if not lead and any(chat[0]["role"] == "assistant" for chat in chats):
            return _without_prompt(name)
        sides = []
        for chat in chats:
            answers = [index for index in range(len(lead), len(chat)) if is_answer(chat[index])]
            if not answers:
                return Skipped.EMPTY_ANSWER
            sides.append(self._transcript(values, lead, chat[len(lead) : answers[-1] + 1]))
        self._remarks[OTHER_QUESTIONS] += any(chat[len(lead)]["role"] != "assistant" for chat in chats)
        return Preference(sides[0], sides[1], is_plain=False)

    def _transcript(self, values: Record, prompt: list[Message], answered: list[Message]) -> Transcript:
        prompt = system_before(values, (prompt or answered)[0]) + prompt
        tools, variables = template_inputs(values, self._options)
        *earlier, last = self._chats.transcripts(prompt + answered, tools, variables, len(prompt))
        self._remarks[REWRITTEN] += bool(earlier)
        checked(last.text)
        return last


def _prompt_of(values: Record) -> tuple[str, Turns]:
    """The name of the field that holds the prompt, and the prompt. The name is empty if there is no field."""
    prompt = _turns("prompt", values.get("prompt"))
    if isinstance(prompt, list):
        return "prompt", prompt
    messages = messages_of("messages", from_json("messages", values.get("messages"), list) or [])
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if any(message["role"] == "user" for message in messages):
        return "messages", messages
    if messages:  # Some data sets keep the question only in `prompt`.
        return "messages", messages + ([said("user", prompt)] if prompt.strip() else [])
    if prompt.strip():
        return "prompt", prompt
    for name in ("instruction", "input"):
        if text_from(name, values.get(name)).strip():
            return name, instructed(values)
    return next((name for name in ("prompt", "messages", "instruction", "input") if name in values), ""), ""


def _turns(field: str, value: Any) -> Turns:
    if isinstance(value, str) and value.startswith("{") and spells_messages(f"[{value}]"):
        value = from_json(field, value, dict)
    elif spells_messages(value):
        value = from_json(field, value, list)
    if isinstance(value, dict | list):
        return messages_of(field, [value] if isinstance(value, dict) else value) or ""
    return "" if is_null(value) else text_from(field, value)


def _is_blank(turns: Turns) -> bool:
    if isinstance(turns, str):
        return not turns.strip()
    spoken = [message for message in turns if not is_system(message)] or turns
    return not any(holds_data(each) or text_of(each).strip() or is_answer(each) for each in spoken)


def _shared_beginning(chosen: str, rejected: str) -> str:
    """The prompt of two whole texts, as TRL finds it. A space before the first difference is the answers'."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071, since these are no paths
    return shared[:-1] if shared in (chosen, rejected) else shared.removesuffix(" ")


def _lead(prompt: Turns, chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """The messages of the prompt field that the answers do not repeat."""
    bodies = [list(itertools.dropwhile(is_system, side)) for side in (chosen, rejected)]
    if not all(body and body[0]["role"] == "user" for body in bodies):
        return prompt if isinstance(prompt, list) else [said("user", prompt)] if prompt else []
    if isinstance(prompt, str):
        return []
    repeats = (at for at in range(len(prompt)) if any(prompt[at:] == x[: len(prompt) - at] for x in bodies))
    lead = prompt[: next(repeats, len(prompt))]
    if lead and lead[-1]["role"] == "user":
        raise Unfit(
            "its prompt ends with one question, and its answers begin with another. To use theirs, set "
            "data.fields to {prompt: null, messages: null, instruction: null}."
        )
    return lead


def _joined(lead: list[Message], side: list[Message]) -> list[Message]:
    """An answer's own system messages stay at the start of the chat."""
    systems = list(itertools.takewhile(is_system, side))
    return [*systems, *(message for message in lead if message not in systems), *side[len(systems) :]]


def _without_prompt(name: str) -> Skipped:
    if name:
        return Skipped.NO_PROMPT
    raise Unfit(
        "it has no prompt, and chosen and rejected do not begin with one. Name its field in data.fields: "
        "{instruction: A} for a question in a chat, or {prompt: A} for plain text or messages."
    )


def _check_no_system(values: Record, prompt: str, column: str) -> None:
    if text_from("system", values.get("system")).strip() not in prompt:
        raise Unfit(
            "plain text has no place for its system field. To make it a chat, set data.fields to "
            f"{{instruction: {column}}}. To leave the field out, use {{system: null}}."
        )
