"""Tokenizers: bytes, and Hugging Face's `tokenizer.json` under version 0 or 1 of its library."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.hub import fetching
from meshwright.hub.fetching import (
    CONFIG,
    NAMED_TEMPLATES,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from meshwright.spec import InputError
from meshwright.spec.data import BYTES

_KEY = "data.tokenizer"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_LEAD = "\ufdd0"
"""A Unicode noncharacter, so no token merges it with the text that follows."""


class Tokenizer:
    """Made of a folder's files, parsed on first use. With no `tokenizer.json`, a token is a byte."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.is_bytes = TOKENIZER not in files

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files,)

    @classmethod
    def load(cls, key: str, name: str, revision: str | None = None) -> "Tokenizer":
        if name == BYTES:
            return cls({})
        if os.path.isabs(name) and not os.path.isdir(name):
            if (path := Path(name)).name != TOKENIZER or not path.exists():
                return cls({TOKENIZER: fetching.read_file(key, path)})
            name = str(path.parent)
        names = (*fetching.TOKENIZER_FILES, CONFIG)
        files = fetching.read_files(key, fetching.fetch(key, name, revision, names), names)
        if TOKENIZER not in files:
            raise InputError(
                f"{key}: {name} has no {TOKENIZER}. Have transformers write one with `save_pretrained`, or "
                "name another tokenizer in data.tokenizer."
            )
        return cls(files)

    @functools.cached_property
    def digest(self) -> str:
        parts = [(name, hashlib.sha256(content).hexdigest()) for name, content in sorted(self.files.items())]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @functools.cached_property
    def size(self) -> int:
        return 256 if self.is_bytes else max(self._library.get_vocab().values()) + 1

    @property
    def vocabulary(self) -> dict[int, str]:
        """Each id's token, as `tokenizer.json` spells it."""
        library = (Tokenizer(byte_tokenizer_files()) if self.is_bytes else self)._library
        return {number: token for token, number in library.get_vocab().items()}

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. As in transformers, template files override those in the config."""
        names = {name: Path(name).stem for name in self.files if name.startswith(NAMED_TEMPLATES)}
        if TEMPLATE in self.files:
            names[TEMPLATE] = "default"
        if names:
            return {name: self.files[file].decode(errors="replace") for file, name in names.items()}
        found = fetching.parse(_KEY, self.files, TOKENIZER_CONFIG).get("chat_template") or {}
        if isinstance(found, list):
            return {each["name"]: each["template"] for each in found}
        return found if isinstance(found, dict) else {"default": found}

    @functools.cached_property
    def added(self) -> dict[str, bool]:
        """The tokens that are matched whole wherever they are spelt, and whether each is special."""
        tokens = [] if self.is_bytes else self.description()["added_tokens"]
        return {token["content"]: token["special"] for token in tokens}

    @functools.cached_property
    def added_pattern(self) -> re.Pattern[str]:
        """Matches the added tokens that are not just white space."""
        return any_of(self.added)

    @functools.cached_property
    def special(self) -> dict[str, str]:
        """The text of `eos_token`, `bos_token` and their like."""
        found: dict[str, Any] = {}
        if not self.is_bytes:
            usual = [text for text in _USUAL_ENDS if self.id_of(text) is not None]
            found["eos_token"] = next(iter(usual), None)
            for name in ("bos_token", "eos_token"):
                number = fetching.parse(_KEY, self.files, CONFIG).get(f"{name}_id")
                if isinstance(number, int) and 0 <= number < self.size:
                    found[name] = self._library.id_to_token(number)
        for file in (SPECIAL_TOKENS, TOKENIZER_CONFIG):
            found |= {k: v for k, v in fetching.parse(_KEY, self.files, file).items() if k.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in found.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a document, and those that end one."""
        if self.is_bytes:
            return [], []
        bare, whole = (self._library.encode("a", add_special_tokens=added).ids for added in (False, True))
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        end = self.id_of(self.special.get("eos_token", ""))
        return whole[:start], whole[start + len(bare) :] if end is None else [end]

    def missing_around(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each document, the start and end tokens of `around` that its text does not spell out."""
        (before, start), (after, end) = self._edges
        if len(texts) > 1000:  # For many short texts, one search is quicker than a look at each.
            joined = "".join(texts)
            if not any(spelt in joined for spelt in (start, end) if spelt):
                return [(before, after)] * len(texts)
        return [
            (
                before[:0] if start and text[:256].lstrip().startswith(start) else before,
                after[:0] if end and text[-256:].rstrip().endswith(end) else after,
            )
            for text in texts
        ]

    @functools.cached_property
    def _edges(self) -> list[tuple[np.ndarray, str]]:
        return [(np.array(ids, np.int64), self.decode(ids, with_special=True)) for ids in self.around]

    def id_of(self, token: str) -> int | None:
        return None if self.is_bytes or not token else self._library.token_to_id(token)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Tokenizes each text, and adds no special tokens."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if hasattr(self._library, "encode_batch_fast"):
            encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(each.ids, np.int64) for each in encodings]
        encodings = self._library.encode_batch(texts, add_special_tokens=False)
        return [np.from_dlpack(each.ids_dlpack) for each in encodings]

    def encode_continuation(self, text: str) -> np.ndarray:
        """Tokenizes `text` as if it continued another, so that the tokenizer adds no leading space."""
        lead, led, alone = self.encode([_LEAD, _LEAD + text, text])
        return led[len(lead) :] if np.array_equal(led[: len(lead)], lead) else alone

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        """Tokenizes the pieces as one text, in which no token spans two pieces."""
        return np.concatenate([*self.encode(pieces[:1]), *map(self.encode_continuation, pieces[1:])])

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        """Ignores ids beyond the tokenizer's size, which a model with a larger vocabulary may give."""
        known = [number for number in ids if number < self.size]
        if self.is_bytes:
            return bytes(known).decode(errors="replace")
        return self._library.decode(known, skip_special_tokens=not with_special)

    def byte_lengths(self) -> np.ndarray:
        """The length of each token in UTF-8 bytes. A special token has length 0."""
        lengths = np.ones(self.size, np.int64)
        if self.is_bytes:
            return lengths
        description = self.description()
        is_byte_level = "'ByteLevel'" in repr([description.get("pre_tokenizer"), description.get("decoder")])
        inner = description["model"].get("continuing_subword_prefix")
        for text, number in self._library.get_vocab().items():
            if is_byte_level:
                lengths[number] = len(text)
            elif inner:  # WordPiece drops the space before a word.
                lengths[number] = len(text.removeprefix(inner).encode()) + (not text.startswith(inner))
            elif not (len(text) == 6 and text.startswith("<0x")):
                lengths[number] = len(text.replace("\u2581", " ").encode())
        for added in description.get("added_tokens") or ():
            lengths[self.id_of(added["content"])] = 0 if added["special"] else len(added["content"].encode())
        return lengths

    def description(self) -> dict[str, Any]:
        """`tokenizer.json`, with the added tokens that only its config lists."""
        description = fetching.parse(_KEY, self.files, TOKENIZER)
        known = {token["id"] for token in description.get("added_tokens") or ()}
        listed = fetching.parse(_KEY, self.files, TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        more = [flags | token | {"id": int(key)} for key, token in listed.items() if int(key) not in known]
        return description | {"added_tokens": [*(description.get("added_tokens") or ()), *more]}

    @functools.cached_property
    def _library(self) -> Any:
        import tokenizers

        description = json.dumps(self.description())
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(description)
            if hasattr(loaded, "compile"):
                loaded.truncation = loaded.padding = None
                return loaded.compile()
        except Exception as error:  # Version 0 raises the base class.
            raise InputError(f"{_KEY}: this is not a tokenizer.json: {error}.") from None
        loaded.no_truncation()
        loaded.no_padding()
        return loaded


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the tokens, and prefers the longest, as a tokenizer does."""
    ranked = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ranked)) or "(?!)")


def byte_tokenizer_files() -> dict[str, bytes]:
    """The files with which transformers tokenizes as the `bytes` tokenizer does."""
    # Byte-level tokenizers write a printable byte as itself, and the others as the characters from 256 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocabulary = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": stage,
        "decoder": stage,
        "model": model,
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {TOKENIZER: fetching.as_json(description), TOKENIZER_CONFIG: fetching.as_json(settings)}


def limit_threads(count: int) -> None:
    """Limits the tokenizer's threads in this process. Call it before tokenizing anything."""
    os.environ["RAYON_NUM_THREADS"] = str(count)
    import tokenizers

    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(count)
