"""What may differ between a checkpoint's job and the job that goes on from it."""

import os
from collections.abc import Iterable
from typing import Any

from meshwright.spec.errors import InputError
from meshwright.spec.job import JobSpec
from meshwright.spec.model import SHAPE_KEYS

_FIXED_KEYS = (
    ("data", "eval_fraction"),
    ("training", "seed"),
    ("optimizer", "name"),
)
_FREE_MODEL_KEYS = {"preset", "pretrained", "revision", "dropout"}


def check_change(
    before: JobSpec, after: JobSpec, otherwise: str = "start a new job with another checkpoint.directory"
) -> list[str]:
    """Refuses a change to the model or to the order of the data, and returns notes on the other changes.

    The training data is compared by its tokens when it is read, so that its files may move.
    """
    remedy = f"Change it back, or {otherwise}."
    if before.kind != after.kind:
        raise InputError(f"{after.kind}: the job was trained as a {before.kind}. {remedy}")
    old, new = before.model_dump(), after.model_dump()
    unknown = _FREE_MODEL_KEYS | before.open_model_keys | after.open_model_keys
    model_keys = [("model", key) for key in old["model"] or () if key not in unknown]
    if not all(spec.model and os.path.isabs(spec.model.pretrained or "") for spec in (before, after)):
        model_keys.append(("model", "pretrained"))  # A folder may move.
    if differences := _differences(old, new, (*model_keys, *_FIXED_KEYS)):
        raise InputError(f"{differences} {remedy}")
    notes = []
    if old["task"] != new["task"]:
        notes.append(f"The task was {old['task']}, and is now {new['task']}. Its arrays must be the same.")
    if before.steps and after.steps and (was := _schedule(before)) != (now := _schedule(after)):
        notes.append(f"This reshapes the learning-rate schedule. It was {was}, and is now {now}.")
    return notes


def check_weights_fit(before: JobSpec, after: JobSpec) -> None:
    """For built-in models. A task's arrays are compared as they are restored."""
    keys = [("model", key) for key in SHAPE_KEYS if before.model and after.model]
    keys += [("model", "lora")] * bool(before.model and before.model.lora)
    if differences := _differences(before.model_dump(), after.model_dump(), keys):
        raise InputError(f"{differences} Change it back, or use another checkpoint.start_from.")


def late_skips(before: JobSpec, after: JobSpec, step: int) -> list[str]:
    """Notes on new ranges in `data.skip_steps` that a run which goes on from `step` has already entered."""
    old, new = (spec.data.skip_steps if spec.data else () for spec in (before, after))
    return [
        f"data.skip_steps: [{first}, {last}] passes over nothing, since step {first} is done. "
        "Resume from an earlier step."
        for first, last in new
        if first <= step and (first, last) not in old
    ]


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[tuple[str, str]]) -> str:
    sentences = []
    for section, key in keys:
        was, now = ((values[section] or {}).get(key) for values in (old, new))
        if was != now:
            sentences.append(f"{section}.{key}: the job was trained with {was}, and cannot go on with {now}.")
    return " ".join(sentences)


def _schedule(spec: JobSpec) -> str:
    optimizer = spec.optimizer
    text = f"{optimizer.learning_rate:g} from step {optimizer.peak_step(spec.steps)}"
    if optimizer.schedule == "constant":
        return text
    start, end = optimizer.decay_span(spec.steps)
    how = {"linear": " in a line", "wsd": f" from step {start}"}.get(optimizer.schedule, "")
    return f"{text} falling{how} to {optimizer.final_learning_rate:g} at step {end}"
