"""The update rule and the learning-rate schedule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.sharding import Weight
from meshwright.spec import JobSpec


def learning_rate(spec: JobSpec, step: jax.Array) -> jax.Array:
    """The rate that `step` uses. Steps count from 1, so no step is wasted on a rate of 0."""
    optimizer = spec.optimizer
    peak, warmup = optimizer.learning_rate, max(optimizer.warmup_steps, 1)
    after_warmup = optax.constant_schedule(peak)
    if optimizer.schedule == "cosine":
        length = max((optimizer.decay_steps or spec.training.steps) - warmup, 1)
        after_warmup = optax.cosine_decay_schedule(peak, length, optimizer.final_learning_rate / peak)
    return jnp.where(step < warmup, peak * step / warmup, after_warmup(step - warmup)).astype(jnp.float32)


def make_optimizer(spec: JobSpec) -> optax.GradientTransformation:
    optimizer = spec.optimizer
    return optax.chain(
        optax.clip_by_global_norm(optimizer.clip_norm) if optimizer.clip_norm else optax.identity(),
        optax.adamw(
            lambda done: learning_rate(spec, done + 1),
            b1=optimizer.beta1,
            b2=optimizer.beta2,
            weight_decay=optimizer.weight_decay,
            mask=_is_matrix,
        ),
    )


def _is_matrix(parameters: Any) -> Any:
    # By axes, because stacking gives the norms' scales two dimensions too.
    return jax.tree.map(
        lambda weight: len(weight.axes) > 1, parameters, is_leaf=lambda x: isinstance(x, Weight)
    )
