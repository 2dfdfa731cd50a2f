"""The value of `--step`. It loads no job schema, so that `resume` starts quickly."""

import re
from typing import Literal

from meshwright_client.discovery import input_error


def step_named(text: str | None) -> int | Literal["best"] | None:
    if text is None:
        return None
    if text == "best":
        return "best"
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= 2**31:
        raise input_error(f"--step: {text[:80]!r} is not a step. Use a number, or best.")
    return int(text)
