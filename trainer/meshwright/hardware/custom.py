"""Chips that users define, each by how it differs from a chip in the table."""

import dataclasses
import difflib
import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from meshwright.hardware.chips import CHIPS, OTHER_TPU, RESERVED_NAMES, Chip
from meshwright.schema.errors import one_of

Definition = dict[str, Any]
"""A chip's `name`, `like` and figures, as JSON types."""

_MOST_BYTES = 256 * 1024
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,39}")
_FLOPS = (1e6, 1e21, "FLOP/s, such as 989e12")
_BANDWIDTH = (1e6, 1e18, "bytes a second, such as 450e9")
_LATENCY = (0, 0.5, "seconds, such as 1e-6")
# The bounds catch a figure that is in TFLOP/s, GB or microseconds.
_RANGES = {
    "peak_flops": _FLOPS,
    "f32_flops": _FLOPS,
    "exact_flops": _FLOPS,
    "memory_bytes": (1e6, 1e15, "bytes, such as 80e9"),
    "memory_bandwidth": _BANDWIDTH,
    "link_bandwidth": _BANDWIDTH,
    "link_latency": _LATENCY,
    "network_bandwidth": _BANDWIDTH,
    "network_latency": _LATENCY,
    "compute_capability": (5, 99, "a version, such as 8.9"),
    "wraparound": (0, 1024, "a whole number, such as 16"),
    "most_chips_on_one_host": (1, 1024, "a whole number, such as 8"),
}
_COUNTS = ("wraparound", "most_chips_on_one_host")
_KEYS = ("like", "device_kind", *_RANGES)


def find_chip(name_or_path: str | os.PathLike[str]) -> Chip:
    """A chip of the table or of the user's chips file, or the only chip of the file at a path."""
    text = os.fspath(name_or_path)
    if is_built_in(text.lower()):
        return CHIPS[text.lower()]
    if isinstance(name_or_path, str) and not re.search(r"/|\.(ya?ml|json)$", text, re.IGNORECASE):
        return define_chip(find_definition(text))
    definitions = read_definitions(Path(text).expanduser())
    if len(definitions) != 1:
        raise ValueError(
            f"{text}: expected one chip, and found {len(definitions)}. "
            "To choose among several, set MESHWRIGHT_CHIPS to the file and give the chip's name."
        )
    return define_chip(*definitions.values())


def is_built_in(name: str) -> bool:
    """Whether the name stands for the table's entry, and not for one of the user's."""
    return name in RESERVED_NAMES or (name in CHIPS and name not in users_definitions())


def find_definition(name: str) -> Definition:
    definitions = users_definitions()
    if name.lower() not in definitions:
        known = one_of(CHIPS | definitions)
        raise ValueError(f"{name[:80]!r} is not known. Use {known}, or add it to {users_file()}.")
    return definitions[name.lower()]


def users_definitions() -> dict[str, Definition]:
    """From the file that MESHWRIGHT_CHIPS names, or else from `chips.yaml` in Meshwright's home, if any."""
    path = users_file()
    return read_definitions(path) if os.environ.get("MESHWRIGHT_CHIPS") or os.path.lexists(path) else {}


def read_definitions(path: Path) -> dict[str, Definition]:
    """Reads and checks a YAML or JSON file that maps each chip's name to its figures."""
    document = _read(path) or {}
    if not isinstance(document, dict):
        raise ValueError(f"{path}: expected each chip's name, with its figures under it.")
    definitions: dict[str, Definition] = {}
    for key, entry in document.items():
        name = str(key).lower()
        where = f"{path}: {name if _NAME.fullmatch(name) else repr(name[:80])}"
        if not isinstance(entry, dict):
            raise ValueError(f"{where}: expected a chip's name, with keys such as like: h100 under it.")
        if name in definitions:
            raise ValueError(f"{where}: this chip is defined twice. Keep one of the two.")
        if empty := [str(key) for key, value in entry.items() if value is None]:
            raise ValueError(f"{where}: {_shown(empty[0])} has no value. Give it one, or leave the key out.")
        try:
            definitions[name] = check_definition({**entry, "name": name})
        except ValueError as error:
            raise ValueError(f"{where}.{error}") from None
    return definitions


def check_definition(entry: Mapping[str, Any]) -> Definition:
    """Returns a normalized copy of a chip's entry. An error's message starts with the key that is wrong."""
    given = {str(key): value for key, value in entry.items() if value is not None}
    name, like = given.pop("name", None), given.pop("like", "gpu")
    if not isinstance(name, str) or not _NAME.fullmatch(name := name.lower()):
        raise ValueError("name: expected up to 40 letters, digits, dots, dashes and underscores.")
    if name in RESERVED_NAMES:
        raise ValueError(f"name: {name} is built in. Use another name, with like: {name}.")
    bases = [chip.name for chip in CHIPS.values() if chip.platform != "cpu"]
    if not isinstance(like, str) or like.lower() not in bases:
        raise ValueError(f"like: expected one of {', '.join(bases)}, got {_shown(like)}.")
    figures = {key: _checked(key, value) for key, value in given.items()}
    for key in ("peak_flops", "memory_bytes", "memory_bandwidth"):
        if like.lower() == "gpu" and key not in figures:
            raise ValueError(f"{key}: this key is required, unless like names a chip to take it from.")
    return {"name": name, "like": like.lower(), **figures}


def define_chip(definition: Definition) -> Chip:
    """The chip of a checked definition."""
    figures = dict(definition)
    base = CHIPS[figures.pop("like")]
    if "peak_flops" in figures:
        model = base if base.peak_flops else CHIPS["a100"]
        for key in ("f32_flops", "exact_flops"):
            figures.setdefault(key, getattr(model, key) * figures["peak_flops"] / model.peak_flops)
    offered_as = base.offered_as
    if "device_kind" in figures:
        figures["device_kind"] = rf"(?i)(?<!\w){re.escape(figures['device_kind'])}(?!\w)"
        if not any(re.search(figures["device_kind"], kind) for kind in base.tpu_kinds):
            offered_as = "gpu" if base.platform == "gpu" else OTHER_TPU
    if "network_bandwidth" in figures:  # It then holds between any two hosts.
        figures["link_domain"] = 0
    return dataclasses.replace(base, **figures, variant_of=offered_as, like=base.name)


def users_file() -> Path:
    default = os.path.join(os.environ.get("MESHWRIGHT_HOME") or "~/.meshwright", "chips.yaml")
    return Path(os.path.expanduser(os.environ.get("MESHWRIGHT_CHIPS") or default))


def _checked(key: str, value: Any) -> Any:
    if key == "device_kind":
        if not (isinstance(value, str) and 0 < len(value) <= 100 and value.isprintable()):
            raise ValueError(
                f"{key}: expected words of JAX's name for it, such as L40S, got {_shown(value)}."
            )
        return value
    if key not in _RANGES:
        close = difflib.get_close_matches(key.lower()[:100], _KEYS, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(_KEYS)}."
        raise ValueError(f"{key[:80] if key.isprintable() else _shown(key)}: unknown key. {advice}")
    least, most, expected = _RANGES[key]
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not least <= number <= most or (key in _COUNTS and not number.is_integer()):
        raise ValueError(f"{key}: expected {expected}, got {_shown(value)}.")
    return int(number) if key in (*_COUNTS, "memory_bytes") else number


def _shown(value: Any) -> str:
    return "several values" if isinstance(value, list | dict | set | tuple) else repr(value)[:80]


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: cannot read the chips file: {error.strerror}.") from None
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"{path}: a chips file may have at most {_MOST_BYTES // 1024} KiB.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return YAML(typ="safe", pure=True).load(raw)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        problem = re.sub(r" with value .*", "", " ".join(str(error.problem or error.context).split()))
        if b"\xc2\xa0" in raw:
            problem += ". The file has a no-break space, which YAML does not take for a space"
        raise ValueError(f"{path}, line {line}: not valid YAML: {problem}.") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
