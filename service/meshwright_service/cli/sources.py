"""The SOURCE of `export`, `sample` and `eval`, and the flags that go with it. It loads no JAX."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshwright.spec import InputError
from meshwright.spec.urls import is_url
from meshwright.storage import home
from meshwright_client import Client
from meshwright_service.cli.steps import step_named


@dataclass(frozen=True)
class Source:
    location: str
    """An absolute path, a URL or a Hugging Face name."""
    step: int | Literal["best"] | None
    family: str | None
    code: str | None
    """An absolute path."""

    @classmethod
    def of(cls, name: str, step: str | None, family: str | None, code: str | None) -> "Source":
        if code is not None:
            if family is None:
                raise InputError("--code: this is for a family of your own. Give --family module:Name too.")
            if not os.path.isdir(code := absolute(code)):
                raise InputError(f"--code: {code} is not a folder.")
        chosen = step_named(step)
        return cls(_location(name), chosen, family, code)


def absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())


def precision_named(name: str | None) -> Literal["f32", "bf16"] | None:
    if name is None or name == "f32" or name == "bf16":
        return name  # type: ignore[return-value]
    raise InputError(f"--precision: {name[:80]!r} is not known. Use f32 or bf16.")


def _location(source: str) -> str:
    """A job of `meshwright run` has no service to ask, and keeps its checkpoints in the home folder."""
    if not is_url(source) and (os.path.exists(source) or source.startswith((".", "/", "~"))):
        return absolute(source)
    if not re.fullmatch(r"j[0-9a-f]{10}|train-[0-9a-f]{8}", source):
        return source
    if (folder := home() / "checkpoints" / source).is_dir():
        return str(folder)
    with Client() as client:
        if (directory := client.job(source).status().checkpoint_directory) is None:
            raise InputError(f"SOURCE: job {source} is a script, which has no checkpoints.")
    return directory
