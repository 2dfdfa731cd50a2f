"""Job files as plain dictionaries: reading them, overriding keys and anchoring paths."""

import contextlib
import copy
import datetime
import glob
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from meshwright.spec.data import BYTES
from meshwright.spec.errors import InputError

Document = dict[str, Any]

MOST_BYTES = 256 * 1024
_MOST_VALUES = 20_000
_MOST_DEPTH = 32
_SOURCE_KEYS = (("data", "train"), ("data", "eval"))
_FOLDER_KEYS = (("data", "cache"), ("checkpoint", "directory"))
_NAME_OR_PATH_KEYS = (("model", "pretrained"), ("data", "tokenizer"), ("data", "chat_template"))
_RIVALS = (("training.steps", "training.epochs"), ("optimizer.warmup_steps", "optimizer.warmup_fraction"))
# Text that is copied from a web page has these where YAML needs a space.
_ODD_SPACE = "[\u00a0\u2000-\u200a\u202f\u3000]"
_ODD_SPACING = re.compile(
    rf"(?:^|(?<=[:,{{\[]))[ -]*+{_ODD_SPACE}(?: |{_ODD_SPACE})*+|{_ODD_SPACE}++(?= *+[:,#}}\]\r\n]| *+$)",
    re.M,
)


def read_document(path: str | os.PathLike[str]) -> Document:
    """Reads a YAML or JSON job file, with its paths made absolute."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the job file: {error.strerror}.") from None
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path}: a job file may have at most {MOST_BYTES // 1024} KiB.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return anchor_paths(parse_document(text, str(path)), path.absolute().parent)


def parse_document(text: str, where: str) -> Document:
    """The text of a job file, with its paths as they are."""
    document = _parse(text, where)
    if not isinstance(document, dict):
        found = "is empty" if document is None else "holds no keys"
        raise InputError(f"{where}: the job file {found}. It needs model, data and training.")
    return document


def parse_override(text: str) -> tuple[str, Any]:
    """`parse_override("training.steps=10")` is `("training.steps", 10)`. The value is YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {text!r}: expected section.key=value, such as training.steps=100.")
    return key.strip(), _parse(value, f"--set {key}")


def apply_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    """A copy with each dotted key set to its value. None clears a key.

    Setting one of two keys that stand in place of each other clears the other.
    """
    document = copy.deepcopy(document)
    for key, rival in (*_RIVALS, *(pair[::-1] for pair in _RIVALS)):
        name, _, last = rival.partition(".")
        if overrides.get(key) is not None and isinstance(document.get(name), dict):
            document[name].pop(last, None)
    for dotted, value in overrides.items():
        *sections, last = dotted.split(".")
        if len(sections) > _MOST_DEPTH:
            raise InputError(f"{dotted[:40]}...: a key may have at most {_MOST_DEPTH} parts.")
        target = document
        for depth, section in enumerate(sections, 1):
            if target.get(section) is None:
                if value is None:
                    break
                target[section] = {}
            target = target[section]
            if not isinstance(target, dict):
                raise InputError(f"{dotted}: {'.'.join(sections[:depth])} is a value, and has no keys.")
        else:
            # A key that is not there is set even to None, so that a misspelt one is reported.
            if value is not None or target.pop(last, None) is None:
                target[last] = copy.deepcopy(value)
    return document


def anchor_paths(document: Document, base: Path) -> Document:
    """A copy in which relative paths start from the absolute path `base`."""

    def anchor(path: Any, may_be_glob: bool) -> Any:
        if isinstance(path, list | tuple) and may_be_glob:
            return [anchor(item, may_be_glob) for item in path]
        if isinstance(path, dict) and may_be_glob and "path" in path:
            return path | {"path": anchor(path["path"], may_be_glob)}
        if not isinstance(path, str | int | os.PathLike) or isinstance(path, bool) or path == "":
            return path
        if re.match(r"(?i:builtin):|[a-z][a-z0-9+]+://", path := str(path)):
            return path
        path = os.path.expanduser(path)
        is_glob = may_be_glob and glob.escape(path) != path and not os.path.exists(base / path)
        joined = os.path.join(glob.escape(str(base)) if is_glob else base, path)
        # Dropping "link/.." from the text would lead elsewhere than the system does.
        tidy = os.path.normpath(joined)
        return tidy if os.path.realpath(tidy) == os.path.realpath(joined) else joined

    document = copy.deepcopy(document)
    for section, key in _SOURCE_KEYS + _FOLDER_KEYS:
        if isinstance(document.get(section), dict) and key in document[section]:
            document[section][key] = anchor(document[section][key], (section, key) in _SOURCE_KEYS)
    for section, key in _NAME_OR_PATH_KEYS:
        if isinstance(document.get(section), dict) and _is_path(document[section].get(key), base):
            document[section][key] = anchor(document[section][key], False)
    source = (
        document["checkpoint"].get("start_from") if isinstance(document.get("checkpoint"), dict) else None
    )
    if isinstance(source, dict) and "path" in source:
        source["path"] = anchor(source["path"], False)
    if "code" in document:
        document["code"] = anchor(document["code"], False)
    if isinstance(environment := document.get("environment"), dict) and "pip" in environment:
        pip = environment["pip"] if isinstance(environment["pip"], list | tuple) else [environment["pip"]]
        if environment["pip"] is not None:
            environment["pip"] = [anchor(item, False) if _is_wheel_path(item) else item for item in pip]
    return document


def is_template(text: str) -> bool:
    """Whether `data.chat_template` is the template itself."""
    return "{{" in text or "{%" in text


def _is_path(value: Any, base: Path) -> bool:
    """What is there, and what no name on the Hub looks like."""
    if not isinstance(value, str) or value == BYTES or is_template(value):
        return isinstance(value, os.PathLike)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not value.endswith((".json", ".jinja"))
    return not is_name or os.path.exists(base / value)


def _is_wheel_path(requirement: Any) -> bool:
    return str(requirement).endswith(".whl") and "://" not in str(requirement)


def _parse(text: str, where: str) -> Any:
    try:
        return _plain(_load(text), where)
    except MarkedYAMLError as error:
        raise InputError(_describe(error, text, where)) from None
    except RecursionError:
        raise InputError(f"{where}: values may nest at most {_MOST_DEPTH} deep.") from None
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{where}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _load(text: str) -> Any:
    try:
        json.loads(text)
    except ValueError:
        pass
    else:
        # JSON is YAML but for tabs between values, and YAML's parser also finds repeated keys.
        text = text.replace("\t", " ")
    with warnings.catch_warnings(action="ignore"):
        return YAML(typ="safe", pure=True).load(_with_plain_spaces(text))


def _with_plain_spaces(text: str) -> str:
    """Around keys and values. Quoted text and blocks stay as they are."""
    spaced = _ODD_SPACING.sub(lambda match: re.sub(_ODD_SPACE, " ", match[0]), text)
    if spaced == text:
        return text
    characters = list(spaced)
    with contextlib.suppress(YAMLError):  # Loading meets it again.
        for token in YAML(typ="safe", pure=True).scan(spaced):
            if getattr(token, "style", None):
                span = slice(token.start_mark.index, token.end_mark.index)
                characters[span] = text[span]
    return "".join(characters)


def _describe(error: MarkedYAMLError, text: str, where: str) -> str:
    mark = error.problem_mark or error.context_mark
    problem = re.sub(r" with value .*", "", " ".join(str(error.problem or error.context).split()))
    if text[mark.index : mark.index + 1] == "\t":
        problem = "found a tab. Indent with spaces"
    elif error.context_mark and error.context_mark.line != mark.line and "flow" in str(error.context):
        problem += f" (the bracket opens on line {error.context_mark.line + 1})"
    return f"{where}, line {mark.line + 1}: not valid YAML: {problem}."


def _plain(root: Any, where: str) -> Any:
    """Copies into JSON's types. Counting while copying stops aliases that multiply."""
    count = 0

    def visit(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > _MOST_DEPTH:
            raise RecursionError
        if count > _MOST_VALUES:
            raise InputError(f"{where}: a job may have at most {_MOST_VALUES:,} values.")
        if isinstance(value, dict):
            return {str(key): visit(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, depth + 1) for item in value]
        if isinstance(value, datetime.date):
            return str(value)
        if isinstance(value, bytes | set):
            raise InputError(f"{where}: YAML's !!binary and !!set have no meaning in a job.")
        return value

    return visit(root, 0)
