"""GRPO's loss and gradient on fixed answers, against TRL's `GRPOTrainer`.

Each side runs a whole job in which only sampling is replaced. With plain SGD, our checkpoints give each
step's gradient.
"""

import itertools
import runpy

import datasets
import numpy as np
import peft
import pytest
import transformers
import trl
from safetensors.numpy import load_file
from trl.trainer.utils import add_fused_lm_head

from meshwright.objectives import rollouts
from tests.peers.models import theirs, write_tiny
from tests.peers.post_training import LORA, MARKS, TRL_SETTINGS, exported, job, logged, steps_of, their_start
from tests.trainer.hub.folders import END, write_lines

pytestmark = MARKS

STEPS, GROUP, LONGEST, RATE = 3, 4, 7, 0.03
# Each prompt's answers. Those of the greatest length are cut off.
ANSWERS = {
    "the rewards vary": ["a", "banana", "xyz", "aaaaaaa"],
    "equal": ["ab", "ba", "ac", "ad"],
    "no function scores one answer, and one function skips another": ["?a", "aa!", "b", "cab"],
    "cut": ["abcdefg", "bbbbbbb", "aab", ""],
}
REWARDS = """
def vowels(prompt, answer, fields):
    return None if "?" in answer else answer.count("a")

def length(prompt, answer, fields):
    return None if "?" in answer or "!" in answer else len(answer) / fields["unit"]
"""
RECORDS = [{"prompt": prompt, "unit": number + 2} for number, prompt in enumerate(ANSWERS)]

# Our keys, and TRL's. Every step has the same prompts, so a second step on answers is TRL's second iteration.
OPTIONS = {
    "kl": ({"beta": 0.4}, {"beta": 0.4}),
    "clipped": (
        {"steps_per_generation": 2, "clip": 0.1, "clip_high": 0.25},
        {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.25},
    ),
    "temperature": ({"temperature": 0.7}, {"temperature": 0.7}),
    "cut off": ({"cut_off_answers": "train"}, {"mask_truncated_completions": False}),
    "unscaled": ({"scale_advantages": False}, {"scale_rewards": "none"}),
    "named": ({}, {}),
}
QUICK = ["full", "lora, kl, clipped, temperature, cut off, unscaled"]
SLOW = [
    "lora",
    "full, kl",
    "full, clipped, cut off",
    "lora, temperature, unscaled",
    "full, kl, named, clipped, temperature, unscaled",
    "lora, kl, named, cut off",
]


def answers_to(prompt, tokenizer):
    texts = ANSWERS[tokenizer.decode(prompt, skip_special_tokens=True)]
    return [[*tokenizer.encode(text, add_special_tokens=False), END][:LONGEST] for text in texts]


def weights_of(spec, step, tmp_path):
    folder = exported(spec, step, tmp_path / f"step {step}")
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def trained(model, read):
    """What `read` gives for each trained parameter, by the name that it has in a file."""
    found = {name: read(x).detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    if isinstance(model, peft.PeftModel):
        found = peft.get_peft_model_state_dict(model, found)
    return {name: x.numpy() for name, x in found.items()}


def their_trainer(model, tokenizer, functions, tmp_path, keys):
    """It keeps each step's gradients."""

    class WithFixedAnswers(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return [answers_to(x, tokenizer)[index % GROUP] for index, x in enumerate(prompt_ids)], None, None

    class KeepsGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.gradients.append(trained(model, lambda x: x.grad))

    def batched(function):
        def scores(completions, unit, **_):
            return [function(None, x, {"unit": y}) for x, y in zip(completions, unit, strict=True)]

        scores.__name__ = function.__name__
        return scores

    settings = {"loss_type": "dapo", "mask_truncated_completions": True, "reward_weights": [1.0, -0.5]}
    settings |= {"num_generations": GROUP, "per_device_train_batch_size": GROUP * len(RECORDS)}
    settings |= {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0.0, "max_steps": STEPS}
    trainer = WithFixedAnswers(
        model,
        [*map(batched, functions)],
        trl.GRPOConfig(tmp_path / "trl", **TRL_SETTINGS | settings | keys),
        datasets.Dataset.from_list(RECORDS * STEPS),
        processing_class=tokenizer,
        callbacks=[KeepsGradients()],
    )
    trainer.gradients = []
    return trainer


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_fixed_answers_give_trls_losses_and_gradients(case, tmp_path, monkeypatch):
    training, *options = case.split(", ")
    our_keys, their_keys = ({k: v for x in options for k, v in OPTIONS[x][side].items()} for side in (0, 1))
    folder = write_tiny("llama 3", tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if "named" in options:
        our_keys["reference"] = str(write_tiny("qwen3", tmp_path / "reference"))
    (tmp_path / "scores.py").write_text(REWARDS)
    monkeypatch.syspath_prepend(tmp_path)
    rewards = ["scores:vowels", {"entry": "scores:length", "weight": -0.5}]
    settings = {
        "objective": {"kind": "grpo", "rewards": rewards, "group_size": GROUP, "max_new_tokens": LONGEST}
        | our_keys,
        "code": str(tmp_path),
        "model.lora": LORA if training == "lora" else None,
        "data.train": write_lines(tmp_path / "prompts.jsonl", RECORDS),
        "data.sequence_length": 64,
        "training.batch_size": len(RECORDS),
        "training.steps": STEPS,
        "checkpoint.keep_every_steps": 1,
    }
    optimizer = {"name": "sgd", "beta1": 0.0, "clip_norm": 0.0, "learning_rate": RATE}
    spec = job(folder, tmp_path / "run", settings, optimizer)

    def generate(model, prompts, *_):
        return [answers_to(prompt, tokenizer) for prompt in prompts]

    monkeypatch.setattr(rollouts, "group_generator", lambda *_: generate)
    steps = steps_of(spec)

    model, functions = their_start(spec, tmp_path), runpy.run_path(tmp_path / "scores.py")
    weights = [trained(model, lambda x: x), *(weights_of(spec, x.step, tmp_path) for x in steps)]
    their_keys["shuffle_dataset"] = False
    trainer = their_trainer(
        model, tokenizer, [functions["vowels"], functions["length"]], tmp_path, their_keys
    )
    if "named" in options:
        trainer.ref_model = theirs(our_keys["reference"])
        add_fused_lm_head(trainer.ref_model, trainer.temperature)
    trainer.train()

    names = {"kl": "kl"} if "kl" in options else {}
    if "clipped" in options:
        names["clipped_share"] = "clip_ratio/region_mean"
    expected = np.array(logged(trainer, ["loss", *names.values()]))
    assert expected.shape[0] == STEPS
    assert (expected[1, 1:] > 0.005).all()
    np.testing.assert_allclose([[x.loss, *map(x.metrics.get, names)] for x in steps], expected, atol=1e-4)
    for (before, after), gradients in zip(itertools.pairwise(weights), trainer.gradients, strict=True):
        assert after.keys() == gradients.keys()
        assert max(np.abs(x).max() for x in gradients.values()) > 0.01
        for name, gradient in gradients.items():
            # A gradient that is read from the weights has their rounding error.
            error = 1e-3 * np.abs(gradient).max() + np.spacing(np.abs(after[name]).max()) / RATE
            found = (before[name] - after[name]) / RATE
            np.testing.assert_allclose(found, gradient, rtol=0, atol=error, err_msg=name)
