"""The base of the layer that computes a part, and what it is told about its tokens."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from meshwright import ops
from meshwright.families import Norm, Rotary
from meshwright.families.architecture import LORA
from meshwright.families.storage import CODES, SCALES
from meshwright.ops.quantized import as_weight
from meshwright.ops.remat_names import FEED_FORWARD, MIXER
from meshwright.schema.errors import InputError
from meshwright.sharding import Weight


@dataclass
class Context:
    """In manual mode its arrays hold the device's own tokens, as the layer's input does."""

    positions: jax.Array
    """`[batch, sequence]`, from 0 in each document. A row may hold several documents."""
    segment_ids: jax.Array
    """`[batch, sequence]`. A document is a run of equal ids."""
    rotations: Mapping[Rotary, ops.Rotation]
    state: Any = None
    """None in training. In sampling, what the layer kept of earlier tokens, which the layer replaces."""
    sums: dict[str, jax.Array] = field(default_factory=dict)
    """Where a layer leaves sums over each row's tokens for the objective, each `[batch, ...]`."""
    start: jax.Array | int = 0
    """In sampling, how many tokens of each row came before these, padding included."""
    seats: jax.Array | None = None
    """In sampling from shared prompts, `[batch]`: which answer of which prompt each row is."""
    branches: ops.Branches | None = None
    """Given if answers share their prompts, and then only to a layer that `shares_prompts`."""
    spread: "Context | None" = None
    """With `branches`, the context of the rows that have one answer each."""


def within(weights: Mapping[str, Weight], name: str) -> dict[str, Weight]:
    """The weights whose names start with `name` and a dot, by the rest of their names."""
    return {key.partition(".")[2]: weight for key, weight in weights.items() if key.startswith(f"{name}.")}


class Weights(nnx.Module):
    """A module whose attributes are weights. Their names are those of a checkpoint's arrays."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        for name, weight in weights.items():
            if "." not in name:
                setattr(self, name, weight)

    def normalize(self, name: str, norm: Norm | None, x: jax.Array) -> jax.Array:
        """Applies the norm whose weights were declared under `name`."""
        if norm is None:
            return x
        scale, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
        return ops.normalize(x, scale, bias, norm.epsilon, norm.offset, len(scale.axes))


class Layer(Weights):
    """It has the weights that its `part` declares."""

    takes_padding: ClassVar[bool] = False
    """Whether a mixer samples right when rows begin with padding, which has position 0 and segment id 0."""

    shares_prompts: ClassVar[bool] = False
    """Whether a mixer follows `Context.branches`. A subclass must say so again. Others get spread rows."""

    def __init__(self, part: Any, weights: Mapping[str, Weight], lora_scale: float) -> None:
        super().__init__(weights)
        self.part, self.lora_scale = part, lora_scale

    @abc.abstractmethod
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        """What to add to the residual stream. Both it and `x` are `[batch, sequence, embed]`."""

    def empty_state(self, rows: int, length: int) -> Any:
        """For sampling with a mixer: arrays to keep what it needs of up to `length` tokens in each row."""
        raise InputError(
            f"model.family: to sample, the mixer {type(self).__name__} needs an empty_state method."
        )

    def project(self, name: str, x: jax.Array) -> jax.Array:
        """Multiplies by a projection, and adds its low-rank update and its bias where it has them."""
        matrix = self.matrix(name)
        if factors := self.factors(name):
            y = ops.project_with_update(x, matrix, factors[0], factors[1], self.lora_scale)
        else:
            y = ops.project(x, matrix, matrix.inputs, matrix.is_output, may_use_fp8=True)
        if hasattr(self, f"{name}_bias"):
            y = y + self.weight(f"{name}_bias", y)
        return checkpoint_name(y, MIXER if self.part.is_mixer else FEED_FORWARD)

    def matrix(self, name: str) -> Weight:
        """A projection's weight. If it is stored quantized, this decodes it."""
        if hasattr(self, name + CODES):
            return as_weight(getattr(self, name + CODES), getattr(self, name + SCALES))
        return getattr(self, name)

    def factors(self, name: str) -> tuple[Weight, ...]:
        """The two factors of a projection's low-rank update, or none."""
        return tuple(getattr(self, name + suffix) for suffix in LORA if hasattr(self, name + suffix))

    def weight(self, name: str, like: jax.Array) -> jax.Array:
        """The values of any other weight, in the type of `like`, and split as activations are."""
        return ops.gather_for_activations(self.matrix(name), like.dtype)
