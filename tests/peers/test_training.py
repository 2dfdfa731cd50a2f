"""Ten steps from the same weights and batches, against transformers with PyTorch's optimizers."""

import jax
import numpy as np
import pytest
import torch
import transformers

from meshwright.training.loop import run_steps
from meshwright.training.save_and_stop import Requests
from tests.peers.models import OWN_FAMILIES, SETTINGS, some_quick, theirs, write_tiny
from tests.trainer.data.corpora import pieces
from tests.trainer.jobs import MODES, batches_for, program_for
from tests.trainer.models.test_export import from_folder

pytestmark = pytest.mark.peers

QUICK = [("gemma3", "auto"), ("olmo2", "manual"), ("smollm3", "explicit")]


def their_optimizers(name, model, rate):
    matrices = {key: x for key, x in model.named_parameters() if x.ndim > 1}
    inner = [matrices.pop(key) for key in list(matrices) if name == "muon" and "layers" in key]
    vectors = [x for x in model.parameters() if x.ndim == 1]
    groups = [{"params": [*matrices.values()], "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    if name == "adafactor":
        return [transformers.Adafactor(groups, lr=rate, scale_parameter=False, relative_step=False)]
    adam = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95))
    if name == "muon":
        return [adam, torch.optim.Muon(inner, lr=rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")]
    return [adam]


def both_ways(folder, directory, name="adamw", rate=1e-3, overrides=None, **mesh):
    """Our losses and gradient norms, and theirs. They run each document alone, with no packing."""
    optimizer = {"name": name, "learning_rate": rate, "schedule": "constant"}
    settings = {"optimizer": optimizer, "training.steps": 10, **(overrides or {})}
    program = program_for(from_folder(folder, directory, settings, **mesh))
    steps = run_steps(program, program.init(), batches_for(program), (10,).__contains__, Requests)
    ours = [(done.outcome.loss, done.outcome.gradient_norm) for done in steps]

    model, expected = theirs(folder), []
    optimizers = their_optimizers(name, model, rate)
    for batch in map(jax.device_get, batches_for(program)):
        documents = pieces(type(batch)(*row) for row in zip(*batch, strict=True))
        total = 0
        for tokens, weights in (map(torch.tensor, document) for document in documents):
            # The last token is only a target, and may lie past GPT-2's last position.
            logits = model(tokens[None, :-1]).logits[0]
            total += (
                torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none") @ weights[1:].float()
            )
        loss = total / float(batch.weights.sum())
        loss.backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        for each in optimizers:
            each.step()
        model.zero_grad()
    return np.array(ours), np.array(expected)


@pytest.mark.parametrize("name", some_quick(["llama 3", "gpt2", "mistral", "qwen2", "qwen3"], "mistral"))
def test_adamw_gives_their_losses_and_gradient_norms(name, tmp_path):
    ours, expected = both_ways(write_tiny(name, tmp_path / "model"), tmp_path / "run", fsdp=2, tensor=2)

    assert expected[-1, 0] < expected[0, 0] - 0.3
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) in QUICK else pytest.mark.slow)
        for name in SETTINGS
        for mode in MODES
    ],
)
def test_each_mode_gives_their_losses_and_gradient_norms(name, mode, tmp_path):
    """`tensor` does not divide the KV heads, and the documents are longer than the windows."""
    folder = write_tiny(name, tmp_path / "model")
    settings = {"parallelism.mode": mode, "model.family": OWN_FAMILIES.get(name), "training.remat": "full"}

    ours, expected = both_ways(folder, tmp_path / "run", overrides=settings, fsdp=2, tensor=4)

    assert expected[-1, 0] < expected[0, 0] - 0.3
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


# PyTorch's Muon orthogonalizes in bf16.
@pytest.mark.parametrize(("name", "tolerance"), [("adafactor", 1e-3), ("muon", 2e-2)])
@pytest.mark.slow
def test_the_rules_for_matrices_see_each_layers_own(name, tolerance, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 160, "num_key_value_heads": 4}
    folder = write_tiny("llama 2", tmp_path / "model", **sizes)

    ours, expected = both_ways(folder, tmp_path / "run", name)

    assert expected[-1, 0] < expected[0, 0] - 1
    np.testing.assert_allclose(ours[:, 0], expected[:, 0], rtol=0, atol=tolerance)
