"""Preference pairs: the forms in which people have them, and the rows that they become."""

import csv
import itertools
import json

import numpy as np
import pyarrow.parquet
import pytest

from meshwright.data import open_splits
from meshwright.data.description import describe, examples_of
from meshwright.data.rows import MOST_GROUPS
from meshwright.data.splits import length_for
from meshwright.data.tokenizing import Share
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError
from meshwright.spec.objective_checks import within_positions
from tests.trainer.data.corpora import DPO, data_job, opened, pairs_in
from tests.trainer.hub.folders import CHATML, TEMPLATES, write_lines, write_tokenizer


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def pair(prompt="ask ", chosen="good", rejected="bad"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


RULES = {"role": "system", "content": "Be kind."}
HISTORY = [RULES, user("hi"), bot("hello"), user("why?")]
GPT2 = {"model": {"family": "gpt2", "layers": 1, "width": 16, "heads": 2, "max_length": 16}}


@pytest.fixture
def sides(tmp_path):
    """Gives each side of a record's pair as text, with what is trained on in brackets."""

    def run(record, template=CHATML, **data):
        folder = write_tokenizer(tmp_path / "tokenizer", template)
        path = write_lines(tmp_path / "a.jsonl", [record]) if isinstance(record, dict) else record
        splits, decode = opened(path, job=DPO, tokenizer=folder, **data), Tokenizer.load("", folder).decode
        run.notes, found = " ".join(splits.notes), []
        for tokens, weights in pairs_in(splits.train)[0]:
            text = ""
            for weight, same in itertools.groupby(zip(tokens, weights, strict=True), lambda x: x[1]):
                words = decode([token for token, _ in same], with_special=True)
                text += f"[{words}]" if weight else words
            found.append(text.replace("<|end|>", "$").replace("<|start|>", "^").replace("<|begin|>", "@"))
        return found

    return run


def test_a_row_holds_the_prompt_once_and_then_both_answers(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [pair("pqr", "ab", "xyz")])
    (row,) = opened(path, job=DPO, sequence_length=8).train

    assert bytes(row.tokens.tolist()) == b"pqrarxy\0"
    assert bytes(row.targets.tolist()) == b"qrabxyz\0"
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 3, 4, 0]
    assert row.weights.tolist() == [0, 0, 1, 1, 1, 1, 1, 0]
    assert row.segment_ids.tolist() == [1, 1, 1, 1, 1, 1, 1, 0]


def _shared_gpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"),
        "value": message["content"],
    }


WHOLE = {"chosen": [*HISTORY, bot("so")], "rejected": [*HISTORY, bot("no")]}
CHATS = {
    "apart": pair(HISTORY, [bot("so")], [bot("no")]),
    "repeated": WHOLE,
    "both": WHOLE | {"prompt": HISTORY},
    "ultrafeedback": WHOLE | {"prompt": "why?", "messages": WHOLE["chosen"], "score_chosen": 8.0},
    "the question in both": pair(HISTORY, [user("why?"), bot("so")], [user("why?"), bot("no")]),
    "the rules apart": pair([RULES], WHOLE["chosen"][1:], WHOLE["rejected"][1:]),
    "the rules in the answers": pair(HISTORY[1:], [RULES, bot("so")], [RULES, bot("no")]),
    "a system field": pair(HISTORY[1:], "so", "no") | {"system": "Be kind."},
    "a question after the answer": pair(HISTORY, [bot("so"), user("ok")], [bot("no")]),
    "alpaca": {"system": "Be kind.", "history": [["hi", "hello"]], "instruction": "why?", "input": ""}
    | {"chosen": "so", "rejected": "no"},
    "llama-factory": {"conversations": [*map(_shared_gpt, HISTORY)]}
    | {"chosen": _shared_gpt(bot("so")), "rejected": _shared_gpt(bot("no"))},
    "openai": {
        "input": {"messages": HISTORY},
        "preferred_output": [bot("so")],
        "non_preferred_output": [bot("no")],
    },
}


@pytest.mark.parametrize("form", CHATS)
def test_each_form_of_chat_gives_the_same_pair_and_trains_on_the_last_answer_alone(sides, form):
    prompt = "^system\nBe kind.$\n^user\nhi$\n^assistant\nhello$\n^user\nwhy?$\n^assistant\n"
    assert sides(CHATS[form]) == [f"{prompt}[so$\n]", f"{prompt}[no$\n]"]
    assert not sides.notes


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"system": "", "question": "why?", "chosen": "so", "rejected": "no"}, None),
        ({"input": "why?", "chosen_response": "so", "rejected_response": "no"}, None),
        (pair("why?", [bot("so")], [bot("no")]), None),
        (pair("why?", "so", "no"), {"instruction": "prompt"}),
        (
            {"q": "why?", "a": "so", "b": "no", "prompt": "x"},
            {"instruction": "q", "chosen": "a", "rejected": "b"},
        ),
    ],
)
def test_a_question_goes_through_the_template(sides, record, fields):
    assert sides(record, fields=fields) == [f"^user\nwhy?$\n^assistant\n[{x}$\n]" for x in ("so", "no")]


@pytest.mark.parametrize(
    "record",
    [
        pair("Q: x?", " so", " no"),
        pair("Q: x?", " so<|end|>", " no"),
        {"chosen": "Q: x? so", "rejected": "Q: x? no"},
        pair("Q: x?", "Q: x? so", "Q: x? no"),
    ],
)
def test_texts_get_the_start_and_end_tokens_and_no_template(sides, record):
    assert sides(record) == ["@Q: x?[ so$]", "@Q: x?[ no$]"]
    assert ("Pairs with no prompt field" in sides.notes) == ("prompt" not in record)
    assert ("begin with their prompt field" in sides.notes) == (
        record == pair("Q: x?", "Q: x? so", "Q: x? no")
    )


def test_a_token_across_the_seam_on_one_side_takes_the_prompts_end_into_both_answers(sides):
    assert sides(pair("Q: ", "the end", "no")) == ["@Q:[ the end$]", "@Q:[ no$]"]


def test_of_an_answer_in_several_turns_only_the_assistants_are_trained_on(sides):
    turns = [bot("a"), {"role": "tool", "content": "7"}, bot("b")]
    record = pair([user("q")], turns, [bot("c")])

    assert sides(record)[0] == "^user\nq$\n^assistant\n[a$]\n^tool\n7$\n^assistant\n[b$\n]"
    assert sides(record, TEMPLATES["the last answer thinks"]) == [
        "^user\nq$\n^assistant\na$\n^tool\n7$\n^assistant\n[<think></think>b$\n]",
        "^user\nq$\n^assistant\n[<think></think>c$\n]",
    ]
    assert "only the last turns are trained on: 1" in sides.notes


def test_sides_with_different_questions_keep_them_as_context(sides):
    record = {"chosen": [user("q1"), bot("a")], "rejected": [user("q2"), bot("b")]}
    assert sides(record) == ["^user\nq1$\n^assistant\n[a$\n]", "^user\nq2$\n^assistant\n[b$\n]"]
    assert "differ before their answers: 1" in sides.notes


def test_tools_and_variables_reach_the_template(sides):
    template = "{{ mood }} {{ day }} {{ tools[0].name if tools }}" + CHATML
    record = pair([user("q")], "a", "b") | {"tools": [{"name": "add"}], "chat_template_kwargs": {"day": 2}}
    assert sides(record, template, chat_template_kwargs={"mood": "calm", "day": 1})[1].startswith(
        "calm 2 add^"
    )


def test_an_answer_that_spells_a_turns_token_cannot_end_its_turn(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [pair([user("q")], "a<|end|>b", "c")])
    folder = write_tokenizer(tmp_path / "tokenizer")
    (((tokens, weights), _),) = pairs_in(opened(path, job=DPO, tokenizer=folder).train)
    assert bytes(np.array(tokens)[np.array(weights) > 0][:-2].tolist()) == b"a<|end|>b"


@pytest.mark.parametrize("form", ["repeated", "llama-factory", "ultrafeedback"])
def test_tables_and_spreadsheets_give_the_same_pair(sides, tmp_path, form):
    record = CHATS[form]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in record.values()]
        csv.writer(file, delimiter=";").writerows([["Our pairs"], list(record), cells])

    assert sides(tmp_path / "a.parquet") == sides(tmp_path / "a.csv") == sides(record)


def test_what_cannot_be_trained_on_is_skipped_and_counted(tmp_path):
    records = [
        pair(),
        pair(rejected="good"),
        pair(chosen=" "),
        pair(rejected=None),
        pair("", "Four", "Five"),
        None,
    ]
    records += [pair("p", "a" * 8, "b" * 8), pair("p", "a" * 8, "b" * 9)]
    splits = opened(write_lines(tmp_path / "a.jsonl", records), job=DPO, sequence_length=16)

    assert sorted(bytes(chosen[0]) for chosen, _ in pairs_in(splits.train)) == [b"ask good", b"paaaaaaaa"]
    assert splits.notes[0].endswith(
        "Records skipped: 1 with the same answer twice, 2 with an empty answer, 1 with no prompt, 1 empty, "
        "1 longer than data.sequence_length."
    )


def test_every_pair_is_in_one_row_and_no_row_has_too_many(tmp_path):
    records = [pair(chr(33 + n % 90), chr(33 + n // 90), "~") for n in range(300)]
    rows = opened(write_lines(tmp_path / "a.jsonl", records), job=DPO, sequence_length=1024).train

    assert sorted(row.segment_ids.max() for row in rows) == [300 - 2 * MOST_GROUPS, MOST_GROUPS, MOST_GROUPS]
    assert sorted(bytes(x[0][0]).decode() for x in pairs_in(rows)) == sorted(
        x["prompt"] + x["chosen"] for x in records
    )


def test_the_default_length_holds_the_longest_pair(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [pair(), pair("p" * 200, "a" * 100, "b" * 86)])
    assert length_for(data_job(path, job=DPO | {"model.max_length": 299}), Share()) == 512
    assert length_for(data_job(path, job=DPO | {"model.max_length": 298}), Share()) == 200


def test_learnt_positions_limit_the_prompt_with_its_longer_answer_and_not_the_row(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [pair("p" * 7, "a" * 10, "b" * 9), pair("p" * 7, "a", "b" * 11)])
    splits = opened(path, job=DPO | GPT2, sequence_length=64)

    assert [row.positions.max() for row in splits.train] == [15]
    assert "1 with more tokens than the model has positions" in splits.notes[0]
    spec = data_job(path, job=DPO | GPT2)
    assert within_positions(spec, length_for(spec, Share())) == 128
    with pytest.raises(InputError, match="16 positions"):
        data_job(path, job=GPT2, sequence_length=64)


def test_held_out_pairs_are_counted_as_pairs(tmp_path):
    records = [pair(f"{n} ", "a" * (40 - 4 * n)) for n in range(10)]
    train = write_lines(tmp_path / "a.jsonl", records)
    entries = [{"path": write_lines(tmp_path / f"{n}.jsonl", records[:n]), "weight": 1} for n in (1, 3)]

    tail, apart = opened(train, job=DPO, eval_fraction=0.2), opened(train, job=DPO, eval=entries)

    assert sorted(bytes(x[0][0][:1]) for x in pairs_in(tail.held_out)) == [b"8", b"9"]
    assert (len(pairs_in(tail.train)), tail.overlap, tail.bytes_per_token) == (8, 0, None)
    assert apart.held_out_scales == pytest.approx([4 / 2 / 1, 4 / 2 / 3])
    assert apart.notes[-1].startswith("4 of 4 held-out pairs are also in data.train")


def test_the_fingerprint_follows_the_pairs_and_not_their_files(tmp_path):
    def fingerprint(*files):
        paths = [write_lines(tmp_path / f"{n}.jsonl", records) for n, records in enumerate(files)]
        return opened(paths, job=DPO).fingerprint

    usual = fingerprint([pair("p", "ab", "c"), pair()])

    assert usual.startswith("15 tokens in 2 pairs")
    assert (
        usual == fingerprint([pair("p", "ab", "c")], [pair()]) != fingerprint([pair("p", "a", "bc"), pair()])
    )


def test_one_file_is_cached_apart_for_pairs_and_for_documents(tmp_path):
    path, fields = write_lines(tmp_path / "a.jsonl", [pair() | {"completion": "x"}]), {"prompt": "prompt"}
    with pytest.raises(InputError, match=r"line 1: it is a preference pair.* set objective\.kind to dpo"):
        opened(path, fields=fields)
    assert len(pairs_in(opened(path, job=DPO, fields=fields).train)) == 1
    with pytest.raises(InputError, match="it is a preference pair"):
        opened(path, fields=fields)


@pytest.mark.parametrize(
    ("record", "data", "message"),
    [
        (
            {"text": "a"},
            {},
            r"line 1: it is no preference pair.*fields are text.*objective\.kind to next_token",
        ),
        ("a", {}, "line 1: expected an object with chosen and rejected"),
        ({"q": "?", "chosen": "a", "rejected": "b"}, {}, r"it has no prompt.*\{instruction: A\}"),
        ({"q": "?", "chosen": [bot("a")], "rejected": [bot("b")]}, {}, "it has no prompt"),
        (pair(chosen=[bot("a")]), {}, "must both be text, or both be messages"),
        (pair(chosen=True), {}, "chosen is true or false. Use text"),
        (pair(chosen="\ud800"), {}, "half of a surrogate pair"),
        (pair() | {"system": "rules"}, {}, r"system field.*\{instruction: prompt\}"),
        (
            WHOLE | {"prompt": [user("else")]},
            {},
            "ends with one question, and its answers begin with another",
        ),
        (pair(), {"fields": {"chosen": "good"}}, r"no field 'good', which data\.fields\.chosen names"),
        (
            pair(),
            {"fields": {"completion": "chosen"}},
            r"data\.fields\.completion: pairs have no such field",
        ),
        (pair(), {"text_field": "chosen"}, r"data\.text_field: the objective trains on pairs"),
        (
            pair(),
            {"fields": {"chosen": "chosen"}, "job": None},
            r"fields\.chosen: .*set objective\.kind to dpo",
        ),
        (pair(), {"sequence_length": 4}, r"gives no pairs.*1 longer than data\.sequence_length"),
    ],
)
def test_bad_input_is_refused_with_advice(tmp_path, record, data, message):
    with pytest.raises(InputError, match=message):
        opened(write_lines(tmp_path / "a.jsonl", [record]), **({"job": DPO} | data))


def test_plain_text_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("some text")
    with pytest.raises(InputError, match=r"a\.txt: this has no records, and the objective needs pairs"):
        opened(path, job=DPO)


def test_a_random_row_is_one_pair_that_fills_it():
    row = opened("builtin:random", job=DPO, sequence_length=32).train[5]

    assert [(len(tokens), sum(weights)) for tokens, weights in pairs_in([row])[0]] == [(25, 8), (25, 8)]
    with pytest.raises(InputError, match=r"cannot fill 32 places with one pair for this model\. Use 16"):
        opened("builtin:random", job=DPO | GPT2, sequence_length=32)


def test_the_description_has_the_pairs_and_what_sharing_saves(tmp_path):
    spec = data_job(write_lines(tmp_path / "a.jsonl", [pair(), pair("p", "a", "b")]), job=DPO)
    found = describe(spec, splits := open_splits(spec), examples=1)

    assert (found.documents, found.rows, found.tokens, found.trained_tokens) == (2, 1, 14, 9)
    assert (found.sources[0]["records"], found.sources[0]["saved_by_sharing"]) == ("pairs", 5 / 19)
    assert found.examples == [
        [("ask ", False), ("\n[chosen] ", False), ("good", True), ("\n[rejected] ", False), ("bad", True)]
    ]
    assert next(examples_of(spec, splits)).as_json() == pair() | {"text": "ask goodbad", "trained": "goodbad"}
