"""From YAML or JSON text to plain values. Where the schema wants text, a value is what was written."""

import contextlib
import functools
import json
import re
import typing
import warnings
from typing import Any, NoReturn

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import Scanner

from meshwright.schema.errors import InputError
from meshwright.spec.argument_keys import within_args
from meshwright.spec.frozen import FrozenSpec
from meshwright.spec.job import JobSpec
from meshwright.spec.json_values import (
    MOST_BYTES,
    MOST_DEPTH,
    MOST_DIGITS,
    MOST_VALUES,
    Place,
    checked_copy,
    refuse,
)
from meshwright.spec.objective import KINDS, ObjectiveSpec

_TAG = "tag:yaml.org,2002:"
# Text that is copied from a web page has these where YAML needs a space.
_ODD_SPACE = "[\u00a0\u2000-\u200a\u202f\u3000]"
_ODD_SPACING = re.compile(
    rf"(?:^|(?<=[:,{{\[]))[ -]*+{_ODD_SPACE}(?: |{_ODD_SPACE})*+"
    rf"|(?<!{_ODD_SPACE}){_ODD_SPACE}++(?= *+[:,#}}\]\r\n]| *+$)",
    re.M,
)
_TOO_MANY = f"a job may have at most {MOST_VALUES:,} values"


class _TooLarge(Exception):
    pass


class _ShallowScanner(Scanner):
    """Refuses deep nesting early, since the scanner's time is quadratic in the number of open brackets."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > MOST_DEPTH + 1:
            raise RecursionError
        return super().fetch_more_tokens()


class _CountingComposer(Composer):
    """Stops as soon as there are too many values, without reading the rest of the text."""

    _count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += index is not None  # A key has no index.
        if self._count > MOST_VALUES:
            raise _TooLarge(_TOO_MANY)
        return super().compose_node(parent, index)


def parse_yaml(text: str, where: str, place: Place = ()) -> Any:
    """`where` names the text in errors, and `place` is the key that it is the value of."""
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        # JSON is YAML but for tabs between values, and only YAML's parser tells how a number was written.
        text = text.replace("\t", " ")
    try:
        with warnings.catch_warnings(action="ignore"):
            yaml = _yaml()
            root = yaml.compose(_with_plain_spaces(text))
            return None if root is None else checked_copy(_Builder(yaml).value(root, place, 0), place)
    except MarkedYAMLError as error:
        raise InputError(_describe(error, text, where)) from None
    except RecursionError:
        raise InputError(f"{where}: values may nest at most {MOST_DEPTH} deep.") from None
    except _TooLarge as error:
        raise InputError(f"{where}: {error}.") from None
    except InputError:
        raise
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # It asserts a %YAML version.
        raise InputError(f"{where}: not valid YAML: {str(error).splitlines()[0][:200]}.") from None


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Composer = _ShallowScanner, _CountingComposer
    return yaml


class _Builder:
    """Makes values of YAML's nodes. Counting as it goes stops aliases and merges that multiply."""

    def __init__(self, yaml: YAML) -> None:
        self._constructor, self._values, self._characters = yaml.constructor, 0, 0

    def value(self, node: Node, place: Place, depth: int) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise _TooLarge(_TOO_MANY)
        if depth > MOST_DEPTH:
            raise RecursionError
        if isinstance(node, ScalarNode):
            return self._scalar(node, place, _wants_text(place))
        if node.tag not in (f"{_TAG}map", f"{_TAG}seq"):
            _refuse_tag(node)
        if isinstance(node, MappingNode):
            return self._mapping(node, place, depth)
        return [self.value(item, place, depth + 1) for item in node.value]

    def _mapping(self, node: Node, place: Place, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for key_node, item in node.value:
            if not isinstance(key_node, ScalarNode):
                _invalid(key_node, "a key must be text or a number. Put quotes around {{ or [")
            if key_node.tag == f"{_TAG}merge":
                found = self.value(item, place, depth + 1)
                for other in found if isinstance(found, list) else [found]:
                    if not isinstance(other, dict):
                        _invalid(item, "<< takes a section of keys, or a list of them")
                    merged = other | merged
                continue
            is_text = within_args(place) is None
            key = self._text(key_node) if is_text else self._scalar(key_node, place, as_text=False)
            if key in own:
                _invalid(key_node, f'found duplicate key "{key_node.value[:80]}"')
            own[key] = self.value(item, (*place, key_node.value), depth + 1)
        return merged | own

    def _scalar(self, node: Node, place: Place, as_text: bool) -> Any:
        text, kind = self._text(node), str(node.tag).removeprefix(_TAG)
        if kind == "null":
            return None
        if kind in ("str", "timestamp", "value", "merge"):
            return text
        if kind not in ("int", "float", "bool"):
            _refuse_tag(node)
        if as_text:
            return text
        if len(text) > MOST_DIGITS:
            refuse(place, f"a number may have at most {MOST_DIGITS} digits. If it is text, put it in quotes")
        try:
            return self._constructor.construct_object(node)
        except (ValueError, LookupError):
            _invalid(node, f"{text[:80]!r} is no {kind}. If it is text, put it in quotes")

    def _text(self, node: Node) -> str:
        self._characters += len(node.value)
        if self._characters > MOST_BYTES:
            raise _TooLarge(f"a job may have at most {MOST_BYTES // 1024} KiB, with its aliases written out")
        # JSON escapes an emoji as two halves, which YAML's parser does not join.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


@functools.lru_cache(maxsize=256)
def _wants_text(place: Place) -> bool:
    kinds: list[Any] = [JobSpec]
    for key in place:
        kinds = [each for kind in kinds for each in _alternatives(_kind_under(kind, key))]
        if ObjectiveSpec in kinds:
            kinds = [*KINDS.values()]
    return str in kinds or FrozenSpec in kinds or place == ("resources", "custom_chip", "name")


def _kind_under(kind: Any, key: str) -> Any:
    if typing.get_origin(kind) is dict:
        return typing.get_args(kind)[1]
    if isinstance(kind, type) and issubclass(kind, BaseModel) and key in kind.model_fields:
        return kind.model_fields[key].annotation
    return None


def _alternatives(annotation: Any) -> list[Any]:
    """What a value or a list's items may be: `[str, NoneType]` for `Text | None`."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (None, dict, typing.Literal):
        return [annotation]
    return [
        each for part in (parts[:1] if origin is typing.Annotated else parts) for each in _alternatives(part)
    ]


def _refuse_tag(node: Node) -> NoReturn:
    _invalid(
        node, f"the tag {str(node.tag).replace(_TAG, '!!')[:80]!r} has no meaning in a job. Leave it out"
    )


def _invalid(node: Node, problem: str) -> NoReturn:
    raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _with_plain_spaces(text: str) -> str:
    """Replaces Unicode spaces around keys and values with plain ones. Quoted text and blocks are kept."""
    spaced = _ODD_SPACING.sub(lambda match: re.sub(_ODD_SPACE, " ", match[0]), text)
    if spaced == text:
        return text
    characters = list(spaced)
    with contextlib.suppress(YAMLError):  # Parsing will raise the same error.
        for token in _yaml().scan(spaced):
            if getattr(token, "style", None):
                span = slice(token.start_mark.index, token.end_mark.index)
                characters[span] = text[span]
    return "".join(characters)


def _describe(error: MarkedYAMLError, text: str, where: str) -> str:
    mark = error.problem_mark or error.context_mark
    problem = " ".join(str(error.problem or error.context)[:300].split())
    if text[mark.index : mark.index + 1] == "\t":
        problem = "found a tab. Indent with spaces"
    elif error.context_mark and error.context_mark.line != mark.line and "flow" in str(error.context):
        problem += f" (the bracket opens on line {error.context_mark.line + 1})"
    return f"{where}, line {mark.line + 1}: not valid YAML: {problem}."
