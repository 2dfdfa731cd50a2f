"""Renders chats so that each answer is trained on in full, in the context that serving would give it."""

import collections
import contextlib
import dataclasses
from typing import Any

from meshwright.data.answer_contexts import Turn, turn_of
from meshwright.data.examples import Transcript
from meshwright.data.messages import forms_of, is_answer
from meshwright.data.template_checks import Completeness, IncompleteRendering
from meshwright.hub.chat_format import ChatFormat, ChatFormats, escaped
from meshwright.hub.templates import ChatError, Message
from meshwright.hub.tokenizer import Tokenizer

GREETING = "Answers with nothing before them, which are context only"
UNENDED = "Answers that the chat template ends with no token, so that they do not teach the model to stop"
PROMPTED_OTHERWISE = (
    "Answers that follow words of the generation prompt, such as an opening <think>, which the template "
    "does not put before an answer like them"
)


class Chats:
    def __init__(self, tokenizer: Tokenizer, remarks: collections.Counter[str]) -> None:
        self._formats, self._completeness, self._remarks = ChatFormats(tokenizer), Completeness(), remarks

    def transcripts(
        self, messages: list[Message], tools: Any, variables: Any, first: int = 0
    ) -> list[Transcript]:
        """Renders the answers from message `first` on. They share a transcript where the template allows."""
        chat_format = self._formats.choose(tools is not None, variables)
        errors = []
        for form in forms_of(messages, tools):
            (chat, its_tools), separator = chat_format.separated([*form])
            try:
                return self._transcripts(chat_format, chat, its_tools, first, separator)
            except ChatError as error:
                errors.append(error)
        # Prefer the error about lost content, which says more than a template's refusal of one form.
        raise min(errors, key=lambda error: not isinstance(error, IncompleteRendering))

    def _transcripts(
        self, chat_format: ChatFormat, messages: list[Message], tools: Any, first: int, separator: str
    ) -> list[Transcript]:
        wanted = [index for index in range(first, len(messages)) if is_answer(messages[index])]
        # An answer at index 0 is only context, since serving never asks a model to answer an empty chat.
        turns = {index: turn_of(chat_format, messages, tools, index) for index in wanted if index > 0}
        self._completeness.check(chat_format, messages, tools, turns)
        found: list[Transcript] = []
        for turn in (_unescaped(turn, separator) for turn in turns.values()):
            span, earlier = (len(turn.context), len(turn.context) + len(turn.answer)), []
            if found and turn.context.startswith(found[-1].text[: found[-1].answers[-1][1]]):
                earlier = found.pop().answers
            found.append(Transcript(turn.context + turn.answer + turn.surplus, [*earlier, span], separator))
        if turns and max(turns) + 1 < len(messages):
            with contextlib.suppress(ChatError):  # No answer follows these messages, so none needs them.
                if (whole := chat_format.render(messages, tools, False)).startswith(found[-1].text):
                    found[-1] = Transcript(whole, found[-1].answers, separator)
        self._remarks[GREETING] += len(wanted) - len(turns)
        self._remarks[UNENDED] += 0 if chat_format.closing.strip() else len(turns)
        self._remarks[PROMPTED_OTHERWISE] += sum(turn.is_prompted_otherwise for turn in turns.values())
        return found


def _unescaped(turn: Turn, separator: str) -> Turn:
    if not separator:
        return turn
    context, answer = (text.replace(escaped(separator), separator) for text in (turn.context, turn.answer))
    return dataclasses.replace(turn, context=context, answer=answer)
