"""Tokenizes preference pairs and prompts in batches, and writes them to a part."""

from collections.abc import Sequence

import numpy as np

from meshwright.data.examples import Example, Preference, Question, Skipped, Transcript
from meshwright.data.masking import shared_count
from meshwright.data.token_parts import BEGINS_ANSWER, UNTRAINED, PartWriter
from meshwright.hub.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**20


class PromptedEncoder:
    def __init__(self, tokenizer: Tokenizer, part: PartWriter) -> None:
        self._tokenizer, self._part = tokenizer, part
        self._pending: list[Preference | Question] = []
        self._held = 0

    def add(self, example: Example) -> bool:
        """Always True: unlike a part of documents, this one can hold every example of its file."""
        if isinstance(example, Skipped):
            self._part.skipped[example] += 1
            return True
        assert isinstance(example, Preference | Question)
        self._pending.append(example)
        self._held += len(example.chosen.text if isinstance(example, Preference) else example.record)
        if self._held >= _BATCH_CHARACTERS:
            self.flush()
        return True

    def flush(self) -> None:
        texts = list(dict.fromkeys(text for example in self._pending for text in _texts(example)))
        known = dict(zip(texts, self._tokenizer.encode(texts), strict=True)) if texts else {}
        for example in self._pending:
            if isinstance(example, Preference):
                self._write_pair(example, known)
            else:
                self._write_prompt(example, known)
        self._pending, self._held = [], 0

    def _write_prompt(self, question: Question, known: dict[str, np.ndarray]) -> None:
        if isinstance(prompt := question.prompt, str):
            tokens = np.concatenate([self._tokenizer.missing_around([prompt])[0][0], known[prompt]])
        else:
            tokens = self._tokens(prompt, len(prompt.text), known)
        if len(tokens):
            self._part.write_prompted(tokens, len(tokens), len(tokens), 0, question.record)
        else:
            self._part.skipped[Skipped.EMPTY] += 1

    def _write_pair(self, pair: Preference, known: dict[str, np.ndarray]) -> None:
        sides = [self._side(side, pair.is_plain, known) for side in (pair.chosen, pair.rejected)]
        if not all(is_trained.any() for _, is_trained in sides):
            self._part.skipped[Skipped.EMPTY_ANSWER] += 1
            return
        (chosen, _), (rejected, _) = sides
        starts = [int(is_trained.argmax()) for _, is_trained in sides]
        prompt = min(shared_count(chosen, rejected), *starts)
        if not prompt or np.array_equal(chosen, rejected):
            self._part.skipped[Skipped.SAME_ANSWERS if prompt else Skipped.NO_PROMPT] += 1
            return
        has_one_context = _context(pair.chosen) == _context(pair.rejected)
        stored, trained = [chosen[:prompt] | UNTRAINED], 0
        for (tokens, is_trained), start in zip(sides, starts, strict=True):
            # Where a token spans the seam on one side only, both sides must be scored from the same place.
            is_trained[prompt:start] = has_one_context
            stored.append((tokens | np.where(is_trained, 0, UNTRAINED))[prompt:])
            stored[-1][0] |= BEGINS_ANSWER
            trained += int(is_trained.sum())
        reach = max(len(chosen), len(rejected)) - 1
        self._part.write_prompted(np.concatenate(stored), prompt, reach, trained)

    def _side(
        self, side: Transcript, is_plain: bool, known: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of the prompt with one answer, and which are trained on.

        As in TRL, that includes a token that spans the seam, and what the template adds after the answer.
        """
        tokens = self._tokens(side, len(side.text), known)
        edges = [shared_count(self._tokens(side, edge, known), tokens) for edge in _edges(side)]
        if is_plain:
            before, after = self._tokenizer.missing_around([side.text])[0]
            tokens, edges = np.concatenate([before, tokens, after]), [len(before) + edge for edge in edges]
        return tokens.astype(np.int64), np.searchsorted(edges, np.arange(len(tokens)), side="right") % 2 == 1

    def _tokens(self, transcript: Transcript, end: int, known: dict[str, np.ndarray]) -> np.ndarray:
        if transcript.separator:
            return self._tokenizer.encode_pieces(transcript.text[:end].split(transcript.separator))
        return known[transcript.text[:end]]


def _edges(side: Transcript) -> Sequence[int]:
    """The characters at which training begins and stops, in turn. The last answer goes on to the end."""
    return [edge for span in side.answers for edge in span][:-1]


def _context(side: Transcript) -> str:
    text = side.text[: side.answers[0][0]]
    return text.replace(side.separator, "") if side.separator else text


def _texts(example: Preference | Question) -> list[str]:
    if isinstance(example, Question):
        return [example.prompt if isinstance(example.prompt, str) else example.prompt.text]
    return [side.text[:end] for side in (example.chosen, example.rejected) for end in (*_edges(side), None)]
