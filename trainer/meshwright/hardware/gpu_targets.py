"""Describes a GPU to XLA's compiler, for compiling on a machine that has none.

The figures are those of the chips' files in XLA's `xla/backends/gpu/target_config/specs`. It has none
for the L4 and the L40S, whose sources are in docs/reference/hardware.md.
"""

from typing import NamedTuple

from meshwright.hardware.chips import CHIPS, Chip


class _Board(NamedTuple):
    name: str
    cores: int
    units_per_core: int
    gigahertz: float
    l2_bytes: int
    shared_bytes: int
    nvlinks: int
    threads_per_core: int = 2048


_BOARDS = {
    "a100": _Board("A100-SXM4-80GB", 108, 64, 1.41, 40 * 2**20, 164 * 2**10, 12),
    "h100": _Board("H100 80GB HBM3", 132, 128, 1.98, 50 * 2**20, 228 * 2**10, 18),
    "b200": _Board("B200", 148, 128, 1.965, 132_644_864, 228 * 2**10, 18),
    "gb200": _Board("GB200", 152, 128, 2.062, 135_528_448, 228 * 2**10, 18),
    "b300": _Board("B300", 148, 128, 2.032, 132_644_864, 228 * 2**10, 18),
    "l40s": _Board("L40S", 142, 128, 2.52, 96 * 2**20, 100 * 2**10, 0, 1536),
    "l4": _Board("L4", 58, 128, 2.04, 48 * 2**20, 100 * 2**10, 0, 1536),
    "rtx-pro-6000": _Board("RTX PRO 6000 Blackwell", 188, 128, 2.6, 128 * 2**20, 100 * 2**10, 0, 1536),
}


def target_config(chip: Chip) -> str | None:
    """A `GpuTargetConfigProto` in text form, or None for a GPU whose generation or memory is not known."""
    peers = [name for name in _BOARDS if CHIPS[name].compute_capability == chip.compute_capability]
    if not (chip.memory_bytes and chip.memory_bandwidth and peers):
        return None
    own = chip.like or chip.name
    gpu = _BOARDS[own if own in peers else peers[0]]
    major, minor = divmod(round(chip.compute_capability * 10), 10)
    features = "ACCELERATED_FEATURES" if major in (9, 10) else "NONE"
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} feature_extension: {features} }}",
        "core_count": gpu.cores,
        "fpus_per_core": gpu.units_per_core,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": chip.memory_bytes,
        "memory_bandwidth": int(chip.memory_bandwidth),
        "l2_cache_size": gpu.l2_bytes,
        "shared_memory_per_core": gpu.shared_bytes,
        "shared_memory_per_block_optin": gpu.shared_bytes - 1024,
        "shared_memory_per_block": 48 * 1024,
        "device_interconnect_info": f"{{ active_links: {gpu.nvlinks} }}",
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": gpu.threads_per_core,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **{f"block_dim_limit_{axis}": most for axis, most in (("x", 2**31 - 1), ("y", 65535), ("z", 65535))},
        **{f"thread_dim_limit_{axis}": most for axis, most in (("x", 1024), ("y", 1024), ("z", 64))},
        **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'),
        "dnn_version": '"9.16.0"',
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "NVIDIA {gpu.name}"'


def topology_of(chip: Chip, hosts: int | None, devices_per_host: int | None) -> str:
    """XLA's topology for resolved resources: NVLink domains x hosts in each x GPUs in each host."""
    assert hosts is not None
    assert devices_per_host is not None
    if hosts * devices_per_host <= chip.link_domain:
        return f"1x{hosts}x{devices_per_host}"
    return f"{hosts}x1x{devices_per_host}"
