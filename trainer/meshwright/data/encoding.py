"""Tokenizes examples in batches, and writes their tokens to a part."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from meshwright.data.examples import Example, Ids, Pair, Skipped, Transcript
from meshwright.data.masking import pair_ids, transcript_ids
from meshwright.data.text import BLOCK_CHARACTERS, in_pieces
from meshwright.data.token_parts import SEQUEL, UNTRAINED, PartWriter
from meshwright.hub.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**20
_BATCH_TEXTS = 4096


class Encoder:
    def __init__(self, tokenizer: Tokenizer, part: PartWriter) -> None:
        self._tokenizer, self._part = tokenizer, part
        self._pieces: list[tuple[str, bool, bool]] = []
        """Pending pieces of text, as `(text, begins its document, ends its document)`."""
        self._others: list[Pair | list[Transcript] | Ids] = []
        self._held = 0

    def add(self, example: Example) -> bool:
        """Adds an example. Returns False if the part cannot hold it, and the caller must then refuse it.

        Once a part holds plain text, its dtype has no spare bit for `UNTRAINED`. It then takes only text.
        """
        if type(example) is str and len(example) <= BLOCK_CHARACTERS:
            self._add_piece(example, True, True)
        elif isinstance(example, Skipped):
            self._part.skipped[example] += 1
        elif isinstance(example, str):
            self.add_text([example])
        else:
            assert isinstance(example, Pair | list | Ids)
            if self._pieces:
                self.flush()
            if self._part.dtype not in (None, np.dtype("<u4")):
                return False
            self._others.append(example)
            self._held += _size(example)
            if self._held >= _BATCH_CHARACTERS or len(self._others) >= _BATCH_TEXTS:
                self.flush()
        return True

    def add_text(self, blocks: Iterable[str]) -> None:
        """Adds one document of any length, given as blocks of text."""
        pieces = itertools.pairwise(itertools.chain(in_pieces(blocks), [None]))
        for index, (piece, following) in enumerate(pieces):
            assert piece is not None
            if index == 0 and following is None and not piece.strip():
                self._part.skipped[Skipped.EMPTY] += 1
            else:
                self._add_piece(piece, index == 0, following is None)

    def flush(self) -> None:
        if self._pieces:
            self._write_texts()
        if self._others:
            self._write_others()
        self._pieces, self._others, self._held = [], [], 0

    def _add_piece(self, text: str, is_first: bool, is_last: bool) -> None:
        if self._others:
            self.flush()
        self._pieces.append((text, is_first, is_last))
        self._held += len(text)
        if self._held >= _BATCH_CHARACTERS or len(self._pieces) >= _BATCH_TEXTS:
            self.flush()

    def _write_texts(self) -> None:
        tokenizer, arrays, ends, count = self._tokenizer, list[np.ndarray](), [], 0
        if self._part.dtype is None:
            self._part.dtype = np.min_scalar_type(tokenizer.size - 1)
        texts = [text for text, _, _ in self._pieces]
        for (_, is_first, is_last), tokens, (before, after) in zip(
            self._pieces, tokenizer.encode(texts), tokenizer.missing_around(texts), strict=True
        ):
            if is_first and len(before):
                arrays.append(before)
                count += len(before)
            arrays.append(tokens)
            count += len(tokens)
            if is_last:
                arrays.append(after)
                ends.append(count := count + len(after))
        self._part.write(arrays, ends)

    def _write_others(self) -> None:
        self._part.dtype = np.dtype("<u4")
        arrays, first_answers = list[np.ndarray](), list[int]()
        for of_record in self._ids_by_record():
            first = len(arrays)
            for example in of_record:
                if example.is_trained is None:
                    first_answers.append(0)
                    arrays.append(example.tokens)
                elif example.is_trained[1:].any():
                    sequel = SEQUEL if len(arrays) > first else 0
                    first_answers.append(int(example.is_trained[1:].argmax()) + 1 | sequel)
                    arrays.append(np.where(example.is_trained, 0, UNTRAINED) | example.tokens)
                else:
                    self._part.skipped[Skipped.NO_ANSWER] += 1
        if arrays:
            self._part.write(arrays, list(itertools.accumulate(map(len, arrays))), first_answers)

    def _ids_by_record(self) -> Iterator[list[Ids]]:
        pairs = pair_ids(self._tokenizer, [each for each in self._others if isinstance(each, Pair)])
        transcripts = [one for each in self._others if isinstance(each, list) for one in each]
        chats = transcript_ids(self._tokenizer, transcripts)
        for example in self._others:
            if isinstance(example, Pair):
                yield [next(pairs)]
            elif isinstance(example, list):
                yield [ids for _ in example for ids in next(chats)]
            else:
                self._part.has_ids = True
                yield [example]


def _size(example: Pair | list[Transcript] | Ids) -> int:
    if isinstance(example, Pair):
        return len(example.prompt) + len(example.completion)
    return len(example.tokens) if isinstance(example, Ids) else sum(len(each.text) for each in example)
