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
            print(json.dumps({"step": state.global_step, "loss": logs["loss"]}), flush=True)


def main(model: str, chats: str, folder: str, rank: str, settings: str) -> None:
    given = json.loads(settings)
    config = trl.SFTConfig(
        folder,
        assistant_only_loss=True,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.bfloat16 if given["bf16"] else torch.float32},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **given,
    )
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=datasets.load_dataset("json", data_files=chats, split="train", cache_dir=folder),
        peft_config=peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear"),
        callbacks=[_StepLines()],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
