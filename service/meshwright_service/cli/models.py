"""`meshwright export`, `sample` and `eval` in this process. No other module of the service loads JAX."""

import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from meshwright.inference.export import DTYPES
from meshwright.inference.export import export as write_folder
from meshwright.inference.generate import Sampling, generate, prompt_tokens, sampling_mesh
from meshwright.inference.load import SavedModel, with_model
from meshwright.inference.placement import model_on, precision_of
from meshwright.inference.prompts import answer_text
from meshwright.schema.errors import one_of
from meshwright.scoring.request import Request, naming_flags
from meshwright.scoring.run import score as score_request
from meshwright.spec import InputError
from meshwright.spec.urls import is_url
from meshwright_service.cli.sources import Source, precision_named
from meshwright_service.cli.terminal import plain, say, say_json, tell

_Result = TypeVar("_Result")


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

    step = _use(source, write)
    if json_output:
        say_json(
            {"path": str(folder), "step": step, "bytes": sum(x.stat().st_size for x in folder.iterdir())}
        )
    else:
        of_step = f" of step {step}" if step else ""
        say(f"Wrote the {'adapter' if adapter else 'model'}{of_step} to {folder}")


def sample(
    source: Source,
    prompt: str,
    system: str | None,
    raw: bool,
    how: Sampling,
    precision: str | None,
    json_output: bool,
) -> None:
    asked = precision_named(precision)
    for flag, text in (("--prompt", prompt), ("--system", system or "")):
        if re.search(r"[\ud800-\udfff]", text):
            raise InputError(f"{flag}: this is not UTF-8 text.")

    def write(saved: SavedModel) -> None:
        given, mesh = prompt_tokens(saved, prompt, system, raw), sampling_mesh(saved.spec)
        chosen, tokens, shown = asked or precision_of(saved), [], ""
        drawn = generate(model_on(saved, mesh, chosen), mesh, given, how, chosen)
        for token in itertools.chain(itertools.takewhile(lambda x: x not in saved.end_tokens, drawn), [None]):
            tokens += [] if token is None else [token]
            text = answer_text(saved.tokenizer, given, tokens)
            if not json_output and (token is None or not text.endswith("\ufffd")):  # A character may go on.
                sys.stdout.write("\n".join(map(plain, text[len(shown) :].split("\n"))))
                sys.stdout.flush()
                shown = text
        if json_output:
            say_json({"text": text, "tokens": tokens, "prompt_tokens": given})
        else:
            print()

    _use(source, write)


def score(source: Source, request: Request) -> list[dict[str, Any]]:
    _add_code(source)
    return score_request(request, tell)


def _use(source: Source, work: Callable[[SavedModel], _Result]) -> _Result:
    _add_code(source)
    with naming_flags():
        return with_model(source.location, work, tell, source.family, source.step)


def _add_code(source: Source) -> None:
    if source.code:
        sys.path.insert(0, source.code)
