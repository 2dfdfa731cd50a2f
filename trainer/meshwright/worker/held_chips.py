"""Waiting for chips that another process holds, as a killed worker does for some seconds."""

import contextlib
import glob
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from meshwright.hardware import Platform
from meshwright.hardware.local import query_gpus
from meshwright.hardware.pool import pool_fraction

LONGEST_WAIT_SECONDS = 60.0
_PAUSE_SECONDS = 0.25
_TPU_FILE = re.compile(r"/dev/(accel|vfio/)[0-9]+")


def wait_for_chips(platform: Platform, seconds: float = LONGEST_WAIT_SECONDS) -> str | None:
    """Returns what others still hold of this worker's chips, if anything. It opens none of them."""
    if platform == "tpu":
        return _wait_while(held_tpus, seconds)
    if platform == "gpu":
        uses = ""

        def look() -> str | None:
            nonlocal uses
            uses = _gpu_uses()
            # A worker takes most of a GPU. A smaller share, such as a desktop's, will not be given back.
            return _held_gpu(uses, 0.5)

        return _wait_while(look, seconds) or _held_gpu(uses, 1 - min(pool_fraction(os.environ), 0.9))
    return None


def _gpu_uses() -> str:
    """Each visible GPU's number, used MiB and total MiB. There are no figures for a part of a GPU (MIG)."""
    options = [f"--id={visible}"] if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) else []
    return query_gpus("index,memory.used,memory.total", *options, timeout=30)


def _held_gpu(uses: str, share: float) -> str | None:
    """Describes the first GPU of whose memory more than `share` is taken."""
    for number, used, total in re.findall(r"^(\d+), (\d+), (\d+)$", uses, re.MULTILINE):
        if int(used) > share * int(total):
            return f"Another process holds {int(used) / 1024:.1f} GiB of GPU {number}'s memory"
    return None


def held_tpus(root: Path = Path("/")) -> str | None:
    """One process at a time has a TPU's file open. Other jobs may have a host's other chips."""
    present = len([*root.glob("dev/accel[0-9]*"), *root.glob("dev/vfio/[0-9]*")])
    holders = {}
    # Unlike `Path.glob`, this passes over a process that ends meanwhile.
    for descriptor in glob.iglob("proc/[0-9]*/fd/*", root_dir=root):
        with contextlib.suppress(OSError):
            if _TPU_FILE.fullmatch(file := os.readlink(root / descriptor)):
                holders[file] = descriptor.split("/")[1]
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    if not holders or (visible and present - len(holders) >= len(visible.split(","))):
        return None
    return f"Process {min(holders.values())} holds this host's TPUs"


def _wait_while(look: Callable[[], str | None], seconds: float) -> str | None:
    deadline = time.monotonic() + seconds
    if held := look():
        print(f"{held}. Waiting up to {seconds:g} s for it to end.", file=sys.stderr, flush=True)
    while held and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        held = look()
    return held
