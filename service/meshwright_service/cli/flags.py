"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from meshwright_service.cli.completion import job_ids

JobFile = Annotated[Path, Argument(metavar="JOB.yaml", help="The job file, in YAML or JSON.", readable=False)]
JobId = Annotated[str, Argument(metavar="ID", help="The job's id.", autocompletion=job_ids)]
OwnFamily = Annotated[
    str | None, Option(metavar="MODULE:NAME", help="The model's family, if it is your own.")
]
FamilyCode = Annotated[str | None, Option(metavar="FOLDER", help="Where that family's module is.")]
Source = Annotated[
    str, Argument(metavar="SOURCE", help="A job's id or directory, a checkpoint, or a Hugging Face model.")
]
Step = Annotated[
    str | None, Option(metavar="N|best", help="A step, or the best by evaluation loss. Default: the newest.")
]
Precision = Annotated[
    str | None, Option(metavar="f32|bf16", help="What to compute in. Default: the model's own.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON, one object a line.")]
Force = Annotated[bool, Option("--force", help="Go ahead even if the planner says that it cannot fit.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, such as training.steps=100. null clears it."),
]
JobOrSweepId = Annotated[str, Argument(metavar="ID", help="A job's or a sweep's id.", autocompletion=job_ids)]
RequestId = Annotated[
    str | None, Option(metavar="TEXT", help="Submitting again with the same one makes no second job.")
]


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    if not overrides:
        return {}
    from meshwright.spec import parse_override

    parsed: dict[str, Any] = {}
    for key, value in map(parse_override, overrides):
        parsed.pop(key, None)  # They apply in order, so a key that is given again moves to the end.
        parsed[key] = value
    return parsed
