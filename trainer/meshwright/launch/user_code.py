"""Making the user's code importable, and telling its errors from ours."""

import os
import re
import sys
import traceback
from pathlib import Path

from meshwright.events import Failed, FailureCode
from meshwright.spec import InputError

_PLUMBING = ("meshwright", "jax", "grain", "importlib", "asyncio", "concurrent", "contextlib", "__main__")


def enter_code(folder: str | None) -> None:
    if folder is None:
        return
    if not Path(folder).is_dir():
        raise InputError(f"code: {folder} is not a folder.")
    os.chdir(folder)
    sys.path.insert(0, folder)


def user_failure(error: BaseException, folder: str | None, advice: str = "") -> Failed:
    """The error with the place in the user's code, and its traceback from there on.

    Neither is cut here, since a secret in them is found and redacted only while it is whole.
    """
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        start = start.tb_next
    text = "".join(traceback.format_exception(type(error), error, start or error.__traceback__))
    frames = traceback.extract_tb(start)
    own = [frame for frame in frames if folder and Path(frame.filename).is_relative_to(folder)] or frames[:1]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    if isinstance(error, ModuleNotFoundError):
        advice = f"Name its package in environment.pip. {advice}".rstrip()
    name, said = type(error).__name__, str(error)
    if "\n" in said:  # Only the first line is shown, so it must have the place and the advice.
        message = f"{advice} {name}{place}: {said.lstrip()}".lstrip()
    else:
        message = f"{name}: {said}".rstrip() + place + (f". {advice}" if advice else "")
    return Failed(FailureCode.USER_ERROR, message, text)


def shadowing_failure(error: BaseException, folder: str | None) -> Failed | None:
    """For an error in our own imports: the user's failure, if a module of theirs was taken for a library.

    Such a module is to blame only if the error came through it, or names it.
    """
    if folder is None:
        return None
    suspects = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    for name in re.findall(r"'(\w+)", str(error)):
        suspects.append(getattr(sys.modules.get(name), "__dict__", {}))
    for module in suspects:
        name, file = str(module.get("__name__")), Path(str(module.get("__file__")))
        if name != "meshwright" and file in (Path(folder, f"{name}.py"), Path(folder, name, "__init__.py")):
            advice = f"The job's code has its own {name}, which hides the installed one. Rename it."
            return user_failure(error, folder, advice)
    return None
