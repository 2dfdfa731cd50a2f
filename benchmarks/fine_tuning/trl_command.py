"""The script that a user of TRL would write. It prints a JSON line after each step, as `meshwright` does."""

import json
import sys
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class _StepLines(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            print(json.dumps({"step": state.global_step, **logs}), flush=True)


def train(
    method: str, model: str, data: str, folder: str, rank: str, settings: dict[str, Any], **arguments: Any
) -> None:
    """`method` is how the names of TRL's classes begin, such as `SFT`. `arguments` go to the trainer."""
    config = getattr(trl, f"{method}Config")(
        folder,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.bfloat16 if settings["bf16"] else torch.float32},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=config,
        train_dataset=datasets.load_dataset("json", data_files=data, split="train", cache_dir=folder),
        peft_config=peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear"),
        callbacks=[_StepLines()],
        **arguments,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    model, chats, folder, rank, settings = sys.argv[1:]
    train("SFT", model, chats, folder, rank, json.loads(settings) | {"assistant_only_loss": True})
