"""Chats and pairs train on the answers alone."""

import itertools
import json

import pytest

from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError
from tests.trainer.data.corpora import opened, pieces
from tests.trainer.hub.folders import BEGIN, CHAT, END, SIZE, TEMPLATES, chats, write_lines, write_tokenizer


def trained(tmp_path, record, template=TEMPLATES["plain"]):
    """The stretches of text that are trained on."""
    folder = write_tokenizer(tmp_path / "tokenizer", template)
    rows = opened(write_lines(tmp_path / "a.jsonl", [record]), tokenizer=folder).train
    decode, found = Tokenizer.load("", folder).decode, []
    for tokens, weights in sorted(pieces(rows), key=lambda piece: len(piece[0])):
        runs = itertools.groupby(zip(tokens, weights, strict=True), lambda pair: pair[1])
        found += [[token for token, _ in run] for weight, run in runs if weight]
    return [decode(run) + "$" * (run[-1] == END) for run in found], tokens


@pytest.mark.parametrize("style", TEMPLATES)
def test_each_answer_is_trained_on_with_its_end_and_nothing_else(tmp_path, style):
    thinks = "<think></think>" * ("thinks" in style)
    assert trained(tmp_path, {"messages": CHAT}, TEMPLATES[style])[0] == [
        f"{thinks}two$",
        f"{thinks}in the café, 4$",
    ]


@pytest.mark.parametrize("style", ["plain", "marked"])
def test_in_a_pair_of_chats_the_prompts_own_answers_are_not_trained_on(tmp_path, style):
    pair = {"prompt": CHAT[:3], "completion": CHAT[3:]}
    assert trained(tmp_path, pair, TEMPLATES[style])[0] == ["in the café, 4$"]


def test_a_pair_of_texts_is_tokenized_as_one_and_a_token_across_the_seam_is_trained_on(tmp_path):
    answers, tokens = trained(tmp_path, {"prompt": "Q: ", "completion": "the end"})
    assert (answers, tokens[0]) == ([" the end$"], BEGIN)


def test_labels_of_minus_100_are_not_trained_on(tmp_path):
    assert trained(tmp_path, {"input_ids": [65, 66, 67, 68], "labels": [-100, -100, 67, 68]})[0] == ["CD"]


@pytest.mark.parametrize("style", ["plain", "marked"])
@pytest.mark.parametrize("change", [{"content": None}, {"content": " "}, {"weight": 0}], ids=str)
def test_a_blank_or_unweighted_turn_is_not_trained_on(tmp_path, style, change):
    chat = [CHAT[0], CHAT[1] | change, *CHAT[2:]]
    assert trained(tmp_path, {"messages": chat}, TEMPLATES[style])[0] == ["in the café, 4$"]


def test_a_chat_is_the_same_as_tables_and_apis_write_it(tmp_path):
    template = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + TEMPLATES["plain"]
    in_parts = [
        x | {"content": [{"type": "text", "text": x["content"]}], "name": None, "role": x["role"].title()}
        for x in CHAT
    ]
    clean = trained(tmp_path, {"messages": CHAT, "tools": [{"name": "add"}]}, template)

    for record in (
        {"messages": json.dumps(CHAT), "tools": '[{"name": "add"}]'},
        {"text": None, "messages": in_parts, "tools": [{"name": "add"}]},
    ):
        assert trained(tmp_path, record, template) == clean


def test_padding_is_dropped_and_a_completion_mask_is_obeyed(tmp_path):
    record = {"input_ids": [0, 65, 66, 67], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]}
    assert trained(tmp_path, record) == (["C"], [65, 66, 67])


def test_a_token_that_only_the_tokenizers_config_lists_is_one_token(tmp_path):
    folder = write_tokenizer(tmp_path)
    added = {"added_tokens_decoder": {str(SIZE): {"content": "<think>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(added))

    assert Tokenizer.load("", folder).encode(["a<think>"])[0].tolist() == [97, SIZE]


def test_a_chat_stays_in_one_row_and_what_does_not_fit_is_counted(tmp_path):
    def chat(question, answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    odd = [chat("x" * 300, "y"), chat("x", "y" * 300), {"messages": CHAT[:1]}]
    path, tokenizer = write_lines(tmp_path / "a.jsonl", chats(200) + odd), write_tokenizer(tmp_path / "t")

    splits = opened(path, tokenizer=tokenizer)

    found = pieces(splits.train)
    assert len(found) == 201
    assert sum(tokens[-2] != END for tokens, _ in found) == 1
    assert sum(len(tokens) - 1 for tokens, _ in found) > 0.9 * 200 * len(splits.train)
    assert splits.notes[0].endswith(
        "Records skipped: 1 with no answer, 1 with no answer within data.sequence_length. "
        "Records cut short at data.sequence_length: 1."
    )


def test_holding_out_a_tail_never_divides_a_chat(tmp_path):
    path, tokenizer = write_lines(tmp_path / "a.jsonl", chats(30)), write_tokenizer(tmp_path / "t")

    splits = opened(path, tokenizer=tokenizer, eval_fraction=0.21)

    assert 3 < len(pieces(splits.held_out)) < 9
    assert sorted(pieces(splits.train) + pieces(splits.held_out)) == sorted(
        pieces(opened(path, tokenizer=tokenizer).train)
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "line 1: the chat template refuses it: Roles must"),
        ("{{ messages.__class__.__mro__ }}", "line 1: the chat template refuses it: .* is unsafe"),
        ("{{ 1 }}\n{% for %}", r"data\.chat_template: line 2: "),
    ],
)
def test_a_templates_failure_is_named(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        opened(write_lines(tmp_path / "a.jsonl", [{"messages": CHAT}]), chat_template=template)
