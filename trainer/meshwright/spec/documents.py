"""Job files as plain dictionaries: reading them, overriding keys and anchoring paths."""

import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.schema.errors import InputError
from meshwright.schema.fields import LONGEST_TEXT
from meshwright.spec.argument_keys import spelt, within_args
from meshwright.spec.data import BYTES
from meshwright.spec.frozen import FROZEN_KEYS
from meshwright.spec.json_values import MOST_BYTES as MOST_BYTES
from meshwright.spec.json_values import MOST_DEPTH, checked_copy, dotted
from meshwright.spec.yaml_text import parse_yaml

Document = dict[str, Any]
"""A job file as a dictionary. All its keys are text, so that JSON carries it unchanged."""

_SOURCE_KEYS = (("data", "train"), ("data", "eval"))
_FOLDER_KEYS = (("data", "cache"), ("checkpoint", "directory"))
_NAME_OR_PATH_KEYS = (("model", "pretrained"), ("data", "tokenizer"), ("data", "chat_template"))
_RIVALS = (("training.steps", "training.epochs"), ("optimizer.warmup_steps", "optimizer.warmup_fraction"))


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
    """Parses a job file's text, and leaves its paths as they are."""
    document = parse_yaml(text, where)
    if not isinstance(document, dict):
        found = "is empty" if document is None else "holds no keys"
        raise InputError(f"{where}: the job file {found}. It needs model, data and training.")
    return document


def parse_override(text: str) -> tuple[str, Any]:
    """`parse_override("training.steps=10")` is `("training.steps", 10)`. The value is YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {text[:200]!r}: expected section.key=value, such as training.steps=100.")
    place = _place(key.strip())
    return key.strip(), parse_yaml(value, f"--set {dotted(place)}", place)


def apply_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    """A copy with each dotted key set to its value. None clears a key.

    Setting one of two exclusive keys, such as `training.steps` and `training.epochs`, clears the other.
    """
    document = checked_copy(document)
    for key, rival in (*_RIVALS, *(pair[::-1] for pair in _RIVALS)):
        name, _, last = rival.partition(".")
        if overrides.get(key) is not None and isinstance(document.get(name), dict):
            document[name].pop(last, None)
    for key, value in overrides.items():
        place, target = _place(key), document
        for depth in range(1, len(place)):
            if target.get(section := _key_in(target, place[:depth])) is None:
                if value is None:
                    break
                target[section] = {}
            target = target[section]
            if not isinstance(target, dict):
                raise InputError(f"{dotted(place)}: {dotted(place[:depth])} is a value, and has no keys.")
        else:
            # A key that is not there is set even to None, so that a misspelt one is reported.
            last = _key_in(target, place)
            if value is not None or target.pop(last, None) is None:
                target[last] = checked_copy(value, place)
    return document


def _place(key: str) -> tuple[str, ...]:
    if key.count(".") > MOST_DEPTH:
        raise InputError(f"{key[:40]}...: a key may have at most {MOST_DEPTH} parts.")
    return tuple(key.split("."))


def _key_in(section: Document, place: tuple[str, ...]) -> str:
    """In `task.args.weights.0` the key is a number, as in a job file, unless the section has the text "0"."""
    key = place[-1]
    is_inside_argument = len(within_args(place) or ()) > 1
    if is_inside_argument and key not in section and re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key):
        return spelt(int(key)) or key
    return key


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
        if "\0" in path or len(path) > LONGEST_TEXT:  # The system would raise, and the schema names the key.
            return path
        path = os.path.expanduser(path)
        is_glob = may_be_glob and glob.escape(path) != path and not os.path.exists(base / path)
        joined = os.path.join(glob.escape(str(base)) if is_glob else base, path)
        # Dropping "link/.." from the text would lead elsewhere than the system does.
        tidy = os.path.normpath(joined)
        return tidy if ".." not in joined or os.path.realpath(tidy) == os.path.realpath(joined) else joined

    document = checked_copy(document)
    for section, key in _SOURCE_KEYS + _FOLDER_KEYS:
        if isinstance(document.get(section), dict) and key in document[section]:
            document[section][key] = anchor(document[section][key], (section, key) in _SOURCE_KEYS)
    for section, key in _NAME_OR_PATH_KEYS:
        if isinstance(document.get(section), dict) and _is_path(document[section].get(key), base):
            document[section][key] = anchor(document[section][key], False)
    lora = model.get("lora") if isinstance(model := document.get("model"), dict) else None
    if isinstance(lora, dict) and _is_path(lora.get("adapter"), base):
        lora["adapter"] = anchor(lora["adapter"], False)
    objective = found if isinstance(found := document.get("objective"), dict) else {}
    for key in FROZEN_KEYS:
        holder, name = (objective[key], "path") if isinstance(objective.get(key), dict) else (objective, key)
        if _is_path(holder.get(name), base):
            holder[name] = anchor(holder[name], False)
    checkpoint = document.get("checkpoint")
    source = checkpoint.get("start_from") if isinstance(checkpoint, dict) else None
    if isinstance(source, dict) and "path" in source:
        source["path"] = anchor(source["path"], False)
    if "code" in document:
        document["code"] = anchor(document["code"], False)
    if isinstance(environment := document.get("environment"), dict) and environment.get("pip") is not None:
        pip = environment["pip"] if isinstance(environment["pip"], list | tuple) else [environment["pip"]]
        environment["pip"] = [anchor(item, False) if _is_wheel_path(item) else item for item in pip]
    return document


def is_template(text: str) -> bool:
    """Whether `data.chat_template` is the template itself."""
    return "{{" in text or "{%" in text


def _is_path(value: Any, base: Path) -> bool:
    """Whether `value` is a path: it exists, or it could not be a name on the Hub."""
    if not isinstance(value, str) or value == BYTES or is_template(value):
        return isinstance(value, os.PathLike)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not value.endswith((".json", ".jinja"))
    return not is_name or os.path.exists(base / value)


def _is_wheel_path(requirement: Any) -> bool:
    return str(requirement).endswith(".whl") and "://" not in str(requirement)
