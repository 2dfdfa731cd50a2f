"""The parts that blocks are made of. Each declares its weights and FLOPs, and names the layer to run it."""

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from meshwright.families.config import RopeScaling

Sizes = Mapping[str, int]
"""Dimensions in their order, each with its logical axis, such as `{"heads": 8, "head": 64}`."""

Seen = Callable[[int | None], Any]
"""From an attention window, or None for no window, to the mean number of keys that a token sees."""


@dataclass(frozen=True)
class Parameter:
    """One weight, whose dimensions are its `stacks`, `inputs` and `outputs`. A vector has no inputs."""

    name: str
    inputs: Sizes
    outputs: Sizes
    fill: float | None = None
    """The starting value. None draws from a normal distribution, with a deviation of 0.02 times `scale`."""
    scale: float = 1.0
    is_projection: bool = False
    """Whether each token is multiplied by it. FLOPs, LoRA and Muon count on this."""
    is_output: bool = False
    """Whether it is the projection whose result is added to the residual stream."""
    layers: range | None = None
    """The layers whose copies are stacked along a first dimension. The architecture sets it."""
    stacks: Sizes = field(default_factory=dict)
    """Dimensions along which separate matrices lie, such as one for each expert."""
    used_share: float = 1.0
    """The share of those matrices that one token is multiplied by."""
    is_adaptable: bool = True
    """False for a projection that LoRA leaves alone."""
    is_trained: bool = True
    """False for a weight that the optimizer leaves alone."""
    is_norm: bool = False
    """Whether it is a norm's scale or bias."""
    dtype: str = "float32"
    """The type of its array. The architecture sets it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In one layer."""
        return (*self.stacks.values(), *self.inputs.values(), *self.outputs.values())

    @property
    def axes(self) -> tuple[str, ...]:
        return (*self.stacks, *self.inputs, *self.outputs)

    @property
    def size(self) -> int:
        """In all of its layers."""
        return math.prod(self.shape) * len(self.layers or [0])


def projection(
    name: str, inputs: Sizes, outputs: Sizes, bias: bool = False, is_output: bool = False
) -> Iterator[Parameter]:
    """A matrix for `Layer.project`, and its bias if it has one."""
    yield Parameter(name, inputs, outputs, is_projection=True, is_output=is_output)
    if bias:  # A vector as wide as the stream is too small to be worth splitting.
        yield Parameter(f"{name}_bias", {}, {"norm": outputs["embed"]} if "embed" in outputs else outputs, 0)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with `centred` LayerNorm, which also has a bias."""

    epsilon: float
    centred: bool = False
    offset: float = 0.0
    """Added to the stored scale. With 1, a scale is stored as its difference from 1."""

    def parameters(self, name: str, **sizes: int) -> Iterator[Parameter]:
        yield Parameter(name, {}, sizes, 1 - self.offset, is_norm=True)
        if self.centred:
            yield Parameter(f"{name}_bias", {}, sizes, 0, is_norm=True)


@dataclass(frozen=True)
class Rotary:
    """Rotary positions on the first `width` features of each head."""

    width: int
    theta: float
    scaling: RopeScaling | None = None
    amplitude: float = 1.0
    """The rotated features are multiplied by it."""
    slowdowns: tuple[float, ...] = ()
    """A divisor for the frequency of each pair of features."""
    long_slowdowns: tuple[float, ...] = ()
    """The divisors for a document of more than `long_after` tokens."""
    long_after: int | None = None


class Part(abc.ABC):
    """A mixer or a feed-forward. A subclass is a frozen dataclass, and equal parts share one stack."""

    layer: ClassVar[str] = ""
    """`module:Name` of the `Layer` that computes it."""
    is_mixer: ClassVar[bool] = True
    """Whether a token's result depends on earlier tokens."""
    takes_split_rows: ClassVar[bool] = False
    """Whether a mixer is right when each device has a part of a row, as one that mixes by `ops.attend` is."""
    rotary: Rotary | None = None
    """The rotation that its layer asks the context for."""

    def __init_subclass__(cls) -> None:
        if "layer" in vars(cls) and "takes_split_rows" not in vars(cls):  # Another layer may mix otherwise.
            cls.takes_split_rows = False

    @abc.abstractmethod
    def parameters(self, width: int) -> Iterable[Parameter]:
        """Its weights, in a model whose residual stream is `width` wide."""

    def flops(self, seen: Seen) -> Any:
        """For one token in the forward pass. Those of its projections are counted already."""
        return 0


@dataclass(frozen=True)
class Attention(Part):
    """Causal attention with grouped queries."""

    layer = "meshwright.layers.attention:AttentionLayer"
    takes_split_rows = True

    heads: int
    kv_heads: int
    head_width: int
    rotary: Rotary | None = None
    window: int | None = None
    bias: bool | tuple[str, ...] = False
    """True for all four projections, or the names of some."""
    norm: Norm | None = None
    """On queries and keys, before they are rotated."""
    norm_spans_heads: bool = False
    """Whether that norm is over all of a token's heads together, and not over each."""
    query_scale: float = 1.0
    """Scores are multiplied by it, as well as by `head_width ** -0.5`."""

    def parameters(self, width: int) -> Iterator[Parameter]:
        # Q, K and V stay separate matrices, as do the MLP's gate and up. Fusing them is no faster on a CPU.
        embed = {"embed": width}
        heads = {"heads": self.heads, "head": self.head_width}
        kv_heads = {"kv_heads": self.kv_heads, "head": self.head_width}
        for name, outputs in {"query": heads, "key": kv_heads, "value": kv_heads, "output": embed}.items():
            bias = self.bias if isinstance(self.bias, bool) else name in self.bias
            yield from projection(name, heads if name == "output" else embed, outputs, bias, name == "output")
            if self.norm and name in ("query", "key"):
                sizes = outputs if self.norm_spans_heads else {"norm": self.head_width}
                yield from self.norm.parameters(f"{name}_norm", **sizes)

    def flops(self, seen: Seen) -> Any:
        return 4.0 * self.heads * self.head_width * seen(self.window)


@dataclass(frozen=True)
class MLP(Part):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    layer = "meshwright.layers.mlp:MLPLayer"
    is_mixer = False

    width: int
    activation: str | Callable[[Any], Any] = "silu"
    """An elementwise function, or the name of one in `jax.nn`. Its `gelu` is the approximation by tanh."""
    gated: bool = True
    bias: bool = False

    def parameters(self, width: int) -> Iterator[Parameter]:
        for name in ("gate", "up") if self.gated else ("up",):
            yield from projection(name, {"embed": width}, {"mlp": self.width}, self.bias)
        yield from projection("down", {"mlp": self.width}, {"embed": width}, self.bias, is_output=True)


@dataclass(frozen=True)
class Experts(Part):
    """`count` gated MLPs, of which a router chooses `active` for each token, and sums their results."""

    layer = "meshwright.layers.experts:ExpertsLayer"
    is_mixer = False

    count: int
    active: int
    width: int
    shared: MLP | None = None
    """An MLP that every token also goes through."""
    has_bias: bool = False
    """Whether scores are sigmoids, to which a bias is added for the choice alone. If not, a softmax."""
    normalizes: bool = True
    """Whether the chosen experts' scores are divided by their sum."""
    scale: float = 1.0
    """The scores are then multiplied by it."""
    groups: int = 1
    active_groups: int = 1
    """A token's experts lie in this many of the `groups`: those whose two best scores add up to most."""

    def parameters(self, width: int) -> Iterator[Parameter]:
        # The router's outputs have another axis than the experts, since each device needs all the scores.
        routes = {"routes": self.count}
        yield Parameter("router", {"embed": width}, routes, is_projection=True, is_adaptable=False)
        if self.has_bias:
            yield Parameter("router_bias", {}, routes, 0, is_trained=False)
        for each in MLP(self.width).parameters(width):
            yield replace(each, stacks={"experts": self.count}, used_share=self.active / self.count)
        for each in self.shared.parameters(width) if self.shared else ():
            yield replace(each, name=f"shared.{each.name}")
