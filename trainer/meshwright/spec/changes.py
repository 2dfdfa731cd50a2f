"""What may differ between a checkpoint's job and the job that goes on from it."""

from meshwright.spec.errors import InputError
from meshwright.spec.job import JobSpec

_FIXED_KEYS = (
    ("data", "tokenizer"),
    ("data", "sequence_length"),
    ("data", "eval_fraction"),
    ("training", "seed"),
)


def check_change(before: JobSpec, after: JobSpec) -> list[str]:
    """Refuses a change to the model or to the order of the data, and returns notes on the other changes.

    The training files are compared by content when they are read, so that they may move.
    """
    remedy = "Change it back, or start a new job with another checkpoint.directory."
    if before.kind != after.kind:
        raise InputError(f"{after.kind}: the job was trained as a {before.kind}. {remedy}")
    old, new = before.model_dump(), after.model_dump()
    model_keys = [("model", key) for key in old["model"] or () if key != "preset"]
    for section, key in (*model_keys, *_FIXED_KEYS):
        was, now = ((values[section] or {}).get(key) for values in (old, new))
        if was != now:
            raise InputError(
                f"{section}.{key}: the job was trained with {was}, and cannot go on with {now}. {remedy}"
            )
    notes = []
    if old["task"] != new["task"]:
        notes.append(f"The task was {old['task']}, and is now {new['task']}. Its arrays must be the same.")
    if (was := _schedule(before)) != (now := _schedule(after)):
        notes.append(f"This reshapes the learning-rate schedule. It was {was}, and is now {now}.")
    return notes


def _schedule(spec: JobSpec) -> str:
    optimizer = spec.optimizer
    text = f"{optimizer.learning_rate:g} from step {max(optimizer.warmup_steps, 1)}"
    if optimizer.schedule == "constant":
        return text
    end = optimizer.decay_steps or spec.training.steps
    return f"{text} falling to {optimizer.final_learning_rate:g} at step {end}"
