"""The learning-rate schedule."""

import jax
import jax.numpy as jnp
import optax

from meshwright.spec import JobSpec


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
