"""The chats that both sides train on."""

import json
import random
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(path: Path, text: str, count: int, seed: int = 0) -> None:
    """Each has one to three turns, cut from `text`. About 60% of the tokens are prompts."""
    draw = random.Random(seed)

    def said(role: str, least: int, most: int) -> dict[str, str]:
        start = draw.randrange(len(text) - most)
        return {"role": role, "content": text[start : start + draw.randint(least, most)].strip() or "?"}

    with path.open("w") as file:
        for _ in range(count):
            turns = [(said("user", 40, 480), said("assistant", 40, 370)) for _ in range(draw.randint(1, 3))]
            file.write(json.dumps({"messages": [message for turn in turns for message in turn]}) + "\n")
