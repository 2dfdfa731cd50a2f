"""What a job's prepared data holds, in figures and examples."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.data.cache_files import HEADER_BYTES, read_array
from meshwright.data.corpus import PackedRows
from meshwright.data.splits import Splits
from meshwright.data.token_parts import BEGINS_ANSWER, UNTRAINED
from meshwright.events import Described
from meshwright.hub.pretrained import open_tokenizer
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import JobSpec
from meshwright.storage import reaching

LONGEST_EXAMPLE = 2**21
"""At most this many tokens of an example are decoded."""
COUNTS = ("documents", "rows", "tokens", "trained_tokens")

_LONGEST_STRETCH = 600
_LONGEST_FIELDS = 600
_MOST_STRETCHES = 24
_MOST_SOURCES = 100


@dataclass(frozen=True)
class ShownExample:
    tokenizer: Tokenizer
    tokens: np.ndarray
    is_trained: np.ndarray
    answers: tuple[int, ...] = ()
    """Of a pair, where the chosen and the rejected answer begin. They follow the prompt in `tokens`."""
    fields: dict[str, Any] | None = None
    """Of a prompt, what reward functions get."""

    @property
    def text(self) -> str:
        return self._decoded(self.tokens)

    @property
    def trained(self) -> str:
        return self._decoded(self.tokens[self.is_trained])

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"text": self.text, "trained": self.trained}
        if self.answers:
            chosen, rejected = self._sides()
            found["prompt"] = self._decoded(self.tokens[: self.answers[0]])
            found["chosen"], found["rejected"] = (
                side._between(self.answers[0], len(side.tokens)) for side in (chosen, rejected)
            )
        return found if self.fields is None else found | {"fields": self.fields}

    def stretches(self) -> list[tuple[str, bool]]:
        """The text in spans, each with whether it is trained on. Long spans are shortened for display."""
        if self.answers:
            (chosen, rejected), prompt = self._sides(), self.answers[0]
            return [
                *chosen._stretches(0, prompt),
                ("\n[chosen] ", False),
                *chosen._stretches(prompt, len(chosen.tokens)),
                ("\n[rejected] ", False),
                *rejected._stretches(prompt, len(rejected.tokens)),
            ]
        found = self._stretches(0, len(self.tokens))
        if self.fields:
            shown = json.dumps(self.fields, ensure_ascii=False).encode(errors="replace").decode()
            found.append(
                (f"\n[fields] {shown[:_LONGEST_FIELDS]}{' ...' if shown[_LONGEST_FIELDS:] else ''}", False)
            )
        return found

    def _sides(self) -> list["ShownExample"]:
        """The prompt with the chosen answer, and the prompt with the rejected one."""
        chosen, rejected = self.answers
        indices = (np.arange(rejected), np.r_[:chosen, rejected : len(self.tokens)])
        return [ShownExample(self.tokenizer, self.tokens[at], self.is_trained[at]) for at in indices]

    def _stretches(self, first: int, last: int) -> list[tuple[str, bool]]:
        edges = [first, *(np.flatnonzero(np.diff(self.is_trained[first:last])) + first + 1).tolist(), last]
        found = []
        for start, end in itertools.islice(itertools.pairwise(edges), _MOST_STRETCHES):
            if end - start <= _LONGEST_STRETCH:
                text = self._between(start, end)
            else:
                side = _LONGEST_STRETCH // 4
                gap = f" [... {end - start - 2 * side:,} tokens ...] "
                text = self._between(start, start + side) + gap + self._between(end - side, end)
            found.append((text, bool(self.is_trained[start])))
        rest = last - edges[len(found)]
        return [*found, (f" [... {rest:,} tokens]", False)] if rest else found

    def _between(self, start: int, end: int) -> str:
        """Some tokenizers drop the space that begins a text, so the token before is decoded too."""
        lead = self._decoded(self.tokens[max(start - 1, 0) : start])
        return self._decoded(self.tokens[max(start - 1, 0) : end]).removeprefix(lead)

    def _decoded(self, tokens: np.ndarray) -> str:
        return self.tokenizer.decode(tokens.tolist(), with_special=True)


def describe(spec: JobSpec, splits: Splits, examples: int) -> Described:
    data = spec.data
    assert data is not None
    held_out_key = "data.eval_fraction" if data.eval_fraction else "data.eval"
    train = [_figures("data.train", rows, data.sequence_length) for rows in splits.train_sources]
    held_out = [_figures(held_out_key, rows, data.sequence_length) for rows in splits.held_out_sources]
    counts = {name: sum(source[name] for source in train) for name in COUNTS}
    with reaching("data.cache"):
        shown = [example.stretches() for example in itertools.islice(examples_of(spec, splits), examples)]
    return Described(
        **counts,
        steps_per_epoch=-(-counts["rows"] // spec.training.batch_size),
        sequence_length=data.sequence_length,
        padding=sum(source["padding"] * source["rows"] for source in train) / max(counts["rows"], 1),
        sources=train[:_MOST_SOURCES] + held_out[:_MOST_SOURCES],
        held_out_in_training=splits.overlap,
        notices=splits.notes,
        examples=shown,
    )


def examples_of(spec: JobSpec, splits: Splits) -> Iterator[ShownExample]:
    """Yields the training examples in the order of the files, truncated as they are in training."""
    tokenizer = open_tokenizer(spec)
    for rows in splits.train_sources:
        if rows.records == "prompts":
            for prompt in (x for number in range(len(rows)) for x in rows.prompts([number]) if x):
                yield ShownExample(
                    tokenizer, prompt.tokens, np.zeros(len(prompt.tokens), bool), (), prompt.fields
                )
            continue
        for chunk in rows.chunks():
            for part, _, start, places in chunk.kept.tolist():
                (path, dtype), count = rows.parts[part], places + 1
                count = count if rows.records == "pairs" else min(count, LONGEST_EXAMPLE)
                stored = read_array(path, HEADER_BYTES, dtype, start, count).astype(np.int64)
                is_trained = stored < UNTRAINED
                is_trained[0] = False
                if rows.records == "pairs":
                    answers = tuple(np.flatnonzero(stored & BEGINS_ANSWER).tolist())
                    yield ShownExample(tokenizer, stored & (BEGINS_ANSWER - 1), is_trained, answers)
                else:
                    yield ShownExample(tokenizer, stored & (UNTRAINED - 1), is_trained)


def _figures(key: str, rows: PackedRows, length: int) -> dict[str, Any]:
    facts = rows.facts
    tokens = facts["places"] + facts["kept"]
    padding = 1 - (tokens if rows.records == "prompts" else facts["places"]) / (len(rows) * length)
    named = dict(zip(COUNTS, (facts["kept"], len(rows), tokens, facts["targets"]), strict=True))
    if rows.records != "documents":
        named["records"] = rows.records
    if rows.records == "pairs":
        named["saved_by_sharing"] = facts["prompt_tokens"] / (tokens + facts["prompt_tokens"])
    return {"key": key, "path": rows.label, **named, "padding": padding, "lengths": facts["lengths"]}
