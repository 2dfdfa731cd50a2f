"""Every template that TRL ships, against transformers' renderings. Add -s to see the refusals by template."""

import collections
import contextlib
import functools
import importlib.util
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import transformers

from meshwright.data.files import BadRecord, RecordOptions
from meshwright.data.masking import transcript_ids
from meshwright.data.records import Examples
from meshwright.hub.tokenizer import Tokenizer, byte_tokenizer_files
from tests.peers.random_chats import random_chats

pytestmark = pytest.mark.peers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUICK = ("llama3_1", "qwen2_5", "qwen3", "gptoss", "gemma3", "gemma4", "deepseekv3", "glm4moe", "phi3")
NAMES = [*QUICK] + [
    pytest.param(path.stem, marks=pytest.mark.slow)
    for path in sorted(FOLDER.glob("*.jinja"))
    if path.stem not in QUICK
]
CHATS = random_chats(int(os.environ.get("MESHWRIGHT_TEST_CHATS", 24)))
MARK = r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[^>]+\uff5c>|</?(?:s|think|\w+_of_\w+|tool_\w+)>|\[/?[A-Z_]{4,}\]"
WORD = r"W\d+x"


def tokenizers_for(template, folder):
    """Ours and transformers', of bytes and of the marks that the template spells."""
    description = json.loads(byte_tokenizer_files()["tokenizer.json"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": 256 + number, "content": mark, "special": "think" not in mark, **flags}
        for number, mark in enumerate(sorted({"<go>", "<stop>", *re.findall(MARK, template)}))
    ]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<go>", "eos_token": "<stop>"}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer.load("", str(folder)), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def trained_spans(tokenizer, examples, record):
    """Each with the tokens before it."""
    ((_, transcripts),) = examples.of([(1, record)])
    for ids in (ids for each in transcript_ids(tokenizer, transcripts) for ids in each):
        edges = np.flatnonzero(np.diff(ids.is_trained, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield (
                ids.tokens[:start].tolist(),
                tokenizer.decode(ids.tokens[start:end].tolist(), with_special=True),
            )


def words_of(value):
    return re.findall(WORD, json.dumps(value))


def rendered(theirs, record):
    """For each answer, its words, its context and the chat through it. None if transformers raises."""
    messages, options = record["messages"], {"tools": record.get("tools"), "tokenize": False}
    render = functools.partial(
        theirs.apply_chat_template, **options, **record.get("chat_template_kwargs", {})
    )
    try:
        return [
            (words_of(message), render(messages[:i], add_generation_prompt=True), render(messages[: i + 1]))
            for i, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
    except Exception:
        return None


def loses_a_part(record, answers):
    needed = words_of([message for message in record["messages"] if message["role"] != "assistant"])
    needed += [tool["function"]["description"] for tool in record.get("tools", ())]
    contexts = " ".join(context for _, context, _ in answers)
    return not all(word in contexts for word in needed) or not all(
        word in through for words, _, through in answers for word in words
    )


def leaves_no_room_to_reason(answers):
    """The prompt closes the block in which the template puts an answer's reasoning."""
    return any(
        re.search(r"(</think>|<channel\|>)\s*$", context)
        and re.search("|".join(words), "".join(re.split(r"</think>|<channel\|>", through)[-2:-1]))
        for words, context, through in answers
    )


def check_answers_that_follow_no_question(tokenizer, examples):
    """A greeting is not trained on, and a second answer in a row is as it would be after a question."""
    asked, first, second = (
        {"role": role, "content": f"W{number}x"}
        for number, role in enumerate(("user", "assistant", "assistant"))
    )
    for messages, count in (([first, asked, second], 1), ([asked, first, second], 2)):
        with contextlib.suppress(BadRecord):  # Many templates take only turns that alternate.
            ((_, alone),) = trained_spans(tokenizer, examples, {"messages": [asked, second]})
            trained = "".join(text for _, text in trained_spans(tokenizer, examples, {"messages": messages}))
            assert trained.replace("W1x", "W2x") == alone * count


def is_ordinary(name, features):
    beyond_it = {"llama3_1": {"reasoning", "unusual"}, "qwen2_5": {"reasoning"}, "qwen3": set()}
    return name in beyond_it and not features & beyond_it[name]


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_on_once_in_the_context_that_transformers_gives_it(name, tmp_path):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    # transformers shows today's date, and we show a fixed one.
    ours, theirs = tokenizers_for(re.sub(r"strftime_now\([^)]*\)", "'a day'", template), tmp_path)
    examples, refusals = Examples(ours, RecordOptions(), collections.Counter()), collections.Counter()
    for record, features in CHATS:
        answers = rendered(theirs, record)
        try:
            spans, problem = list(trained_spans(ours, examples, record)), None
        except BadRecord as error:
            spans, problem = [], error.problem
        if problem:
            assert not is_ordinary(name, features), (problem, record)
            is_lost = answers and (loses_a_part(record, answers) or leaves_no_room_to_reason(answers))
            assert answers is None or is_lost, (problem, record)
            refusals["a part is lost" if answers else "transformers raises"] += 1
            continue
        said = [words_of(message) for message in record["messages"] if message["role"] == "assistant"]
        assert [sorted(re.findall(WORD, text)) for _, text in spans] == [*map(sorted, said)]
        if answers is None or loses_a_part(record, answers):
            # Only a chat with null content has another form, which the template may take instead.
            assert any(message["content"] is None for message in record["messages"]), record
            continue
        for (before, text), (_, context, through) in zip(spans, answers, strict=True):
            assert before == theirs(context, add_special_tokens=False).input_ids
            # It is all of the answer as the template renders it, but for what comes after the turn's end.
            head, found, rest = through.rpartition(text)
            assert found
            assert rest.strip() in ("", "<stop>") or context.endswith(rest)
            assert head == context or not through.startswith(context)
    check_answers_that_follow_no_question(ours, examples)
    print(f"\n{name}: {refusals.total()} of {len(CHATS)} refused", dict(refusals) or "")
