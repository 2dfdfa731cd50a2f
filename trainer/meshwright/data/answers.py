"""Where an answer is in a template's rendering of a chat, and what serving would put before it."""

import collections
import re
from dataclasses import dataclass
from typing import Any

from meshwright.data.messages import has_parts, text_of
from meshwright.hub.chat_format import ChatFormat
from meshwright.hub.templates import Message

_ANCHOR = "ProbeAnchor"
# Where two renderings are compared, `<think>` and `</think>` must have nothing in common.
_UNIT = r"<[^<>\s]+>|\w+|(?s:.)"


@dataclass(frozen=True)
class Turn:
    """One answer."""

    context: str
    answer: str
    """What the model would write."""
    surplus: str
    """What only the template puts after that."""
    opening: str
    """The end of the context, which the template adds when it prompts."""
    is_prompted_otherwise: bool


def turn_of(chat_format: ChatFormat, messages: list[Message], tools: Any, index: int) -> Turn:
    """Of the answer at `index`, which has a message before it."""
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
    """The prompt, and the chat through the answer, each from the end of the message before the answer.

    Before that, a template may have moved things. Mistral's puts the system message in the last question.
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
    """What is left for the model to write of `through`, and whether the prompt has words that it lacks."""
    unit = re.compile(f"{chat_format.tokens.pattern}|{_UNIT}")
    extra, at = collections.deque(unit.findall(prompt)), 0
    while extra and through.startswith(extra[0], at):
        at += len(extra.popleft())
    rest = through[at:]
    if not (words := "".join(extra).strip()):
        return rest, False
    # The prompt may close a block that the answer fills. What the answer had there is then found to be lost.
    after = rest.partition(words)[2]
    if after.removesuffix(chat_format.surplus).strip():
        return after.removeprefix("".join(extra).partition(words)[2]), False
    while extra:
        extra.popleft()
        if (ending := "".join(extra)).strip() and rest.startswith(ending):
            return rest.removeprefix(ending), False
    return rest, True
