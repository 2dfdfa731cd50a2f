"""What `meshwright eval` was asked for, and the script job that does it on a cluster. It loads no JAX."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meshwright.schema.errors import one_of
from meshwright.spec import Document, InputError, apply_overrides
from meshwright.spec.data import DataSpec
from meshwright.spec.mistakes import naming_mistakes

SCORING_ENTRY = "meshwright.scoring.run:score_in_job"

_DATA_KEYS = ("fields", "text_field", "sequence_length", "chat_template_kwargs")
_JOB_KEYS = ("resources", "environment", "priority", "name", "tags", "time_limit_hours")


@dataclass(frozen=True)
class Request:
    """Its values are JSON's, and its paths are absolute."""

    source: str
    step: int | Literal["best"] | None = None
    family: str | None = None
    precision: Literal["f32", "bf16"] | None = None
    batch_size: int | None = None
    files: dict[str, str] = field(default_factory=dict)
    """Each file's path, by the name that it was given as."""
    data_settings: dict[str, Any] = field(default_factory=dict)
    """Keys of `data` that take the place of the checkpoint's."""
    tasks: list[str] = field(default_factory=list)
    task_folders: list[str] = field(default_factory=list)
    few_shot: int | None = None
    limit: int | None = None
    chat_template: bool = False
    system: str | None = None
    max_length: int | None = None
    runs_unsafe_code: bool = False
    samples_file: str | None = None

    def check(self) -> None:
        if not (self.files or self.tasks):
            raise InputError("--data: there is nothing to score. Give --data FILE or --tasks NAMES.")
        for_tasks = {
            "--include-path": self.task_folders,
            "--few-shot": self.few_shot is not None,
            "--limit": self.limit,
            "--chat-template": self.chat_template,
            "--system": self.system is not None,
            "--max-length": self.max_length,
            "--run-unsafe-code": self.runs_unsafe_code,
            "--samples": self.samples_file,
        }
        for flag, is_given in for_tasks.items():
            if is_given and not self.tasks:
                raise InputError(f"{flag}: this has no effect without --tasks. Leave it out.")
        for key in self.data_settings:
            if not (self.files or (self.chat_template and key == "chat_template_kwargs")):
                raise InputError(f"--set: data.{key} has no effect without --data. Leave it out.")
        with naming_mistakes(DataSpec, "data"):
            DataSpec.model_validate({"train": "unread", **self.data_settings})


def split_overrides(overrides: Mapping[str, Any], is_job: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """From the values of `--set` to the `data_settings`, and the overrides for the job."""
    for_data, for_job = {}, {}
    for key, value in overrides.items():
        section, name, *_ = *key.split("."), ""
        if section == "data" and name in _DATA_KEYS:
            for_data[key] = value
        elif section in _JOB_KEYS and is_job:
            for_job[key] = value
        else:
            raise InputError(
                f"--set: {key[:80]} has no effect here. Set {one_of(f'data.{name}' for name in _DATA_KEYS)}, "
                f"or with --cluster {one_of(_JOB_KEYS)}."
            )
    return apply_overrides({}, for_data).get("data", {}), for_job


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """In the errors of a command that opens a saved model, flags take the place of a job's keys."""
    try:
        yield
    except InputError as error:
        message = re.sub("^step:", "--step:", str(error).replace("model.family", "--family"))
        raise InputError(re.sub(r"Set code to the folder.*", "Give its folder as --code.", message)) from None


def scoring_job(request: Request, code: str | None, overrides: Mapping[str, Any]) -> Document:
    document = {
        "name": "eval",
        "script": {"entry": SCORING_ENTRY, "args": dataclasses.asdict(request)},
        "environment": {"variables": {"TQDM_DISABLE": "1"}},  # The harness's bars would fill the log.
    }
    return apply_overrides(document | ({"code": code} if code else {}), overrides)
