"""Tiny DPO and GRPO jobs, and what an attempt at one logs."""

import functools
import os

import numpy as np

from meshwright.events import Step
from tests.trainer.hub.folders import SIZE, write_lines, write_tokenizer
from tests.trainer.jobs import SCRATCH, attempt, tiny_job

HERE = "tests.trainer.objectives.reward_functions"

MESHES = {
    "auto": {"data": 2, "fsdp": 2, "context": 2},
    "explicit": {"fsdp": 2, "tensor": 2, "expert": 2},
    "manual": {"expert": 2, "context": 2, "tensor": 2},
}
"""Together they have every axis."""
EXPERTS = {"model.experts": {"count": 4, "active": 2, "width": 16, "balance_weight": 0.1}}


@functools.cache
def _files():
    folder = SCRATCH / f"post-training-{os.getpid()}"
    pairs = [
        {
            "prompt": f"{n} " * (1 + n % 4),
            "chosen": "ab"[n % 2] * (1 + n % 5),
            "rejected": "zy"[n % 2] * (1 + n % 3),
        }
        for n in range(60)
    ]
    prompts = [{"prompt": f"{n} " * (1 + n % 4), "letter": "aeiou"[n % 5]} for n in range(30)]
    files = {
        "pairs": pairs[:50],
        "held-out pairs": pairs[50:],
        "prompts": prompts[:25],
        "held-out prompts": prompts[25:],
    }
    found = {name: write_lines(folder / f"{name}.jsonl", records) for name, records in files.items()}
    return found | {"tokenizer": write_tokenizer(folder / "tokenizer")}


def _job(records, directory, overrides, mesh):
    files = _files()
    settings = {
        "data.train": files[records],
        "data.eval": files[f"held-out {records}"],
        "data.tokenizer": files["tokenizer"],
        "model.vocab_size": SIZE,
        "model.layers": 1,
        "checkpoint.directory": str(directory),
        "optimizer.warmup_steps": 0,
    }
    return tiny_job(settings | overrides, **mesh)


def dpo_job(directory, overrides=None, **mesh):
    """An epoch is about two steps."""
    settings = {"objective.kind": "dpo", "data.sequence_length": 48, "training.steps": 5}
    return _job("pairs", directory, settings | (overrides or {}), mesh)


def grpo_job(directory, overrides=None, **mesh):
    settings = {
        "objective": {"kind": "grpo", "rewards": [f"{HERE}:low_bytes"], "group_size": 3, "max_new_tokens": 6},
        "code": os.getcwd(),
        "data.sequence_length": 16,
        "training.steps": 4,
    }
    return _job("prompts", directory, settings | (overrides or {}), mesh)


def figures(events):
    """Each logged step's loss, gradient norm, evaluation loss and metrics."""
    return {
        x.step: {"loss": x.loss, "norm": x.gradient_norm, "eval_loss": x.eval_loss or 0, **x.metrics}
        for x in events
        if isinstance(x, Step)
    }


def assert_follows(job, expected):
    actual = figures(attempt(job))
    assert actual.keys() == expected.keys()
    for step, wanted in expected.items():
        assert actual[step].keys() == wanted.keys()
        # At step 1 the model is its reference, so rounding decides which answer is ahead.
        for name in wanted.keys() - ({"accuracy"} if step == 1 else set()):
            np.testing.assert_allclose(
                actual[step][name], wanted[name], 1e-4, 1e-5, err_msg=f"{name} at {step}"
            )
