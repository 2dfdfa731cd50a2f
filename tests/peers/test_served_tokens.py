"""`AutoTokenizer` gives, from each family's export, the tokens that its job was trained on."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

from meshwright.data import open_splits
from meshwright.families.table import FAMILIES
from meshwright.hub.pretrained import model_files, settle_model
from meshwright.inference.export import export
from meshwright.inference.load import SavedModel
from meshwright.spec import parse_job
from tests.trainer.data.corpora import pieces
from tests.trainer.hub.folders import CHATML, write_lines, write_tokenizer
from tests.trainer.jobs import tiny_document

pytestmark = pytest.mark.peers

# Digits, runs of spaces, a combining accent and the spelling of special tokens are where rules differ.
TEXT = " the  12345 in cafe\u0301 ☕ don't\n\n <tool> a<|endoftext|>b <|new|>in"
CHAT = [{"role": "user", "content": " 2024 the cafe\u0301 <tool>"}, {"role": "assistant", "content": "in 12"}]
TEMPLATE = "\n{% if brief %}Be {{ brief[0] }}. {% endif %}" + CHATML


def edited(folder, file, **changes):
    path = Path(folder) / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return str(folder)


def with_pieces(folder):
    """As Llama 2's, with the name of a class whose rules are others."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
    library.train_from_iterator([TEXT, str(CHAT)], tokenizers.trainers.BpeTrainer(special_tokens=special))
    folder.mkdir()
    library.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_prefix_space": False}
    return edited(folder, "tokenizer_config.json", bos_token="<s>", eos_token="</s>", **settings)


def of_qwen(folder):
    """As transformers saves the class that it imposes."""
    plain = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder))
    model = json.loads(plain.backend_tokenizer.to_str())["model"]
    own = transformers.Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"])))
    own.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    own.save_pretrained(folder)
    return str(folder)


def with_other_settings(folder):
    """Settings that transformers follows, and training does not."""
    renamed = {"264": {"content": "<tool>", "special": True}}
    edited(write_tokenizer(folder), "special_tokens_map.json", eos_token="<|start|>")
    auto_map = {"AutoTokenizer": ["missing.Class", None]}
    settings = {"split_special_tokens": True, "added_tokens_decoder": renamed, "auto_map": auto_map}
    return edited(folder, "tokenizer_config.json", **settings)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder, added = tmp_path_factory.mktemp("tokenizers"), ["<tool>", "<|new|>", "in"]
    return {
        "bytes": {},
        "bytes with added tokens": {"data.added_tokens": [*added, "<|start|>", "<|end|>"]},
        "byte pairs with added tokens": {
            "data.tokenizer": write_tokenizer(folder / "a"),
            "data.added_tokens": added,
        },
        "pieces": {"data.tokenizer": with_pieces(folder / "b")},
        "qwen": {"data.tokenizer": of_qwen(folder / "c"), "data.added_tokens": added},
        "other settings": {"data.tokenizer": with_other_settings(folder / "d")},
        "records": {
            "data.train": write_lines(folder / "chat.jsonl", [{"messages": CHAT}]),
            "data.eval": write_lines(folder / "text.jsonl", [{"text": TEXT}]),
        },
    }


def exported(family, settings, out):
    """With the files that a checkpoint of the job holds, and zeros for weights."""
    model = {"family": family, "layers": 1, "width": 16, "heads": 2}
    data = {"data.chat_template": TEMPLATE, "data.chat_template_kwargs": {"brief": ['"it\'s" \\ é', None]}}
    job, _ = settle_model(
        parse_job(tiny_document({"model": model, "data.sequence_length": 200} | data | settings))
    )
    parameters = {each.name: each for each in job.model.architecture().parameters()}

    def each_layer(name, stacks=0):
        shape = parameters[name].shape[stacks:]
        return iter(np.zeros((parameters[name].size // np.prod(shape), *shape), np.float32))

    saved = SavedModel(job.model, model_files(job), SimpleNamespace(each_layer=each_layer), None, job)
    return job, export(saved, out)


def assert_served_as_trained(job, served):
    splits = open_splits(job)
    ((chat, _),), ((text, _),) = pieces(splits.train), pieces(splits.held_out)
    ending = [] if served.eos_token_id is None else [served.eos_token_id]
    assert served(TEXT).input_ids + ending == text
    assert served.apply_chat_template(CHAT, return_dict=False) == chat
    assert len(served) <= job.model.vocab_size


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_tokenizer_is_served_as_it_was_trained(family, kinds, tmp_path, subtests):
    for kind in kinds.keys() - {"records"}:
        with subtests.test(kind):
            job, warnings = exported(family, kinds[kind] | kinds["records"], out := tmp_path / kind)

            assert not warnings
            assert_served_as_trained(job, transformers.AutoTokenizer.from_pretrained(out))
            # Only an export that needs a class of its own has one.
            assert bool([*out.glob("*.py")]) == (family == "qwen2" and kind != "qwen")


def test_the_exports_own_class_gives_the_same_tokens_where_it_is_run(kinds, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    job, _ = exported("qwen2", kinds["pieces"] | kinds["records"], tmp_path / "out")

    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)

    assert type(served).__name__ == "PlainTokenizer"
    assert_served_as_trained(job, served)
    render = functools.partial(served.apply_chat_template, CHAT, tokenize=False)
    assert ("Be " in render(), "Be " in render(brief=False)) == (True, False)


def test_a_special_token_that_training_took_for_text_is_warned_of_until_it_is_added(kinds, tmp_path):
    folder = edited(write_tokenizer(tmp_path / "tokenizer"), "tokenizer_config.json", mask_token="<tool>")
    settings = kinds["records"] | {"data.tokenizer": folder}

    job, (warning,) = exported("llama", settings, tmp_path / "first")
    mended, warnings = exported("llama", settings | {"data.added_tokens": ["<tool>"]}, tmp_path / "second")

    assert "'<tool>' otherwise than training did" in warning
    with pytest.raises(AssertionError):
        assert_served_as_trained(job, transformers.AutoTokenizer.from_pretrained(tmp_path / "first"))
    assert not warnings
    assert_served_as_trained(mended, transformers.AutoTokenizer.from_pretrained(tmp_path / "second"))
