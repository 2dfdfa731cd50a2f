"""Ten steps of distillation, against plain PyTorch on transformers' models."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from meshwright.training.loop import run_steps
from meshwright.training.save_and_stop import Requests
from tests.peers.models import theirs, write_tiny
from tests.peers.test_training import their_optimizers
from tests.trainer.data.corpora import pieces
from tests.trainer.hub.folders import SIZE
from tests.trainer.jobs import batches_for, program_for
from tests.trainer.models.test_export import from_folder

pytestmark = pytest.mark.peers

RATE = 3e-3


def their_steps(student, teacher, batches, divergence, temperature, next_token_share):
    """The loss, the gradient's norm, the divergence and the plain loss. Each document runs alone."""
    (optimizer,) = their_optimizers("adamw", student, RATE)
    for batch in batches:
        sums = torch.zeros(2)
        for tokens, weights in (
            map(torch.tensor, x) for x in pieces(map(batch._make, zip(*batch, strict=True)))
        ):
            logits = student(tokens[None, :-1]).logits[0]
            with torch.no_grad():
                taught = teacher(tokens[None, :-1]).logits[0, :, : logits.shape[1]]
            learnt, taught = (functional.log_softmax(x / temperature, dim=1) for x in (logits, taught))
            # `kl_div(a, b)` is KL(b, a).
            pair = (learnt, taught) if divergence == "forward" else (taught, learnt)
            divergences = temperature**2 * functional.kl_div(*pair, reduction="none", log_target=True).sum(1)
            plain = functional.cross_entropy(logits, tokens[1:], reduction="none")
            sums = sums + torch.stack([divergences, plain]) @ weights[1:].float()
        means = sums / float(batch.weights.sum())
        loss = (1 - next_token_share) * means[0] + next_token_share * means[1]
        loss.backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0).item(), *means.tolist()
        optimizer.step()
        student.zero_grad()


@pytest.mark.parametrize(
    ("student", "teacher", "sizes", "keys"),
    [
        ("llama 3", "qwen3_moe", {"hidden_size": 48, "vocab_size": SIZE + 9}, ("reverse", 2.0, 0.3)),
        pytest.param("mistral", "gpt2", {"n_embd": 64}, ("forward", 1.0, 0.0), marks=pytest.mark.slow),
        pytest.param("gpt2", "gemma3", {}, ("forward", 3.0, 0.5), marks=pytest.mark.slow),
        pytest.param("qwen2", "deepseek_v3", {}, ("reverse", 0.7, 0.0), marks=pytest.mark.slow),
    ],
)
def test_ten_steps_give_their_losses_and_gradient_norms(student, teacher, sizes, keys, tmp_path):
    student, teacher = write_tiny(student, tmp_path / "a"), write_tiny(teacher, tmp_path / "b", **sizes)
    keys = dict(zip(("divergence", "temperature", "next_token_share"), keys, strict=True))
    settings = {"objective": {"kind": "distill", "teacher": str(teacher), **keys}, "training.steps": 10}
    settings["optimizer"] = {"learning_rate": RATE, "schedule": "constant"}
    program = program_for(from_folder(student, tmp_path / "run", settings, fsdp=2, tensor=2))

    steps = run_steps(program, program.init(), batches_for(program), (10,).__contains__, Requests)
    ours = [
        (x.loss, x.gradient_norm, x.metrics["divergence"], x.metrics["next_token_loss"])
        for x in (done.outcome for done in steps)
    ]

    batches = map(jax.device_get, batches_for(program))
    expected = np.array([*their_steps(theirs(student), theirs(teacher), batches, **keys)])
    assert expected[-1, 0] < 0.9 * expected[0, 0]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
