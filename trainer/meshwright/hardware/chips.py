"""The table of accelerators. Figures are the makers' data-sheet values, for SXM boards on GPUs."""

import re
from dataclasses import dataclass
from typing import Literal

Platform = Literal["cpu", "gpu", "tpu"]

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """One value of `resources.accelerator`."""

    name: str
    platform: Platform
    device_kind: str | None = None
    """A pattern for JAX's `Device.device_kind`. None stands for any chip of the platform."""
    peak_flops: float | None = None
    """Dense bf16 FLOP/s."""
    memory_bytes: int | None = None
    topology_rank: int = 0
    """How many dimensions a TPU slice has."""
    most_chips_on_one_host: int = 4
    """A TPU slice up to this size is one host. Larger ones have four chips a host."""

    def describes(self, device_kind: str) -> bool:
        return self.device_kind is None or re.search(self.device_kind, device_kind) is not None


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("cpu", "cpu"),
        Chip("gpu", "gpu"),
        Chip("a100", "gpu", r"\bA100\b", 312e12, 40 * GIB),
        Chip("h100", "gpu", r"\bH100\b", 989e12, 79 * GIB),
        Chip("h200", "gpu", r"\bH200\b", 989e12, 139 * GIB),
        Chip("b200", "gpu", r"\bB200\b", 2250e12, 178 * GIB),
        Chip("v4", "tpu", r"^TPU v4$", 275e12, 32 * GIB, topology_rank=3),
        Chip("v5e", "tpu", r"^TPU v5( lite|e)$", 197e12, 16 * GIB, topology_rank=2, most_chips_on_one_host=8),
        Chip("v5p", "tpu", r"^TPU v5p?$", 459e12, 95 * GIB, topology_rank=3),
        Chip("v6e", "tpu", r"^TPU v6( lite|e)$", 918e12, 32 * GIB, topology_rank=2, most_chips_on_one_host=8),
    )
}


def chip_of_device_kind(platform: str, device_kind: str) -> Chip | None:
    """The most specific entry for a device that JAX reports, or None for a TPU that the table lacks."""
    matches = [chip for chip in CHIPS.values() if chip.platform == platform and chip.describes(device_kind)]
    return max(matches, key=lambda chip: chip.device_kind is not None, default=None)
