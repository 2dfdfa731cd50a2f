import os

import pytest

from meshwright.spec import InputError, load_job
from meshwright.storage import find_files


def test_a_glob_works_from_a_folder_whose_name_looks_like_one(tmp_path):
    folder = tmp_path / "run [1]"
    (folder / "text" / "deep").mkdir(parents=True)
    for name in ("b.txt", "a.txt", ".DS_Store", "deep/c.txt"):
        (folder / "text" / name).write_text("text")
    (folder / "job.yaml").write_text("model: {}\ndata: {train: [text/*.txt, text]}\ntraining: {steps: 1}")

    found = [find_files("data.train", source)[0] for source in load_job(folder / "job.yaml").data.train]

    assert [[file.name for file in files] for files in found] == [
        ["a.txt", "b.txt"],
        ["a.txt", "b.txt", "c.txt"],
    ]


def chosen(folder, names, source="", key="data.train", split=None):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    files, notes = find_files(key, f"{folder}{source}", split)
    return " ".join(str(file.relative_to(folder)) for file in files), notes


@pytest.mark.parametrize("source", ["", "/**/*", "/*"])
@pytest.mark.parametrize(
    ("train", "others"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet data/validation-0.parquet"),
        ("extra.jsonl train_sft.jsonl", "dev.jsonl test_sft.jsonl"),
        ("train/a.txt train/test-cricket.txt", "test/b.txt"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("train.bin", "val.bin"),
        ("train/a.jsonl train/driving_test.jsonl", "test/strength_training.jsonl train/val.jsonl"),
        ("train/the-turing-test.txt", "test/dog-training.txt"),
        ("training/sums_train.jsonl", "training/sums_test.jsonl"),
        ("trainSet.jsonl", "held-out.jsonl myTestData.jsonl valset.jsonl"),
        ("train_data.txt", "test_data.txt valid.en.txt"),
        ("train.de train.en", "test.de test.en"),
    ],
)
def test_the_other_splits_beside_train_are_left_out_and_named(tmp_path, train, others, source):
    files, (note,) = chosen(tmp_path / "test", f"{train} {others}", source)
    assert files == train
    assert all(name in note for name in others.split())


@pytest.mark.parametrize("source", ["", "/*/*.arrow"])
def test_a_saved_data_set_gives_only_the_records_of_its_train_split(tmp_path, source):
    others = "dataset_dict.json train/cache-5f0e.arrow" + " unsupervised/data-0-of-1.arrow" * (not source)
    assert chosen(tmp_path, f"train/data-0-of-1.arrow {others}", source)[0] == "train/data-0-of-1.arrow"


def test_a_link_to_a_held_out_file_and_the_notes_beside_splits_are_left_out(tmp_path):
    (tmp_path / "latest.txt").symlink_to("test.txt")
    assert chosen(tmp_path, "README.md test.txt train.txt")[0] == "train.txt"


def test_a_notice_names_what_evaluation_leaves_out_and_a_test_file_that_is_trained_on(tmp_path):
    assert (
        "extra.jsonl" in chosen(tmp_path / "a", "extra.jsonl test.jsonl train.jsonl", key="data.eval")[1][0]
    )
    assert "even test.jsonl" in chosen(tmp_path / "b", "all.jsonl test.jsonl")[1][0]


def test_a_split_is_chosen_by_its_key_or_by_name(tmp_path):
    names = "test.jsonl train.jsonl train_hard.jsonl val.jsonl"
    assert chosen(tmp_path, names, key="data.eval")[0] == "val.jsonl"
    assert chosen(tmp_path, names, split="test") == ("test.jsonl", [])
    assert chosen(tmp_path, names, split="train_hard")[0] == "train_hard.jsonl"
    assert chosen(tmp_path, names, "/test*") == ("test.jsonl", [])
    with pytest.raises(InputError, match=r"data\.train\.split: .* has no split extra"):
        chosen(tmp_path, names, split="extra")


@pytest.mark.parametrize(
    "names",
    [
        "contract.jsonl license.jsonl notice.csv readme.parquet",
        "contest.jsonl latest.jsonl train.jsonl",
        "test-cricket.txt train-times.txt",
        "test.py tests/a.py train.py",
    ],
)
def test_no_data_file_is_passed_over_for_its_name(tmp_path, names):
    assert chosen(tmp_path, names) == (names, [])


@pytest.mark.parametrize("source", ["", "/**/*.txt", "/**"])
def test_links_give_each_file_once_and_those_that_loop_end_the_walk(tmp_path, source):
    folder = tmp_path / "data"
    chosen(tmp_path, "data/one/a.txt data/two/b.txt elsewhere/c.txt unrelated.txt")
    links = {"one/next": "../two", "two/previous": "../one", "one/all": "..", "up": "..", "self": "self"}
    for name, target in (links | {"0.txt": "two/b.txt", "more": "../elsewhere", "most": "more"}).items():
        (folder / name).symlink_to(target)
    os.link(folder / "one/a.txt", folder / "two/hard.txt")

    assert chosen(folder, "", source)[0] == "more/c.txt one/a.txt two/b.txt"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.txt", "does not exist.*workers can see"),
        ("*.md", "matches no file"),
        ("rows.XLSX", "is a .xlsx file"),
        ("pipe", "is not an ordinary file"),
    ],
)
def test_a_source_that_gives_no_text_is_refused(tmp_path, name, message):
    (tmp_path / "rows.XLSX").write_text("{}")
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(InputError, match=rf"^data\.eval: .*{message}"):
        find_files("data.eval", str(tmp_path / name))
