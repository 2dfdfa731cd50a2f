"""Qwen2 has Llama's block with biases on queries, keys and values. Qwen3 has norms on queries and keys."""

from meshwright.families import Architecture, Attention, Family, HuggingFace, Norm, Sublayer
from meshwright.families.hugging_face import Config, read_rope, window_of_all_layers, write_rope

_DEFAULTS = {"num_key_value_heads": 32, "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TOKENIZER = {
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ],
    },
    "decoder": {"type": "ByteLevel"},
    "model": {
        "type": "BPE",
        **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
        **dict.fromkeys(("byte_fallback", "ignore_merges")),
    },
}


class _Qwen(Family):
    def _with(self, attention: Attention) -> Architecture:
        norm = Norm(self.norm_epsilon)
        block = (Sublayer("attention", attention, norm), self.feed_forward(norm))
        return Architecture(self, (block,), norm)

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        slides = config.get("use_sliding_window")
        window = window_of_all_layers(config, config["max_window_layers"]) if slides else None
        return read_rope(config) | {"sliding_window": window}

    def to_hf(self) -> Config:
        window = {"use_sliding_window": bool(self.sliding_window), "max_window_layers": 0}
        return write_rope(self.rope_theta, self.rope_scaling) | window


class Qwen2(_Qwen):
    optional_keys = ("sliding_window", "rope_theta", "rope_scaling")
    hugging_face = HuggingFace("qwen2", "Qwen2ForCausalLM", defaults=_DEFAULTS, imposed_tokenizer=_TOKENIZER)

    def architecture(self) -> Architecture:
        return self._with(self.attention(bias=("query", "key", "value")))


class Qwen3(_Qwen):
    optional_keys = ("attention_bias", "sliding_window", "rope_theta", "rope_scaling", "experts")
    hugging_face = HuggingFace("qwen3", "Qwen3ForCausalLM", defaults=_DEFAULTS | {"head_dim": 128})

    def architecture(self) -> Architecture:
        return self._with(self.attention(norm=Norm(self.norm_epsilon)))
