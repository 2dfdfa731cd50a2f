"""The process group that Slurm or Open MPI has put this process in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class AmbientGroup:
    launcher: str
    """JAX's name for the launcher: `slurm` or `ompi`."""
    size: int
    local_rank: int
    local_size: int
    """How many of the group's processes share this machine."""

    def own_gpus(self, visible: int, wanted: int | None) -> list[int]:
        """Which of the `visible` GPUs this process opens. By default, JAX would open only one."""
        count = wanted or max(visible // self.local_size, 1)
        # With too few to share out, the launcher has already given each process its own.
        first = self.local_rank * count if visible >= self.local_size * count else 0
        return list(range(first, first + count))


def ambient_group(environment: Mapping[str, str] = os.environ) -> AmbientGroup | None:
    """The launcher's group, or None for a lone process, such as a batch script that does not use `srun`."""
    group = None
    if "OMPI_COMM_WORLD_SIZE" in environment:
        names = ("SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        group = AmbientGroup("ompi", *(int(environment[f"OMPI_COMM_WORLD_{name}"]) for name in names))
    elif {"SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_LOCALID"} <= environment.keys():
        size, nodes = int(environment["SLURM_NTASKS"]), int(environment.get("SLURM_STEP_NUM_NODES", 1))
        group = AmbientGroup("slurm", size, int(environment["SLURM_LOCALID"]), -(-size // nodes))
    return group if group and group.size > 1 else None
