"""The update rule and the learning-rate schedule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.spec import InputError, JobSpec
from meshwright.spec.optimizer import RULE_KEYS, SCHEDULE_KEYS
from meshwright.spec.unused_keys import refuse_written, unused_by_optimizer, unused_in
from meshwright.task.definition import Task
from meshwright.training.optimizers import RULES, each_weight, is_matrix


def learning_rate(spec: JobSpec, step: jax.Array) -> jax.Array:
    """The rate that `step` uses. Steps count from 1, so no step is wasted on a rate of 0."""
    optimizer = spec.optimizer
    peak, warmup = optimizer.learning_rate, optimizer.peak_step(spec.steps)
    (start, end), final = optimizer.decay_span(spec.steps), optimizer.final_learning_rate
    if optimizer.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, end - start, final / peak)
    else:
        decay = optax.linear_schedule(peak, peak if optimizer.schedule == "constant" else final, end - start)
    return jnp.where(step < warmup, peak * step / warmup, decay(step - start)).astype(jnp.float32)


def logged_rate(spec: JobSpec, task: Task, step: jax.Array) -> jax.Array:
    """NaN for a task's ready-made optimizer, whose rate is its own secret."""
    is_ready_made = _is_optimizer(task.optimizer)
    return jnp.float32(jnp.nan) if is_ready_made else learning_rate(spec, step)


def settle_optimizer(spec: JobSpec, task: Task, previous: JobSpec | None = None) -> JobSpec:
    """Refuses the keys that a task's own optimizer passes over, and fills in those that have an effect.

    `previous` is the job of the checkpoint that this one goes on from, whose values it may keep.
    """
    settings, unused = spec.optimizer, dict[str, str]()
    if task.optimizer is not None:
        unused = dict.fromkeys(RULE_KEYS, "the task has its own optimizer, which is where to set it")
    elif previous and previous.optimizer.name != settings.name:
        name = previous.optimizer.name
        raise InputError(f"optimizer.name: the job was trained with {name}, not {settings.name}. Use {name}.")
    if _is_optimizer(task.optimizer):
        reason = "Task.optimizer is ready-made, and only a function such as optax.adam gets the job's rate"
        unused |= dict.fromkeys(SCHEDULE_KEYS, reason)
    accepted = unused_in("optimizer", previous.optimizer, unused) if previous else ()
    refuse_written(unused_in("optimizer", settings, unused), accepted)
    unused |= unused_by_optimizer(settings)
    return spec.replace("optimizer", **{key: value for key, value in settings if key not in unused})


def make_optimizer(spec: JobSpec, task: Task) -> optax.GradientTransformation:
    settings, own = spec.optimizer, task.optimizer

    def schedule(done: jax.Array) -> jax.Array:
        return learning_rate(spec, done + 1)

    if own is None:
        rule = optax.chain(
            RULES[settings.name](settings),
            optax.add_decayed_weights(settings.weight_decay, lambda tree: each_weight(is_matrix, tree)),
            optax.scale_by_learning_rate(schedule),
        )
    elif not _is_optimizer(rule := own(schedule) if callable(own) else own):
        raise InputError(f"Task.optimizer: expected an Optax optimizer, got a {type(rule).__name__}.")
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(), rule
    )


def _is_optimizer(value: Any) -> bool:
    """`optax.MultiSteps` has the two methods, and is no `GradientTransformation`."""
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)
