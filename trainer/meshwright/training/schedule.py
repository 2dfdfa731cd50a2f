"""The learning-rate schedule."""

import jax
import jax.numpy as jnp

from meshwright.spec import JobSpec
from meshwright.training.numbers import Numbers


def learning_rate(spec: JobSpec, step: jax.Array, numbers: Numbers | None = None) -> jax.Array:
    """The rate that `step` uses. Steps count from 1, so no step is wasted on a rate of 0.

    Optax's schedules are not used, since their lengths must be constants.
    """
    shape, numbers = spec.optimizer.schedule, numbers or Numbers.of(spec)
    peak, warmup = numbers.learning_rate, numbers.peak_step
    if shape == "constant":
        later = peak
    else:
        passed = jnp.clip(step - numbers.decay_start, 0, numbers.decay_length) / numbers.decay_length
        left = (1 + jnp.cos(jnp.pi * passed)) / 2 if shape == "cosine" else 1 - passed
        later = peak * left + numbers.final_learning_rate * (1 - left)
    return jnp.where(step < warmup, peak * step / warmup, later).astype(jnp.float32)
