"""`start_from` takes the tokenizer and the model's keys from the checkpoint."""

import json
import shutil

import pytest

from meshwright.data import open_splits
from meshwright.data.tokenizing import Share
from meshwright.hub.config import config_of
from meshwright.hub.pretrained import model_files, open_tokenizer
from meshwright.spec import InputError, check_change, parse_job, resolve_resources
from meshwright.storage import CheckpointDirectory
from meshwright.storage.manifest import Manifest
from meshwright.worker.prepare import open_inputs, prepare
from tests.trainer.hub.folders import SIZE, TEMPLATES, model_with, write_tokenizer
from tests.trainer.jobs import attempt, losses_of, tiny_document

SIZES = {"layers": 1, "width": 12, "heads": 3}
SCALING = {"kind": "yarn", "factor": 2, "original_length": 16}
MODEL = SIZES | {"rope_theta": 5e5, "norm_epsilon": 1e-3, "rope_scaling": SCALING}
TEMPLATE = TEMPLATES["the last answer thinks"]


def through_json(spec):
    return parse_job(json.loads(json.dumps(spec.document())), may_be_prepared=True)


def submitted(directory, overrides):
    settings = {"model": {}, "training.steps": 2, "checkpoint.directory": str(directory)}
    return through_json(resolve_resources(parse_job(tiny_document(settings | overrides))))


def prepared(directory, overrides):
    return through_json(prepare(*open_inputs(submitted(directory, overrides), Share()), None).spec)


def starting(source, weights_only=True):
    return {"checkpoint.start_from": {"path": str(source), "weights_only": weights_only}}


def saved(folder, overrides):
    """A checkpoint with no arrays, of which preparing reads none."""
    spec, _ = open_inputs(submitted(folder.parent / "unused", overrides), Share())
    files = {f"model/{name}": content for name, content in model_files(spec).items()}
    checkpoint = CheckpointDirectory(folder).claim().checkpoint(1)
    with checkpoint.drafting(0) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        measures = checkpoint.publish(draft, files)
    sizes, crcs = ({name: measure[index] for name, measure in measures.items()} for index in (0, 1))
    Manifest(1, spec.document(), 0, "", {}, sizes, crcs).write(checkpoint.path)
    return checkpoint.path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its tokenizer's folder is gone. Gives the directory, and the losses of steps 1 and 2."""
    folder = tmp_path_factory.mktemp("source")
    data = {"data.tokenizer": write_tokenizer(folder / "tokenizer"), "data.chat_template": TEMPLATE}
    losses = losses_of(
        attempt(prepared(folder / "run", {"model": MODEL, "checkpoint.every_steps": 1} | data))
    )
    shutil.rmtree(folder / "tokenizer")
    return CheckpointDirectory(folder / "run").checkpoints()[0].path, losses


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("model", [None, SIZES, {"rope_scaling": {"factor": 2}}])
def test_the_tokenizer_and_the_keys_left_out_are_the_checkpoints(source, tmp_path, model, weights_only):
    spec = prepared(tmp_path, starting(source[0], weights_only) | {"model": model})

    assert spec.model.model_dump() == model_with(**MODEL, vocab_size=SIZE).model_dump()
    assert open_tokenizer(spec).encode([" the"])[0].tolist() == [258]
    assert open_tokenizer(spec).templates == {"default": TEMPLATE}
    assert parse_job(spec.document()).document() == spec.document()


def test_a_job_goes_on_as_the_other_run_did_and_resumes_once_that_is_gone(source, tmp_path):
    borrow = starting(shutil.copytree(source[0], tmp_path / "copy"), weights_only=False)
    first = prepared(tmp_path / "new", borrow)
    assert losses_of(attempt(first)) == {2: source[1][2]}
    shutil.rmtree(tmp_path / "copy")

    longer = borrow | {"training.steps": 3}
    assert check_change(first, submitted(tmp_path / "new", longer)) == []
    resumed = prepared(tmp_path / "new", longer)

    assert resumed.model.model_dump() == first.model.model_dump()
    assert open_splits(resumed).fingerprint == open_splits(first).fingerprint
    with pytest.raises(InputError, match=r"model\.lora: the job was trained with None"):
        prepared(tmp_path / "new", longer | {"model.lora": {}})


def test_a_mesh_is_held_to_the_checkpoints_sizes_and_not_to_the_defaults(source, tmp_path):
    assert prepared(tmp_path, starting(source[0]) | {"parallelism.mesh.fsdp": 3, "training.batch_size": 3})
    with pytest.raises(InputError, match=r"tensor: 2 does not divide model\.heads \(3\)"):
        prepared(tmp_path, starting(source[0]) | {"parallelism.mesh.tensor": 2})


def test_a_key_that_is_given_stays_unless_it_changes_a_shape(source, tmp_path):
    spec = prepared(tmp_path, starting(source[0]) | {"model": {"rope_theta": 7, "lora": {"rank": 2}}})
    assert (spec.model.rope_theta, spec.model.norm_epsilon, spec.model.lora.alpha) == (7, 1e-3, 4)
    for model in ({"layers": 2}, {"preset": "llama3.2-1b"}):
        with pytest.raises(InputError, match=r"model\.layers: the job was trained with 1"):
            prepared(tmp_path, starting(source[0]) | {"model": model})


def test_a_wrong_value_for_a_key_of_the_checkpoints_family_is_named(tmp_path):
    saved(tmp_path / "source", {"model": {"family": "gemma3"}})
    with pytest.raises(InputError, match=r"model\.query_width: must be greater than or equal to 1"):
        prepared(tmp_path / "run", starting(tmp_path / "source") | {"model": {"query_width": 0}})


def test_a_tokenizer_with_other_tokens_is_refused_and_one_with_the_same_is_not(source, tmp_path):
    borrow = starting(source[0]) | {"data.tokenizer": write_tokenizer(tmp_path / "words")}
    prepared(tmp_path / "new", borrow)
    path = tmp_path / "words" / "tokenizer.json"
    description = json.loads(path.read_text())
    description["model"]["vocab"] |= {"a": 98, "b": 97}
    path.write_text(json.dumps(description))

    with pytest.raises(InputError, match=r"data\.tokenizer: the id 97 is 'b' in .* learnt it as 'a'"):
        prepared(tmp_path / "new", borrow)
    with pytest.raises(InputError, match=r"data\.tokenizer: the id 256 is no token"):
        prepared(tmp_path / "new", borrow | {"data.tokenizer": "bytes"})


def test_the_checkpoint_comes_before_a_presets_values_and_gives_loras(tmp_path):
    preset = {"preset": "llama3.2-1b"}
    path = saved(tmp_path / "run", {"model": preset | {"rope_theta": 7, "layers": 2, "lora": {"alpha": 3}}})

    model = prepared(tmp_path / "new", starting(path) | {"model": preset | {"lora": {}}}).model

    assert (model.rope_theta, model.layers, model.lora.alpha, model.rope_scaling.factor) == (7, 2, 3, 32)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_checkpoint_comes_before_a_pretrained_model_and_needs_none(tmp_path, family):
    named = {"pretrained": write_tokenizer(tmp_path / "base")}
    config = config_of(model_with(**SIZES, family=family, vocab_size=SIZE), "float32", {})
    (tmp_path / "base" / "config.json").write_text(json.dumps(config))
    path = saved(tmp_path / "run", {"model": named | {"norm_epsilon": 0.5}, "data.chat_template": TEMPLATE})

    beside = prepared(tmp_path / "new", starting(path) | {"model": named})
    shutil.rmtree(tmp_path / "base")
    alone = prepared(tmp_path / "new", starting(path))

    for spec in (beside, alone):
        assert (spec.model.norm_epsilon, open_tokenizer(spec).templates["default"]) == (0.5, TEMPLATE)
        assert json.loads(model_files(spec)["config.json"]) == config


def test_a_task_takes_the_tokenizer_of_a_task(tmp_path):
    task = {"model": None, "task.entry": "a:b"}
    path = saved(tmp_path / "run", task | {"data.tokenizer": write_tokenizer(tmp_path / "words")})
    shutil.rmtree(tmp_path / "words")

    assert open_tokenizer(prepared(tmp_path / "new", task | starting(path))).size == SIZE
