"""A saved model's next-token loss on held-out files, which are read as its job's `data.eval` would be."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshwright.checkpoint.host_agreement import on_every_host
from meshwright.data import Batch
from meshwright.data.corpus import Corpus, PackedRows
from meshwright.data.lengths import length_to_hold
from meshwright.data.record_kinds import USE_DPO
from meshwright.data.selection import Selection
from meshwright.data.sources import files_of
from meshwright.data.tokenizing import Share
from meshwright.inference.generate import tokenizer_of
from meshwright.inference.likelihood import rows_in_batch
from meshwright.inference.load import SavedModel
from meshwright.inference.placement import compile_together
from meshwright.layers import Decoder
from meshwright.objectives.next_token import NextToken
from meshwright.ops import Target
from meshwright.scoring.request import Request
from meshwright.sharding import constrain
from meshwright.spec import InputError
from meshwright.spec.data import DataSpec, SourceSpec
from meshwright.storage import locate
from meshwright.storage.errors import reading_input

_KEY = "data.eval"
"""It also chooses which split of a data set is read."""
_NAMING_KEYS = ("fields", "text_field")
_NO_PAIRS = "This command gives the next-token loss. A dpo job evaluates the pairs in its data.eval."


@dataclass(frozen=True)
class HeldOut:
    name: str
    rows: PackedRows
    notices: list[str]


def data_settings(saved: SavedModel, request: Request) -> DataSpec:
    """The job's `data`, with the request's keys in place of its own. A pretrained model has the defaults."""
    own: dict[str, Any] = (
        saved.job.data.model_dump(exclude_none=True) if saved.job and saved.job.data else {"train": "unread"}
    )
    if not _reads_documents(saved):  # Its names of fields and its length are those of pairs or prompts.
        own = _without(own, "sequence_length", *_NAMING_KEYS)
        for key in own.keys() & {"train", "eval"}:
            own[key] = [_without(x, *_NAMING_KEYS) if isinstance(x, dict) else x for x in own[key]]
    elif request.data_settings.keys() & _NAMING_KEYS:
        own = _without(own, *_NAMING_KEYS)
    return DataSpec.model_validate(own | request.data_settings)


def _reads_documents(saved: SavedModel) -> bool:
    """A user's objective is not imported, so only its job's keys can show that it reads pairs."""
    if saved.job is None or (data := saved.job.data) is None:
        return True
    named = {name for entries in data.sources.values() for entry in entries for name in entry.fields or ()}
    fits = data.sequence_length <= (saved.spec.architecture().most_positions or data.sequence_length)
    return saved.job.objective.records == "documents" and fits and named.isdisjoint(("chosen", "rejected"))


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


@contextlib.contextmanager
def opening_files(saved: SavedModel, request: Request) -> Iterator[list[HeldOut]]:
    """Each host tokenizes them into a folder of its own, so a job's data cache need not be in reach."""
    with tempfile.TemporaryDirectory(prefix="meshwright-eval-") as cache:
        data = data_settings(saved, request).model_copy(update={"cache": cache})
        try:
            opened = on_every_host(lambda: _open(saved, request, data) if request.files else [])
        except InputError as error:
            raise InputError(str(error).replace(_KEY, "--data").replace(USE_DPO, _NO_PAIRS)) from None
        yield opened


def _open(saved: SavedModel, request: Request, data: DataSpec) -> list[HeldOut]:
    assert data.cache is not None
    model, corpora, opened = saved.spec, {}, []
    with reading_input(_KEY):
        for name, path in request.files.items():
            files, notes = files_of(_KEY, _entry_for(path, data, request), data)
            corpora[name] = (
                Corpus(_KEY, name, files, tokenizer_of(saved), model.vocab_size, locate(data.cache)),
                notes,
            )
        length, positions = data.sequence_length, model.architecture().most_positions
        if not data.has_length:
            longest = max(corpus.longest_answered(Share()) for corpus, _ in corpora.values())
            length = length_to_hold(longest, min(length, positions or length), model.max_length)
        if length > (positions or length):
            raise InputError(f"data.sequence_length: this model has {positions} positions. Use no more.")
        for name, (corpus, notes) in corpora.items():
            if not len(rows := corpus.rows(Selection(length, True), Share())):
                raise InputError(f"{_KEY}: {name} gives nothing to predict. {rows.losses}".strip())
            if (highest := rows.facts["highest"]) >= model.vocab_size:
                raise InputError(
                    f"{_KEY}: {name} has the token id {highest}, and the model has {model.vocab_size}."
                )
            notices = [note.replace(_KEY, "--data") for note in (*notes, rows.losses) if note]
            opened.append(HeldOut(name, rows, notices))
    return opened


def _entry_for(path: str, data: DataSpec, request: Request) -> SourceSpec:
    """The job's own entry for that path. Another file gets the fields of its entries, if those agree."""
    held_out, trained = data.sources["data.eval"], data.sources["data.train"]
    entry = next((each for each in held_out + trained if each.path == path), None)
    namings = [
        each.model_dump(include=set(_NAMING_KEYS)) for each in ([entry] if entry else held_out or trained)
    ]
    naming = namings[0]
    if request.data_settings.keys() & _NAMING_KEYS or any(other != naming for other in namings):
        naming = data.model_dump(include=set(_NAMING_KEYS))
    # A training entry's split is the one that was trained on.
    kept = entry.model_dump(exclude={"split"} if entry not in held_out else None) if entry else {}
    return SourceSpec.model_validate(kept | naming | {"path": path})


def score_files(
    saved: SavedModel, model: Decoder, target: Target, opened: list[HeldOut], batch_size: int | None
) -> list[dict[str, Any]]:
    """All files have rows of one length, and share one compiled program."""
    objective, length = NextToken(), opened[0].rows.length
    most = max(len(each.rows) for each in opened)
    size = rows_in_batch(target, length, min(rows_in_batch(target, length, batch_size), most))

    def stacked(rows: list[Batch]) -> Batch:
        return Batch(*map(np.stack, zip(*rows, *[Batch.padding(length)] * (size - len(rows)), strict=True)))

    def sums(model: Decoder, batch: Batch) -> tuple[Any, Any]:
        loss = objective.batch_loss(model, jax.tree.map(lambda x: constrain(x, "batch", None), batch), None)
        return loss.total, loss.count

    with target.active():
        jitted = jax.jit(sums, out_shardings=target.layout.sharding())
        compiled: Callable[..., Any] = compile_together("loss", lambda: jitted.lower(model, stacked([])))

    def score(file: HeldOut) -> dict[str, Any]:
        rows, facts = file.rows, file.rows.facts
        batches = (rows.read(range(len(rows))[first : first + size]) for first in range(0, len(rows), size))
        parts = [jax.device_get(compiled(model, stacked(batch))) for batch in batches]
        total, count = map(math.fsum, zip(*parts, strict=True))
        return {
            "file": file.name,
            "loss": total / (count or 1),
            **objective.eval_metrics(total / (count or 1), facts["target_bytes"] / (facts["targets"] or 1)),
            "tokens": round(count),
            "documents": facts["kept"],
            "sequence_length": length,
            "notices": file.notices,
        }

    return list(map(score, opened))
