"""The tokens of preference pairs and of prompts, against TRL's and transformers'."""

import types

import datasets
import pytest
import transformers
from trl import DPOTrainer

from tests.peers.test_chat_templates import FOLDER, tokenizers_for
from tests.trainer.data.corpora import DPO, GRPO, opened, pairs_in
from tests.trainer.data.test_pairs import HISTORY, bot, pair, user
from tests.trainer.hub.folders import write_lines, write_tokenizer

pytestmark = pytest.mark.peers

ANSWERS = [("the sum", "no"), ("in the café", "in the end"), ("\nso", "a"), ("yes", "yes, the one")]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}},
    }
]
TEXTS = {
    "apart": [pair(prompt, *two) for prompt in ("Q: ", "Q:\n", "Q: t") for two in ANSWERS],
    "ended": [pair("Q:", "a<|end|>", "b")],
    "repeated": [
        {"chosen": f"\n\nHuman: hi\n\nAssistant: {a}", "rejected": f"\n\nHuman: hi\n\nAssistant: {b}"}
        for a, b in ANSWERS
    ],
}
CHATS = {
    "apart": [pair(prompt, [bot(a)], [bot(b)]) for prompt in (HISTORY, [user("q")]) for a, b in ANSWERS],
    "repeated": [{"chosen": [*HISTORY, bot(a)], "rejected": [*HISTORY, bot(b)]} for a, b in ANSWERS],
    "with tools": [pair([user("q")], [bot("a")], [bot("b")]) | {"tools": TOOLS}],
    "with variables": [
        pair([user("q")], [bot("a")], [bot("b")]) | {"chat_template_kwargs": {"enable_thinking": False}}
    ],
}


def of_trl(tokenizer, records):
    trainer, options = (
        types.SimpleNamespace(_tokenizer=tokenizer),
        types.SimpleNamespace(dataset_num_proc=None, max_length=None),
    )
    prepared = DPOTrainer._prepare_dataset(
        trainer, datasets.Dataset.from_list(records), tokenizer, options, "train"
    )
    return sorted(
        [
            (x["prompt_ids"] + x[side], [0] * len(x["prompt_ids"]) + [1] * len(x[side]))
            for side in ("chosen_ids", "rejected_ids")
        ]
        for x in prepared
    )


def rows_of(folder, records, job):
    path = write_lines(folder.parent / "a.jsonl", records)
    return opened(path, job=job, tokenizer=str(folder), sequence_length=2048, vocab_size=2**16).train


@pytest.fixture(params=["merges", "llama3_1", "qwen2_5", "qwen3", "gemma3", "phi3"])
def templated(request, tmp_path):
    """A tokenizer's folder, and transformers' reading of it."""
    (folder := tmp_path / "tokenizer").mkdir()
    if request.param == "merges":
        return folder, transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder))
    return folder, tokenizers_for((FOLDER / f"{request.param}.jinja").read_text(), folder)[1]


@pytest.mark.parametrize("form", TEXTS)
def test_pairs_of_texts_have_trls_tokens(tmp_path, form):
    theirs = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder := tmp_path / "tokenizer"))
    assert sorted(pairs_in(rows_of(folder, TEXTS[form], DPO))) == of_trl(theirs, TEXTS[form])


def test_pairs_of_chats_have_trls_tokens(templated):
    folder, theirs = templated
    for form, records in CHATS.items():
        if form != "with tools" or "tools" in theirs.chat_template:
            assert sorted(pairs_in(rows_of(folder, records, DPO))) == of_trl(theirs, records), form


def test_prompts_have_the_tokens_of_transformers(templated):
    folder, theirs = templated
    chats = [HISTORY, [user("the end")]]
    expected = [theirs.apply_chat_template(x, add_generation_prompt=True)["input_ids"] for x in chats]

    found = rows_of(folder, [{"prompt": x} for x in (*chats, "the end")], GRPO).prompts(range(3))

    assert [x.tokens.tolist() for x in found] == [*expected, theirs("the end")["input_ids"]]
