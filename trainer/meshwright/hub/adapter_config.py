"""What a PEFT adapter's `adapter_config.json` asks for, and the refusal of what we do not compute."""

import json
import math
from dataclasses import dataclass
from typing import Any, NoReturn

from meshwright.hub.fetching import ADAPTER_CONFIG
from meshwright.spec import InputError

KEY = "model.lora.adapter"
MERGE = "Merge it with PEFT, and give the result as model.pretrained."

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    # The other ways, such as PiSSA and LoftQ, also change the base model's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    # The tensors show what these chose.
    *("target_modules", "exclude_modules", "modules_to_save", "ensure_weight_tying", "fan_in_fan_out"),
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    # These have a value even where the option that they belong to is off.
    *("megatron_core", "qalora_group_size", "layers_pattern", "eva_config", "runtime_config"),
}
"""Any other option is refused if it is on, so that one from a later PEFT is not passed over."""


@dataclass(frozen=True)
class AdapterConfig:
    rank: int
    alpha: float
    """So that the update is scaled by `alpha / rank`."""
    joined: dict[str, int]
    """The modules in which several updates of that rank lie side by side, with their number."""
    ties_tables: bool
    dropout: Any
    base: Any


def read_config(config: dict[str, Any]) -> AdapterConfig:
    for name, values in _SUPPORTED.items():
        if config.get(name) not in values:
            refuse_option(name, config.get(name))
    for name, value in config.items():
        is_on = bool(value) or (name == "layers_to_transform" and value == 0)
        if is_on and name not in _UNDERSTOOD and name not in _SUPPORTED:
            refuse_option(name, value)
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if type(rank) is not int or rank < 1:
        refuse_option("r", rank)
    if type(alpha) not in (int, float) or not 0 < alpha < math.inf:
        refuse_option("lora_alpha", alpha)
    # Our export joins the updates to the parts of one matrix, and multiplies its rank and alpha to suit.
    ranks, alphas, joined = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}, {}
    if ranks and (config.get("use_rslora") or not isinstance(ranks, dict) or not isinstance(alphas, dict)):
        refuse_option("rank_pattern", ranks)
    for module, value in ranks.items():
        if type(value) is not int or value % rank or alphas.get(module) != value // rank * alpha:
            refuse_option("rank_pattern", ranks)
        joined[module] = value // rank
    if alphas and not (isinstance(alphas, dict) and alphas.keys() == joined.keys()):
        refuse_option("alpha_pattern", alphas)
    return AdapterConfig(
        rank,
        alpha * math.sqrt(rank) if config.get("use_rslora") else float(alpha),
        joined,
        bool(config.get("ensure_weight_tying")),
        config.get("lora_dropout"),
        config.get("base_model_name_or_path"),
    )


def refuse_option(name: str, value: Any) -> NoReturn:
    setting = f"{json.dumps(name)[1:-1][:80]}: {json.dumps(value)[:120]}"
    raise InputError(f"{KEY}: its {ADAPTER_CONFIG} has {setting}, which is not supported. {MERGE}")
