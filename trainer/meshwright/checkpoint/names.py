"""The names of arrays in a checkpoint: the parts of a path, joined by dots."""

import urllib.parse


def array_name(*path: str) -> str:
    """Percent-encodes every character except letters, digits, `_` and `-`, so that names never clash."""
    quoted = (urllib.parse.quote(part, safe="") for part in path)
    return ".".join(part.replace(".", "%2E").replace("~", "%7E") for part in quoted)


def array_path(name: str) -> list[str]:
    return [urllib.parse.unquote(part) for part in name.split(".")]
