"""The chips that jobs run on."""

from meshwright.hardware.chips import CHIPS, Chip, Platform, chip_of_device_kind
from meshwright.hardware.local import cpu_has_bf16, local_platform, visible_gpus

__all__ = [
    "CHIPS",
    "Chip",
    "Platform",
    "chip_of_device_kind",
    "cpu_has_bf16",
    "local_platform",
    "visible_gpus",
]
