"""Chat templates, rendered as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshwright.spec import InputError

Message = dict[str, Any]

TRAINING_DATE = datetime(2024, 7, 26)
"""For templates that show today's date. The same file must give the same tokens on every day."""

_DICT_ATTRIBUTES = frozenset(dir(dict))


class ChatError(Exception):
    """A chat cannot be trained on as it is. The message is a sentence about it."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], date: datetime) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": date.strftime, **special_tokens}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"data.chat_template: line {error.lineno}: {error.message}") from None
        self._globals = {**self._template.globals, "tools": None, "documents": None}

    def render(self, messages: list[Message], variables: Mapping[str, Any], prompting: bool) -> str:
        """With `prompting`, it ends where the assistant would begin. `variables` holds any `tools`."""
        values = {**self._globals, **variables, "messages": messages, "add_generation_prompt": prompting}
        try:
            # A shared context spares `Template.render`'s copy of the globals.
            return "".join(self._template.root_render_func(self._template.new_context(values, shared=True)))
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).strip().replace("\n", " ") or type(error).__name__
            raise ChatError(f"the chat template refuses it: {reason}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a model, so it is not trusted."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gets to `message.role` by way of an exception, which is slow.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _Generation(Extension):
    """`{% generation %}` marks answers for transformers. We find them by rendering, so it does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
