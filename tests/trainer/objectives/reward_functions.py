"""The rewards of the tiny GRPO jobs."""

import os


def low_bytes(prompt, answer, fields):
    return sum(character < fields["letter"] for character in answer) / 3 + len(answer) / 10


def fails_while_told_to(prompt, answer, fields, flag):
    if os.path.exists(flag):
        raise ValueError("no such sum")
    return 0


def away_while_told_to(prompt, answer, fields, flag):
    return None if os.path.exists(flag) else 0
