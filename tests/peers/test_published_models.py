"""SmolLM2 and GPT-2, from the Hub. `-s` shows the figures."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import transformers

from meshwright.hub.tokenizer import Tokenizer
from meshwright.inference.export import export
from meshwright.spec import load_job
from tests.end_to_end.processes import Serve
from tests.peers.models import assert_same_model, mesh_of, our_logits, tensors_in, their_logits, theirs
from tests.peers.test_training import both_ways
from tests.service.command_line import meshwright, objects
from tests.trainer.data.corpora import opened as opened_data
from tests.trainer.data.corpora import pieces
from tests.trainer.hub.folders import CHAT, CHATML, write_lines
from tests.trainer.models.test_export import opened

pytestmark = [pytest.mark.peers, pytest.mark.xdist_group("published"), pytest.mark.timeout(1200)]

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
TEXTS = [
    "The best way to train a large model on many chips is to split",
    "def area(radius):\n    return 3.14 * radius",
]
EXAMPLE = Path(__file__).parents[2] / "examples" / "fine-tune"


def tokens_for(name):
    return np.array([ids[:10] for ids in Tokenizer.load("", name).encode(TEXTS)])


@pytest.mark.parametrize("name", [pytest.param(SMOL, marks=pytest.mark.slow), GPT2])
def test_logits_and_greedy_samples_match_and_an_export_has_each_tensor_to_the_bit(name, tmp_path):
    saved, reference = opened(name), theirs(name)
    for mesh in (mesh_of(), mesh_of(fsdp=2, tensor=3)):
        print(name, dict(mesh.shape), assert_same_model(saved, reference, mesh, tokens_for(name)))

    export(saved, tmp_path / "out")

    original = Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent
    assert tensors_in(tmp_path / "out") == tensors_in(original)
    text, exported = "1.\n\n2.  3", transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported(text).input_ids == saved.tokenizer.encode([text])[0].tolist()
    loaded = (transformers.AutoTokenizer.from_pretrained(source) for source in (name, tmp_path / "out"))
    np.testing.assert_equal(*((tokenizer(TEXTS).input_ids, tokenizer.eos_token_id) for tokenizer in loaded))


def test_a_chat_has_the_tokens_that_a_published_tokenizer_gives_it(tmp_path):
    template = CHATML.replace("<|end|>", "<|endoftext|>").replace("<|start|>", "")
    path = write_lines(tmp_path / "a.jsonl", [{"messages": CHAT}])

    ((tokens, weights),) = pieces(
        opened_data(path, tokenizer=GPT2, chat_template=template, vocab_size=50257).train
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    assert (
        tokens == tokenizer.apply_chat_template(CHAT, chat_template=template, return_dict=True)["input_ids"]
    )
    trained = [token for token, weight in zip(tokens, weights, strict=True) if weight]
    assert tokenizer.decode(trained) == "".join(
        f"{message['content']}<|endoftext|>" for message in CHAT[1::2]
    )


@pytest.mark.slow
def test_a_chat_has_the_tokens_of_the_instruct_models_template(tmp_path):
    name, chat = f"{SMOL}-Instruct", [*CHAT, {"role": "user", "content": "In  2024?"}, CHAT[1]]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat}])

    ((tokens, weights),) = pieces(opened_data(path, tokenizer=name, vocab_size=49152).train)

    # The class that AutoTokenizer picks drops this tokenizer.json's rule for digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert tokens == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    usual = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(CHAT, return_dict=True)
    assert tokens[: len(usual["input_ids"])] == usual["input_ids"]
    answers = "".join(f"{message['content']}<|im_end|>" for message in chat[1::2])
    assert (
        tokenizer.decode([token for token, weight in zip(tokens, weights, strict=True) if weight]) == answers
    )


@pytest.mark.slow
def test_ten_steps_of_smollm2_give_their_losses_and_gradient_norms(tmp_path):
    data = {"data.train": "builtin:python-docs", "data.sequence_length": 32, "training.batch_size": 2}

    ours, expected = both_ways(SMOL, tmp_path, rate=1e-4, overrides=data)

    print("largest differences in loss and norm:", np.abs(ours - expected).max(axis=0))
    np.testing.assert_allclose(ours[:, 0], expected[:, 0], rtol=0, atol=1e-3)
    np.testing.assert_allclose(ours[:, 1], expected[:, 1], rtol=1e-3)  # These norms are 17 to 34.


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["full", "lora"])
@pytest.mark.slow
def test_smollm2_is_fine_tuned_on_two_hosts_and_its_export_gives_our_logits(lora, tmp_path):
    """The tutorial's job, cut short, on the base model with the instruct model's tokenizer."""
    overrides = {
        "model": {"pretrained": SMOL, "lora": lora},
        "data.tokenizer": f"{SMOL}-Instruct",
        "training": {"steps": 6, "batch_size": 2, "eval_every_steps": 2, "precision": "f32"},
        "optimizer": {"learning_rate": 1e-3 if lora else 1e-4},
        "resources": {"accelerator": "cpu", "hosts": 2},
        "parallelism.mesh": {"fsdp": 2},
    }
    with Serve(tmp_path / "home", "--cpu-hosts", "2", "--storage", tmp_path / "storage") as serve:
        job = serve.client.submit(load_job(EXAMPLE / "job.yaml", overrides))
        status = job.wait(1000)
        assert status.state == "succeeded", status.reason
        losses = [row.eval_loss for row in job.metrics()]
        for name, flags in {"merged": [], "adapter": ["--adapter"]}.items() if lora else [("merged", [])]:
            objects(
                meshwright("export", job.id, tmp_path / name, *flags, "--json", MESHWRIGHT_HOME=serve.home)
            )

    print("held-out losses:", losses)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.1
    ours = our_logits(
        opened(status.checkpoint_directory).on(mesh_of()), mesh_of(), tokens := tokens_for(SMOL)
    )
    loaded = [theirs(tmp_path / "merged")]
    if lora:
        assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"]
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32"))
    errors = [np.abs(their_logits(model, tokens) - ours).max() for model in loaded]
    print("largest differences in logits:", errors)
    assert max(errors) < 1e-3
    assert np.abs(their_logits(theirs(SMOL), tokens) - ours).max() > 0.1
