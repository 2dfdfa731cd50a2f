"""Files as people have them."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from meshwright.data import json_records, text, work_units
from meshwright.data.files import zstd
from meshwright.spec import InputError
from tests.trainer.data.corpora import opened, pieces, texts
from tests.trainer.hub.folders import BEGIN, END, write_lines, write_tokenizer

TEXTS = ["one\ntwo", "café \u2028 ☕", "the third"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def parquet(records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), **options)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


FORMS = {
    "mark.jsonl": codecs.BOM_UTF8 + CLEAN,
    "joined.jsonl": b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(keepends=True)),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n \n" + CLEAN.replace(b"\n", b"\n\r\n"),
    "unended.jsonl": CLEAN.rstrip(),
    "unescaped.ndjson": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS).encode(),
    "utf16.jsonl": CLEAN.decode().encode("utf-16"),
    "UPPER.JSONL": CLEAN,
    "lines.json": CLEAN,
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": codecs.BOM_UTF8 + json.dumps(RECORDS, indent=2).encode(),
    "wide ids.json": json.dumps([x | {"id": 2**64, "path": "\\ud83d \U0001f30a"} for x in RECORDS]).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS).encode(),
    "a.JSONL.GZ": gzip.compress(CLEAN[:30]) + gzip.compress(CLEAN[30:]),
    "a.jsonl.zst": zstd.compress(CLEAN[:30]) + zstd.compress(CLEAN[30:]),
    "a.json.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "unpacked.jsonl.gz": CLEAN,
    "a.jsonl.0003": CLEAN,
    "a.json-00000-of-00002.gz": gzip.compress(CLEAN),
    "a.parquet.part1": parquet(RECORDS),
    "typed.csv": "\n".join(["id, text", '1, "one\ntwo"', *(f"2, {text}" for text in TEXTS[1:])]).encode(),
    "one column.csv": "\n".join(["text", '"one\ntwo"', *TEXTS[1:]]).encode(),
    "a.Parquet": parquet(RECORDS, row_group_size=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_ordinary_form_gives_the_clean_files_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])

    splits, clean = opened(tmp_path / name), opened(write_lines(tmp_path / "clean.jsonl", RECORDS))

    assert (texts(splits.train), splits.notes) == (sorted(TEXTS), [])
    assert splits.fingerprint == clean.fingerprint
    np.testing.assert_equal(list(splits.train), list(clean.train))


def test_what_is_skipped_is_counted(tmp_path):
    empties = [{"text": value} for value in ("", " \n", None, float("nan"))]
    splits = opened(write_lines(tmp_path / "a.jsonl", [*empties, *RECORDS, {"text": "x"}]))

    assert texts(splits.train) == sorted(TEXTS)
    assert splits.notes == [f"data.train: {tmp_path}/a.jsonl: Records skipped: 4 empty, 1 of a single token."]


def test_a_data_sets_readme_is_not_trained_on_and_a_stray_file_is_refused(tmp_path):
    write_lines(tmp_path / "data" / "a.jsonl", RECORDS)
    (tmp_path / "README.md").write_text("About this data")
    (tmp_path / "data" / "dataset_info.json").write_text("{}")

    assert texts(opened(tmp_path).train) == sorted(TEXTS)
    (tmp_path / "load.py").write_text("import json")
    with pytest.raises(InputError, match=r"load\.py lies among records"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            CLEAN + b'\n{"text": "cut',
            "a.jsonl, line 5: this is not valid JSON: unterminated string, at",
        ),
        ("a.jsonl", b"{'text': 'x'}\n", "a.jsonl, line 1: this is not valid JSON"),
        ("a.jsonl", CLEAN + b'{"text": "caf\xe9"}', "line 4: this is not UTF-8"),
        ("a.jsonl", CLEAN + b'{"text": "\\ud83d"}', "line 4: its text has half of a surrogate pair"),
        ("a.jsonl", CLEAN + b'{"body": "x", "url": 1}', "line 4: it has no text, messages"),
        ("a.jsonl", b'{"body": "x", "url": 1}', "Its fields are body, url. Name them in data.fields"),
        ("a.jsonl", b'{"text": "x", "messages": []}', "it has text and messages. Choose one"),
        ("a.jsonl", CLEAN + b'{"text": 5}', "line 4: text is a number"),
        ("a.jsonl", CLEAN + b"[1]", "line 4: expected an object with fields, got a list"),
        (
            "a.jsonl",
            b'{"messages": [{"by": "gpt", "words": "x"}]}',
            "role and content. Message 1 has by, words",
        ),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "x"}]}', "Set data.chat_template"),
        ("a.jsonl", b'{"input_ids": [1, 300]}', "has the token id 300, and the model has 300 tokens"),
        ("a.jsonl", b'{"text": null}\n', "gives nothing to predict. Records skipped: 1 empty."),
        ("a.json", b'[\n{"text": "ab"},\n{"text": "cd"}\n{"text": "x"}]', "line 4: this is not valid JSON"),
        ("a.json", b'[\n{"text": "ab"},\n', "line 3: this is not valid JSON"),
        ("a.json", b'[{"text": "ab"}]\n{"text": "cd", "id": "x1"}', "line 2: more follows the array"),
        ("a.json", b'[{"text": "ab"}]\n\n"cd"', "line 3: more follows the array"),
        ("a.json", b"[" * 100_000, "line 1: this value is nested too deep"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-9], "a.jsonl.gz is damaged or cut short"),
        ("a.jsonl.zst", zstd.compress(CLEAN)[:-4], "a.jsonl.zst is damaged or cut short"),
        ("a.parquet", parquet(RECORDS)[:-9], "a.parquet: this is not a sound Parquet file"),
        ("a.parquet", parquet([{"body": "x"}]), "Its fields are body."),
        ("a.parquet", parquet([{"text": None}, {"text": 5}]), "a.parquet, row 2: text is a number"),
        ("a.xlsx", b"PK", "a.xlsx is a .xlsx file"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,a,b\n', "a.csv, line 4: the header has 2 cells, and this has 3"),
        ("a.csv", b'id,text\n1,"ab\n2,cd\n', "a.csv, line 2: a cell begins with a double quote"),
        ("a.tsv", b'id\ttext\n1\t"So," he said\n', "a.tsv, line 2: a cell begins with a double quote"),
        ("a.csv", b"id;text\n1;ab\n2;caf\xe9\n", "a.csv, line 3: this is not UTF-8"),
        ("a.csv", b"text,text\nab,cd\n", "line 1: two columns are called 'text'"),
        ("a.csv", b"q;a\nab;cd\n", "line 2: it has no text, messages"),
        ("a.csv", b"id,kind\n1,text\n2,sound\n", "Its fields are id, kind"),
        ("a.json", b'[{"text": "ab"},\n{"text": "a \\ud83d b"}]', "line 2: its text has half of a surrogate"),
        ("a.json", b'[{"text": "ab", "id": NaN}]', "Write null in place of NaN"),
        ("a.arrow", b"text", "a.arrow: this is not a sound Arrow file"),
        ("a.jsonl.bak", CLEAN, "this looks like JSON Lines"),
        ("part-00000", CLEAN, "this looks like JSON Lines"),
        ("a.npy", npy(np.array([{}])), "this holds object[1]"),
        ("a.npy", npy(np.arange(9))[:-8], "it has 8 of its 9 tokens"),
        ("a.bin", np.arange(1, 99, dtype="<u4").tobytes(), "every second 2-byte id is 0"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_broken_or_ambiguous_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"^data\.train: .*{re.escape(message)}"):
        opened(tmp_path / name)


@pytest.mark.parametrize("wrap", ["{}\n", "[{}]"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(json_records, "LONGEST_RECORD", 2**18)
    (tmp_path / "a.json").write_text(wrap.format(json.dumps({"text": "x" * 2**21})))
    with pytest.raises(InputError, match="line 1: a record may have at most"):
        opened(tmp_path / "a.json")


@pytest.mark.parametrize("form", ["jsonl", "parquet", "json"])
def test_how_a_large_file_is_divided_changes_nothing(tmp_path, monkeypatch, form):
    records = [{"text": f"record {number} " * (1 + number % 7)} for number in range(300)]
    expected = opened(write_lines(tmp_path / "clean.jsonl", records), cache=str(tmp_path / "other"))
    contents = {"parquet": parquet(records, row_group_size=7), "json": json.dumps(records, indent=1).encode()}
    (tmp_path / f"a.{form}").write_bytes(contents.get(form) or (tmp_path / "clean.jsonl").read_bytes())
    monkeypatch.setattr(work_units, "UNIT_BYTES", 333)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 41)

    splits = opened(tmp_path / f"a.{form}", cache=str(tmp_path / "cache"))

    assert len(splits.train.parts) > 20 or form == "json"
    assert splits.fingerprint == expected.fingerprint
    np.testing.assert_equal(list(splits.train), list(expected.train))


def test_a_broken_line_deep_in_a_large_file_has_its_true_number(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_bytes(CLEAN * 40 + b"oops\n" + CLEAN * 9)
    for size in (len(CLEAN), 100, 333):
        monkeypatch.setattr(work_units, "UNIT_BYTES", size)
        with pytest.raises(InputError, match="line 121: "):
            opened(tmp_path / "a.jsonl")


def test_a_long_text_has_the_tokens_that_it_would_have_in_one_piece(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("in the\n\n\nthe a  the\nthen " * 50 + " the" * 50)
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    whole = opened(tmp_path / "a.txt", tokenizer=tokenizer, cache=str(tmp_path / "one"))
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 37)

    assert opened(tmp_path / "a.txt", tokenizer=tokenizer).fingerprint == whole.fingerprint


DOCUMENTS = [[BEGIN, 5, 6, END], [BEGIN, 7, 8, END]]
FLAT = np.array(DOCUMENTS, "<u2").ravel()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\x05\x06"),
        ("a.bin", FLAT.tobytes()),
        ("llm_c.bin", np.array([20240801] + [0] * 255, "<i4").tobytes() + FLAT.astype("<u4").tobytes()),
        ("a.npy", npy(FLAT.astype(">i8"))),
        ("rows.npy", npy(np.array(DOCUMENTS))),
        ("a.parquet", parquet([{"input_ids": ids} for ids in DOCUMENTS])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_token_ids_give_the_documents_that_text_would(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)

    rows = opened(tmp_path / name, tokenizer=write_tokenizer(tmp_path / "tokenizer")).train

    assert sorted(tokens for tokens, _ in pieces(rows)) == DOCUMENTS[: 1 if name == "a.txt" else 2]
