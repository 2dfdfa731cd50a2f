"""From the fields of the form for a new sweep to its runs."""

import json
import re

from meshwright.spec import Document, InputError
from meshwright_client.search_space import Range, parse_over, runs_of
from meshwright_service.dashboard.forms import number_in
from meshwright_service.dashboard.job_files import bounded_json

MOST_KEYS = 20
_LONGEST_VALUE = 1000
_ROW_FIELD = re.compile(r"(?:key|values)\.(\d{1,9})", re.ASCII)
# The parser's errors name the flags of `meshwright sweep`, and the form has fields in their place.
_WORDS = {
    r"^--over:": "Keys:",
    r"^--over ": "",
    r"^--random:": "Runs:",
    r"needs --random N": "needs a random search",
    r"use --random N": "search at random",
}


def runs_in(fields: dict[str, str]) -> list[Document]:
    """Each run's values, by dotted key. The form's rows are `key.0` and `values.0`, and so on."""
    count = None
    if fields.get("search") == "random" and (count := number_in(fields, "runs")) is None:
        raise InputError("Runs: a random search needs the number of runs to draw.")
    try:
        over = parse_over(_assignments(fields))
        for key, values in over.items():
            if not isinstance(values, Range):
                _check_sizes(key, values)
        runs = runs_of(over, count, (count and number_in(fields, "seed")) or 0)
    except InputError as error:
        message = str(error)
        for flag, words in _WORDS.items():
            message = re.sub(flag, words, message)
        raise InputError(message) from None
    if len(runs) < 2:
        raise InputError("Keys: these values make only one run. Give a key two or more, with commas between.")
    return runs


def _assignments(fields: dict[str, str]) -> list[str]:
    rows = sorted({found[1] for name in fields if (found := _ROW_FIELD.fullmatch(name))}, key=int)
    if len(rows) > MOST_KEYS:
        raise InputError(f"Keys: a page takes at most {MOST_KEYS}. Use `meshwright sweep` for more.")
    texts = []
    for row in rows:
        key, values = (fields.get(f"{name}.{row}", "").strip() for name in ("key", "values"))
        if not key:
            raise InputError(f"Keys: the values {values[:80]!r} have no key. Use one like training.seed.")
        if "=" in key:
            raise InputError(f"{key[:200]}: a key has no '='. Put its values in the field beside it.")
        if not values:
            raise InputError(f"{key[:200]}: it has no values. List them, as in 1, 2, 3.")
        texts.append(f"{key}={values}")
    return texts


def _check_sizes(key: str, values: list[object]) -> None:
    """A value is copied into up to a thousand runs."""
    bounded_json({key: values})
    if any(len(json.dumps(value, ensure_ascii=False)) > _LONGEST_VALUE for value in values):
        raise InputError(
            f"{key[:200]}: on a page, a value may have at most {_LONGEST_VALUE:,} characters. "
            "Use `meshwright sweep` for longer ones."
        )
