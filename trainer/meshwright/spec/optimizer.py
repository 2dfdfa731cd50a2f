"""The `optimizer` section."""

import math
from typing import Literal

from pydantic import Field

from meshwright.schema.fields import Count, Fraction, Natural, NonNegative, Positive, Section

RULE_KEYS = ("name", "beta1", "beta2", "weight_decay")
SCHEDULE_KEYS = (
    "learning_rate",
    "final_learning_rate",
    "schedule",
    "warmup_steps",
    "warmup_fraction",
    "decay_steps",
    "cooldown_steps",
)
NUMBER_KEYS = tuple(
    key for key in (*RULE_KEYS, *SCHEDULE_KEYS, "clip_norm") if key not in ("name", "schedule")
)
"""Jobs that differ only in these, or in the seed, share their compiled programs."""


class OptimizerSpec(Section):
    """The update rule and its learning-rate schedule. See [optimizers](models.md#optimizers)."""

    name: Literal["adamw", "adafactor", "lion", "muon", "sgd"] = "adamw"
    """The update rule."""
    learning_rate: Positive = 3e-4
    """The peak rate."""
    final_learning_rate: NonNegative = Field(default_factory=lambda section: section["learning_rate"] / 10)
    """Where the decay ends. Default: a tenth of the peak."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The shape after warm-up. `wsd` stays at the peak, and then falls in a line."""
    warmup_steps: Natural = 0
    """The rate rises in a line, and reaches its peak at this step."""
    warmup_fraction: Fraction | None = None
    """The warm-up as a share of the run's steps, in place of `warmup_steps`."""
    decay_steps: Count | None = None
    """The step at which the final rate is reached. Default: the run's last."""
    cooldown_steps: Count | None = None
    """How many steps `wsd` takes to fall. Default: the last fifth."""
    beta1: Fraction = 0.9
    """The decay of the gradient's running mean. For `sgd`, its momentum."""
    beta2: Fraction = Field(default_factory=lambda section: 0.99 if section["name"] == "lion" else 0.95)
    """The decay of the squared gradient's running mean. Default: 0.95, or 0.99 for `lion`."""
    weight_decay: NonNegative = 0.1
    """Decoupled from the gradient. It applies to matrices and embeddings, and not to norms or biases."""
    clip_norm: NonNegative = 1.0
    """The largest global norm of the gradient. 0 turns clipping off."""

    @property
    def is_stateless(self) -> bool:
        """SGD with no momentum keeps no arrays. It is the one case in which a number shapes the step."""
        return self.name == "sgd" and not self.beta1

    def peak_step(self, steps: int) -> int:
        """The first step at the peak rate, in a run of `steps`."""
        return max(self.warmup_steps, round((self.warmup_fraction or 0) * steps), 1)

    def decay_span(self, steps: int) -> tuple[int, int]:
        """The last step at the peak rate, and the first at the final one, in a run of `steps`."""
        start, end = self.peak_step(steps), self.decay_steps or steps
        if self.schedule == "wsd":
            start = max(end - (self.cooldown_steps or max(end // 5, 1)), start)
        return start, max(end, start + 1)

    def rate_at(self, step: int, steps: int) -> float:
        """The rate that `step` uses in a run of `steps`, for a process that has no JAX."""
        if step < (warmup := self.peak_step(steps)):
            return self.learning_rate * step / warmup
        start, end = self.decay_span(steps)
        fallen = 0.0 if self.schedule == "constant" else min(max(step - start, 0) / (end - start), 1)
        if self.schedule == "cosine":
            fallen = (1 - math.cos(math.pi * fallen)) / 2
        return self.learning_rate * (1 - fallen) + self.final_learning_rate * fallen
