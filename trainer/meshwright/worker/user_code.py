"""Making the user's code importable, and telling its errors from ours."""

import os
import sys
import traceback
from pathlib import Path

from meshwright.events import Failed, FailureCode
from meshwright.spec import InputError

_LONGEST_TRACEBACK = 16_000
_PLUMBING = ("meshwright", "jax", "grain", "importlib", "concurrent", "contextlib", "__main__")


def enter_code(folder: str | None) -> None:
    if folder is None:
        return
    if not Path(folder).is_dir():
        raise InputError(f"code: {folder} is not a folder.")
    os.chdir(folder)
    sys.path.insert(0, folder)


def user_failure(error: BaseException, folder: str | None) -> Failed:
    """The error in one line, with the place in the user's code, and its traceback from there on."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        start = start.tb_next
    text = "".join(traceback.format_exception(type(error), error, start or error.__traceback__))
    frames = traceback.extract_tb(start)
    own = [frame for frame in frames if folder and Path(frame.filename).is_relative_to(folder)] or frames[:1]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    line = f"{type(error).__name__}: {error}".strip().splitlines()[0][:500]
    if isinstance(error, ModuleNotFoundError):
        place += ". Name its package in environment.pip."
    return Failed(FailureCode.USER_ERROR, line + place, text[-_LONGEST_TRACEBACK:])
