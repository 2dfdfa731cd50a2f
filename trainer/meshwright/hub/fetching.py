"""Fetches and reads the files of a Hugging Face repository or folder."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.spec import InputError
from meshwright.spec.data import HUB
from meshwright.storage import StorageError
from meshwright.storage.errors import reading_input

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, f"{NAMED_TEMPLATES}*.jinja")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_LARGEST_FILE = 2**27
_REVISION_KEYS = {"model.lora.adapter": "model.lora.adapter_revision"}


def fetch(key: str, name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """A folder with the files that match `patterns`. A download's folder is named after its commit."""
    if os.path.isabs(name):
        if not os.path.isdir(name):
            raise InputError(
                f"{key}: {name} is not a folder. It is not uploaded, so the workers must see it."
            )
        return Path(name)
    import huggingface_hub as hub

    with asking_hub(key, name, revision):
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


@contextlib.contextmanager
def asking_hub(key: str, name: str, revision: str | None) -> Iterator[None]:
    """Turns the failure of a request for a model, or for a data set's URL, into one line."""
    from huggingface_hub import constants, errors, utils

    utils.disable_progress_bars()
    is_data_set = name.startswith(HUB)
    try:
        yield
    except Exception as error:  # huggingface_hub does not wrap its HTTP client's errors.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = str(cause or error).strip().replace("\n", " ") or type(error).__name__
        if isinstance(error, errors.RevisionNotFoundError):
            field = f"{key}.revision" if is_data_set else _REVISION_KEYS.get(key, "model.revision")
            raise InputError(f"{field}: {name} has no revision {revision}.") from None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            problem = f"Hugging Face does not give {name}"
            if not is_data_set:
                problem = f"{name} is not a folder, and Hugging Face does not give it"
            raise InputError(
                f"{key}: {problem}. Check the name. A gated or private "
                f"{'data set' if is_data_set else 'model'} needs HF_TOKEN, in environment.secrets."
            ) from None
        if constants.HF_HUB_OFFLINE:
            raise InputError(f"{key}: {name} is not in the cache, and HF_HUB_OFFLINE is set.") from None
        raise StorageError(f"{key}: cannot fetch {name} from Hugging Face: {reason}") from error


def read_files(key: str, folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    """The content of each of the files that exist. A name may be a glob."""
    paths = (path for name in names for path in sorted(folder.glob(name)))
    return {path.relative_to(folder).as_posix(): read_file(key, path) for path in paths}


def read_file(key: str, path: Path) -> bytes:
    with reading_input(key), path.open("rb") as file:
        content = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_FILE) + 1)
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{key}: {path} is over {_LARGEST_FILE // 2**20} MiB.")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{key}: {path} is only a Git LFS pointer. Run `git lfs pull`.")
    return content.removeprefix(b"\xef\xbb\xbf")


def parse(key: str, files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The JSON object in the file `name`. It is empty if there is no such file."""
    try:
        values = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{key}: {name} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{key}: {name} is not a JSON object.")
    return values


def as_json(values: Mapping[str, Any]) -> bytes:
    return (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()
