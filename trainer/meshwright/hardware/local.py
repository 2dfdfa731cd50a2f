"""What this machine has, found without opening a device or asking a cloud's metadata service."""

import functools
import os
import subprocess
from pathlib import Path

from meshwright.hardware.chips import CHIPS, Chip, Platform, chip_of_device_kind

_GOOGLE_PCI_VENDOR = "0x1ae0"
# Google's network and disk controllers have the same vendor id, so the device id decides.
_TPU_PCI_DEVICES = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e"}


def local_platform() -> Platform:
    """The kind of accelerator that this machine offers to this process."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "cpu"
    return "tpu" if _tpus() else "gpu" if visible_gpus() else "cpu"


def local_chips() -> tuple[Chip, int]:
    """The kind of chip that this machine offers to this process, and how many."""
    match local_platform():
        case "tpu":
            names = _tpus()
            return CHIPS[names[0]], len(names)
        case "gpu":
            return chip_of_device_kind("gpu", gpu_name()) or CHIPS["gpu"], visible_gpus()
    return CHIPS["cpu"], 1


def visible_gpus() -> int:
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not present:
        return present
    return 0 if listed in ("", "-1") else len(listed.split(","))


@functools.cache
def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Without that, bf16 is slower than f32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(read_system_file(Path("/proc/cpuinfo")).split())


def read_system_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _tpus() -> list[str]:
    found = (
        read_system_file(device / "device")
        for device in Path("/sys/bus/pci/devices").glob("*")
        if read_system_file(device / "vendor") == _GOOGLE_PCI_VENDOR
    )
    return [_TPU_PCI_DEVICES[device] for device in found if device in _TPU_PCI_DEVICES]


def gpu_name() -> str:
    """Of the first visible GPU. Empty if the driver does not say."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={first}"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
