"""Finds an answer in a template's rendering of a chat, and the context that serving would put before it."""

import collections
import re
from dataclasses import dataclass
from typing import Any

from meshwright.data.messages import has_parts, text_of
from meshwright.hub.chat_format import ChatFormat
from meshwright.hub.templates import Message

_ANCHOR = "ProbeAnchor"
# Renderings are compared in these units, so that `<think>` and `</think>` share no prefix.
_UNIT = r"<[^<>\s]+>|\w+|(?s:.)"


@dataclass(frozen=True)
class Turn:
    """One answer of a chat, as the template renders it."""

    context: str
    answer: str
    """What the model would write."""
    surplus: str
    """The text that the template adds after the answer, which the model does not write."""
    opening: str
    """The generation prompt, with which the context ends."""
    is_prompted_otherwise: bool


def turn_of(chat_format: ChatFormat, messages: list[Message], tools: Any, index: int) -> Turn:
    """Renders the answer `messages[index]`, which must not be the first message."""
    context = chat_format.render(messages[:index], tools, True)
    through, is_prompted_otherwise = chat_format.render(messages[: index + 1], tools, False), False
    if through.startswith(context):
        rest = through[len(context) :]
    else:
        ends = _from_last_words(chat_format, messages[:index], messages[index], tools) or (context, through)
        rest, is_prompted_otherwise = _after_prompt(chat_format, *ends)
    answer = rest.removesuffix(chat_format.surplus)
    opening = chat_format.opening if context.endswith(chat_format.opening) else ""
    return Turn(context, answer, rest[len(answer) :], opening, is_prompted_otherwise)


def _from_last_words(
    chat_format: ChatFormat, before: list[Message], answer: Message, tools: Any
) -> tuple[str, str] | None:
    """Renders the prompt and the answered chat, each cut to what follows the message before the answer.

    Earlier text may differ between the two: Mistral's template moves the system message to the last question.
    """
    *history, last = before
    if last["role"] == "assistant":
        # Some templates join two answers in a row, so this takes the answer as it would follow a question.
        history, last = before, {"role": "user", "content": [] if has_parts(last) else ""}
    words = text_of(last) + _ANCHOR
    history = [*history, last | {"content": [{"type": "text", "text": words}] if has_parts(last) else words}]
    _, in_prompt, prompt = chat_format.render(history, tools, True).partition(_ANCHOR)
    _, in_chat, through = chat_format.render([*history, answer], tools, False).partition(_ANCHOR)
    return (prompt, through) if in_prompt and in_chat else None


def _after_prompt(chat_format: ChatFormat, prompt: str, through: str) -> tuple[str, bool]:
    """The part of `through` that the model must write, and whether `prompt` has text that `through` lacks."""
    unit = re.compile(f"{chat_format.tokens.pattern}|{_UNIT}")
    extra, at = collections.deque(unit.findall(prompt)), 0
    while extra and through.startswith(extra[0], at):
        at += len(extra.popleft())
    rest = through[at:]
    if not (words := "".join(extra).strip()):
        return rest, False
    # The prompt may close a block that the answer fills. `Completeness` then reports that content as lost.
    after = rest.partition(words)[2]
    if after.removesuffix(chat_format.surplus).strip():
        return after.removeprefix("".join(extra).partition(words)[2]), False
    while extra:
        extra.popleft()
        if (ending := "".join(extra)).strip() and rest.startswith(ending):
            return rest.removeprefix(ending), False
    return rest, True
