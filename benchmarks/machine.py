"""Says what a figure was measured on."""

import contextlib
import os
import platform
import re
from pathlib import Path

from meshwright.hardware import cpu_has_bf16, local_chips


def describe_machine() -> str:
    processor, (chip, count) = platform.machine(), local_chips()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    host = f"{os.cpu_count()} cores of {processor} with{'' if cpu_has_bf16() else 'out'} bf16 instructions"
    devices = "" if chip.platform == "cpu" else f"{count} x {chip.name}, "
    return f"{devices}{host}, Python {platform.python_version()}"
