"""Decides all about a job's frozen models, and checks them against the job. It loads no JAX."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshwright.families import Family
from meshwright.families.config import ModelSpec
from meshwright.families.storage import CODE_TYPES
from meshwright.hub import fetching
from meshwright.hub.fetching import TOKENIZER
from meshwright.hub.inherited_settings import inheritance_in
from meshwright.hub.pretrained import declared_type, learnt_tokenizer, open_pretrained, open_tokenizer
from meshwright.hub.tokenizer import Tokenizer
from meshwright.hub.weights import PretrainedWeights
from meshwright.spec import InputError, JobSpec
from meshwright.spec.changes import check_objective_change
from meshwright.spec.default_choices import carry_over
from meshwright.spec.frozen import BASE, REFERENCE, START, FrozenSpec
from meshwright.spec.model import check_model, load_family
from meshwright.spec.objective import load_objective
from meshwright.spec.urls import is_url
from meshwright.spec.validation import check_job
from meshwright.storage import CheckpointError, Start, StorageError, locate, reaching, start_at

_SPARE_TOKEN = re.compile("reserved|unused", re.IGNORECASE)


def settle_frozen(
    spec: JobSpec,
    before: JobSpec | None = None,
    goes_on: bool = False,
    note: Callable[[str], None] | None = None,
) -> JobSpec:
    """The job with every key of its frozen models decided. Its own model and its resources are settled.

    `before` is the job of the checkpoint that it starts from. If it `goes_on` from there, that checkpoint
    holds the frozen models, and their sources are not read. With no `note`, as for a plan, no more is read
    of a source than its config.
    """
    if not spec.model:
        return spec
    kept = before if goes_on else None
    held, wanted = kept.objective.frozen_models if kept else {}, spec.objective.frozen_models
    if load_objective(spec.objective).needs_reference:
        was = held.get(REFERENCE)
        wanted.setdefault(REFERENCE, was if was and was.is_own else _default_reference(spec, before))
    elif wanted.pop(REFERENCE, None):
        if REFERENCE not in held:
            raise InputError(
                f"objective.reference: this has no effect, since {spec.objective.kind} does not set "
                "needs_reference. Leave it out."
            )
        spec = spec.replace("objective", reference=None)
    if not wanted:
        return spec
    if kept:
        check_objective_change(kept, spec.replace("objective", **wanted))
    is_bf16 = carry_over(spec, kept).training.precision == "bf16"
    for key, asked in wanted.items():
        if key in held:
            wanted[key] = held[key]
        elif asked.is_own:
            wanted[key] = _own(asked, spec, is_bf16)
        else:
            with naming(key):
                wanted[key] = _from_source(key, asked, spec, is_bf16, note)
    check_job(spec := spec.replace("objective", **wanted).with_family())
    return spec


@contextlib.contextmanager
def naming(key: str) -> Iterator[None]:
    """The code that reads a job's own model names that model's keys. This puts a frozen model's there."""
    try:
        yield
    except (InputError, StorageError, CheckpointError) as error:
        message = str(error).replace("model.revision:", "revision:").replace("model.family", "family")
        message = re.sub(r"^(model\.pretrained|checkpoint|data\.tokenizer): ", "", message)
        is_of_key = message.startswith(("path:", "revision:", "step:", "family:", "base:"))
        # Damage to another run's checkpoint is no reason to set aside one of this run's.
        kind = CheckpointError if isinstance(error, CheckpointError) else type(error)
        raise kind(f"objective.{key}{'.' if is_of_key else ': '}{message}") from None


def checkpoint_of(frozen: FrozenSpec) -> Start | None:
    """The checkpoint that it names, or None for a Hugging Face model. Call it under `naming`."""
    if frozen.is_hub_name:
        return None
    with reaching("checkpoint"):
        start = start_at(locate(frozen.path), frozen.step)
    if start is None and (is_url(frozen.path) or not any(Path(frozen.path).glob("*config.json"))):
        raise InputError(
            f"{frozen.path} holds neither a checkpoint nor a Hugging Face model. It is not uploaded, so the "
            "workers must see it."
        )
    if start is None and frozen.step:
        raise InputError(f"step: {frozen.path} is a Hugging Face model, which has no steps. Leave it out.")
    return start


def _default_reference(spec: JobSpec, before: JobSpec | None) -> FrozenSpec:
    """A new adapter changes nothing at first, so the reference can leave its products out."""
    lora = spec.model and spec.model.lora
    is_new = lora and not lora.adapter and not (before and (not before.model or before.model.lora))
    return FrozenSpec(path=BASE if is_new else START)


def _own(asked: FrozenSpec, spec: JobSpec, is_bf16: bool) -> FrozenSpec:
    assert spec.model is not None
    if spec.model.lora or asked.base != "auto":
        return asked
    return asked.model_copy(update={"base": "bf16" if is_bf16 else "f32"})


def _from_source(
    key: str, asked: FrozenSpec, spec: JobSpec, is_bf16: bool, note: Callable[[str], None] | None
) -> FrozenSpec:
    if start := checkpoint_of(asked):
        model = _in_checkpoint(asked, start)
        base: str = model.lora.base if model.lora and model.lora.base != "auto" else "f32"
        if base in CODE_TYPES and asked.base not in ("auto", base):
            raise InputError(f"base: the checkpoint holds {base}, which cannot be stored anew. Leave it out.")
    else:
        model = _pretrained(asked)
        base = PretrainedWeights(model).matrix_type if note else declared_type(model)
    if note:
        for warning in start.warnings if start else ():
            note(f"objective.{key}: {warning}")
        ours = open_tokenizer(spec)
        if theirs := learnt_tokenizer(inheritance_in(start)) if start else _tokenizer_of(model):
            _check_meanings(asked.path, theirs, ours, spec)
        elif not (start and ours.is_bytes):
            note(f"objective.{key}: {asked.path} names no tokenizer, so it is taken to have the job's.")
        assert spec.model is not None
        if model.vocab_size < (needed := min(ours.size, spec.model.vocab_size)):
            raise InputError(
                f"{asked.path} has rows for {model.vocab_size} tokens, and the job has {needed}. Use a model "
                "with the job's tokenizer."
            )
    if asked.base != "auto":
        base = asked.base
    elif base == "f32" and is_bf16:  # Each product would round the matrix so anyway.
        base = "bf16"
    return asked.model_copy(update={"model": model, "base": base, "step": start and start.checkpoint.step})


def _pretrained(asked: FrozenSpec) -> Family:
    # A stored job that is submitted again has the commit that it ran with.
    was = asked.model if asked.model and asked.model.pretrained == asked.path else None
    revision = asked.revision or (was and was.revision)
    keys = {"pretrained": asked.path, "revision": revision, "family": asked.family}
    check_model(model := open_pretrained(ModelSpec.model_validate(keys)).model)
    return model


def _in_checkpoint(asked: FrozenSpec, start: Start) -> Family:
    start.checkpoint.base()  # It refuses a folder that was copied without its frozen weights.
    if (model := JobSpec.model_validate(start.checkpoint.manifest().spec).model) is None:
        raise InputError(f"{start.checkpoint.path} is of a task, and not of a model. Name a model's.")
    if model.is_users_own and not asked.family:  # A checkpoint does not choose what is imported.
        raise InputError(f"family: the checkpoint has {model.family}. Give that, and its code.")
    if asked.family and not model.is_users_own:
        raise InputError(f"family: the checkpoint has the built-in {model.family}. Leave it out.")
    keys: dict[str, Any] = {"family": asked.family or model.family, "pretrained": None, "revision": None}
    if model.lora:
        keys["lora"] = model.lora.model_copy(update={"adapter": None, "adapter_revision": None})
    return load_family(model.model_copy(update=keys))


def _tokenizer_of(model: Family) -> Tokenizer | None:
    assert model.pretrained is not None
    folder = fetching.fetch("model.pretrained", model.pretrained, model.revision, [TOKENIZER])
    files = fetching.read_files("model.pretrained", folder, [TOKENIZER])
    return Tokenizer(files) if files else None


def _check_meanings(path: str, theirs: Tokenizer, ours: Tokenizer, spec: JobSpec) -> None:
    """Each of the job's ids must mean the same to the frozen model, which may know further ones."""
    assert spec.data is not None
    meanings, added = theirs.vocabulary, spec.data.added_tokens or ()
    for number, token in sorted(ours.vocabulary.items()):
        if (meaning := meanings.get(number)) == token:
            continue
        # Releases of one model put their spare tokens to different uses.
        is_spare = token in ours.added and meaning in theirs.added and token not in added
        if not (is_spare and _SPARE_TOKEN.search(f"{token} {meaning}")):
            remedy = "Use a model with the job's tokenizer, or set data.tokenizer to this one's"
            if token in added:
                remedy = "Use a checkpoint that was trained with data.added_tokens"
            raise InputError(
                f"the id {number} is {token!r} in the job's tokenizer, and "
                f"{'no token' if meaning is None else repr(meaning)} in that of {path}. {remedy}."
            )
