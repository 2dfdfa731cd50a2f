"""A job's model settings and tokenizer, from Hugging Face or from the checkpoint that it starts from."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.families import Family
from meshwright.families.config import ModelSpec, overridden
from meshwright.families.storage import FLOAT_TYPES
from meshwright.hub import fetching
from meshwright.hub.adapter import with_adapter
from meshwright.hub.added_tokens import with_room_for, with_tokens
from meshwright.hub.config import DROPOUTS, model_of
from meshwright.hub.fetching import CONFIG, GENERATION, NAMED_TEMPLATES, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from meshwright.hub.inherited_settings import Inheritance, inherit, inheritance_of
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError, JobSpec
from meshwright.spec.data import BYTES, is_plain_text
from meshwright.spec.documents import is_template
from meshwright.spec.model import load_family
from meshwright.spec.unused_keys import check_model_effects, check_sized_effects
from meshwright.spec.validation import check_job
from meshwright.storage import Start, reaching
from meshwright.storage.checkpoint import BASE, MODEL_FILES

_KEY = "model.pretrained"
_SETTINGS = (CONFIG, GENERATION)
_ADAPTER_ADVICE = "It is an adapter: export it merged, or in a job give it as model.lora.adapter."


@dataclass(frozen=True)
class Pretrained:
    model: Family
    """The model's settings, with every key decided and the revision pinned to a commit."""
    files: dict[str, bytes]
    """Its `config.json` and `generation_config.json`."""
    notes: list[str]


def open_pretrained(asked: ModelSpec, may_grow: bool = False) -> Pretrained:
    """Reads a pretrained model's config. Keys in `asked` override it, but may not change a shape.

    Only tables that `may_grow` can have more rows.
    """
    assert asked.pretrained is not None
    folder = fetching.fetch(_KEY, asked.pretrained, asked.revision, _SETTINGS)
    if CONFIG not in (files := fetching.read_files(_KEY, folder, _SETTINGS)):
        is_adapter = (folder / fetching.ADAPTER_CONFIG).exists()
        advice = _ADAPTER_ADVICE if is_adapter else "Use what `save_pretrained` writes."
        raise InputError(f"{_KEY}: {asked.pretrained} has no {CONFIG}. {advice}")
    config = fetching.parse(_KEY, files, CONFIG)
    published, given = model_of(config, asked), asked.model_dump(mode="json", include=asked.model_fields_set)
    for key in published.shape_keys:
        if key == "vocab_size" and may_grow and asked.vocab_size > published.vocab_size:
            continue
        if key in given and given[key] != (value := published.model_dump(mode="json")[key]):
            raise InputError(f"model.{key}: {asked.pretrained} has {value}, not {given[key]}. Leave it out.")
    if asked.experts:
        given["experts"] = _experts_of(
            published, asked.experts.model_dump(exclude_unset=True), asked.pretrained
        )
    if not asked.has_sizes:  # A model with its sizes filled in has passed this check before.
        check_model_effects(asked, published)
    revision = None if os.path.isabs(asked.pretrained) else folder.name
    keys = published.model_dump() | given | {"revision": revision}
    model, notes = load_family(ModelSpec.model_validate(keys)), []
    if not asked.has_sizes:
        check_sized_effects(asked, model)
    rates = [f"{name} {config[name]}" for name in DROPOUTS if config.get(name)]
    if rates and "dropout" not in given:
        notes = [f"Its config.json has {', '.join(rates)}. Dropout is off here unless you set model.dropout."]
    return Pretrained(model, files, notes)


def _experts_of(published: Family, given: dict[str, Any], name: str) -> dict[str, Any]:
    """The config's `experts`, with the keys that the job gives on top."""
    if published.experts is None:
        raise InputError(f"model.experts: {name} has no experts. Leave it out.")
    for key, value in published.expert_shapes().items():
        if given.get(key) not in (None, value):
            raise InputError(f"model.experts.{key}: {name} has {value}, not {given[key]}. Leave it out.")
    return overridden(published.experts.model_dump(), given)


def open_tokenizer(spec: JobSpec, source: Inheritance | None = None) -> Tokenizer:
    """Opens the job's tokenizer with its template and added tokens. `source` saves reading the checkpoint."""
    inherited = _saved_tokenizer(source or inheritance_of(spec)) if spec.inherits_tokenizer else None
    return _as_in(spec, inherited or _named_tokenizer(spec))


def check_tokenizer_fits(source: Inheritance, spec: JobSpec) -> None:
    """Refuses a tokenizer that gives other meanings to the ids that the checkpoint's weights have learnt."""
    if not (spec.data and spec.data.tokenizer and source.spec.data and source.spec.model):
        return
    if (before := learnt_tokenizer(source)) is None:
        return
    now, learnt = open_tokenizer(spec).vocabulary, source.spec.data.added_tokens or ()
    for number, token in sorted(before.vocabulary.items()):
        # Reserved tokens are there to be renamed.
        if now.get(number) != token and (token not in before.added or token in learnt):
            meaning = repr(now[number]) if number in now else "no token"
            raise InputError(
                f"data.tokenizer: the id {number} is {meaning} in {spec.data.tokenizer}, and the weights of "
                f"checkpoint.start_from learnt it as {token!r}. Leave the key out to use their tokenizer."
            )


def learnt_tokenizer(source: Inheritance) -> Tokenizer | None:
    """The tokenizer whose ids a checkpoint's weights have learnt, if that is known."""
    tokenizer, paths = _saved_tokenizer(source), source.spec.data.paths if source.spec.data else ()
    # A run on token ids has `bytes` too, though its ids come from a tokenizer that it never names.
    may_be_unnamed = tokenizer and tokenizer.is_bytes and not any(is_plain_text(path) for _, path in paths)
    return None if may_be_unnamed else tokenizer


def _saved_tokenizer(source: Inheritance) -> Tokenizer | None:
    """The tokenizer that a checkpoint was trained with, or None for a task that read no text."""
    if source.files or source.spec.model:
        return Tokenizer({name: file for name, file in source.files.items() if name not in _SETTINGS})
    if source.spec.data is None:
        return None
    # Bytes need no files, and a task's checkpoint may name its tokenizer without holding it.
    return _as_in(source.spec, _named_tokenizer(source.spec))


def _named_tokenizer(spec: JobSpec) -> Tokenizer:
    if spec.model and spec.model.pretrained == spec.tokenizer:
        return Tokenizer.load(_KEY, spec.tokenizer, spec.model.revision)
    return Tokenizer.load("data.tokenizer", spec.tokenizer)


def _as_in(spec: JobSpec, tokenizer: Tokenizer) -> Tokenizer:
    tokenizer = _with_template(spec, tokenizer)
    if not (tokens := spec.data and spec.data.added_tokens):
        return tokenizer
    # A job's own checkpoint has them, and that is where a resumed job with `start_from` gets its tokenizer.
    if not spec.inherits_tokenizer and tokenizer.added.keys() >= set(tokens):
        raise InputError(f"data.added_tokens: {spec.tokenizer} has all of these already. Leave it out.")
    return with_tokens(tokenizer, tokens)


def _with_template(spec: JobSpec, tokenizer: Tokenizer) -> Tokenizer:
    if not (template := spec.data and spec.data.chat_template):
        return tokenizer
    content = template.encode()
    if not is_template(template):
        content = fetching.read_file("data.chat_template", Path(template)).replace(b"\r\n", b"\n")
    files = {name: file for name, file in tokenizer.files.items() if not name.startswith(NAMED_TEMPLATES)}
    return Tokenizer(files | {TEMPLATE: content})


def settle_model(spec: JobSpec) -> tuple[JobSpec, list[str]]:
    """The job with every `model` key decided, and notes on them."""
    notes: list[str] = []
    spec = inherit(spec)
    if spec.model and spec.model.pretrained:
        has_adapter = spec.model.lora and spec.model.lora.adapter
        may_grow = has_adapter or spec.checkpoint.start_from or (spec.data and spec.data.added_tokens)
        pretrained = open_pretrained(spec.model, bool(may_grow))
        spec = spec.model_copy(update={"model": pretrained.model})
        notes = pretrained.notes if spec.objective.has_dropout else []
        if has_adapter and not spec.checkpoint.start_from:
            spec = with_adapter(spec, notes.append)
    elif spec.model:
        spec = spec.with_family()
        if spec.leaves_open("vocab_size") and (spec.tokenizer != BYTES or spec.checkpoint.start_from):
            spec = spec.replace("model", vocab_size=open_tokenizer(spec).size)
    if spec.model and spec.data and spec.data.added_tokens:
        spec = with_room_for(open_tokenizer(spec), spec, notes.append)
    if spec.model and spec.checkpoint.start_from:  # A task's checkpoint gives no keys, so the defaults hold.
        spec = spec.replace("model", **{key: value for key, value in spec.model if value is not None})
    check_job(spec)
    return spec, notes


def with_base(spec: JobSpec, file_type: Callable[[Family], str], before: JobSpec | None = None) -> JobSpec:
    """Decides `model.lora.base: auto`: as the checkpoint of `before` has it, or else as `file_type` says."""
    if not (spec.model and (lora := spec.model.lora) and lora.base == "auto"):
        return spec
    base: str = "auto"
    if before and before.model and before.model.lora:
        base = before.model.lora.base
    elif spec.model.pretrained and not (before or spec.checkpoint.start_from):
        base = file_type(load_family(spec.model))
    # A checkpoint whose job leaves the key open has f32.
    return spec.replace("model", lora=lora.model_copy(update={"base": "f32" if base == "auto" else base}))


def declared_type(model: Family) -> str:
    """The type that a pretrained model's `config.json` gives its weights. A plan reads no more than that."""
    config = fetching.parse(_KEY, open_pretrained(model, may_grow=True).files, CONFIG)
    declared = None if config.get("quantization_config") else config.get("dtype", config.get("torch_dtype"))
    return next((name for name, dtype in FLOAT_TYPES.items() if dtype == declared), "f32")


def model_files(spec: JobSpec) -> dict[str, bytes]:
    """The tokenizer and config files that a checkpoint needs to be exported, sampled or started from."""
    if spec.data is None:
        return {}
    settings: dict[str, bytes] = {}
    source = inheritance_of(spec) if spec.inherits_tokenizer else None
    if source:
        settings = {name: file for name, file in source.files.items() if name in _SETTINGS}
    elif spec.model and spec.model.pretrained == spec.tokenizer:
        settings = open_pretrained(spec.model, may_grow=True).files
    return tokenizer_files(open_tokenizer(spec, source)) | settings


def lora_base(spec: JobSpec, start: Start | None) -> dict[str, bytes]:
    """Names the model that LoRA's frozen weights came from. A resumed job may name another one."""
    if not (spec.model and spec.model.lora and (start or spec.model.pretrained)):
        return {}
    if start is None:
        return {BASE: json.dumps([spec.model.pretrained, spec.model.revision]).encode()}
    with reaching("checkpoint"):
        earlier = start.checkpoint.attachment(f"{MODEL_FILES}/{BASE}")
        before = JobSpec.model_validate(start.checkpoint.manifest().spec).model
    # What the other run trained whole is no longer that model's. If it is frozen now, an adapter lacks it.
    architecture = load_family(spec.model).architecture()
    changed = architecture.names_in((before and before.lora and before.lora.train_also) or ())
    return {BASE: earlier} if earlier and changed <= architecture.trained_names() else {}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files with which transformers tokenizes as we do."""
    files = {name: content for name, content in tokenizer.files.items() if name != CONFIG}
    if TOKENIZER in files:
        # A family's own class would put its rules in place of those in tokenizer.json.
        settings = tokenizer.special | fetching.parse("data.tokenizer", files, TOKENIZER_CONFIG)
        files[TOKENIZER_CONFIG] = fetching.as_json(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return files
