"""Between text and tokens in generation: a prompt's tokens, those that end an answer, and its text."""

from collections.abc import Sequence

from meshwright.hub import fetching
from meshwright.hub.chat_format import ChatFormat, ChatFormats
from meshwright.hub.templates import Message
from meshwright.hub.tokenizer import Tokenizer


def plain_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    before, after = tokenizer.around
    return [*before, *tokenizer.encode([text])[0].tolist()] or after


def chat_prompt(tokenizer: Tokenizer, chat_format: ChatFormat, messages: list[Message]) -> list[int]:
    """Raises `ChatError` if the template refuses the messages."""
    messages, separator = chat_format.separated(messages)
    text = chat_format.render(messages, None, prompting=True)
    return tokenizer.encode_pieces(text.split(separator) if separator else [text]).tolist()


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those that the settings among its files name, and the one that ends a turn of a chat."""
    found = []
    for name in (fetching.GENERATION, fetching.CONFIG):
        ids = fetching.parse("SOURCE", tokenizer.files, name).get("eos_token_id")
        found += [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]
    if "default" in tokenizer.templates:
        closing = tokenizer.encode([ChatFormats(tokenizer).choose(False, None).closing])[0]
        found += [number for number in closing.tolist() if not tokenizer.decode([number])][-1:]
    return list(dict.fromkeys(found + tokenizer.around[1]))


def answer_text(tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int]) -> str:
    """A token's text can depend on the one before, as where a tokenizer drops a leading space."""
    lead, text = tokenizer.decode(prompt[-1:]), tokenizer.decode([*prompt[-1:], *answer])
    return text[len(lead) :] if text.startswith(lead) else tokenizer.decode(answer)
