"""`lora.train_also`, `data.added_tokens` and `lora.adapter`. tests/peers holds them against PEFT."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import meshwright as mw
from benchmarks.pretrained_weights.model import write_model
from meshwright.data import open_splits
from meshwright.hub.added_tokens import rows_for
from meshwright.hub.pretrained import open_tokenizer
from meshwright.inference.export import export
from meshwright.spec import InputError, check_change, load_job, parse_job, resolve
from meshwright.storage import CheckpointDirectory
from tests.trainer.data.corpora import pieces
from tests.trainer.hub.folders import CHATML, SIZE, model_with, write_tokenizer
from tests.trainer.hub.test_inheritance import prepared, starting, submitted
from tests.trainer.jobs import attempt, program_for, tiny_document
from tests.trainer.models.test_export import opened

pytestmark = pytest.mark.xdist_group("tuning")

SIZES = {"layers": 1, "width": 16, "heads": 2, "vocab_size": 256}
TOKENS = ["quick", "<|tool|>"]
TABLES = {"embedding": "model.embed_tokens.weight", "unembedding": "lm_head.weight"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("base") / "model", model_with(**SIZES), 1)
    return folder


def tuning(base, /, **lora):
    return {"model": {"pretrained": str(base), "lora": lora}, "data.added_tokens": TOKENS}


def nf4(base):
    lora = {"rank": 2, "targets": ["up"], "base": "nf4", "train_also": ["lm_head", "embedding", "norms"]}
    return tuning(base, **lora)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    """A folder with `run` and `adapter` in it."""
    folder = tmp_path_factory.mktemp("tuned")
    attempt(resolve(prepared(folder / "run", nf4(base))))
    export(opened(folder / "run"), folder / "adapter", adapter=True)
    return folder


@pytest.mark.parametrize(
    ("model", "train_also", "expected"),
    [
        ({}, "embeddings", {"embedding"}),
        ({}, "output", {"unembedding"}),
        ({"tie_embeddings": True}, "output", {"embedding"}),
        (
            {"family": "gpt2"},
            "norms",
            {f"{x}_norm{y}" for x in ("layers.attention", "layers.mlp", "final") for y in ("", "_bias")},
        ),
    ],
)
def test_train_also_names_the_weights_that_are_trained_and_kept_in_f32(model, train_also, expected):
    architecture = model_with(**model, lora={"base": "int8", "train_also": train_also}).architecture()
    types = {each.name: architecture.storage_of(each) for each in architecture.parameters()}

    assert {name for name in architecture.trained_names() if "lora" not in name} == expected
    assert {types[name] for name in expected} == {"f32"}
    assert types["embedding"] == ("f32" if "embedding" in expected else "bf16")


def test_a_trained_output_table_costs_one_more_product():
    frozen, trained = (model_with(**SIZES, lora={"train_also": x}).architecture() for x in (None, "output"))

    assert trained.flops_per_token(8) - frozen.flops_per_token(8) == 2 * 256 * 16


def test_new_rows_start_as_the_mean_and_no_device_has_a_whole_table(base, tmp_path):
    spec = prepared(tmp_path, tuning(base) | {"parallelism.mesh.tensor": 2})
    program, old = program_for(resolve(spec)), load_file(base / "model.safetensors")

    loaders = program.task.traits.pretrained(spec, program.states.abstract)

    assert (spec.model.vocab_size, spec.model.lora.train_also) == (320, ("embeddings", "output"))
    for ours, theirs in TABLES.items():
        table, rows = loaders[f"parameters.{ours}"](), old[theirs].astype(np.float32)
        assert f"parameters.{ours}" in program.states.trained
        assert {shard.data.shape for shard in table.addressable_shards} == {(160, 16)}
        np.testing.assert_array_equal(np.asarray(table)[:256], rows)
        np.testing.assert_allclose(np.asarray(table)[256:], np.tile(rows.mean(axis=0), (64, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "heads", "tokens", "expected"),
    [(151_936, 14, 151_670, 151_936), (49_152, 9, 49_154, 49_344), (50_257, 12, 50_259, 50_259)],
)
def test_tables_grow_only_without_spare_rows_and_keep_their_divisors(rows, heads, tokens, expected):
    assert rows_for(tokens, model_with(vocab_size=rows, heads=heads)) == expected


def test_added_tokens_are_matched_whole_and_give_the_cache_another_key(tmp_path):
    plain = {"data.tokenizer": write_tokenizer(tmp_path / "tokenizer")}
    added = {"data.added_tokens": ["quick", "the", "<|tool|>", "<over>", "<|end|>"]}
    added["data.chat_template"] = CHATML.replace("<|end|>", "<over>")
    before, after = (prepared(tmp_path / "run", each) for each in (plain, plain | added))
    tokenizer = open_tokenizer(after)

    (ids,) = tokenizer.encode(["thequick<|tool|><over>"])

    assert (ids.tolist(), after.model.vocab_size) == ([257, SIZE, SIZE + 1, SIZE + 2], SIZE + 3)
    assert tokenizer.decode(ids.tolist()) == "thequick"
    seen = [any(SIZE in tokens for tokens, _ in pieces(open_splits(x).train)) for x in (before, after)]
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.added_tokens": ["a b", "a b"]}, r"data\.added_tokens: 'a b' is listed 2 times"),
        ({"data.added_tokens": "é"}, r"data\.added_tokens: 'é' is how the tokenizer spells another token"),
        ({"model.lora.train_also": "norms"}, r"never learn .* Use \[embeddings, norms, output\]"),
        ({"model.lora.train_also": "bias"}, r"model\.lora\.train_also"),
        ({"model.lora.adapter": "a/b", "model.pretrained": None}, r"adapter: give .* model\.pretrained"),
        ({"model.lora.adapter_revision": "main"}, r"model\.lora\.adapter_revision: this is for"),
        ({"model.vocab_size": 320, "data.added_tokens": None}, r"model\.vocab_size: .* has 256, not 320"),
    ],
)
def test_mistakes_are_named(overrides, message, base, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, tuning(base) | overrides)


def test_tables_and_norms_are_learnt_beside_a_quantized_base_and_go_into_the_adapter(base, run):
    old, new = load_file(base / "model.safetensors"), load_file(run / "adapter/adapter_model.safetensors")

    for name in (*TABLES.values(), "model.norm.weight", "model.layers.0.input_layernorm.weight"):
        values = new[f"base_model.model.{name}"]
        # Two small steps move them by less than bf16 could hold.
        assert 0 < np.abs(values[:256] - old[name]).max() < 0.01
        assert (values != values.astype(ml_dtypes.bfloat16)).any()
    embeddings = new["base_model.model.model.embed_tokens.weight"]
    assert len(embeddings) == 258
    assert np.abs(embeddings[256] - embeddings[257]).max() > 1e-3  # The data has only the first.
    assert opened(run / "run").tokenizer.encode(["<|tool|>quick"])[0].tolist() == [257, 256]


def test_a_job_resumes_as_it_was_written_and_not_with_other_tokens(base, run, tmp_path):
    for written in (nf4(base), tuning(base), tuning(base, adapter=str(run / "adapter"))):
        assert check_change(prepared(tmp_path, written), submitted(tmp_path, written)) == []
    longer = nf4(base) | {"training.steps": 3}

    assert prepared(run / "run", longer).model.vocab_size == 320
    with pytest.raises(InputError, match=r"data\.added_tokens: the job was trained with \['quick'"):
        prepared(run / "run", longer | {"data.added_tokens": TOKENS[::-1]})
    with pytest.raises(InputError, match=r"model\.lora\.train_also: the job was trained with"):
        prepared(run / "run", longer | {"model.lora.train_also": ["embeddings", "output"]})


@pytest.mark.parametrize("names_the_model", [False, True])
def test_start_from_inherits_the_tokens_and_the_grown_tables(names_the_model, base, run, tmp_path):
    model = {"model": {"pretrained": str(base)} if names_the_model else {}}

    spec = prepared(tmp_path, starting(run / "run") | model)

    assert (spec.model.vocab_size, open_tokenizer(spec).id_of("quick")) == (320, 256)
    with pytest.raises(InputError, match=r"data\.tokenizer: the id 256 is no token"):
        prepared(tmp_path, starting(run / "run") | model | {"data.tokenizer": str(base)})


def test_start_from_grows_a_checkpoints_tables(run, tmp_path):
    more = {"data.added_tokens": [f"<{number}>" for number in range(70)], "parallelism.mesh.tensor": 2}
    program = program_for(resolve(prepared(tmp_path, starting(run / "run") | more)))
    checkpoint = CheckpointDirectory(run / "run").checkpoints()[-1]

    loaders, _ = program.task.traits.converted(checkpoint, program.states.abstract)

    table, old = np.asarray(loaders["parameters.embedding"]()), mw.restore(run / "run")["embedding"]
    np.testing.assert_array_equal(table[:320], old)
    np.testing.assert_allclose(table[320:], np.tile(np.mean(old, axis=0), (64, 1)), atol=1e-6)


@pytest.mark.slow
def test_a_run_that_freezes_what_an_earlier_one_trained_has_no_adapter(run, tmp_path):
    attempt(resolve(prepared(tmp_path / "run", starting(run / "run") | {"model.lora.train_also": "norms"})))

    with pytest.raises(InputError, match="--adapter: the frozen weights are not from"):
        export(opened(tmp_path / "run"), tmp_path / "out", adapter=True)


def test_an_adapter_gives_the_keys_left_out_and_its_weights(base, run, tmp_path):
    spec = prepared(tmp_path, tuning(base, adapter=str(run / "adapter")) | {"parallelism.mesh.tensor": 2})
    program, lora = program_for(resolve(spec)), spec.model.lora

    loaders = program.task.traits.pretrained(spec, program.states.abstract)

    assert (lora.rank, lora.alpha, lora.targets) == (2, 4, ("up",))
    assert lora.train_also == ("embeddings", "norms", "output")
    expected = {
        f"parameters.{jax.tree_util.keystr(path, simple=True, separator='.')}": array
        for path, array in jax.tree.leaves_with_path(mw.restore(run / "run"))
    }
    for name in program.states.trained:
        np.testing.assert_array_equal(np.asarray(loaders[name]())[:258], expected[name][:258], name)


@pytest.mark.parametrize(
    ("overrides", "config", "message"),
    [
        ({"model.lora.rank": 4}, {}, r"model\.lora\.rank: .* has 2, not 4\. Leave it out"),
        ({"model.lora.alpha": 1}, {}, r"model\.lora\.alpha: .* has 4, not 1\."),
        ({"model.lora.targets": "query"}, {}, r"model\.lora\.targets: .* has \[up\], not \[query\]"),
        ({"model.lora.train_also": "norms"}, {}, r"model\.lora\.train_also: .* Use \[embeddings, norms, out"),
        ({"data.added_tokens": None}, {}, r"its tables have 258 rows, and the model's 256"),
        ({}, {"use_something_new": True}, r"has use_something_new: true, which is not supported"),
        ({}, {"peft_type": "IA3"}, r'has peft_type: "IA3"'),
        ({}, {"r": "2"}, r'has r: "2"'),
        ({}, {"r": 3}, r"lora_A\.weight is F32\[2, 16\], and .* calls for floats \[3, 16\]"),
    ],
)
def test_what_conflicts_with_an_adapter_is_refused(overrides, config, message, base, run, tmp_path):
    file = shutil.copytree(run / "adapter", tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))

    with pytest.raises(InputError, match=message):
        prepared(tmp_path / "run", tuning(base, adapter=str(file.parent)) | overrides)


def test_an_adapter_has_no_effect_beside_start_from(base, run, tmp_path):
    with pytest.raises(InputError, match=r"model\.lora\.adapter: this has no effect"):
        prepared(tmp_path, tuning(base, adapter=str(run / "adapter")) | starting(run / "run"))


def test_an_adapters_folder_is_relative_to_the_job_file_and_its_keys_stay_open(tmp_path):
    document = tiny_document({"model": {"pretrained": "a/b", "lora": {"adapter": "./mine"}}})
    (tmp_path / "job.json").write_text(json.dumps(document))

    spec = parse_job(load_job(tmp_path / "job.json").document())

    assert spec.document()["model"]["lora"] == {"adapter": str(tmp_path / "mine")}
