"""The tokens of pairs and chats, and which of them are trained on."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.data.examples import Ids, Pair, Transcript
from meshwright.hub.tokenizer import Tokenizer


def pair_ids(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> Iterator[Ids]:
    """The tokens are those of the joined text. One that lies across the seam is trained on."""
    texts = [pair.prompt + pair.completion for pair in pairs]
    encoded = zip(
        texts, tokenizer.encode(texts), tokenizer.encode([pair.prompt for pair in pairs]), strict=True
    )
    for text, tokens, prompt in encoded:
        before, after = tokenizer.missing_start(text), tokenizer.missing_end(text)
        whole = np.concatenate([before, tokens, after])
        yield Ids(whole, np.arange(len(whole)) >= len(before) + _shared(prompt, tokens))


def transcript_ids(tokenizer: Tokenizer, transcripts: Sequence[Transcript]) -> Iterator[list[Ids]]:
    """For each, its examples. Every answer follows the tokens that a server would make of its context."""
    edges = [[0, *itertools.chain(*each.answers), len(each.text)] for each in transcripts]
    texts = [
        each.text[start:end]
        for each, own in zip(transcripts, edges, strict=True)
        for start, end in ((0, None), *itertools.pairwise(own))
    ]
    encoded = iter(tokenizer.encode(texts))
    for transcript, own in zip(transcripts, edges, strict=True):
        whole, *stretches = itertools.islice(encoded, len(own))
        # Mostly the stretches have the same tokens alone as together, and nothing more needs to be tried.
        if not transcript.separator and np.array_equal(whole, np.concatenate(stretches)):
            is_answer = np.arange(len(stretches)) % 2 == 1
            yield [Ids(whole, np.repeat(is_answer, [len(stretch) for stretch in stretches]))]
        else:
            yield _answer_by_answer(tokenizer, transcript)


def _answer_by_answer(tokenizer: Tokenizer, transcript: Transcript) -> list[Ids]:
    def tokens_of(start: int, end: int | None) -> np.ndarray:
        text = transcript.text[start:end]
        pieces = text.split(transcript.separator) if transcript.separator else [text]
        return tokenizer.encode_pieces([""] * (start > 0) + pieces)

    found: list[Ids] = []
    for start, end in transcript.answers:
        context, through = tokens_of(0, start), tokens_of(0, end)
        if not _begins_with(through, context):  # A token lies across the seam, where serving has none.
            through = np.concatenate([context, tokens_of(start, end)])
        is_trained = np.arange(len(through)) >= len(context)
        if found and _begins_with(context, found[-1].tokens):
            earlier = found.pop()
            is_trained[: len(earlier.tokens)] = earlier.is_trained
        found.append(Ids(through, is_trained))
    if _begins_with(whole := tokens_of(0, None), through):
        found[-1] = Ids(whole, np.pad(is_trained, (0, len(whole) - len(through))))
    return found


def _begins_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


def _shared(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size
