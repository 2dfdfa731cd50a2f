"""What a job's step is tuned with on each generation of TPU. docs/reference/hardware.md gives the sources."""

import dataclasses
import os
import re
from dataclasses import dataclass

from meshwright.compile_cache.toolchain import FLAG_VARIABLES
from meshwright.hardware import Chip

VMEM_OPTION = "xla_tpu_scoped_vmem_limit_kib"
_DEFAULT_VMEM_KIB = 16 * 1024


@dataclass(frozen=True)
class Tuning:
    """The defaults need no compiler option, so they also serve code that the user compiles."""

    block: int = 512
    """The most queries, and the most keys, that Splash loads at a time."""
    part: int = 512
    """The most of those keys whose scores it holds at a time."""
    fuses_backward: bool = False
    vmem_kib: int = _DEFAULT_VMEM_KIB
    """The vector memory that one kernel may use."""

    @property
    def compiler_options(self) -> dict[str, int]:
        """What a program that was traced with this tuning must be compiled with."""
        return {} if self.vmem_kib == _DEFAULT_VMEM_KIB else {VMEM_OPTION: self.vmem_kib}


# v5p and TPU7x have 64 MiB of vector memory, of which XLA allows a kernel all but one.
_TUNINGS = {
    "v5e": Tuning(2048, 2048, fuses_backward=True, vmem_kib=96 * 1024),
    "v5p": Tuning(2048, 2048, fuses_backward=False, vmem_kib=63 * 1024),
    "v6e": Tuning(2048, 2048, fuses_backward=True, vmem_kib=96 * 1024),
    "tpu7x": Tuning(2048, 512, fuses_backward=True, vmem_kib=63 * 1024),
}


def tuning_of(chip: Chip) -> Tuning:
    """The user's own limit on vector memory wins, and Splash's blocks then shrink to fit it."""
    tuning = _TUNINGS.get(chip.offered_as, Tuning())
    flags = " ".join(os.environ.get(name, "") for name in FLAG_VARIABLES)
    if chip.platform == "tpu" and (limits := re.findall(rf"--{VMEM_OPTION}[= ](-?\d+)", flags)):
        limit = int(limits[-1])  # -1 asks for the compiler's default.
        return dataclasses.replace(tuning, vmem_kib=limit if limit > 0 else _DEFAULT_VMEM_KIB)
    return tuning
