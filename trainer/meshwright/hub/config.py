"""Between `config.json`, as transformers 4 and 5 write it, and the `model` section."""

import json
from typing import Any, NoReturn

from pydantic import ValidationError

from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.spec.model import ModelSpec, RopeScaling

Config = dict[str, Any]

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_GPT2_KEYS = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "max_length": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
}
_LLAMA_KEYS = {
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
_KEYS = {
    "gpt2": _GPT2_KEYS,
    "llama": _LLAMA_KEYS | {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"},
    "mistral": _LLAMA_KEYS,
    "qwen2": _LLAMA_KEYS,
    "qwen3": _LLAMA_KEYS | {"attention_bias": "attention_bias"},
}
# What transformers takes for a key that is left out, where our default is another.
_QWEN = {"num_key_value_heads": 32, "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, Config] = {
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257},
    "llama": {"rms_norm_eps": 1e-6},
    "mistral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "auto_map": (),
    "quantization_config": (),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "dual_chunk_attention_config": (),
    "is_causal": (True,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
"""Settings that change the result, with the values that we compute, besides null."""
_BOUNDS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
_DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def model_of(config: Config) -> ModelSpec:
    if not isinstance(family := config.get("model_type"), str) or family not in _ARCHITECTURES:
        _refuse("model_type", family, f" Use {one_of(_ARCHITECTURES)}.")
    if config.get("architectures") not in (None, [], [_ARCHITECTURES[family]]):
        _refuse("architectures", config["architectures"], f" Use a {_ARCHITECTURES[family]}.")
    for name, supported in _SUPPORTED.items():
        if config.get(name) not in (None, *supported):
            _refuse(name, config[name], " No code is run from a model's folder." * (name == "auto_map"))
    config, keys = _DEFAULTS[family] | config, _KEYS[family]
    for key in ("layers", "width", "heads", "vocab_size", *["mlp_width"] * (family != "gpt2")):
        if config.get(keys[key]) is None:
            raise InputError(f"model.pretrained: its config.json has no {keys[key]}.")
    values = {"family": family} | {ours: config.get(theirs) for ours, theirs in keys.items()}
    try:
        model = ModelSpec.model_validate(values)
        if family == "gpt2":
            return model
        return ModelSpec.model_validate(values | _rope(config) | {"sliding_window": _window(model, config)})
    except ValidationError as failure:
        error = failure.errors()[0]
        _refuse(keys.get(name := str(error["loc"][0]), name), error["input"])


def dropouts_in(config: Config) -> list[str]:
    return [f"{name} {config[name]}" for name in _DROPOUTS if config.get(name)]


def config_of(model: ModelSpec, dtype: str, original: Config) -> Config:
    """In the words that both transformers 4 and 5 read. `original` is the pretrained model's, if any."""
    config: Config = {"architectures": [_ARCHITECTURES[model.family]], "model_type": model.family}
    config |= {theirs: getattr(model, ours) for ours, theirs in _KEYS[model.family].items()}
    config |= {name: original.get(name) for name in _TOKEN_IDS} | {"dtype": dtype, "torch_dtype": dtype}
    if model.family == "gpt2":
        rates = {"attn_pdrop": 0.0, "embd_pdrop": model.dropout, "resid_pdrop": model.dropout}
        return config | rates | {"activation_function": "gelu_new"}
    config |= {"hidden_act": "silu", "rope_theta": model.rope_theta, "rope_scaling": None}
    if scaling := model.rope_scaling:
        config["rope_scaling"] = {"rope_type": scaling.kind, "factor": scaling.factor}
        if bounds := _BOUNDS.get(scaling.kind):
            config["rope_scaling"] |= {
                bounds[0]: scaling.low_frequency_factor,
                bounds[1]: scaling.high_frequency_factor,
                "original_max_position_embeddings": scaling.original_length,
            }
    if model.family != "llama":
        config["sliding_window"] = model.sliding_window
    if model.family.startswith("qwen"):
        config |= {"use_sliding_window": bool(model.sliding_window), "max_window_layers": 0}
    return config


def _rope(config: Config) -> Config:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := config.get(name) or {}, dict):
        _refuse(name, rope)
    rope = {key: value for key, value in rope.items() if value is not None}
    theta = rope.pop("rope_theta", config.get("rope_theta"))
    kind, _ = rope.pop("rope_type", rope.get("type", "default")), rope.pop("type", None)
    if kind not in ("default", "linear", "llama3", "yarn"):
        _refuse(f"{name}.rope_type", kind, " Use default, linear, llama3 or yarn.")
    length = rope.pop("original_max_position_embeddings", config.get("max_position_embeddings"))
    factor, (low, high) = rope.pop("factor", None), (rope.pop(x, None) for x in _BOUNDS.get(kind, ("", "")))
    for key, value in rope.items():
        if (key, value) not in (("partial_rotary_factor", 1), ("truncate", True)):
            _refuse(f"{name}.{key}", value)
    if kind == "default":
        return {"rope_theta": theta}
    length = config.get("original_max_position_embeddings") or length
    values = (kind, factor, low, high, length)
    return {"rope_theta": theta, "rope_scaling": dict(zip(RopeScaling.model_fields, values, strict=True))}


def _window(model: ModelSpec, config: Config) -> Any:
    """All layers must be alike, since they run as one loop."""
    if model.family == "llama" or not (model.family == "mistral" or config.get("use_sliding_window")):
        return None
    if kinds := config.get("layer_types"):
        sliding = str(kinds).count("sliding_attention")
    else:
        full = 0 if model.family == "mistral" else config["max_window_layers"]
        sliding = max(model.layers - full, 0) if isinstance(full, int) else -1
    if config["sliding_window"] and sliding not in (0, model.layers):
        name = "layer_types" if kinds else "max_window_layers"
        _refuse(name, config[name], " Every layer must have the sliding window, or none.")
    return config["sliding_window"] if sliding else None


def _refuse(name: str, value: Any, advice: str = "") -> NoReturn:
    shown = json.dumps(value)[:120]
    raise InputError(
        f"model.pretrained: its config.json has {name}: {shown}, which is not supported.{advice}"
    )
