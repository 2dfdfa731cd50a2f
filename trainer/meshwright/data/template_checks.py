"""Checks that a template renders all of a chat: each message, call and tool, and every part of each answer.

Two checks complement each other. The chat's own words must be in its renderings, which finds a template that
cuts a text short. But a short text may be there by chance, so the chat is also rendered with a unique label
in place of each part. That result depends only on the chat's shape, and is remembered.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from meshwright.data.answer_contexts import Turn, turn_of
from meshwright.data.messages import REASONING, functions_of, has_parts, holds_data, text_of
from meshwright.hub.chat_format import ChatFormat, texts_in
from meshwright.hub.templates import ChatError, Message

_MOST_SHAPES = 4096
_FIRST_LABEL = 0xF0000
"""Each label is one private-use character, so that no template truncates it or already contains it."""
_WORD = re.compile(r"[^\W_]+")


class IncompleteRendering(ChatError):
    """The template renders a chat, but not all of it."""


class Part(NamedTuple):
    message: int
    kind: str
    """`content`, a key for reasoning, or `call`."""
    number: int = 0


class Completeness:
    def __init__(self) -> None:
        self._unshown: dict[object, tuple[Part | None, bool]] = {}

    def check(
        self, chat_format: ChatFormat, messages: list[Message], tools: Any, turns: Mapping[int, Turn]
    ) -> None:
        """Raises `IncompleteRendering` for the first missing part. `turns` has the answers, by message."""
        if not turns:
            return
        parts = dict(_parts(messages[: max(turns) + 1], turns))
        forms = tuple((message["role"], type(message.get("content", False))) for message in messages)
        shape = (chat_format, forms, tuple(parts), tuple(turns), len(tools or ()))
        if shape not in self._unshown:
            if len(self._unshown) >= _MOST_SHAPES:
                self._unshown.clear()
            self._unshown[shape] = _with_labels(chat_format, messages, tools, list(parts), list(turns))
        lost, shows_tools = self._unshown[shape]
        for part, texts in parts.items():
            # A template may well shorten an earlier answer, which serving would then do too.
            may_be_cut = part.message not in turns and messages[part.message]["role"] == "assistant"
            if part == lost or not (may_be_cut or _is_shown(part, texts, turns)):
                _refuse(part, messages[part.message])
        # Some data sets write the tools into the system message themselves.
        needed = _names_of(tools)
        if not shows_tools:
            needed += [text for text in texts_in(tools) if " " in text]
        if not all(any(_holds(turn.context, text) for turn in turns.values()) for text in needed):
            raise IncompleteRendering(
                "the chat template leaves out its tools. Set data.chat_template to one that shows them."
            )


def _parts(messages: list[Message], turns: Mapping[int, Turn]) -> Iterator[tuple[Part, list[str]]]:
    """Yields each part of the chat, with the texts that must appear in its rendering."""
    for index, message in enumerate(messages):
        if holds_data(message):
            values = [*texts_in(message["content"]), *_numbers_in(message["content"], (int, float))]
            yield Part(index, "content"), values or [text_of(message)]
        elif (content := text_of(message)).strip():
            yield Part(index, "content"), [content]
        if len(message) == 2 and "content" in message:
            continue
        # The same reasoning may be under several keys, of which a template reads one. It counts once.
        reasons = {message[key]: key for key in REASONING if index in turns and message.get(key, "").strip()}
        for text, key in reasons.items():
            yield Part(index, key), [text]
        for number, function in enumerate(functions_of(message)):
            arguments = function.get("arguments")
            texts = [function["name"], *texts_in(arguments), *_numbers_in(arguments, (int,))]
            yield Part(index, "call", number), texts


def _with_labels(
    chat_format: ChatFormat, messages: list[Message], tools: Any, parts: list[Part], answers: list[int]
) -> tuple[Part | None, bool]:
    """Renders the chat with labels. Returns the first part that is missing, and whether tools are shown."""
    labelled, labels = json.loads(json.dumps(messages, default=str)), {}
    for number, part in enumerate(parts):
        message, labels[part] = labelled[part.message], chr(_FIRST_LABEL + number)
        if part.kind == "call":
            functions_of(message)[part.number]["name"] = labels[part]
        elif part.kind == "content" and has_parts(message):
            message[part.kind] = [{"type": "text", "text": labels[part]}]
        else:
            same = [
                key for key in REASONING if part.kind in REASONING and message.get(key) == message[part.kind]
            ]
            message |= dict.fromkeys([part.kind, *same], labels[part])
    try:
        turns = {index: turn_of(chat_format, labelled, tools, index) for index in answers}
    except ChatError:  # The template depends on the messages' content, so only the real text can be checked.
        return None, True
    lost = next((part for part in parts if not _is_shown(part, [labels[part]], turns)), None)
    try:
        ignores_tools = not tools or all(
            turn.context == chat_format.render(labelled[:at], None, True) for at, turn in turns.items()
        )
    except ChatError:
        ignores_tools = False
    return lost, not ignores_tools


def _is_shown(part: Part, texts: list[str], turns: Mapping[int, Turn]) -> bool:
    """An answer's part must be trained on, and any other must be in the context of a later answer."""
    if part.message in turns:
        # The prompt may end with the answer's first words, such as <think>.
        places = [turns[part.message].opening + turns[part.message].answer]
    else:
        places = [turn.context for index, turn in turns.items() if index > part.message]
    return any(all(_holds(place, text) for text in texts) for place in places)


def _holds(rendering: str, text: str) -> bool:
    """Whether `rendering` contains `text`, even if trimmed, JSON-escaped, or with other punctuation."""
    if (text := text.strip()) in rendering:
        return True
    if any(json.dumps(text, ensure_ascii=ascii)[1:-1] in rendering for ascii in (False, True)):
        return True
    position = 0
    for word in (words := _WORD.findall(text)):
        if (position := rendering.find(word, position)) < 0:
            return False
        position += len(word)
    return bool(words)


def _numbers_in(value: Any, kinds: tuple[type, ...]) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in _numbers_in(item, kinds)]
    return [str(value)] if type(value) in kinds else []


def _names_of(tools: Any) -> list[str]:
    functions = [tool.get("function", tool) for tool in tools or () if isinstance(tool, dict)]
    return [
        each["name"] for each in functions if isinstance(each, dict) and isinstance(each.get("name"), str)
    ]


def _refuse(part: Part, message: Message) -> NoReturn:
    place = f"message {part.message + 1} ({message['role']})"
    remedy = "Set data.chat_template to one that keeps it"
    if part.kind == "call":
        what = f"the call of {functions_of(message)[part.number]['name'][:80]!r} in {place}"
    else:
        what = f"{'the reasoning' if part.kind in REASONING else 'all or part of the content'} of {place}"
        if message["role"] == "assistant":
            remedy += (
                ". If the template has a switch for reasoning, turn that on in data.chat_template_kwargs"
            )
    raise IncompleteRendering(f"the chat template leaves out {what}. {remedy}.")
