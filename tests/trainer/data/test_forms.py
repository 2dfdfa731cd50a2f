"""The same examples in each form that people have them in."""

import csv
import io
import json

import numpy as np
import pyarrow
import pyarrow.ipc
import pytest

from meshwright.spec import InputError
from tests.trainer.data.corpora import data_job, examples, opened
from tests.trainer.data.test_chats import WITH_CALLS, call, chat
from tests.trainer.data.test_formats import parquet
from tests.trainer.hub.folders import write_lines, write_tokenizer
from tests.trainer.jobs import attempt, losses_of

ALPACA = [
    {
        "instruction": f'Tide {n}, "café"; when?',
        "input": f"port\n{n}" * (n % 2),
        "output": f"{n:03d}" + ",\n\nor so" * (n % 3),
    }
    for n in range(200)
]
PAIRS = [("\n\n".join(filter(None, (x["instruction"], x["input"]))), x["output"]) for x in ALPACA]
MESSAGES = [{"messages": chat(*pair)} for pair in PAIRS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def sheet(records, encoding="utf-8", above="", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return (above + text.getvalue()).encode(encoding)


def arrow(records, new=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(records)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 64)
    return file.getvalue()


FORMS = {
    "sharegpt": {
        "a.json": json.dumps(
            [
                {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
                for q, a in PAIRS
            ]
        ).encode()
    },
    "alpaca": {"a.jsonl": lines(ALPACA)},
    "comma": {"a.csv": sheet(ALPACA)},
    "semicolon": {"a.csv": sheet(ALPACA, delimiter=";")},
    "mark": {"a.csv": sheet(ALPACA, "utf-8-sig")},
    "line ends in cells": {"a.csv": sheet(ALPACA, lineterminator="\n").replace(b"\n", b"\r\n")},
    "title and gaps": {"a.csv": sheet(ALPACA, above="sep=;\nTides;;\n;;\n", delimiter=";") + b";;\r\n"},
    "capitals": {"a.CSV": sheet([{f" {key.title()}": value for key, value in x.items()} for x in ALPACA])},
    "unicode text": {"a.tsv": sheet(ALPACA, "utf-16", delimiter="\t")},
    "json in cells": {"a.csv": sheet([{"messages": json.dumps(x["messages"])} for x in MESSAGES])},
    "json as text": {"a.csv": sheet([{"text": json.dumps(x["messages"])} for x in MESSAGES])},
    "joined": {"a.csv": sheet(ALPACA[:9], "utf-8-sig") + sheet(ALPACA[9:], "utf-8-sig")},
    "title like a field": {"a.csv": sheet(ALPACA, above="Text\n")},
    "commas in a name": {"a.csv": sheet([x | {"a, b, c, d, e": ""} for x in ALPACA], delimiter=";")},
    "parquet": {"a.parquet": parquet(MESSAGES)},
    "feather": {"a.feather": arrow(ALPACA, pyarrow.ipc.new_file)},
    "arrow folder": {
        "dataset_dict.json": b"{}",
        "test/data-00000-of-00001.arrow": arrow(MESSAGES[:9]),
        "train/cache-5f0e.arrow": arrow(MESSAGES[:9]),
        "train/data-00000-of-00002.arrow": arrow(MESSAGES[:150]),
        "train/data-00001-of-00002.arrow": arrow(MESSAGES[150:]),
        "train/dataset_info.json": b"{}",
        "train/state.json": b"{}",
    },
    "hub": {"data/train-0.parquet": parquet(MESSAGES), "data/test-0.parquet": parquet(MESSAGES[:9])},
}


def stored(form, folder, hub):
    if form == "hub":
        hub.push("harbour/forms", FORMS[form])
        return "hf://datasets/harbour/forms"
    for name, content in FORMS[form].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_rows_of_the_same_messages(tmp_path, hub, form):
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    expected = opened(write_lines(tmp_path / "a.jsonl", MESSAGES), tokenizer=tokenizer)

    found = opened(stored(form, tmp_path / "data", hub), tokenizer=tokenizer)

    assert found.fingerprint == expected.fingerprint
    np.testing.assert_equal(list(found.train), list(expected.train))


def test_a_question_and_its_answer_may_have_other_names(tmp_path):
    path, tokenizer = tmp_path / "a.csv", write_tokenizer(tmp_path / "tokenizer", WITH_CALLS)
    path.write_text("Question,answer,text\nWhen?,007,a note\n")

    def read(**fields):
        return examples(path, tokenizer=tokenizer, fields=fields)

    assert read(prompt="Question", completion="answer") == [("<|begin|>When?007<|end|>", "007<|end|>")]
    assert read(instruction="Question", output="answer") == [
        ("user:When?<|end|>assistant:007<|end|>", "007<|end|>")
    ]
    for fields in ({"prompt": "question", "completion": "answer"}, {"text": "text", "system": "question"}):
        with pytest.raises(InputError, match=r"no field 'question'.* Its fields are Question, answer, text"):
            read(**fields)


def test_alpacas_system_and_history_are_part_of_the_chat(tmp_path):
    record = {"system": "Hush.", "history": [["a?", "A"]], "instruction": "b?", "output": 7}
    found = examples(
        write_lines(tmp_path / "a.jsonl", [record]), tokenizer=write_tokenizer(tmp_path / "t", WITH_CALLS)
    )
    assert found[0][0].replace("<|end|>", " ") == "system:Hush. user:a? assistant:A user:b? assistant:7 "


def test_a_table_does_not_give_one_call_the_arguments_of_another(tmp_path):
    arguments = [{"port": "Hull"}, {"day": 3}, {"port": "Ayr", "day": 4, "until": None}]
    (tmp_path / "a.parquet").write_bytes(parquet([{"messages": [*chat("a?"), call(x)]} for x in arguments]))

    found = examples(tmp_path / "a.parquet", tokenizer=write_tokenizer(tmp_path / "t", WITH_CALLS))

    assert [
        json.loads(trained.removeprefix("tide").removesuffix("<|end|>")) for _, trained in found
    ] == arguments


@pytest.mark.parametrize("others", [{}, {"prompt": "a?"}, {"messages": chat("a?", "A")}])
def test_preference_pairs_are_refused_by_name_with_advice_that_trains_on_the_chosen(tmp_path, others):
    record = others | {"chosen": chat("a?", "A"), "rejected": chat("a?", "B")}
    path, tokenizer = write_lines(tmp_path / "a.jsonl", [record]), write_tokenizer(tmp_path / "t")
    with pytest.raises(InputError, match=r"line 1: it is a preference pair.*\{messages: chosen\}"):
        opened(path, tokenizer=tokenizer)
    with pytest.raises(InputError, match="marked as bad"):
        opened(path, tokenizer=tokenizer, fields={"messages": "rejected"})
    assert examples(path, tokenizer=tokenizer, fields={"messages": "chosen"})[0][1] == "A<|end|>"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_form_gives_the_same_losses(tmp_path, hub):
    tokenizer = write_tokenizer(tmp_path / "tokenizer")

    def losses(name, train):
        spec = data_job(train, tokenizer=tokenizer, sequence_length=96).replace("training", steps=3)
        return losses_of(attempt(spec.replace("checkpoint", directory=str(tmp_path / "runs" / name))))

    expected = losses("messages", write_lines(tmp_path / "a.jsonl", MESSAGES))
    for form in FORMS:
        assert losses(form, stored(form, tmp_path / form, hub)) == expected, form
