"""The tokens of pairs and chats, and which of them are trained on."""

import bisect
import re
from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.data.examples import Ids, Pair, Transcript
from meshwright.hub.tokenizer import Tokenizer


def pair_ids(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> Iterator[Ids]:
    """Tokenizes prompt and completion together. A token that spans their boundary is trained on."""
    texts = [pair.prompt + pair.completion for pair in pairs]
    prompts = tokenizer.encode([pair.prompt for pair in pairs])
    for tokens, prompt, (before, after) in zip(
        tokenizer.encode(texts), prompts, tokenizer.missing_around(texts), strict=True
    ):
        whole = np.concatenate([before, tokens, after])
        yield Ids(whole, np.arange(len(whole)) >= len(before) + shared_count(prompt, tokens))


def transcript_ids(tokenizer: Tokenizer, transcripts: Sequence[Transcript]) -> Iterator[list[Ids]]:
    """Yields each transcript's examples. An answer follows the tokens that a server makes of its context."""
    ids = {token: tokenizer.id_of(token) for token in tokenizer.added if token.strip()}
    is_added = np.zeros(tokenizer.size, bool)
    is_added[[number for number in ids.values() if number is not None]] = True
    found = [list(tokenizer.added_pattern.finditer(each.text)) for each in transcripts]
    tails = [_tails(*pair) for pair in zip(transcripts, found, strict=True)]
    texts = list({text: None for own in tails for _, text in own})
    tails_tokens = {
        text: tokens.tolist() for text, tokens in zip(texts, tokenizer.encode(texts), strict=True)
    }
    wholes = tokenizer.encode([each.text for each in transcripts])
    for transcript, whole, matches, own in zip(transcripts, wholes, found, tails, strict=True):
        places = np.flatnonzero(is_added[whole])
        starts = [0, *places.tolist()]
        is_aligned = not transcript.separator and whole[places].tolist() == [ids[x[0]] for x in matches]
        spans = [(starts[count], tails_tokens[text]) for count, text in own] if is_aligned else []
        if spans and all(whole[at : at + len(tail)].tolist() == tail for at, tail in spans):
            edges, is_trained = [at + len(tail) for at, tail in spans], np.zeros(len(whole), bool)
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                is_trained[start:end] = True
            yield [Ids(whole, is_trained)]
        else:
            yield _answer_by_answer(tokenizer, transcript)


def _tails(transcript: Transcript, matches: list[re.Match[str]]) -> list[tuple[int, str]]:
    """For each start and end of an answer: how many added tokens precede it, and the text from the last one.

    A tokenizer first splits a text at its added tokens. So if this short tail tokenizes as it does in the
    whole transcript, so does everything before it, and that need not be tokenized twice.
    """
    ends, starts = [match.end() for match in matches], [0, *(match.start() for match in matches)]
    counts = ((bisect.bisect_right(ends, edge), edge) for span in transcript.answers for edge in span)
    return [(count, transcript.text[starts[count] : edge]) for count, edge in counts]


def _answer_by_answer(tokenizer: Tokenizer, transcript: Transcript) -> list[Ids]:
    def tokens_of(start: int, end: int | None) -> np.ndarray:
        text = transcript.text[start:end]
        pieces = text.split(transcript.separator) if transcript.separator else [text]
        return tokenizer.encode_pieces(["", *pieces] if start > 0 else pieces)

    found: list[Ids] = []
    for start, end in transcript.answers:
        context, through = tokens_of(0, start), tokens_of(0, end)
        if not _begins_with(through, context):  # A token spans the boundary. In serving, none could.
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


def shared_count(one: np.ndarray, other: np.ndarray) -> int:
    """How many tokens the two begin with alike."""
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size
