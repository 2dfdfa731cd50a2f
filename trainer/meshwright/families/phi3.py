"""Phi-3, Phi-3.5 and Phi-4: Llama's block with LongRoPE, stored with its projections joined."""

import dataclasses
import math
from typing import Annotated

from pydantic import Field

from meshwright.families import (
    MLP,
    TENSORS,
    Architecture,
    Config,
    Family,
    HuggingFace,
    InputError,
    Norm,
    Rotary,
    Sublayer,
    refuse,
)
from meshwright.schema.fields import Positive, Section, Size

_LONG_ROPE = {
    "short_factors": "short_factor",
    "long_factors": "long_factor",
    "original_length": "original_max_position_embeddings",
    "amplitude": "attention_factor",
}


class LongRope(Section):
    """Slows each rotary frequency by a factor of its own."""

    short_factors: tuple[Positive, ...]
    """One for each pair of rotated features."""
    long_factors: tuple[Positive, ...]
    """The same, for a document of more than `original_length` tokens."""
    original_length: Annotated[Size, Field(ge=2)] = 4096
    """The context length before stretching."""
    amplitude: Positive = 1.0
    """The rotated features are multiplied by it."""


def _usual_amplitude(factor: float, original_length: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(original_length)) if factor > 1 else 1.0


class Phi3(Family):
    rotary_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each head's features that is rotated."""
    long_rope: LongRope | None = None
    """In place of `rope_scaling`: `short_factors`, `long_factors`, `original_length` and `amplitude`."""

    optional_keys = ("sliding_window", "rope_theta")
    hugging_face = HuggingFace(
        "phi3",
        "Phi3ForCausalLM",
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        # The published folders name code of their own, which transformers does not need either.
        accepted=("auto_map", "partial_rotary_factor"),
        tensors=TENSORS
        | dict.fromkeys(("attention.query", "attention.key", "attention.value"), "self_attn.qkv_proj.weight")
        | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj.weight"),
    )

    def architecture(self) -> Architecture:
        norm, rotary = Norm(self.norm_epsilon), Rotary(self._rotated, self.rope_theta)
        if long := self.long_rope:
            rotary = dataclasses.replace(
                rotary,
                amplitude=long.amplitude,
                slowdowns=long.short_factors,
                long_slowdowns=long.long_factors,
                long_after=long.original_length,
            )
        attention = Sublayer("attention", self.attention(rotary=rotary), norm)
        return Architecture(self, ((attention, Sublayer("mlp", MLP(self.mlp_width), norm)),), norm)

    @property
    def _rotated(self) -> int:
        return int(self.head_width * self.rotary_fraction)

    def check(self) -> None:
        if self.rotary_fraction < 1 and (self._rotated % 2 or not self._rotated):
            raise InputError(
                f"model.rotary_fraction: it rotates {self._rotated} of {self.head_width} features. "
                "Use a share that gives an even number above 0."
            )
        long, pairs = self.long_rope, self._rotated // 2
        if long and not len(long.short_factors) == len(long.long_factors) == pairs:
            raise InputError(f"model.long_rope: give {pairs} short_factors and {pairs} long_factors.")

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        if not isinstance(given := config.get(name) or {}, dict):
            refuse(name, given)
        rope = config | given
        keys = {"rope_theta": rope.get("rope_theta"), "rotary_fraction": rope.get("partial_rotary_factor")}
        if (kind := given.get("rope_type", given.get("type", "default"))) == "default":
            return keys
        if kind not in ("longrope", "su", "yarn"):  # Early configs call LongRoPE by the other two names.
            refuse(f"{name}.rope_type", kind, "Use default or longrope.")
        # The length at the top level wins, as in transformers.
        long: Config = {ours: config.get(theirs) or given.get(theirs) for ours, theirs in _LONG_ROPE.items()}
        try:
            factor = given.get("factor") or config["max_position_embeddings"] / long["original_length"]
            long["amplitude"] = long["amplitude"] or _usual_amplitude(factor, long["original_length"])
        except (TypeError, ValueError, ZeroDivisionError):
            refuse(name, given)
        return keys | {"long_rope": long}

    def to_hf(self) -> Config:
        config: Config = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.rotary_fraction}
        if long := self.long_rope:
            values = long.model_dump(mode="json")
            rope = {theirs: values[ours] for ours, theirs in _LONG_ROPE.items()}
            config["original_max_position_embeddings"] = rope.pop("original_max_position_embeddings")
            factor = (self.max_length or 0) / long.original_length
            if self.max_length and long.amplitude == _usual_amplitude(factor, long.original_length):
                del rope["attention_factor"]  # transformers 4 refuses this key.
            config["rope_scaling"] = {"type": "longrope", **rope}
        return config
