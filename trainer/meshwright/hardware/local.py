"""What this machine has, found without opening a device or asking a cloud's metadata service."""

import functools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from meshwright.hardware.chips import CHIPS, Chip, Platform, chip_of_device_kind

_PCI = Path("/sys/bus/pci/devices")
_DEV = Path("/dev")

_GOOGLE, _AMD, _HABANA = "0x1ae0", "0x1002", "0x1da3"
_ACCELERATOR_CLASS, _UNASSIGNED_CLASS = "0x12", "0xff"
# As in JAX's `hardware_utils.py`. The names that the table lacks are for the error.
_TPU_PCI_DEVICES = {
    "0x0027": "TPU v2 or v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
    "0x007c": "TPU8t",
    "0x0083": "TPU8i",
}
# The MI50, MI100 and MI200s go by their ids, so that a desktop's own graphics are not taken for one.
_OLDER_INSTINCTS = ("0x66a1", "0x738c", "0x7408", "0x740c", "0x740f")


def local_platform() -> Platform:
    """The platform that JAX can run on here. `unknown_accelerator` names any chip that it cannot use."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "cpu"
    return "tpu" if _tpus() else "gpu" if visible_gpus() else "cpu"


def local_chips() -> tuple[Chip, int]:
    """The table's entry for this machine's chips, and how many there are. With none, it is the CPU."""
    match local_platform():
        case "tpu" if (names := _tpus())[0] in CHIPS:
            return CHIPS[names[0]], len(names)
        case "gpu":
            return chip_of_device_kind("gpu", gpu_name()) or CHIPS["gpu"], visible_gpus()
    return CHIPS["cpu"], 1


def unknown_accelerator() -> str | None:
    """The name of this machine's accelerator, if it has one that no entry of the table stands for."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if tpus := _tpus():
        return None if tpus[0] in CHIPS else tpus[0]
    if visible_gpus():
        return None
    for vendor, device, kind in _pci_devices():
        if vendor == _AMD and (kind == _ACCELERATOR_CLASS or device in _OLDER_INSTINCTS):
            return "AMD Instinct"
        if vendor == _HABANA:
            return "Intel Gaudi"
    return "AWS Neuron" if any(_DEV.glob("neuron[0-9]*")) else None


def visible_gpus() -> int:
    present = len(list(_DEV.glob("nvidia[0-9]*")))
    if not present and (_DEV / "dxg").exists():  # WSL has this one file for all GPUs, of any make.
        present = len(query_gpus("name").splitlines())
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


def _pci_devices() -> Iterator[tuple[str, str, str]]:
    """Each PCI device's vendor, id and base class. A TPU7x chip has two functions, and counts once."""
    for path in sorted(_PCI.glob("*.0")):
        vendor, device, kind = (read_system_file(path / name) for name in ("vendor", "device", "class"))
        yield vendor, device, kind[:4]


def _tpus() -> list[str]:
    """Google's network and disk controllers have the same vendor id, but classes of their own."""
    return [
        _TPU_PCI_DEVICES.get(device, f"TPU with PCI id {device}")
        for vendor, device, kind in _pci_devices()
        if vendor == _GOOGLE
        and (device in _TPU_PCI_DEVICES or kind in (_ACCELERATOR_CLASS, _UNASSIGNED_CLASS))
    ]


def gpu_name() -> str:
    """The name of the first visible GPU. Empty if the driver does not say."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    return query_gpus("name", f"--id={first}")


def query_gpus(fields: str, *options: str, timeout: float = 10) -> str:
    """A line of comma-separated `fields` for each GPU. Empty if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=timeout).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
