"""`meshwright data`: what a job would be trained on, with no cluster."""

import dataclasses
import itertools
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from meshwright.data.description import COUNTS, ShownExample, describe, examples_of
from meshwright.data.tokenizing import Share
from meshwright.events import Described, Event, Notice, Tokenizing
from meshwright.launch.user_code import enter_code
from meshwright.spec import InputError, JobSpec, load_job
from meshwright.storage import StorageRoot, home
from meshwright.worker.data_lease import reading_data
from meshwright.worker.prepare import open_inputs
from meshwright_service.cli.display import JobDisplay
from meshwright_service.cli.terminal import plain, say, say_json, say_table

_MARKS = ("\u27e6", "\u27e7")


def data(job: Path, overrides: dict[str, Any], count: int, json_output: bool) -> None:
    spec = StorageRoot(home()).with_default_paths(load_job(job, overrides), f"data-{uuid.uuid4().hex[:8]}")
    os.environ.update(spec.environment.variables)
    if spec.has_own_classes:  # They are imported, and must not take an accelerator.
        os.environ["JAX_PLATFORMS"] = "cpu"
        enter_code(spec.code)
    with reading_data(spec):
        _show(spec, count, json_output)


def _show(spec: JobSpec, count: int, json_output: bool) -> None:
    progress, notices = JobDisplay(json_output, 0), list[str]()

    def report(event: Event) -> None:
        if isinstance(event, Tokenizing):
            progress.tokenizing(event)
        elif isinstance(event, Notice):
            notices.append(event.text)

    spec, splits = open_inputs(spec, Share(report=report), with_frozen=False) if spec.data else (spec, None)
    if splits is None or not splits.train_sources:
        raise InputError("data.train: this job reads no files, so there is nothing to show.")
    described = describe(spec, splits, examples=0)
    described = dataclasses.replace(described, notices=notices + described.notices)
    examples = itertools.islice(examples_of(spec, splits), min(count, sys.maxsize))
    if json_output:
        say_json({key: value for key, value in vars(described).items() if key != "examples"})
        for example in examples:
            say_json(example.as_json())
        return
    _say_figures(described, spec.training.batch_size, len(splits.train_sources) > 1)
    for number, example in enumerate(examples, 1):
        _say_example(number, example)


def _say_figures(described: Described, batch_size: int, is_mixture: bool) -> None:
    for source in described.sources:
        say(f"{source['key']}: {source['path']}")
        figures = [(name.replace("_", " "), f"{source[name]:,}") for name in COUNTS]
        figures[0] = (source.get("records", "documents"), figures[0][1])
        if source.get("records") == "prompts":
            figures.pop()  # The model writes the tokens that it is trained on.
        if "saved_by_sharing" in source:
            figures.append(("saved by sharing prompts", f"{source['saved_by_sharing']:.1%}"))
        lengths = ", ".join(f"{name} {value:,}" for name, value in source["lengths"].items())
        first, *rest = [
            ("", *row) for row in (*figures, ("padding", f"{source['padding']:.1%}"), ("lengths", lengths))
        ]
        say_table(first, rest)
    one_pass = "The sources' rows together make" if is_mixture else "An epoch is"
    steps = "step" if described.steps_per_epoch == 1 else "steps"
    say(
        f"{one_pass} {described.steps_per_epoch:,} {steps} of "
        f"{batch_size:,} rows, each of {described.sequence_length:,} tokens."
    )
    for notice in described.notices:
        say(notice)


def _say_example(number: int, example: ShownExample) -> None:
    console, text = Console(soft_wrap=True), Text()
    say("")
    legend = f", with what is trained on between {_MARKS[0]} and {_MARKS[1]}"
    say(f"Example {number}{legend if example.fields is None else ''}:")
    for stretch, is_trained in example.stretches():
        shown = "\n".join(map(plain, stretch.split("\n")))
        text.append(shown.join(_MARKS) if is_trained else shown, style="green" if is_trained else "")
    console.print(text)
