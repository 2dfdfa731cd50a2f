"""A tokenizer with `data.added_tokens`, and the size of the tables that hold them."""

import math
import re
from collections.abc import Callable, Collection, Sequence

from meshwright.families.config import TABLES, ModelSpec
from meshwright.hub import fetching
from meshwright.hub.chat_format import ChatFormats
from meshwright.hub.fetching import TOKENIZER, TOKENIZER_CONFIG
from meshwright.hub.tokenizer import Tokenizer, byte_tokenizer_files
from meshwright.spec import InputError, JobSpec
from meshwright.spec.model import load_family

_KEY = "data.added_tokens"
_SPECIAL = re.compile(r"<\|.+\|>")
_ROW_MULTIPLE = 64


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """As with transformers' `add_tokens`, a text that is in the vocabulary keeps its id.

    Decoding leaves out special tokens. Those are the ones like `<|tool|>`, and those that end a chat's turn.
    """
    if tokenizer.is_bytes:
        tokenizer = Tokenizer(byte_tokenizer_files() | tokenizer.files)
    if not (new := [token for token in tokens if token not in tokenizer.added]):
        return tokenizer
    special = set(filter(_SPECIAL.fullmatch, new))
    extended = _extended(tokenizer, new, special)
    if "default" in extended.templates and len(special) < len(new):
        closing = ChatFormats(extended).choose(False, None).closing
        if ends := set(extended.added_pattern.findall(closing)).intersection(new) - special:
            return _extended(tokenizer, new, special | ends)
    return extended


def _extended(tokenizer: Tokenizer, tokens: Sequence[str], special: Collection[str]) -> Tokenizer:
    description, size, entries = tokenizer.description(), tokenizer.size, {}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for token in tokens:
        if (number := tokenizer.id_of(token)) is None:
            number, size = size, size + 1
        elif tokenizer.decode([number], with_special=True) != token:
            raise InputError(
                f"{_KEY}: {token!r} is how the tokenizer spells another token, such as a byte, and the two "
                "would share an id. Leave it out."
            )
        entries[number] = {"content": token, **flags, "special": token in special}
    description["added_tokens"] += [{"id": number, **entry} for number, entry in entries.items()]
    files = tokenizer.files | {TOKENIZER: fetching.as_json(description)}
    settings = fetching.parse(_KEY, files, TOKENIZER_CONFIG)
    if listed := settings.get("added_tokens_decoder"):
        listed |= {str(number): entry for number, entry in entries.items()}
        files[TOKENIZER_CONFIG] = fetching.as_json(settings)
    return Tokenizer(files)


def with_room_for(tokenizer: Tokenizer, spec: JobSpec, note: Callable[[str], None]) -> JobSpec:
    """Grows the tables for `data.added_tokens`, and sees to it that they are trained."""
    assert spec.model is not None
    model = load_family(spec.model)
    if (rows := rows_for(tokenizer.size, model)) > model.vocab_size:
        note(f"For data.added_tokens, the tables grow from {model.vocab_size:,} rows to {rows:,}.")
        spec = spec.replace("model", vocab_size=rows)
    if (lora := model.lora) is None:
        return spec
    if lora.train_also is None:
        note("So that data.added_tokens are learnt, model.lora.train_also is [embeddings, output].")
        return spec.replace("model", lora=lora.model_copy(update={"train_also": TABLES}))
    architecture = model.architecture()
    if not architecture.names_in(TABLES) <= architecture.trained_names():
        raise InputError(
            "model.lora.train_also: a frozen table would never learn data.added_tokens. "
            f"Use [{', '.join(sorted({*lora.train_also, *TABLES}))}]."
        )
    return spec


def rows_for(tokens: int, model: ModelSpec) -> int:
    """The `vocab_size` that holds this many tokens.

    A mesh splits a table only along a size that it divides, and what splits the vocabulary divides the
    heads. So the new size keeps those divisors of the old one, and its alignment. No mesh has a say in it.
    """
    multiple = math.gcd(model.vocab_size, math.lcm(_ROW_MULTIPLE, model.heads))
    return max(model.vocab_size, math.ceil(tokens / multiple) * multiple)
