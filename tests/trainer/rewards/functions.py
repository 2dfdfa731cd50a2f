"""Reward functions as a user might write them. What `acting` does is in the record's fields."""

import asyncio
import ctypes
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def length(prompt, answer, fields, per=1):
    return len(answer) / per


async def is_right(prompt, answer, fields):
    await asyncio.sleep(0)
    return answer == fields.pop("solution") if "solution" in fields else None


def noise(prompt, answer, fields):
    return random.random() + np.random.rand()


def acting(prompt, answer, fields):
    return ACTS[fields["act"]](fields) if "act" in fields else fields["value"]


def trl_style(prompts, completions, solution, **kwargs):
    return [1.0] * len(completions)


def two_arguments(prompt, answer):
    return 1.0


def _raise(fields):
    time.sleep(fields.get("after", 0))
    raise ValueError(f"no good: {os.environ.get('JUDGE_KEY')}\nA second line.")


def _look_around(fields):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Only the main thread may do this.
    os.kill(os.getpid(), signal.SIGTERM)
    print(
        "seen:", os.environ["JAX_PLATFORMS"], repr(os.environ["CUDA_VISIBLE_DEVICES"]), "jax" in sys.modules
    )
    return os.getpid()


def _meet(fields):
    """Returns only once another process is in here too."""
    Path(fields["folder"], str(os.getpid())).touch()
    while len(os.listdir(fields["folder"])) < 2:
        time.sleep(0.01)
    return os.getpid()


def _start_a_child_and_hang(fields):
    child = subprocess.Popen(["sleep", "600"])
    print(os.getpid(), child.pid)
    return re.match("(a*)*b", "a" * 100)  # It holds the GIL.


ACTS = {
    "raise": _raise,
    "look around": _look_around,
    "meet": _meet,
    "hang": _start_a_child_and_hang,
    "exit": lambda fields: sys.exit(3),
    "vanish": lambda fields: os._exit(4),
    "crash": lambda fields: ctypes.string_at(0),
}
