"""Tables and norms that LoRA trains whole, added tokens, and starting from an adapter, against PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from meshwright.inference.export import export
from meshwright.spec import InputError
from tests.peers.models import mesh_of, our_logits, their_logits, theirs, write_tiny
from tests.trainer.hub.folders import SIZE
from tests.trainer.jobs import attempt, program_for
from tests.trainer.models.test_export import from_folder, opened

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:::peft")]

TOKENS = np.random.default_rng(0).integers(0, SIZE, (2, 24))
NEW = ["<|tool|>", "2 2", "<b>", "<c>", "<d>"]
EVERYTHING = ["embeddings", "output", "norms"]
slow = pytest.mark.slow


def starting_logits(spec, tokens=TOKENS):
    program = program_for(spec)
    state = program.init()
    model = program.states.model.fill([state[name] for name in program.states.names])
    return our_logits(model, program.mesh, tokens)


def starting_from(folder, adapter, overrides=None, **mesh):
    settings = {"model.lora": {"adapter": str(adapter)}} | (overrides or {})
    return from_folder(folder, adapter.parent / "unused", settings, **mesh)


def write_adapter(model, folder, **options):
    """All that PEFT would train is random."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | options)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("name", "lora", "added"),
    [
        ("llama 3", {"train_also": EVERYTHING}, NEW),
        pytest.param("gpt2", {"train_also": EVERYTHING, "targets": ["query", "value"]}, None, marks=slow),
        pytest.param("qwen2", {"targets": ["up"]}, NEW, marks=slow),
        pytest.param("gemma3 multimodal", {"train_also": ["norms", "output"]}, None, marks=slow),
        pytest.param("olmo2", {"train_also": ["norms", "output"]}, None, marks=slow),
        pytest.param("deepseek_v3", {"train_also": ["norms"], "targets": ["up"]}, None, marks=slow),
    ],
)
def test_what_is_trained_whole_gives_our_logits_merged_through_peft_and_as_a_start(
    name, lora, added, tmp_path
):
    folder = write_tiny(name, tmp_path / "model", torch.bfloat16)
    settings = {"model.lora": {"rank": 3, "alpha": 5} | lora, "data.added_tokens": added}
    attempt(
        from_folder(
            folder, tmp_path / "run", settings | {"optimizer.learning_rate": 0.05, "training.steps": 3}
        )
    )
    saved = opened(tmp_path / "run")
    export(saved, tmp_path / "merged")
    export(saved, tmp_path / "adapter", adapter=True)
    tokens, size = TOKENS.copy(), SIZE + len(added or ())
    tokens[:, 3] = size - 1

    ours = our_logits(saved.on(mesh_of()), mesh_of(), tokens)[..., :size]

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    for model in (theirs(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(their_logits(model, tokens)[..., :size], ours, atol=1e-3, rtol=0)
    again = starting_from(folder, tmp_path / "adapter", {"data.added_tokens": added})
    np.testing.assert_allclose(starting_logits(again, tokens)[..., :size], ours, atol=1e-4, rtol=0)
    if name != "gpt2":  # There the three parts of one matrix come back together.
        assert again.model.lora.targets == saved.spec.lora.targets or saved.spec.lora.targets is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "phi3",
            {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"], "use_rslora": True},
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_dropout": 0.1}),
        pytest.param(
            "llama 3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, marks=slow
        ),
        pytest.param("gemma3 multimodal", {"target_modules": ["q_proj", "down_proj"]}, marks=slow),
    ],
)
def test_a_job_starts_with_the_logits_of_pefts_adapter(name, options, tmp_path):
    folder = write_tiny(name, tmp_path / "model")
    expected = their_logits(write_adapter(theirs(folder), tmp_path / "adapter", **options), TOKENS)

    found = starting_logits(starting_from(folder, tmp_path / "adapter", fsdp=2, tensor=2))

    assert np.abs(expected - their_logits(theirs(folder), TOKENS)).max() > 0.5
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@slow
def test_an_adapter_with_grown_tables_needs_its_tokenizer(tmp_path):
    model = theirs(folder := write_tiny("mistral", tmp_path / "model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained(adapter := tmp_path / "adapter")
    model.resize_token_embeddings(size := len(tokenizer), mean_resizing=False)
    tokens = np.where(TOKENS % 5, TOKENS, size - 1)
    expected = their_logits(
        write_adapter(model, adapter, modules_to_save=["embed_tokens", "lm_head"]), tokens
    )

    with pytest.raises(InputError, match=r"its tables have 270 rows, .* data\.tokenizer"):
        starting_from(folder, adapter)
    found = starting_logits(starting_from(folder, adapter, {"data.tokenizer": str(adapter)}), tokens)

    np.testing.assert_allclose(found[..., :size], expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_tiny("llama 3", tmp_path_factory.mktemp("tied"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora: true"),
        ({"bias": "all"}, 'bias: "all"'),
        ({"lora_bias": True}, "lora_bias: true"),
        ({"layers_to_transform": 0}, "layers_to_transform: 0"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights: "pissa"'),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"q_proj": 10}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 9}}, "alpha_pattern"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": r".*\.0\..*q_proj"}, r"has no model\.layers\.1\.self_attn\.q_proj\.lora_A"),
        ({"modules_to_save": ["down_proj"]}, r"has the tensor 'model\.layers\.0\.mlp\.down_proj\.weight'"),
        ({"modules_to_save": ["lm_head"]}, "an output table that differs"),
        ({"modules_to_save": ["embed_tokens"]}, "an output table that differs"),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, "an output table that differs"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_an_adapter_that_we_would_compute_otherwise_is_refused(options, message, tied, tmp_path):
    write_adapter(theirs(tied), tmp_path / "adapter", **options)

    with pytest.raises(InputError, match=rf"^model\.lora\.adapter: .*{message}"):
        starting_from(tied, tmp_path / "adapter")
