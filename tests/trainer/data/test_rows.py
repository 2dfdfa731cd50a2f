import codecs

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.data import open_splits
from meshwright.data.batches import Feed, shuffled
from meshwright.data.skip_steps import Positions
from meshwright.sharding import make_mesh
from meshwright.spec import InputError
from tests.trainer.jobs import tiny_job


def splits_of(folder, *contents, **data):
    folder.mkdir(exist_ok=True)
    for number, content in enumerate(contents):
        (folder / f"{number}.txt").write_bytes(content)
    data = {"train": str(folder), "sequence_length": 4, **data}
    return open_splits(tiny_job({f"data.{key}": value for key, value in data.items()}))


def text(tokens):
    return bytes(tokens.tolist())


def test_documents_are_packed_with_their_own_positions_and_no_loss_across_them(tmp_path):
    splits_of(tmp_path / "held", b"abc", b"", b"defg")
    rows = splits_of(tmp_path, b"other", eval=str(tmp_path / "held")).held_out

    assert len(rows) == 2
    assert [(text(rows[i].tokens), text(rows[i].targets)) for i in (0, 1)] == [
        (b"abde", b"bcef"),
        (b"f\0\0\0", b"g\0\0\0"),
    ]
    assert [rows[i].segment_ids.tolist() for i in (0, 1)] == [[1, 1, 2, 2], [1, 0, 0, 0]]
    assert [rows[i].positions.tolist() for i in (0, 1)] == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert [rows[i].weights.tolist() for i in (0, 1)] == [[1, 1, 1, 1], [1, 0, 0, 0]]


def test_the_held_out_tail_never_reaches_training(tmp_path):
    splits = splits_of(tmp_path, b"aaaaaaaXYZ", eval_fraction=0.3)

    seen = {token for i in range(len(splits.train)) for token in splits.train[i].targets.tolist()}
    assert seen == {ord("a"), 0}
    assert (len(splits.held_out), text(splits.held_out[0].targets)) == (1, b"YZ\0\0")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + "é\nb\n".encode(),
        "é\r\nb\r\n".encode(),
        "é\rb\r".encode(),
        "é\r\nb\r\n".encode("utf-16"),
    ],
)
def test_a_file_is_the_same_text_however_it_was_saved(tmp_path, saved):
    clean, other = splits_of(tmp_path / "clean", "é\nb\n".encode()), splits_of(tmp_path / "other", saved)

    assert other.fingerprint == clean.fingerprint
    assert text(other.train[0].tokens) == "é\nb".encode()


def test_an_edited_file_is_tokenized_again(tmp_path):
    before, after = splits_of(tmp_path, b"first"), splits_of(tmp_path, b"other")

    assert before.fingerprint != after.fingerprint
    assert text(after.train[0].tokens) == b"othe"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", r"data\.train: .* is empty"),
        (b" \n\n", r"data\.train: .* gives nothing to predict. Records skipped: 1 empty"),
        (b"a", r"data\.train: .* Records skipped: 1 of a single token"),
        (b"one\ntwo\ncaf\xe9\n", r"0\.txt, line 3: this is not UTF-8"),
        (b"one\n\0\0", r"0\.txt, line 2: this is not UTF-8"),
    ],
)
def test_unusable_text_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        splits_of(tmp_path, content)


@pytest.mark.parametrize("length", [1, 2, 17, 75, 65537])
def test_each_epoch_has_every_row_once(length):
    order = shuffled(length, seed=0)
    epochs = [[order(epoch * length + i) for i in range(length)] for epoch in (0, 1)]

    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(length))
    assert length <= 2 or epochs[0] != epochs[1]


def test_a_device_gets_the_rows_that_the_sharding_gives_it():
    rows = open_splits(tiny_job()).train
    mesh = make_mesh(2, 2, 2, devices=jax.devices()[::-1])
    sharding = NamedSharding(mesh, PartitionSpec(("fsdp", "data")))

    batches = list(Feed.of(rows).for_training(5, Positions(0, 70, 8), count=2, sharding=sharding))

    expected = np.stack([rows[shuffled(len(rows), 5)(i)].tokens for i in range(70, 86)])
    np.testing.assert_array_equal(np.concatenate([batch.tokens for batch in batches]), expected)


def test_the_built_in_sources_need_no_files():
    docs = open_splits(tiny_job({"data.train": "builtin:python-docs"}))
    random = open_splits(tiny_job({"data.train": "builtin:random", "data.eval": "builtin:random"}))

    assert b"assert" in b"".join(text(row.tokens) for row in docs.train.read(range(len(docs.train))))
    assert {token for i in range(300) for token in random.train[i].tokens.tolist()} == set(range(257))
    assert random.train[0].tokens.tolist() != random.held_out[0].tokens.tolist()


def test_skipped_steps_move_the_data_on_and_a_later_range_counts_steps_as_they_now_are():
    sharding, skips = NamedSharding(make_mesh(devices=jax.devices()[:1]), PartitionSpec()), [(3, 4), (4, 4)]

    def first_rows(positions, count):
        return [int(x[0]) for x in Feed(lambda rows: rows, None).for_training(0, positions, count, sharding)]

    whole = Positions(0, 0, 10, skips)
    assert first_rows(whole, 6) == [0, 10, 40, 60, 70, 80]
    assert first_rows(Positions(3, whole.after(3), 10, skips), 3) == [60, 70, 80]
