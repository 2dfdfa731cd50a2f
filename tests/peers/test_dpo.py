"""Ten steps of DPO from the same weights and records, against TRL's `DPOTrainer`."""

import random
import re

import datasets
import jax
import numpy as np
import pytest
import torch
import transformers
import trl

from tests.peers.models import theirs, write_tiny
from tests.peers.post_training import LORA, MARKS, TRL_SETTINGS, job, logged, steps_of, their_start
from tests.trainer.hub.folders import write_lines
from tests.trainer.jobs import batches_for, program_for

pytestmark = MARKS

BETA, SMOOTHING = 0.3, 0.2
# Our keys, and TRL's. Its `sigmoid` ignores smoothing, but a sum of two of its losses is conservative DPO.
VARIANTS = {
    "sigmoid": ({}, {}),
    "smoothed": (
        {"label_smoothing": SMOOTHING},
        {"loss_type": ["sigmoid", "robust"], "label_smoothing": SMOOTHING}
        | {"loss_weights": [2 * (1 - SMOOTHING), -(1 - 2 * SMOOTHING)]},
    ),
    "ipo": ({"variant": "ipo"}, {"loss_type": ["ipo"]}),
    "length_normalized": ({"variant": "length_normalized"}, {"loss_type": ["sigmoid_norm"]}),
    "robust": (
        {"variant": "robust", "label_smoothing": SMOOTHING},
        {"loss_type": ["robust"], "label_smoothing": SMOOTHING},
    ),
}
METRICS = {
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}
# Each variant is trained in both ways, and on texts and chats.
QUICK = [("sigmoid", "lora", "chats"), ("smoothed", "full", "texts"), ("length_normalized", "full", "chats")]
SLOW = [
    ("sigmoid", "full", "texts"),
    ("smoothed", "lora", "chats"),
    ("ipo", "full", "chats"),
    ("ipo", "lora", "texts"),
    ("length_normalized", "lora", "texts"),
    ("robust", "full", "texts"),
    ("robust", "lora", "whole chats"),
]


def pairs(form):
    """A prompt has its record's number. The sides have different words, and lengths that vary."""
    draw = random.Random(0)

    def words(*choices):
        return "".join(f" {word}" for word in draw.choices(choices, k=draw.randint(1, 5)))

    for number in range(40):
        texts = {"prompt": f"#{number}#{words('why', 'the', 'in')}?"}
        texts |= {"chosen": words("yes", "the", "a"), "rejected": words("no", "in", "the")}
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        chats = {key: [{"role": roles[key], "content": text}] for key, text in texts.items()}
        whole = {side: chats["prompt"] + chats[side] for side in ("chosen", "rejected")}
        yield {"texts": texts, "chats": chats, "whole chats": whole}[form]


def records_by_step(spec, tokenizer):
    """The numbers of the records in each of our batches. TRL tokenizes those records by itself."""
    for batch in map(jax.device_get, batches_for(program_for(spec))):
        text = tokenizer.decode(batch.tokens[batch.segment_ids > 0])
        yield [int(number) for number in re.findall(r"#(\d+)#", text)]


def both_ways(tmp_path, variant, training, form, reference=None):
    """Each step's loss, gradient norm and `METRICS`: ours, and theirs."""
    our_keys, their_keys = VARIANTS[variant]
    folder, records = write_tiny("llama 3", tmp_path / "model"), [*pairs(form)]
    rate = 1e-2 if training == "lora" else 1e-3
    settings = {
        "objective": {"kind": "dpo", "beta": BETA, "reference": reference and str(reference)} | our_keys,
        "model.lora": LORA if training == "lora" else None,
        "data.train": write_lines(tmp_path / "pairs.jsonl", records),
        "data.sequence_length": 190,
        "training.batch_size": 2,
        "training.steps": 10,
        "checkpoint.keep_every_steps": 1 if training == "lora" else None,
    }
    spec = job(folder, tmp_path / "run", settings, {"learning_rate": rate})
    ours = [[x.loss, x.gradient_norm, *(x.metrics[name] for name in METRICS)] for x in steps_of(spec)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batches = [*records_by_step(spec, tokenizer)]
    assert max(map(len, batches)) > 2 * spec.training.batch_size

    class InOurOrder(trl.DPOTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(
                self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator
            )

    their_keys = their_keys | {"beta": BETA, "learning_rate": rate, "adam_beta2": 0.95, "max_steps": 10}
    trainer = InOurOrder(
        their_start(spec, tmp_path),
        reference and theirs(reference),
        trl.DPOConfig(tmp_path / "trl", **TRL_SETTINGS, **their_keys),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.train()
    return np.array(ours), np.array(logged(trainer, ["loss", "grad_norm", *METRICS.values()]))


def assert_same_steps(ours, expected):
    assert expected.shape == (10, 6)
    assert expected[-1, 2] > expected[0, 2] + 0.5
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("variant", "training", "form"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_ten_steps_give_trls_losses_margins_and_gradient_norms(variant, training, form, tmp_path):
    assert_same_steps(*both_ways(tmp_path, variant, training, form))


@pytest.mark.slow
@pytest.mark.parametrize("training", ["full", "lora"])
def test_a_named_reference_of_another_family_gives_trls_steps(training, tmp_path):
    reference = write_tiny("qwen3", tmp_path / "reference")

    ours, expected = both_ways(tmp_path, "sigmoid", training, "chats", reference)

    assert abs(expected[0, 2]) > 0.1
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
