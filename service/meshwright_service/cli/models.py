"""`meshwright export` and `meshwright sample`, which run here and need no cluster."""

import itertools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from meshwright.inference.export import DTYPES
from meshwright.inference.export import export as write_folder
from meshwright.inference.generate import Sampling, generate, prompt_tokens, sampling_mesh
from meshwright.inference.load import SavedModel, with_model
from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.spec.urls import is_url
from meshwright.storage import home
from meshwright_client import Client
from meshwright_service.cli.terminal import plain, say, say_json, tell

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Source:
    name: str
    family: str | None
    code: str | None

    def use(self, work: Callable[[SavedModel], _Result]) -> _Result:
        if self.code is not None:
            if self.family is None:
                raise InputError("--code: this is for a family of your own. Give --family module:Name too.")
            if not (folder := Path(self.code).expanduser().absolute()).is_dir():
                raise InputError(f"--code: {folder} is not a folder.")
            sys.path.insert(0, str(folder))
        try:
            return with_model(_location(self.name), work, tell, self.family)
        except InputError as error:  # Here, flags take the place of a job's keys.
            message = str(error).replace("model.family", "--family")
            raise InputError(
                re.sub(r"Set code to the folder.*", "Give its folder as --code.", message)
            ) from None


def export(source: Source, out: str, adapter: bool, dtype: str | None, json_output: bool) -> None:
    if dtype not in (None, *DTYPES):
        raise InputError(f"--dtype: {dtype!r} is not known. Use {one_of(DTYPES)}.")
    if is_url(out):
        raise InputError("OUT: a URL is not supported. Use a folder, and copy that.")
    folder = Path(out).expanduser().absolute()

    def write(saved: SavedModel) -> int | None:
        for warning in write_folder(saved, folder, adapter, dtype):
            tell(warning)
        return saved.step

    step = source.use(write)
    if json_output:
        say_json(
            {"path": str(folder), "step": step, "bytes": sum(x.stat().st_size for x in folder.iterdir())}
        )
    else:
        of_step = f" of step {step}" if step else ""
        say(f"Wrote the {'adapter' if adapter else 'model'}{of_step} to {folder}")


def sample(
    source: Source, prompt: str, system: str | None, raw: bool, how: Sampling, json_output: bool
) -> None:
    for flag, text in (("--prompt", prompt), ("--system", system or "")):
        if re.search(r"[\ud800-\udfff]", text):
            raise InputError(f"{flag}: this is not UTF-8 text.")

    def write(saved: SavedModel) -> None:
        given, mesh, ends = (
            prompt_tokens(saved, prompt, system, raw),
            sampling_mesh(saved.spec),
            saved.end_tokens,
        )
        # A token's text can depend on the one before, as where a tokenizer drops a leading space.
        lead, tokens, shown = saved.tokenizer.decode(given[-1:]), [], ""
        new = itertools.takewhile(lambda token: token not in ends, generate(saved.on(mesh), mesh, given, how))
        for token in itertools.chain(new, [None]):
            tokens += [] if token is None else [token]
            text = saved.tokenizer.decode(given[-1:] + tokens)
            text = text[len(lead) :] if text.startswith(lead) else saved.tokenizer.decode(tokens)
            if not json_output and (token is None or not text.endswith("\ufffd")):  # A character may go on.
                sys.stdout.write("\n".join(map(plain, text[len(shown) :].split("\n"))))
                sys.stdout.flush()
                shown = text
        if json_output:
            say_json({"text": text, "tokens": tokens, "prompt_tokens": given})
        else:
            print()

    source.use(write)


def _location(source: str) -> str:
    """A job of `meshwright run` has no service to ask, and keeps its checkpoints in the home folder."""
    if os.path.exists(source) or not re.fullmatch(r"j[0-9a-f]{10}|train-[0-9a-f]{8}", source):
        return source
    if (folder := home() / "checkpoints" / source).is_dir():
        return str(folder)
    with Client() as client:
        if (directory := client.job(source).status().checkpoint_directory) is None:
            raise InputError(f"SOURCE: job {source} is a script, which has no checkpoints.")
    return directory
