"""The chips that jobs run on, and the links between them."""

from meshwright.hardware.chips import CHIPS, Chip, Platform, chip_of_device_kind
from meshwright.hardware.custom import find_chip
from meshwright.hardware.local import cpu_has_bf16, local_chips, local_platform, unknown_accelerator
from meshwright.hardware.machine import Machine, Precision

__all__ = [
    "CHIPS",
    "Chip",
    "Machine",
    "Platform",
    "Precision",
    "chip_of_device_kind",
    "cpu_has_bf16",
    "find_chip",
    "local_chips",
    "local_platform",
    "unknown_accelerator",
]
