"""The update rule and the learning-rate schedule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.sharding import Weight
from meshwright.spec import InputError, JobSpec
from meshwright.training.task import Task


def learning_rate(spec: JobSpec, step: jax.Array) -> jax.Array:
    """The rate that `step` uses. Steps count from 1, so no step is wasted on a rate of 0."""
    optimizer = spec.optimizer
    peak, warmup = optimizer.learning_rate, max(optimizer.warmup_steps, 1)
    after_warmup = optax.constant_schedule(peak)
    if optimizer.schedule == "cosine":
        length = max((optimizer.decay_steps or spec.training.steps) - warmup, 1)
        after_warmup = optax.cosine_decay_schedule(peak, length, optimizer.final_learning_rate / peak)
    return jnp.where(step < warmup, peak * step / warmup, after_warmup(step - warmup)).astype(jnp.float32)


def logged_rate(spec: JobSpec, task: Task, step: jax.Array) -> jax.Array:
    """NaN for a task's ready-made optimizer, whose rate is its own secret."""
    is_ready_made = _is_optimizer(task.optimizer)
    return jnp.float32(jnp.nan) if is_ready_made else learning_rate(spec, step)


def make_optimizer(spec: JobSpec, task: Task) -> optax.GradientTransformation:
    settings, own = spec.optimizer, task.optimizer

    def schedule(done: jax.Array) -> jax.Array:
        return learning_rate(spec, done + 1)

    if own is None:
        rule = optax.adamw(
            schedule, settings.beta1, settings.beta2, weight_decay=settings.weight_decay, mask=_is_matrix
        )
    elif not _is_optimizer(rule := own(schedule) if callable(own) else own):
        raise InputError(f"Task.optimizer: expected an Optax optimizer, got a {type(rule).__name__}.")
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(), rule
    )


def _is_optimizer(value: Any) -> bool:
    """`optax.MultiSteps` has the two methods, and is no `GradientTransformation`."""
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)


def _is_matrix(parameters: Any) -> Any:
    # A weight goes by its axes, because stacking gives the norms' scales two dimensions too.
    return jax.tree.map(
        lambda x: (len(x.axes) if isinstance(x, Weight) else x.ndim) > 1,
        parameters,
        is_leaf=lambda x: isinstance(x, Weight) and x.get_raw_value() is not None,
    )
