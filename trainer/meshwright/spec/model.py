"""The `model` section."""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from meshwright.schema.fields import Fraction, Positive, Section, Size, Text
from meshwright.spec.presets import PRESETS

SHAPE_KEYS = (
    "family",
    "layers",
    "width",
    "heads",
    "kv_heads",
    "head_width",
    "mlp_width",
    "vocab_size",
    "tie_embeddings",
    "attention_bias",
    "mlp_bias",
)
"""Those that decide which weights there are."""
ORIGIN_KEYS = ("preset", "pretrained", "revision")

ROTARY = ("llama", "mistral", "qwen2", "qwen3")
FAMILIES_WITH = {
    "attention_bias": ("llama", "qwen3"),
    "mlp_bias": ("llama",),
    "sliding_window": ("mistral", "qwen2", "qwen3"),
    "rope_theta": ROTARY,
    "rope_scaling": ROTARY,
}
"""The keys that only some families have."""

Projection = Literal["query", "key", "value", "output", "gate", "up", "down"]

_PEFT_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "o": "output",
    "gate": "gate",
    "up": "up",
    "down": "down",
}


class RopeScaling(Section):
    """Slows the rotary frequencies, for a longer context."""

    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    """`linear` slows all alike. The others slow only the long waves."""
    factor: Positive
    """How much slower the slowest frequencies turn."""
    low_frequency_factor: Positive = 1.0
    """Waves that turn fewer times than this in `original_length` are stretched in full."""
    high_frequency_factor: Positive = Field(default_factory=lambda x: 32.0 if x["kind"] == "yarn" else 4.0)
    """Waves that turn more times than this are left alone. Default: 4, or 32 for `yarn`."""
    original_length: Size = 8192
    """The context length before stretching."""

    @property
    def amplitude(self) -> float:
        """YaRN makes queries and keys longer."""
        return 1 + 0.1 * math.log(self.factor) if self.kind == "yarn" and self.factor > 1 else 1.0


class LoraSpec(Section):
    """Trains a low-rank update to some matrices, and freezes all else."""

    rank: Size = 16
    """The update's inner size."""
    alpha: Positive = Field(default_factory=lambda lora: 2.0 * lora["rank"])
    """The update is scaled by `alpha / rank`. Default: twice the rank."""
    targets: Annotated[tuple[Projection, ...], Field(min_length=1, fail_fast=True)] | None = None
    """Of `query`, `key`, `value`, `output`, `gate`, `up` and `down`, or `q_proj` and so on. Default: all."""

    @field_validator("targets", mode="before")
    @classmethod
    def _in_our_words(cls, targets: Any) -> Any:
        names = (str(name) for name in (targets if isinstance(targets, list | tuple) else [targets]))
        return sorted({_PEFT_NAMES.get(name.removesuffix("_proj"), name) for name in names})


class ModelSpec(Section):
    """The architecture, and the weights to start from. `checkpoint.start_from` gives the keys left out."""

    preset: Literal["gpt2-124m", "llama3.2-1b", "llama3.1-8b", "llama3.1-70b"] | None = None
    """A published architecture, with random weights. Keys beside it override it."""
    pretrained: Text | None = None
    """A Hugging Face name or folder. It gives the architecture, the weights and the default tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit of `pretrained`. A job stays with the commit that it began with."""
    family: Literal["llama", "gpt2", "mistral", "qwen2", "qwen3"] = "llama"
    """See [models](models.md)."""
    layers: Size = 4
    """Transformer blocks."""
    width: Size = 128
    """The size of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = Field(default_factory=lambda model: model["heads"])
    """Key and value heads. Default: `heads`."""
    head_width: Size = Field(default_factory=lambda model: model["width"] // model["heads"])
    """The size of a head. Default: `width / heads`."""
    mlp_width: Size = Field(
        default_factory=lambda x: 4 * x["width"] if x["family"] == "gpt2" else -(-x["width"] // 12) * 32
    )
    """The MLP's inner size. Default: 8/3 of `width`, rounded up to a multiple of 32; for `gpt2`, 4 times."""
    vocab_size: Size = 256
    """Rows of the embedding table. With a `data.tokenizer`, the default is its size."""
    tie_embeddings: bool = Field(default_factory=lambda model: model["family"] == "gpt2")
    """Whether the output layer uses the embedding table. Default: only for `gpt2`."""
    attention_bias: bool = False
    """Biases on attention's four projections, for `llama` and `qwen3`."""
    mlp_bias: bool = False
    """Biases in the MLP, for `llama`."""
    max_length: Size | None = Field(default_factory=lambda model: 1024 if model["family"] == "gpt2" else None)
    """The context length. For `gpt2` it is the rows of the position table, by default 1024."""
    sliding_window: Size | None = None
    """How many tokens each one sees, itself included. Not for `llama` and `gpt2`."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    norm_epsilon: Positive = 1e-5
    """Added to the variance in each norm."""
    dropout: Fraction = 0.0
    """On what attention and the MLP add to the residual stream, and for `gpt2` on the embeddings."""
    lora: LoraSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("preset"), str):
            return values
        filled = dict(values)
        for key, value in PRESETS.get(values["preset"].lower(), {}).items():
            if filled.get(key) is None:
                filled[key] = value
            elif isinstance(value, dict) and isinstance(filled[key], dict):
                filled[key] = value | filled[key]
        return filled

    @property
    def awaits_config(self) -> bool:
        """Whether a pretrained model's files are still unread, so that only the given keys mean anything."""
        return bool(self.pretrained) and not self.has_sizes

    @property
    def has_sizes(self) -> bool:
        return self.model_fields_set >= {*SHAPE_KEYS, "rope_theta"}

    @property
    def shape_keys(self) -> tuple[str, ...]:
        """GPT-2 has a weight for each position."""
        return (*SHAPE_KEYS, "max_length") if self.family == "gpt2" else SHAPE_KEYS

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each of a block's projections."""
        width, mlp = self.width, self.mlp_width
        heads, kv_heads = self.heads * self.head_width, self.kv_heads * self.head_width
        attention = {"query": (width, heads), "key": (width, kv_heads), "value": (width, kv_heads)}
        gate = {} if self.family == "gpt2" else {"gate": (width, mlp)}
        return attention | {"output": (heads, width), **gate, "up": (width, mlp), "down": (mlp, width)}

    def sizes_of(self, logical_axes: Collection[str]) -> dict[str, int]:
        """The sizes that a mesh must divide to split these axes, by key: `{"model.heads": 6}`."""
        keys = {"heads": "heads", "mlp": "mlp_width", "embed": "width"}
        return {f"model.{key}": getattr(self, key) for axis, key in keys.items() if axis in logical_axes}

    def has_bias(self, projection: str) -> bool:
        if self.family in ("gpt2", "qwen2"):
            return self.family == "gpt2" or projection in ("query", "key", "value")
        return self.mlp_bias if projection in ("gate", "up", "down") else self.attention_bias

    @property
    def adapted(self) -> tuple[str, ...]:
        """The projections that have a low-rank update."""
        return tuple(name for name in self.matrices if self.lora and name in (self.lora.targets or [name]))

    @property
    def layer_weights(self) -> int:
        """The number of weights in one block's matrices."""
        return sum(inputs * outputs for inputs, outputs in self.matrices.values())

    @property
    def parameter_count(self) -> int:
        """Without LoRA's."""
        is_gpt2 = self.family == "gpt2"
        rows = (1 if self.tie_embeddings else 2) * self.vocab_size + is_gpt2 * (self.max_length or 0)
        biases = sum(outputs for name, (_, outputs) in self.matrices.items() if self.has_bias(name))
        norm = self.width * (1 + is_gpt2)
        block = self.layer_weights + biases + 2 * norm + 2 * self.head_width * (self.family == "qwen3")
        return rows * self.width + self.layers * block + norm

    @property
    def lora_count(self) -> int:
        rank = self.lora.rank if self.lora else 0
        return self.layers * rank * sum(sum(self.matrices[name]) for name in self.adapted)

    def flops_per_token(self, sequence_length: int, attended: float | None = None) -> float:
        """Forward and backward, without rematerialization.

        `attended` is the mean number of keys that a token sees. The default is for one document a row.
        """
        matrices = self.layers * self.layer_weights + self.vocab_size * self.width
        window = min(self.sliding_window or sequence_length, sequence_length)
        attended = window * (1 - window / sequence_length / 2) if attended is None else attended
        attention = 2 * self.layers * self.heads * self.head_width * attended
        return (4.0 if self.lora else 6.0) * matrices + 6.0 * (self.lora_count + attention)
