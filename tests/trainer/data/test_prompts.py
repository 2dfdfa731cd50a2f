"""Prompts for a model to answer, with the fields that reward functions get."""

import datetime
import decimal

import jax
import pyarrow.parquet
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.data import index, open_splits, selection
from meshwright.data.batches import Feed
from meshwright.data.description import describe, examples_of
from meshwright.data.skip_steps import Positions
from meshwright.data.splits import length_for
from meshwright.data.tokenizing import Share
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError
from meshwright.spec.objective_checks import within_positions
from tests.trainer.data.corpora import GRPO, data_job, opened
from tests.trainer.data.test_pairs import GPT2, RULES, bot, user
from tests.trainer.hub.folders import CHATML, write_lines, write_tokenizer

ASKED = "<|start|>user\nwhy?<|end|>\n<|start|>assistant\n"
RULED = f"<|start|>system\nBe kind.<|end|>\n{ASKED}"


def prompts_of(path, **data):
    rows = opened(path, job=GRPO, **data).train
    return rows.prompts(range(len(rows)))


def test_a_row_is_one_whole_prompt_and_a_longer_one_is_skipped(tmp_path):
    records = [{"prompt": text, "n": n} for n, text in enumerate(["abc", "abcde", " ", "x", "abcd", None])]
    splits = opened(write_lines(tmp_path / "a.jsonl", records), job=GRPO, sequence_length=4)
    rows = splits.train

    assert [bytes(row.tokens.tolist()) for row in rows] == [b"abc\0", b"x\0\0\0", b"abcd"]
    assert [x.tolist() for x in rows[0][2:]] == [[1, 1, 1, 0], [0, 1, 2, 0], [0, 0, 0, 0]]
    assert [x and (bytes(x.tokens.tolist()), x.prompt, x.fields) for x in rows.prompts([2, 3, 1, 2])] == [
        (b"abcd", "abcd", {"n": 4}),
        None,
        (b"x", "x", {"n": 3}),
        (b"abcd", "abcd", {"n": 4}),
    ]
    assert splits.notes[0].endswith("Records skipped: 2 empty, 1 longer than data.sequence_length.")


@pytest.mark.parametrize(
    ("record", "names", "text", "prompt", "fields"),
    [
        ({"prompt": "why?", "label": 7}, None, "<|begin|>why?", "why?", ["label"]),
        ("why?", None, "<|begin|>why?", "why?", []),
        ({"prompt": [user("why?")], "answer": "so"}, None, ASKED, [user("why?")], ["answer"]),
        ({"prompt": [user("why?")], "system": "Be kind."}, None, RULED, [user("why?")], ["system"]),
        ({"messages": [RULES, user("why?"), bot("so")]}, None, RULED, [RULES, user("why?")], ["messages"]),
        ({"instruction": "why?", "input": "", "output": "so"}, None, ASKED, "why?", ["input", "output"]),
        ({"question": "why?", "answer": "so"}, None, ASKED, "why?", ["answer"]),
        ({"prompt": "why?"}, {"instruction": "prompt"}, ASKED, "why?", []),
        ({"q": "why?", "question": "no"}, {"prompt": "q"}, "<|begin|>why?", "why?", ["question"]),
    ],
)
def test_each_form_gives_its_tokens_its_prompt_and_its_other_fields(
    tmp_path, record, names, text, prompt, fields
):
    folder = write_tokenizer(tmp_path / "tokenizer")
    splits = opened(write_lines(tmp_path / "a.jsonl", [record]), job=GRPO, tokenizer=folder, fields=names)
    (found,) = splits.train.prompts([0])

    assert Tokenizer.load("", folder).decode(found.tokens.tolist(), with_special=True) == text
    assert (found.prompt, found.fields) == (prompt, {name: record[name] for name in fields})
    assert ["get no chat template" in note for note in splits.notes] == ([True] if "begin" in text else [])


def test_every_column_of_a_table_arrives_as_a_json_value(tmp_path):
    columns = {
        "day": (datetime.date(2024, 2, 29), "2024-02-29"),
        "at": (datetime.datetime(2024, 2, 29, 1, 2), "2024-02-29T01:02:00"),
        "took": (datetime.timedelta(minutes=1), 60),
        "blob": (b"\xff\0", "/wA="),
        "price": (decimal.Decimal("1.10"), "1.10"),
        "scores": ([float("nan"), float("-inf"), 0.5], [None, "-Infinity", 0.5]),
        "tests": ({"in": ["é" * 300_000], "big": 2**62}, {"in": ["é" * 300_000], "big": 2**62}),
        "none": (None, None),
    }
    records = [{"prompt": text} | {name: x for name, (x, _) in columns.items()} for text in "ab"]
    table = pyarrow.Table.from_pylist(records)
    table = table.append_column("exact", pyarrow.array([1234] * 2, pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")

    expected = {name: x for name, (_, x) in columns.items()} | {"exact": "1970-01-01T00:00:00.000001"}
    assert [(x.prompt, x.fields) for x in prompts_of(tmp_path / "a.parquet")] == [
        ("a", expected),
        ("b", expected),
    ]


def test_each_prompt_keeps_its_own_record_across_files_chunks_and_splits(tmp_path, monkeypatch):
    for module in (index, selection):
        monkeypatch.setattr(module, "CHUNK", 3)
    records = [{"prompt": str(n), "filler": "x" * n} for n in range(20)]
    paths = [write_lines(tmp_path / "a.jsonl", records[:8]), write_lines(tmp_path / "b.jsonl", records[8:])]
    splits = opened(paths, job=GRPO, eval_fraction=0.25)

    for rows, own in ((splits.train, records[:15]), (splits.held_out, records[15:])):
        found = rows.prompts(range(len(rows)))
        assert [{"prompt": bytes(x.tokens.tolist()).decode()} | x.fields for x in found] == own


def test_a_spreadsheet_may_have_one_column(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt\none, two\nthree\n")
    assert [x.prompt for x in prompts_of(tmp_path / "a.csv")] == ["one, two", "three"]


def test_the_fields_are_in_the_fingerprint_and_the_overlap_goes_by_the_prompts_alone(tmp_path):
    one, other = (write_lines(tmp_path / f"{n}.jsonl", [{"prompt": "1+1", "answer": n}]) for n in (2, 3))
    splits = opened(one, job=GRPO, eval=other)

    assert splits.fingerprint.startswith("3 tokens in 1 prompt (")
    assert splits.fingerprint != opened(other, job=GRPO).fingerprint
    assert (splits.overlap, splits.held_out_sources[0].prompts([0])[0].fields) == (1, {"answer": 3})


def test_the_default_length_holds_the_longest_prompt_and_leaves_positions_for_the_answer(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "p" * n} for n in (5, 33)])

    assert length_for(data_job(path, job=GRPO), Share()) == 64
    spec = data_job(path, job=GRPO | GPT2, sequence_length=8)
    assert within_positions(spec, length_for(spec, Share())) == 16 - 8


@pytest.mark.parametrize("is_mixed", [False, True])
def test_training_rows_names_the_rows_of_each_batch(tmp_path, is_mixed):
    paths = [write_lines(tmp_path / f"{x}.jsonl", [{"prompt": f"{x}{n}"} for n in range(5)]) for x in "ab"]
    splits = opened(
        [{"path": x, "weight": 1} for x in paths] if is_mixed else paths, job=GRPO, sequence_length=2
    )
    feed, positions = Feed.of(splits.train, mixture=splits.mixture), Positions(1, 4, 4, ((3, 3),))
    sharding = NamedSharding(jax.make_mesh((1,), ("x",)), PartitionSpec())

    rows_of = feed.training_rows(3, positions, end=18)
    batches = [
        [bytes(row).decode() for row in x.tokens.tolist()]
        for x in feed.for_training(3, positions, 3, sharding, 18)
    ]

    assert batches == [
        [x.prompt if x else "\0\0" for x in splits.train.prompts(rows_of(n))] for n in range(3)
    ]
    assert rows_of(2)[2:] == [10, 10]


def test_random_prompts_fill_their_rows():
    rows = opened("builtin:random", job=GRPO, eval="builtin:random", sequence_length=32).held_out
    prompt, beyond = rows.prompts([3, len(rows)])
    assert (prompt.tokens.tolist(), beyond) == (rows[3].tokens.tolist(), None)
    assert (rows[3].segment_ids.sum(), rows[3].weights.sum()) == (32, 0)


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"text": "a"}, CHATML, r"line 1: it has no prompt, messages or instruction\. Its fields are text"),
        (
            {"prompt": [user("a"), bot("b")]},
            CHATML,
            r"ends with the assistant's message.*\{messages: prompt\}",
        ),
        ({"prompt": "a", "system": "b"}, CHATML, r"system field.*\{instruction: prompt\}"),
        (
            {"prompt": [RULES, user("a")]},
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out",
        ),
        ({"prompt": [user("a")]}, None, "no chat template"),
    ],
)
def test_bad_input_is_refused_with_advice(tmp_path, record, template, message):
    with pytest.raises(InputError, match=message):
        prompts_of(
            write_lines(tmp_path / "a.jsonl", [record]), tokenizer=write_tokenizer(tmp_path / "t", template)
        )


def test_the_description_has_the_prompts_and_their_fields(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "1+1", "answer": 2}, {"prompt": "1"}])
    spec = data_job(path, job=GRPO, sequence_length=4)
    found = describe(spec, splits := open_splits(spec), examples=2)

    assert (found.documents, found.rows, found.tokens, found.trained_tokens, found.padding) == (
        2,
        2,
        4,
        0,
        0.5,
    )
    assert found.examples == [[("1+1", False), ('\n[fields] {"answer": 2}', False)], [("1", False)]]
    assert next(examples_of(spec, splits)).as_json() == {
        "text": "1+1",
        "trained": "",
        "fields": {"answer": 2},
    }
