"""The table of accelerators. docs/hardware.md gives each figure's source, and says which are assumed."""

import re
from dataclasses import dataclass, replace
from typing import Literal

Platform = Literal["cpu", "gpu", "tpu"]

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """One value of `resources.accelerator`. Rates are peaks a second, for one chip and in one direction."""

    name: str
    platform: Platform
    device_kind: str | None = None
    """A pattern for JAX's `Device.device_kind`. None stands for any chip of the platform."""
    peak_flops: float | None = None
    """Dense bf16 products."""
    memory_bytes: int | None = None
    """What the TPU compiler lets a program use, or what CUDA sees before JAX takes its pool."""
    f32_flops: float | None = None
    """f32 products at JAX's default precision: one bf16 pass on a TPU, and TF32 on a GPU."""
    exact_flops: float | None = None
    """f32 products at the highest precision."""
    memory_bandwidth: float | None = None
    link_bandwidth: float | None = None
    """One ICI link of a TPU, or all of a GPU's NVLinks."""
    link_latency: float = 1e-6
    """Seconds for a hop."""
    network_bandwidth: float | None = None
    """A chip's share of the network between TPU slices, or between GPU hosts."""
    network_latency: float = 1e-5
    """Seconds for a hop."""
    topology_rank: int = 0
    """How many dimensions a TPU slice has."""
    wraparound: int = 0
    """A side of a slice is a ring if it is a multiple of this. In three dimensions, all sides must be."""
    most_chips_on_one_host: int = 4
    """A TPU slice up to this size is one host. Larger ones have four chips a host."""
    compute_capability: float = 0.0
    """Of a GPU, or 0 if it is not known. On a real one, the step goes by what the GPU says."""
    variant_of: str | None = None
    """The name under which a cluster offers this chip, where that is not its own."""

    @property
    def offered_as(self) -> str:
        return self.variant_of or self.name

    def describes(self, device_kind: str) -> bool:
        return self.device_kind is None or re.search(self.device_kind, device_kind) is not None


def _gpu(
    name: str,
    capability: float,
    flops: float,
    exact_flops: float,
    gib: int,
    memory: float,
    nvlink: float,
    network: float,
) -> Chip:
    return Chip(
        name,
        "gpu",
        rf"\b{name.upper()}\b",
        peak_flops=flops,
        f32_flops=flops / 2,
        exact_flops=exact_flops,
        memory_bytes=gib * GIB,
        memory_bandwidth=memory,
        link_bandwidth=nvlink,
        link_latency=2e-6,
        network_bandwidth=network,
        most_chips_on_one_host=8,
        compute_capability=capability,
    )


def _tpu(
    name: str, kind: str, flops: float, gib: float, memory: float, ici: float, dcn: float, rank: int
) -> Chip:
    return Chip(
        name,
        "tpu",
        kind,
        peak_flops=flops,
        f32_flops=flops,
        exact_flops=flops / 6,  # Six bf16 passes.
        memory_bytes=int(gib * GIB),
        memory_bandwidth=memory,
        link_bandwidth=ici,
        network_bandwidth=dcn,
        network_latency=1e-4,
        topology_rank=rank,
        wraparound=16 if rank == 2 else 4,
        most_chips_on_one_host=8 if rank == 2 else 4,
    )


_A100 = _gpu("a100", 8.0, 312e12, 19.5e12, gib=39, memory=1.555e12, nvlink=300e9, network=25e9)

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("cpu", "cpu"),
        Chip("gpu", "gpu", link_latency=2e-6, most_chips_on_one_host=8),
        _A100,  # Any A100, so it counts on the smaller one's memory.
        replace(
            _A100,
            name="a100-80gb",
            device_kind=r"\bA100\b.*80GB",
            memory_bytes=79 * GIB,
            memory_bandwidth=2.039e12,
            variant_of="a100",
        ),
        _gpu("h100", 9.0, 989e12, 67e12, gib=79, memory=3.35e12, nvlink=450e9, network=50e9),
        _gpu("h200", 9.0, 989e12, 67e12, gib=139, memory=4.8e12, nvlink=450e9, network=50e9),
        _gpu("b200", 10.0, 2250e12, 75e12, gib=178, memory=8e12, nvlink=900e9, network=50e9),
        _tpu("v4", r"^TPU v4$", 275e12, gib=30.75, memory=1.23e12, ici=45e9, dcn=6.25e9, rank=3),
        _tpu("v5e", r"^TPU v5( lite|e)$", 197e12, gib=15.75, memory=0.82e12, ici=45e9, dcn=3.125e9, rank=2),
        _tpu("v5p", r"^TPU v5p?$", 459e12, gib=95.73, memory=2.8e12, ici=90e9, dcn=6.25e9, rank=3),
        _tpu("v6e", r"^TPU v6( lite|e)$", 918e12, gib=31.24, memory=1.64e12, ici=90e9, dcn=12.5e9, rank=2),
    )
}


def chip_of_device_kind(platform: str, device_kind: str) -> Chip | None:
    """The most specific entry for a device that JAX reports, or None for a TPU that the table lacks."""
    matches = [chip for chip in CHIPS.values() if chip.platform == platform and chip.describes(device_kind)]
    return max(matches, key=lambda chip: len(chip.device_kind or ""), default=None)
