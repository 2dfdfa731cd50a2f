"""Runs `meshwright` on a job, as a user does."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Document = dict[str, Any]

_PRESETS = {"1B": "llama3.2-1b", "8B": "llama3.1-8b", "70B": "llama3.1-70b"}


def llama(size: str, chips: str, rows: int, length: int, **training: Any) -> Document:
    """`chips` is like `v6e 4x4`, or for GPUs `h100 16`."""
    accelerator, count = chips.split()
    shape = (
        {"topology": count}
        if "x" in count
        else {"hosts": -(-int(count) // 8), "devices_per_host": min(int(count), 8)}
    )
    return {
        "model": {"preset": _PRESETS[size]},
        "data": {"train": "builtin:random", "sequence_length": length},
        "training": {"steps": 1000, "batch_size": rows, **training},
        "resources": {"accelerator": accelerator, **shape},
    }


def run(command: str, document: Document, *flags: str) -> list[Any]:
    """The JSON lines that it prints. Status 1 only says that a job does not fit."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(document | {"checkpoint": {"directory": "run"}}))
        program = Path(sys.executable).with_name("meshwright")
        done = subprocess.run([program, command, path, "--json", *flags], capture_output=True, text=True)
    if done.returncode > 1 or not done.stdout:
        raise RuntimeError(f"meshwright {command} failed: {done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines()]
