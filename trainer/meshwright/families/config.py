"""The `model` section: the keys that all families share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_serializer

from meshwright.schema.fields import Fraction, Natural, NonNegative, Positive, Section, Size, Text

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
"""The keys that decide which weights there are."""
ORIGIN_KEYS = ("preset", "pretrained", "revision")
OPTIONAL_KEYS = ("attention_bias", "mlp_bias", "sliding_window", "rope_theta", "rope_scaling", "experts")
"""The shared keys that a family may do without."""
EXPERT_SHAPE_KEYS = ("count", "width", "shared", "balance")
"""The keys of `experts` that decide which weights there are."""

_PEFT_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "o": "output",
    "w1": "gate",
    "w2": "down",
    "w3": "up",
    "q_a": "query_down",
    "q_b": "query_up",
    "kv_a_proj_with_mqa": "kv_down",
    "kv_b": "kv_up",
}

Whole = Literal["embeddings", "output", "norms"]
"""The weights that LoRA can train whole."""
TABLES: tuple[Whole, ...] = ("embeddings", "output")
_WHOLE_NAMES = {
    **dict.fromkeys(("embedding", "embed_tokens", "wte"), "embeddings"),
    **dict.fromkeys(("unembedding", "output_table", "lm_head"), "output"),
    "norm": "norms",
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


class ExpertsSpec(Section):
    """Replaces the MLP with a [mixture of experts](../guides/experts.md), which drops no token."""

    count: Annotated[Size, Field(le=4096)] = 8
    """Experts in a layer."""
    active: Size = 2
    """How many of them each token goes to."""
    width: Size | None = None
    """An expert's inner size. Default: `mlp_width`."""
    shared: Annotated[Natural, Field(le=4096)] = 0
    """Further experts that every token goes to."""
    balance: Literal["loss", "bias"] = "loss"
    """What evens out the experts' loads: an auxiliary loss, or a bias on the router's choice."""
    balance_weight: NonNegative = Field(default_factory=lambda x: 0.01 if x["balance"] == "loss" else 0.001)
    """The loss's weight, or how far a bias moves in a step. 0 turns it off. Default: 0.01, or 0.001."""


class LoraSpec(Section):
    """Trains a low-rank update to some matrices, and freezes all else."""

    rank: Size = 16
    """The update's inner size."""
    alpha: Positive = Field(default_factory=lambda lora: 2.0 * lora["rank"])
    """The update is scaled by `alpha / rank`. Default: twice the rank."""
    targets: Annotated[tuple[Text, ...], Field(min_length=1, fail_fast=True)] | None = None
    """Of `query`, `key`, `value`, `output`, `gate`, `up` and `down`, or `q_proj` and so on. Default: all."""
    base: Literal["auto", "f32", "bf16", "f16", "int8", "nf4"] = "auto"
    """How the [frozen weights](models.md#frozen-weights) are stored. `auto` keeps their own type."""
    train_also: Annotated[tuple[Whole, ...], Field(fail_fast=True)] | None = None
    """Weights to [train whole](models.md#training-tables-and-norms-too), in f32, beside the updates."""
    adapter: Text | None = None
    """A [PEFT adapter](models.md#starting-from-a-peft-adapter) to start from, as a folder or a Hub name."""
    adapter_revision: Text | None = None
    """A branch, tag or commit of `adapter`."""

    @field_validator("targets", mode="before")
    @classmethod
    def _in_our_words(cls, targets: Any) -> Any:
        listed = targets if isinstance(targets, list | tuple) else [targets]
        return sorted({projection_name(str(name)) for name in listed})

    @field_validator("train_also", mode="before")
    @classmethod
    def _by_our_names(cls, names: Any) -> Any:
        listed = (str(name).lower() for name in (names if isinstance(names, list | tuple) else [names]))
        return sorted({_WHOLE_NAMES.get(name, name) for name in listed})

    @model_serializer(mode="wrap")
    def _without_open_keys(self, handler: Any) -> Any:
        """Preparing decides these from files, so their defaults must not come to look as if given."""
        open_keys = {"base", "rank", "alpha"} if self.adapter else {"base"}
        return {k: v for k, v in handler(self).items() if k not in open_keys - self.model_fields_set}


def projection_name(name: str) -> str:
    """Our name for one of PEFT's: `q_proj` is `query`, and `up_proj` is `up`."""
    name = name.lower().removesuffix("_proj")
    return _PEFT_NAMES.get(name, name)


def overridden(section: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A section within `model`, as a preset, a config or a checkpoint has it, with the job's keys on top."""
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("balance") not in (None, section.get("balance")):  # The weight means something else now.
        section = {key: value for key, value in section.items() if key != "balance_weight"}
    return section | given


class ModelSpec(Section):
    """The architecture, and the weights to start from. `checkpoint.start_from` gives the keys left out."""

    # The section has this class only until its family's class is at hand, which then checks the extra keys.
    model_config = ConfigDict(extra="allow")
    shape_keys: ClassVar[tuple[str, ...]] = SHAPE_KEYS

    preset: Text | None = None
    """A published architecture, with random weights. Keys beside it override it."""
    pretrained: Text | None = None
    """A Hugging Face name or folder. It gives the architecture, the weights and the default tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit of `pretrained`. A job stays with the commit that it began with."""
    family: Text = "llama"
    """A [built-in family](models.md), which may have keys and defaults of its own, or `module:Name`."""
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
    mlp_width: Size = Field(default_factory=lambda model: -(-model["width"] // 12) * 32)
    """The MLP's inner size. Default: 8/3 of `width`, rounded up to a multiple of 32."""
    vocab_size: Size = 256
    """Rows of the embedding table. With a `data.tokenizer`, the default is its size. Added tokens grow it."""
    tie_embeddings: bool = False
    """Whether the output layer uses the embedding table."""
    attention_bias: bool = False
    """Biases on attention's four projections."""
    mlp_bias: bool = False
    """Biases in the MLP."""
    max_length: Size | None = None
    """The context length. Where positions are learnt, it is the number of rows in their table."""
    sliding_window: Size | None = None
    """How many tokens each one sees, itself included."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    norm_epsilon: Positive = 1e-5
    """Added to the variance in each norm."""
    dropout: Fraction = 0.0
    """On what attention and the MLP add to the residual stream."""
    experts: ExpertsSpec | None = None
    lora: LoraSpec | None = None

    def value_of(self, key: str) -> Any:
        """Of a key such as `width` or `experts.count`. It is None within a section that is left out."""
        section, _, inner = key.partition(".")
        value = getattr(self, section)
        return value and getattr(value, inner) if inner else value

    @property
    def expert_width(self) -> int:
        return (self.experts and self.experts.width) or self.mlp_width

    def expert_shapes(self) -> dict[str, Any]:
        """The values of the `EXPERT_SHAPE_KEYS`. Empty for a model with no experts."""
        if self.experts is None:
            return {}
        return {key: getattr(self.experts, key) for key in EXPERT_SHAPE_KEYS} | {"width": self.expert_width}

    @property
    def is_users_own(self) -> bool:
        """Whether the family is `module:Name`, which only a worker or an explicit `--code` may import."""
        return ":" in self.family

    @property
    def awaits_config(self) -> bool:
        """Whether a pretrained model's files are still unread, so that only the given keys mean anything."""
        return bool(self.pretrained) and not self.has_sizes

    @property
    def has_sizes(self) -> bool:
        return self.model_fields_set >= {*SHAPE_KEYS, "rope_theta"}
