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
    old, new = before.model_dump(), after.model_dump()
    model_keys = [("model", key) for key in old["model"] if key != "preset"]
    for section, key in (*model_keys, *_FIXED_KEYS):
        if old[section][key] != new[section][key]:
            raise InputError(
                f"{section}.{key}: the job was trained with {old[section][key]}, and cannot go on with "
                f"{new[section][key]}. Change it back, or start a new job with another checkpoint.directory."
            )
    was, now = _schedule(before), _schedule(after)
    return (
        [] if was == now else [f"This reshapes the learning-rate schedule. It was {was}, and is now {now}."]
    )


def _schedule(spec: JobSpec) -> str:
    optimizer = spec.optimizer
    text = f"{optimizer.learning_rate:g} from step {max(optimizer.warmup_steps, 1)}"
    if optimizer.schedule == "constant":
        return text
    end = optimizer.decay_steps or spec.training.steps
    return f"{text} falling to {optimizer.final_learning_rate:g} at step {end}"
