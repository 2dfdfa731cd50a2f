"""How a family says what transformers calls its settings and tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from meshwright.families.config import RopeScaling
from meshwright.schema.errors import InputError

Config = dict[str, Any]

KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "max_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
}
"""Our keys, and their usual names in `config.json`."""

EXPERT_KEYS = {
    "experts.count": "num_local_experts",
    "experts.active": "num_experts_per_tok",
    "experts.balance_weight": "router_aux_loss_coef",
}
"""The same for a family whose experts are balanced by the auxiliary loss."""

TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "input_layernorm.weight",
    "attention.query": "self_attn.q_proj.weight",
    "attention.key": "self_attn.k_proj.weight",
    "attention.value": "self_attn.v_proj.weight",
    "attention.output": "self_attn.o_proj.weight",
    "attention.query_norm": "self_attn.q_norm.weight",
    "attention.key_norm": "self_attn.k_norm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
    "experts_norm": "post_attention_layernorm.weight",
    "experts.router": "mlp.gate.weight",
    "experts.router_bias": "mlp.gate.e_score_correction_bias",
    "experts.gate": "mlp.experts.{}.gate_proj.weight",
    "experts.up": "mlp.experts.{}.up_proj.weight",
    "experts.down": "mlp.experts.{}.down_proj.weight",
    "experts.shared.gate": "mlp.shared_experts.gate_proj.weight",
    "experts.shared.up": "mlp.shared_experts.up_proj.weight",
    "experts.shared.down": "mlp.shared_experts.down_proj.weight",
    "final_norm": "model.norm.weight",
    "unembedding": "lm_head.weight",
}
"""Our weights, and the usual names of their tensors.

A block's are named within their layer. `{}` is an expert's number.
"""

FUSED_TENSORS = {
    "experts.router": "mlp.gate.weight",
    "experts.gate": "mlp.experts.gate_up_proj",
    "experts.up": "mlp.experts.gate_up_proj",
    "experts.down": "mlp.experts.down_proj",
}
"""How transformers 5 holds experts in memory, and saves them with `save_original_format=False`."""

_BOUNDS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


@dataclass(frozen=True)
class HuggingFace:
    model_type: str
    class_name: str
    keys: Mapping[str, str] = field(default_factory=lambda: KEYS)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for a setting that is left out, where our default is another."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=lambda: {"hidden_act": ("silu", "swish")})
    """Settings that change the result, each with the values that we compute. An export has the first."""
    accepted: tuple[str, ...] = ()
    """Settings that are refused in other families, and that this one reads or may pass over."""
    tensors: Mapping[str, str] = field(default_factory=lambda: TENSORS)
    """Weights that have one tensor lie side by side in it. `NAME_bias` is the `.bias` beside `NAME`."""
    layer_prefix: str = "model.layers.{}."
    transposed: bool = True
    """Whether a projection is stored with its outputs first, as by `torch.nn.Linear`."""
    multimodal: tuple[str, str] | None = None
    """The type and class of checkpoints that hold this model beside a vision tower, which is left out."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names that a config may have for a setting, each with the name that `keys` uses."""
    fused_tensors: Mapping[str, str] = field(default_factory=dict)
    """What takes the place of some `tensors` in a folder that has one tensor for all of a layer's experts."""
    has_prediction_layer: bool = False
    """Whether a folder may hold one more layer, which predicts a second token and is left out."""
    imposed_tokenizer: Mapping[str, Any] | None = None
    """The parts of `tokenizer.json` that transformers uses for this type, whatever a folder has there."""


def refuse(name: str, value: Any, advice: str = "") -> NoReturn:
    """For a setting in `config.json` that we would compute differently."""
    problem = f"its config.json has {name}: {json.dumps(value)[:120]}, which is not supported."
    raise InputError(f"model.pretrained: {problem} {advice}".rstrip())


def layers_of_type(config: Config, wanted: str, other: str) -> list[int] | None:
    """The layers that `layer_types` calls `wanted`, or None if the config has no such list."""
    if (kinds := config.get("layer_types")) is None:
        return None
    is_whole = isinstance(kinds, list) and len(kinds) == config["num_hidden_layers"]
    if not is_whole or any(kind not in (wanted, other) for kind in kinds):
        refuse("layer_types", kinds, f"Use {wanted} or {other} for each layer.")
    return [number for number, kind in enumerate(kinds) if kind == wanted]


def read_rope(config: Config) -> Config:
    """`rope_theta` and `rope_scaling`, from the settings of transformers 4 or 5."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := config.get(name) or {}, dict):
        refuse(name, rope)
    rope = {key: value for key, value in rope.items() if value is not None}
    theta = rope.pop("rope_theta", config.get("rope_theta"))
    kind, _ = rope.pop("rope_type", rope.get("type", "default")), rope.pop("type", None)
    if kind not in ("default", "linear", "llama3", "yarn"):
        refuse(f"{name}.rope_type", kind, "Use default, linear, llama3 or yarn.")
    length = rope.pop("original_max_position_embeddings", config.get("max_position_embeddings"))
    factor, (low, high) = rope.pop("factor", None), (rope.pop(x, None) for x in _BOUNDS.get(kind, ("", "")))
    for key, value in rope.items():
        if (key, value) not in (("partial_rotary_factor", 1), ("truncate", True)):
            refuse(f"{name}.{key}", value)
    if kind == "default":
        return {"rope_theta": theta}
    values = (kind, factor, low, high, config.get("original_max_position_embeddings") or length)
    return {"rope_theta": theta, "rope_scaling": dict(zip(RopeScaling.model_fields, values, strict=True))}


def write_rope(theta: float, scaling: RopeScaling | None) -> Config:
    if scaling is None:
        return {"rope_theta": theta, "rope_scaling": None}
    rope: Config = {"rope_type": scaling.kind, "factor": scaling.factor}
    if bounds := _BOUNDS.get(scaling.kind):
        rope |= zip(bounds, (scaling.low_frequency_factor, scaling.high_frequency_factor), strict=True)
        rope["original_max_position_embeddings"] = scaling.original_length
    return {"rope_theta": theta, "rope_scaling": rope}


def window_of_all_layers(config: Config, first: Any) -> Any:
    """For a family whose layers are all alike. Without `layer_types`, windows begin at the layer `first`."""
    layers = config["num_hidden_layers"]
    listed = layers_of_type(config, "sliding_attention", "full_attention")
    sliding = len(listed) if listed is not None else max(layers - first, 0) if isinstance(first, int) else -1
    if config["sliding_window"] and sliding not in (0, layers):
        name = "max_window_layers" if listed is None else "layer_types"
        refuse(name, config[name], "Every layer must have the sliding window, or none.")
    return config["sliding_window"] if sliding else None
