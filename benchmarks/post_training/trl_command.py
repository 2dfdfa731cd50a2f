"""The script that a user of TRL would write for DPO or GRPO."""

import json
import sys
from typing import Any

from benchmarks.fine_tuning.trl_command import train
from benchmarks.post_training.rewards import letters


def _letters(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [letters(None, completion[0]["content"], {}) for completion in completions]


if __name__ == "__main__":
    method, model, data, folder, rank, settings = sys.argv[1:]
    rewards = {"reward_funcs": _letters} if method == "GRPO" else {}
    train(method, model, data, folder, rank, json.loads(settings), **rewards)
