"""An export's tokenizer: the files with which `AutoTokenizer` gives the tokens that training used."""

from collections.abc import Mapping
from typing import Any

from meshwright.families import HuggingFace
from meshwright.hub import fetching
from meshwright.hub.fetching import NAMED_TEMPLATES, TEMPLATE, TOKENIZER_CONFIG
from meshwright.hub.tokenizer import Tokenizer

_KEY = "SOURCE"
_IGNORED_SETTINGS = ("auto_map", "split_special_tokens", "fix_mistral_regex")
"""With these, transformers departs from `tokenizer.json`. Training does not."""
_IMPOSED_END = "<|endoftext|>"
"""The class that transformers imposes adds this token where a tokenizer lacks it."""

_PLAIN_MODULE = "tokenization_plain"
_PLAIN_SOURCE = b'''\
"""Follows tokenizer.json. Naming it in auto_map keeps transformers from putting other rules in its place."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def served_files(
    tokenizer: Tokenizer, names: HuggingFace, variables: Mapping[str, Any] | None
) -> dict[str, bytes]:
    """`variables` are the job's `data.chat_template_kwargs`, which become the templates' defaults."""
    if tokenizer.is_bytes:
        return tokenizer.files
    files, description = dict(tokenizer.files), tokenizer.description()
    settings = fetching.parse(_KEY, files, TOKENIZER_CONFIG)
    settings = {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}
    # Transformers puts this list before tokenizer.json's. With none, it prefers special_tokens_map.json too.
    settings["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in description["added_tokens"]
    }
    imposed = names.imposed_tokenizer
    follows_imposed = imposed and _has(description, imposed) and _IMPOSED_END in tokenizer.added
    if imposed is not None and (not follows_imposed or settings.get("add_prefix_space")):
        # A folder that names a class of its own is spared. Transformers runs that class only with
        # `trust_remote_code`, and otherwise takes the plain one, which is the same.
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_PLAIN_MODULE}.PlainTokenizer"]}
        files[f"{_PLAIN_MODULE}.py"] = _PLAIN_SOURCE
    if variables:
        settings.pop("chat_template", None)
        for name, template in tokenizer.templates.items():
            file = TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}{name.replace('/', '_')}.jinja"
            files[file] = (_defaults(variables) + template).encode()
    return files | {TOKENIZER_CONFIG: fetching.as_json(settings)}


def differences(tokenizer: Tokenizer) -> list[str]:
    """A warning if transformers will match texts whole that training did not. No setting turns that off."""
    if tokenizer.is_bytes:
        return []
    named: list[Any] = list(tokenizer.special.values())
    settings = fetching.parse(_KEY, tokenizer.files, TOKENIZER_CONFIG)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or ()
        named += listed.values() if isinstance(listed, dict) else listed
    texts = {each.get("content") if isinstance(each, dict) else each for each in named}
    if not (unknown := sorted(text for text in texts if text and text not in tokenizer.added)):
        return []
    return [
        f"Warning: transformers will tokenize {', '.join(map(repr, unknown[:5]))} otherwise than training "
        "did. The tokenizer's settings name each as a special token, and its tokenizer.json does not, so "
        "training took it for ordinary text. If your texts or your chat template spell one out, list it in "
        "data.added_tokens and train again."
    ]


def _has(found: Any, wanted: Any) -> bool:
    """Whether `found` has all that `wanted` says. None stands for any value that turns a setting off."""
    if isinstance(wanted, Mapping):
        return isinstance(found, dict) and all(_has(found.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_has, found, wanted))
    return not found if wanted is None else found == wanted


def _defaults(variables: Mapping[str, Any]) -> str:
    """Jinja reads Python's literals, and drops the line end after each tag."""
    return "".join(
        f"{{% set {name} = {name} | default({value!r}) %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    )
