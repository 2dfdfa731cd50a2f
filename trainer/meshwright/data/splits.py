"""A job's training rows and held-out rows."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.data.cache_files import FORMAT
from meshwright.data.cached_rows import CachedRows
from meshwright.data.corpus import Corpus, PackedRows
from meshwright.data.digests import digest
from meshwright.data.lengths import length_for_prompts, length_to_hold, usual_length
from meshwright.data.mixture import Mixture
from meshwright.data.overlap import count_overlap
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.rows import RandomRows, Rows
from meshwright.data.selection import Selection
from meshwright.data.source_names import source_names
from meshwright.data.sources import files_of
from meshwright.data.tokenizing import Share
from meshwright.hub.pretrained import open_tokenizer, settle_model
from meshwright.spec import InputError, JobSpec
from meshwright.spec.data import RANDOM_DATA, SourceSpec
from meshwright.spec.objective import Records, load_objective
from meshwright.spec.objective_checks import check_positions, most_positions
from meshwright.storage import StorageError, locate
from meshwright.storage.errors import reading_input

FINGERPRINT_SEPARATOR = ", and "

_RANDOM_TRAINING_ROWS = 2**31 - 1
_RANDOM_HELD_OUT_ROWS = 64
_MOST_HELD_OUT_ENTRIES = 32
"""A longer list with no weights is taken for the shards of one source."""
_ALONE = Share()


@dataclass(frozen=True)
class Splits:
    train: Rows
    held_out: Rows | None
    fingerprint: str
    """Identifies the training tokens."""
    mixture: Mixture
    """How a new run mixes the sources, whose rows are concatenated in `train`."""
    bytes_per_token: float | None
    """The mean UTF-8 length of the held-out targets, or None if their text is not known."""
    notes: list[str]
    train_sources: list[PackedRows]
    """The sources of `train`. Empty for random rows."""
    held_out_sources: list[PackedRows]
    limiter: RateLimiter
    """Limits this host's requests to a bucket, for the training rows and the held-out rows together."""
    overlap: int = 0
    """How many held-out documents are training documents too."""
    held_out_names: Sequence[str] = ()
    """A short name for each of `held_out_sources`."""
    held_out_scales: Sequence[float] = ()
    """What each one's sums are multiplied by, so that the overall loss follows their weights."""
    held_out_loss: Sequence[str] = ()
    """The objective's keys that the loss on them depends on, each with its value."""

    @property
    def held_out_fingerprint(self) -> str:
        """Identifies the evaluation loss and what it is measured on, in any order of the sources."""
        pairs = zip(self.held_out_sources, self.held_out_scales, strict=True)
        sources = sorted((rows.fingerprint, f"{scale:.9g}") for rows, scale in pairs)
        return digest(sources, self.train.length, *self.held_out_loss)[:16]


@dataclass(frozen=True)
class _Source:
    corpus: Corpus
    entry: SourceSpec
    """The first of its entries."""
    notes: list[str]


def open_splits(spec: JobSpec, share: Share = _ALONE) -> Splits | None:
    """Tokenizes and packs whatever the cache lacks. None for a job with no `data`."""
    if (data := spec.data) is None:
        return None
    length, notes, records = data.sequence_length, list[str](), _records_of(spec)
    check_positions(spec, records)
    positions = most_positions(spec) if records == "pairs" else None

    def rows_of(key: str, sources: Sequence[_Source], is_held_out: bool) -> list[PackedRows]:
        selection = Selection(length, is_held_out, data.eval_fraction, records, positions)
        with reading_input(key):
            found = [source.corpus.rows(selection, share) for source in sources]
        for rows in found:
            _check(spec, key, rows)
            if rows.losses:
                notes.append(f"{key}: {rows.label}: {rows.losses}")
        return found

    sources = {key: _sources(spec, key) for key in data.sources}
    notes += [note for each in sources.values() for source in each for note in source.notes]
    train = rows_of("data.train", sources["data.train"], False)
    if data.eval_fraction:
        tests = rows_of("data.eval_fraction", sources["data.train"], True)
    else:
        tests = rows_of("data.eval", sources["data.eval"], True)
    scales = _scales(tests, [source.entry.weight for source in sources["data.eval"]])
    names = source_names([x.entry for x in sources["data.train" if data.eval_fraction else "data.eval"]])
    held_out: Rows | None = CachedRows([rows.source for rows in tests], length) if tests else None
    bytes_per_token = _bytes_per_token(tests, scales)
    if ("data.eval", RANDOM_DATA) in data.paths:
        held_out = _random_rows(spec, 1, _RANDOM_HELD_OUT_ROWS)
    limiter = RateLimiter(data.reads_per_second, share.hosts, share.report)
    keys = sorted(json.dumps(each, sort_keys=True) for each in spec.objective.evaluation_keys().items())
    judging = names, scales, keys
    if not train:
        random = _random_rows(spec, 0, _RANDOM_TRAINING_ROWS)
        alone = Mixture.of([len(random)], [1])
        return Splits(
            random, held_out, RANDOM_DATA, alone, bytes_per_token, notes, [], tests, limiter, 0, *judging
        )
    fingerprint = FINGERPRINT_SEPARATOR.join(rows.fingerprint for rows in train)
    weights = [1 if source.entry.weight is None else source.entry.weight for source in sources["data.train"]]
    rows = CachedRows([each.source for each in train], length) if len(train) > 1 else train[0]
    mixture = Mixture.of([*map(len, train)], weights)
    with reading_input("data.cache"):
        overlap = count_overlap(train, tests, locate(data.cache or "") / FORMAT / "overlaps")
    if overlap:
        notes.append(
            f"{overlap:,} of {sum(rows.facts['kept'] for rows in tests):,} held-out {records} are also in "
            "data.train, so the evaluation loss is too low."
        )
    return Splits(
        rows, held_out, fingerprint, mixture, bytes_per_token, notes, train, tests, limiter, overlap, *judging
    )


def length_for(spec: JobSpec, share: Share) -> int:
    """A new job's default `data.sequence_length`: enough for every chat and pair, up to the model's limit."""
    assert spec.data is not None
    longest, records, limit = 0, _records_of(spec), spec.model.max_length if spec.model else None
    positions = most_positions(spec) or limit
    for key in spec.data.sources:
        with reading_input(key):
            for source in _sources(spec, key):
                if records == "documents":
                    longest = max(longest, source.corpus.longest_answered(share))
                else:
                    longest = max(longest, source.corpus.longest_prompted(share, positions))
    if records == "prompts":
        return length_for_prompts(longest) or usual_length(spec)
    return length_to_hold(longest, usual_length(spec), limit if records == "documents" else None)


def help_tokenize(spec: JobSpec, share: Share) -> None:
    """Tokenizes this host's share. Errors are ignored: the lead finishes the work, and reports them then."""
    with contextlib.suppress(InputError, StorageError, OSError):
        spec, _ = settle_model(spec)
        if spec.data is None:
            return
        for key in spec.data.sources:
            for source in _sources(spec, key):
                source.corpus.tokenize(share)


def fingerprint_of(splits: Splits | None) -> str:
    """The training data's fingerprint. It is empty for a task that makes its own batches."""
    return splits.fingerprint if splits else ""


def _sources(spec: JobSpec, key: str) -> list[_Source]:
    """Each weighted or held-out entry is one source. Training entries with no weights together make one."""
    data = spec.data
    assert data is not None
    assert data.cache is not None
    entries = [entry for entry in data.sources[key] if entry.path != RANDOM_DATA]
    if not entries:
        return []
    tokenizer, cache = open_tokenizer(spec), locate(data.cache)

    def source_of(group: Sequence[SourceSpec]) -> _Source:
        with reading_input(key):
            found = [files_of(key, entry, data, _records_of(spec)) for entry in group]
            label = ", ".join(entry.path for entry in group)[:300]
            files = [file for of_entry, _ in found for file in of_entry]
            corpus = Corpus(key, label, files, tokenizer, _vocab_size(spec), cache)
        return _Source(corpus, group[0], [note for _, notes in found for note in notes])

    if entries[0].weight is None and (key == "data.train" or len(entries) > _MOST_HELD_OUT_ENTRIES):
        return [source_of(entries)]
    return [source_of([entry]) for entry in entries]


def _records_of(spec: JobSpec) -> Records:
    return load_objective(spec.objective).records


def _random_rows(spec: JobSpec, stream: int, count: int) -> RandomRows:
    assert spec.data is not None
    rows = RandomRows(stream, count, spec.data.sequence_length, _vocab_size(spec), _records_of(spec))
    positions = most_positions(spec)
    if rows.records == "pairs" and not 0 < rows.length - rows.answer_length <= (positions or rows.length):
        raise InputError(
            f"data.sequence_length: {RANDOM_DATA} cannot fill {rows.length} places with one pair for this "
            f"model. Use {positions or 256}."
        )
    return rows


def _vocab_size(spec: JobSpec) -> int:
    return spec.model.vocab_size if spec.model else open_tokenizer(spec).size


def _check(spec: JobSpec, key: str, rows: PackedRows) -> None:
    if not len(rows):
        advice = "Hold out more." if key == "data.eval_fraction" else "Use text of at least 2 tokens."
        if key == "data.train" and rows.records != "documents":
            advice = "Use a smaller data.eval_fraction."
        advice = advice if rows.facts["documents"] else "It has no records."
        what = "nothing to predict" if rows.records == "documents" else f"no {rows.records}"
        raise InputError(f"{key}: {rows.label} gives {what}. {rows.losses or advice}")
    if spec.model and (highest := rows.facts["highest"]) >= spec.model.vocab_size:
        remedy = "the model's tokenizer" if spec.model.pretrained else f"a model.vocab_size over {highest}"
        raise InputError(
            f"{key}: {rows.label} has the token id {highest}, and the model has "
            f"{spec.model.vocab_size} tokens. Use {remedy}."
        )
    for name, model in spec.known_models.items():
        if rows.facts["highest"] >= model.vocab_size:
            raise InputError(
                f"{key}: {rows.label} has the token id {rows.facts['highest']}, and {name} has "
                f"{model.vocab_size} tokens. Use a model with the data's tokenizer."
            )


def _scales(sources: list[PackedRows], weights: list[float | None]) -> list[float]:
    """With weights, the overall loss is the weighted mean of the sources' means."""
    if not any(weights):
        return [1.0] * len(sources)
    counts, shares = [rows.counted for rows in sources], [weight or 0 for weight in weights]
    return [share / sum(shares) * sum(counts) / count for share, count in zip(shares, counts, strict=True)]


def _bytes_per_token(sources: list[PackedRows], scales: list[float]) -> float | None:
    sizes = [rows.facts["target_bytes"] for rows in sources]
    if not (sizes and all(sizes)):
        return None
    weighted = sum(scale * size for scale, size in zip(scales, sizes, strict=True))
    return weighted / sum(rows.facts["targets"] for rows in sources)
