"""Out of a checkpoint and back in, and sampling. tests/peers holds both against transformers."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import meshwright as mw
from benchmarks.pretrained_weights.model import write_model
from meshwright.data import Batch
from meshwright.hub.pretrained import settle_model
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference import checkpoint_weights
from meshwright.inference import export as exporting
from meshwright.inference.export import export
from meshwright.inference.generate import Sampling, generate, prompt_tokens, sampling_mesh
from meshwright.inference.load import with_model
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright.storage import CheckpointDirectory
from tests.service.command_line import meshwright, objects, one_line
from tests.trainer.hub.folders import BEGIN, CHATML, END, START, model_with, write_tokenizer
from tests.trainer.jobs import attempt, losses_of, program_for, tiny_document
from tests.trainer.models.test_families import chat_data, chat_job

pytestmark = pytest.mark.xdist_group("export")

MODEL = {"model.family": "qwen2", "model.sliding_window": 9, "optimizer.learning_rate": 0.02}


def opened(source, family=None):
    return with_model(str(source), lambda saved: saved, pytest.fail, family)


def one_device():
    return mw.make_mesh(devices=jax.devices()[:1])


@jax.jit
def _logits(model, batch):
    return model.logits(model(batch))


def logits_of(model, tokens):
    tokens = np.array([tokens], np.int32)
    batch = Batch(tokens, tokens, np.ones_like(tokens), np.arange(tokens.size)[None], np.ones(tokens.shape))
    return np.asarray(_logits(model, batch))[0]


def from_folder(folder, directory, overrides=None, **mesh):
    settings = {
        "model": {"pretrained": str(folder)},
        "data.train": chat_data()["data.train"],
        "training.steps": 6,
    }
    settings |= {"data.sequence_length": 90, "checkpoint.directory": str(directory), "parallelism.mesh": mesh}
    return resolve(settle_model(resolve_resources(parse_job(tiny_document(settings | (overrides or {})))))[0])


@pytest.mark.slow
def test_named_templates_go_from_the_tokenizer_through_the_checkpoint_into_the_export(tmp_path):
    named = "additional_chat_templates/tool_use.jinja"
    tokenizer = Path(write_tokenizer(tmp_path / "tokenizer"))
    (tokenizer / named).parent.mkdir()
    (tokenizer / named).write_text("{{ tools }}")
    (tokenizer / "chat_template.jinja").write_text(CHATML)
    settings = {
        "data.tokenizer": str(tokenizer),
        "training.steps": 1,
        "checkpoint.directory": str(tmp_path / "run"),
    }
    attempt(chat_job(MODEL | settings))

    export(opened(tmp_path / "run"), tmp_path / "out")

    assert (tmp_path / "out" / named).read_text() == "{{ tools }}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    attempt(
        chat_job(MODEL | {"checkpoint.directory": str(folder), "checkpoint.every_steps": 3}, fsdp=2, tensor=2)
    )
    return folder


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporting, "SHARD_BYTES", 40_000)
        patch.setattr(checkpoint_weights, "_LARGEST_IN_MEMORY", 5_000)
        export(opened(run), out := tmp_path_factory.mktemp("export") / "model")
    return out


def test_an_export_in_shards_comes_back_to_the_bit_and_each_device_reads_only_its_slice(
    run, folder, tmp_path, monkeypatch
):
    sizes, read = [], PretrainedWeights.read
    monkeypatch.setattr(PretrainedWeights, "read", lambda *a: sizes.append((x := read(*a)).size) or x)
    program = program_for(spec := from_folder(folder, tmp_path, data=2, fsdp=2, tensor=2))

    state = program.init()

    assert len(list(folder.glob("model-*.safetensors"))) > 2
    expected = jax.tree.leaves_with_path(mw.restore(run))
    for path, array in expected:
        np.testing.assert_array_equal(
            state[f"parameters.{jax.tree_util.keystr(path, simple=True, separator='.')}"], array
        )
    assert sum(sizes) == spec.model.parameter_count
    assert max(sizes) == spec.model.vocab_size * spec.model.width // 2


@pytest.mark.slow
def test_lora_leaves_the_model_as_it_was_and_its_merged_export_has_its_logits(folder, tmp_path):
    lora = {"model.lora": {"rank": 2}, "optimizer.learning_rate": 0.02}
    attempt(from_folder(folder, tmp_path / "run", lora))
    export(opened(tmp_path / "run"), tmp_path / "merged")

    base, tuned, merged = (
        opened(x).on(one_device()) for x in (folder, tmp_path / "run", tmp_path / "merged")
    )

    np.testing.assert_array_equal(tuned.layers.mlp.up[...], base.layers.mlp.up[...])
    before, after, exported = (logits_of(model, range(20)) for model in (base, tuned, merged))
    assert np.abs(after - before).max() > 0.1
    assert json.loads((tmp_path / "merged" / "generation_config.json").read_text())["eos_token_id"] == [END]
    np.testing.assert_allclose(exported, after, atol=1e-4)


@pytest.mark.slow
def test_lora_begins_from_the_weights_of_a_run_without_it(run, folder, tmp_path):
    borrow = {"checkpoint.start_from": {"path": str(run), "weights_only": True}, "model.lora": {"rank": 2}}
    spec = chat_job(MODEL | borrow | {"checkpoint.directory": str(tmp_path / "a"), "training.steps": 1})

    expected = losses_of(attempt(from_folder(folder, tmp_path / "b", {"training.steps": 1})))

    assert losses_of(attempt(spec)) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="--adapter: the frozen weights are not from"):
        export(opened(tmp_path / "a"), tmp_path / "out", adapter=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "tensor": 4}], ids=str)
def test_the_cache_gives_the_tokens_that_the_whole_model_finds_likeliest(folder, mesh):
    saved, mesh = opened(folder), mw.make_mesh(**mesh) if mesh else one_device()
    model = jax.tree.map(
        lambda x: x + np.random.default_rng(0).normal(0, 0.3, x.shape).astype("f4"), saved.on(mesh)
    )
    prompt = prompt_tokens(saved, "the sum", None, raw=False)

    tokens = list(generate(model, mesh, prompt, Sampling(max_tokens=15)))

    assert (prompt[0], prompt_tokens(saved, "x", None, raw=True)) == (START, [BEGIN, ord("x")])
    assert len(set(tokens)) > 5
    assert (
        logits_of(jax.device_get(model), prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens
    )


@pytest.mark.slow
def test_latent_attention_and_experts_sample_on_all_accelerators_as_the_whole_model_does(
    tmp_path, monkeypatch
):
    sizes = {"layers": 1, "width": 32, "heads": 2, "mlp_width": 16}
    write_model(tmp_path / "model", model_with(family="deepseek_v3", **sizes, experts={"count": 6}), 1)
    saved = opened(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        mesh = sampling_mesh(saved.spec)

    tokens = list(generate(model := saved.on(mesh), mesh, [7], Sampling(max_tokens=12)))

    assert dict(mesh.shape) == {"data": 1, "fsdp": 2, "expert": 2, "tensor": 2}
    assert len(set(tokens)) > 5
    assert logits_of(jax.device_get(model), [7, *tokens])[:-1].argmax(1).tolist() == tokens


@pytest.mark.slow
def test_draws_follow_the_seed_and_stay_among_the_likeliest(folder):
    model = opened(folder).on(mesh := one_device())

    def drawn(**how):
        return list(generate(model, mesh, [BEGIN], Sampling(12, **how)))

    assert drawn(temperature=2.0, seed=1) == drawn(temperature=2.0, seed=1) != drawn(temperature=2.0, seed=2)
    assert drawn(temperature=2.0, top_p=1e-6) == drawn()


def test_an_export_passes_over_a_damaged_checkpoint_with_a_warning(run, tmp_path):
    newest = CheckpointDirectory(copy := shutil.copytree(run, tmp_path / "run")).starting_point()
    (newest.path / "arrays" / "parameters.final_norm" / "0").write_bytes(b"other")
    warnings = []

    step = with_model(str(copy), lambda saved: export(saved, tmp_path / "out") or saved.step, warnings.append)

    assert (step, len(warnings)) == (3, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_weights_that_do_not_match_their_config_are_refused_by_name(run, tmp_path):
    export(opened(run), folder := tmp_path / "model")
    tensors = load_file(file := folder / "model.safetensors")
    cases = {
        "has no tensor model.norm.weight": {k: v for k, v in tensors.items() if k != "model.norm.weight"},
        r"model\.norm\.weight is I8\[32\]": tensors | {"model.norm.weight": np.zeros(32, "i1")},
        "has the tensor model.score.weight": tensors | {"score.weight": np.zeros(2, "f4")},
    }
    for message, content in cases.items():
        save_file(content, file)
        with pytest.raises(InputError, match=message):
            opened(folder)
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(InputError, match="is not a whole safetensors file"):
        opened(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"A pickle such as pytorch_model\.bin is never loaded"):
        opened(folder)


@pytest.mark.processes
@pytest.mark.slow
def test_the_commands_take_a_jobs_id(run, tmp_path):
    shutil.copytree(run, tmp_path / "checkpoints" / "j0123456789")
    home, out = {"MESHWRIGHT_HOME": tmp_path}, tmp_path / "out"

    (written,) = objects(meshwright("export", "j0123456789", out, "--dtype", "bf16", "--json", **home))
    (sampled,) = objects(
        meshwright("sample", out, "--prompt", "1", "--temperature", "9", "--max-tokens", 3, "--json")
    )

    assert (written["step"], json.loads((out / "config.json").read_text())["dtype"]) == (6, "bfloat16")
    assert (sampled["prompt_tokens"][0], len(sampled["tokens"])) == (START, 3)
    assert "is there already" in one_line(meshwright("export", run, out), 2)
