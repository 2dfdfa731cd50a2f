"""The names of arrays in a checkpoint: the parts of a path, joined by dots."""

import re
import urllib.parse


def array_name(*path: str) -> str:
    """Percent-encodes every character except letters, digits, `_` and `-`, so that names never clash."""
    return ".".join(re.sub(r"[^\w-]", _escape, part, flags=re.ASCII) for part in path)


def array_path(name: str) -> list[str]:
    return [urllib.parse.unquote(part) for part in name.split(".")]


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())
