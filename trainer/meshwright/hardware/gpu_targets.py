"""A GPU as XLA's compiler wants it described, where there is none to ask.

The figures are those of the chips' files in XLA's `xla/backends/gpu/target_config/specs`.
"""

from typing import NamedTuple

from meshwright.hardware.chips import Chip


class _Generation(NamedTuple):
    name: str
    cores: int
    units_per_core: int
    gigahertz: float
    l2_bytes: int
    shared_bytes: int
    nvlinks: int


_GENERATIONS = {
    8.0: _Generation("A100-SXM4-80GB", 108, 64, 1.41, 40 * 2**20, 164 * 2**10, 12),
    9.0: _Generation("H100 80GB HBM3", 132, 128, 1.98, 50 * 2**20, 228 * 2**10, 18),
    10.0: _Generation("B200", 148, 128, 1.965, 132_644_864, 228 * 2**10, 18),
}


def target_config(chip: Chip) -> str | None:
    """A `GpuTargetConfigProto` in text form, or None for a GPU whose generation or memory is not known."""
    if not (
        chip.memory_bytes and chip.memory_bandwidth and (gpu := _GENERATIONS.get(chip.compute_capability))
    ):
        return None
    major = int(chip.compute_capability)
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    fields = {
        "cuda_compute_capability": f"{{ major: {major} feature_extension: {features} }}",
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
        "threads_per_core_limit": 2048,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **{f"block_dim_limit_{axis}": most for axis, most in (("x", 2**31 - 1), ("y", 65535), ("z", 65535))},
        **{f"thread_dim_limit_{axis}": most for axis, most in (("x", 1024), ("y", 1024), ("z", 64))},
        **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'),
        "dnn_version": '"9.16.0"',
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "NVIDIA {gpu.name}"'


def topology_of(hosts: int | None, devices_per_host: int | None) -> str:
    """Of resolved resources: NVLink domains, hosts in each, and GPUs in each host. A domain is one host."""
    return f"{hosts}x1x{devices_per_host}"
