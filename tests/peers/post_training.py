"""What the comparisons with TRL share: our job, and a trainer that starts where it starts."""

import peft
import pytest
import torch

from meshwright.events import Step
from meshwright.inference.export import export
from meshwright.inference.load import with_model
from tests.peers.models import theirs
from tests.trainer.jobs import attempt
from tests.trainer.models.test_export import from_folder

MARKS = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:::(trl|peft|transformers|datasets|torch)")]
LORA = {"rank": 4, "alpha": 8}

TRL_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "pad_to_multiple_of": None,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def job(folder, directory, settings, optimizer):
    optimizer = {"schedule": "constant", "weight_decay": 0.0} | optimizer
    return from_folder(folder, directory, {"optimizer": optimizer} | settings)


def steps_of(spec):
    return [event for event in attempt(spec) if isinstance(event, Step)]


def exported(spec, step, out):
    """The folder of that step's weights, or with LoRA of its adapter."""

    def write(saved):
        export(saved, out, adapter=bool(spec.model.lora))

    with_model(spec.checkpoint.directory, write, pytest.fail, step=step)
    return out


def their_start(spec, scratch):
    """The model as our finished job began. With LoRA it reads step 1, which has moved only B, from zero."""
    model = theirs(spec.model.pretrained)
    if not spec.model.lora:
        return model
    model = peft.PeftModel.from_pretrained(model, exported(spec, 1, scratch / "first"), is_trainable=True)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    return model


def logged(trainer, names):
    return [[row[name] for name in names] for row in trainer.state.log_history if "loss" in row]
