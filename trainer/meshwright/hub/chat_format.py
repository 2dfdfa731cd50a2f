"""Works out how a chat template begins and ends turns, by rendering a few probe chats."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from meshwright.events.texts import map_texts
from meshwright.hub.templates import TRAINING_DATE, ChatError, ChatTemplate, Message
from meshwright.hub.tokenizer import Tokenizer, any_of

_RULES, _QUESTION, _ANSWER, _AGAIN, _RESULT = (f"Probe{name}" for name in "ABCDE")
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "", "parameters": {"properties": {}}},
}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {}}}
# Unicode noncharacters, which are reserved for a program's internal use.
_SEPARATORS = [chr(code) for code in range(0xFDD1, 0xFDF0)]


class ChatFormat:
    """One template with one set of variables."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self._template, self._tokenizer, self._variables = template, tokenizer, variables
        self.tokens = tokenizer.added_pattern
        """Finds the tokenizer's added tokens in a text."""
        self.closing, self.surplus = self._ending()
        """The text after an answer. The model writes `closing`, and only the template adds `surplus`."""
        asked = [_said("user", _QUESTION)]
        plain, prompted = (
            self._probe(asked, prompting).partition(_QUESTION)[2] for prompting in (False, True)
        )
        self.opening = prompted.removeprefix(plain)
        """The generation prompt."""
        self._turn_tokens = any_of(self._find_turn_tokens())

    def render(self, messages: list[Message], tools: Any, prompting: bool) -> str:
        return self._template.render(messages, {**self._variables, "tools": tools}, prompting)

    def separated(self, value: Any) -> tuple[Any, str]:
        """Inserts a separator into each turn token that `value` spells out, so that it is tokenized as text.

        Also returns the separator, which is empty if none was needed.
        """
        if not self._turn_tokens.search("\0".join(texts_in(value))):
            return value, ""
        whole = json.dumps(value, ensure_ascii=False, default=str)
        if not (unused := [each for each in _SEPARATORS if each not in whole and escaped(each) not in whole]):
            raise ChatError("it holds every Unicode noncharacter, so it is no text.")
        separator = unused[0]

        def divide(match: re.Match[str]) -> str:
            # Split where punctuation meets a word, since tokenizers split there anyway.
            at = word.start() or 1 if (word := re.search(r"\w", match[0])) else 1
            return match[0][:at] + separator + match[0][at:]

        return map_texts(lambda text: self._turn_tokens.sub(divide, text), value), separator

    def _ending(self) -> tuple[str, str]:
        chat = [_said("user", _QUESTION), _said("assistant", _ANSWER)]
        tail = self._probe(chat).partition(_ANSWER)[2]
        if not (tokens := list(self.tokens.finditer(tail))):
            closing = tail.rstrip() or tail
            return closing, tail[len(closing) :]
        # A token that is not there when the chat goes on ends the whole text, and not the turn.
        going_on = self._probe([*chat, _said("user", _AGAIN)]).partition(_ANSWER)[2]
        shared = [token for token in tokens if going_on.startswith(tail[: token.end()])] or tokens[:1]
        if ends := [token for token in shared if token[0] == self._tokenizer.special.get("eos_token")]:
            end = ends[0].end()
        else:
            # Some templates always end with the next turn's header, which has a word in it.
            has_next_prompt = bool(self.tokens.sub("", tail[tokens[0].end() :]).strip())
            end = shared[0 if has_next_prompt else -1].end()
        return tail[:end], tail[end:]

    def _find_turn_tokens(self) -> set[str]:
        """The tokens that delimit turns. `<think>` and `<tool_call>` do not, since an answer may use them."""
        is_special, find = self._tokenizer.added, self.tokens.findall
        question = [_said("user", _QUESTION)]
        before, _, after = self._probe(question).partition(_QUESTION)
        # DeepSeek does not mark its turn tokens as special, so they are found next to the question.
        edges = [token for token in find(before)[-1:] if before.rstrip().endswith(token)]
        # A prompt may begin with <think>, but then an earlier answer is not shown with that.
        history = self._probe([*question, _said("assistant", _ANSWER), _said("user", _AGAIN)])
        firsts = (self.tokens.match(text.lstrip()) for text in (after, self.opening))
        edges += [match[0] for match in firsts if match and match[0] in history]
        edges += find(self.closing)[-1:]
        called = [*question, _said("assistant", "") | {"tool_calls": [_CALL]}]
        result = _said("tool", _RESULT) | {"tool_call_id": _CALL["id"]}
        call, answered = self._probe(called), self._probe([*called, result])
        around_result = [*find(call)[-1:], *find(answered)[len(find(call)) :][:1], *find(answered)[-1:]]
        others = [token for token in (*find(before + after), *around_result) if is_special[token]]
        ends = [self._tokenizer.special.get(name, "") for name in ("bos_token", "eos_token", "pad_token")]
        return {token for token in (*edges, *others, *ends) if token in is_special and len(token.strip()) > 1}

    def _probe(self, messages: list[Message], prompting: bool = False) -> str:
        """Renders a probe chat in the first form that the template accepts. Empty if it accepts none.

        Some templates need a system message, tools, or content in parts. Others refuse each of those.
        """
        chats = ([_said("system", _RULES), *messages], messages)
        for tools, chat in itertools.product((None, [_TOOL]), chats):
            in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
            for form in (chat, in_parts):
                with contextlib.suppress(ChatError):
                    if _QUESTION in (text := self.render(form, tools, prompting)):
                        return text
        return ""


class ChatFormats:
    """A cache of the `ChatFormat` for each of a tokenizer's templates and each set of variables."""

    def __init__(self, tokenizer: Tokenizer, date: datetime = TRAINING_DATE) -> None:
        @functools.cache
        def template_of(name: str) -> ChatTemplate:
            return ChatTemplate(tokenizer.templates[name], tokenizer.special, date)

        @functools.lru_cache(256)
        def format_of(name: str, variables: str) -> ChatFormat:
            return ChatFormat(template_of(name), tokenizer, json.loads(variables))

        self._names, self._format_of = tokenizer.templates.keys(), format_of

    def choose(self, has_tools: bool, variables: Mapping[str, Any] | None) -> ChatFormat:
        name = "tool_use" if has_tools and "tool_use" in self._names else "default"
        if name not in self._names:
            raise ChatError("this is a chat, and the tokenizer has no chat template. Set data.chat_template.")
        return self._format_of(name, json.dumps(variables, default=str) if variables else "{}")


def escaped(separator: str) -> str:
    """The separator as it appears in JSON that is limited to ASCII."""
    return json.dumps(separator)[1:-1]


def texts_in(value: Any) -> list[str]:
    """All strings in a value of JSON's types, at any depth, including keys."""
    found, pending = [], [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            found.append(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
    return found


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
