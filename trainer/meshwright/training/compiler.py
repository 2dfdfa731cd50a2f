"""The step's compiler options on each kind of chip. docs/reference/hardware.md gives their source."""

import os
import re
import sys
from typing import Any

import jax

from meshwright.compile_cache.toolchain import FLAG_VARIABLES
from meshwright.ops.tpu import tuning_of
from meshwright.spec.job import ResourcesSpec

_O1 = 19  # JAX 0.10 takes an effort level only as its number.
_PARTS_OF_O1 = re.compile(
    r"xla_gpu_\w*(latency_hiding_scheduler|pipeline|double_buffering|latency_estimator)"
)
_UNKNOWN = re.compile(r"No such compile option: '(\w+)'")

_GPU = {
    # cuBLAS takes every product, so that `plan --compile`, which cannot autotune, sees the same program.
    "xla_gpu_enable_triton_gemm": False,
    # Merging the products for Q, K and V copies their weights and results in every layer.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
# XLA's defaults already overlap all-gathers with compute, which TPU7x does on its SparseCores.
_REDUCE_SCATTER_LAYOUT = {
    "xla_tpu_use_minor_sharding_for_major_trivial_input": True,
    "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": 1,
    "xla_tpu_assign_all_reduce_scatter_layout": True,
}
_TPUS: dict[str, dict[str, Any]] = {
    "v5e": {"xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True, **_REDUCE_SCATTER_LAYOUT},
    "v6e": _REDUCE_SCATTER_LAYOUT,
    "tpu7x": {
        "xla_tpu_enable_sparse_core_collective_offload_2d_all_gather": True,
        "xla_tpu_enable_sparse_core_collective_offload_3d_all_gather": True,
    },
}
_SLICES = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}


def compiler_options(resources: ResourcesSpec) -> dict[str, Any]:
    """An option overrides a flag, so any option that the user's own flags set is left out."""
    chip, flags = resources.chip, " ".join(os.environ.get(name, "") for name in FLAG_VARIABLES)
    options: dict[str, Any] = {}
    if chip.platform == "gpu":
        options |= _GPU
    if chip.platform == "gpu" and resources.devices > 1:
        is_chosen = jax.config.values["jax_optimization_level"] != "UNKNOWN" or _PARTS_OF_O1.search(flags)
        if not is_chosen:
            options["optimization_level"] = _O1
    if chip.platform == "tpu":
        options |= tuning_of(chip).compiler_options | _TPUS.get(chip.offered_as, {})
    if resources.slices > 1:
        options |= _SLICES
    return {name: value for name, value in options.items() if not re.search(rf"--(no)?{name}\b", flags)}


def options_for_branches(resources: ResourcesSpec) -> dict[str, Any]:
    """XLA's own remat pass adds up the memory of a switch's branches, and would recompute to save it."""
    is_set = any("xla_disable_hlo_passes" in os.environ.get(name, "") for name in FLAG_VARIABLES)
    is_needed = resources.chip.platform == "gpu" and not is_set
    return {"xla_disable_hlo_passes": "rematerialization"} if is_needed else {}


def compile_for(
    resources: ResourcesSpec, lowered: jax.stages.Lowered, more: dict[str, Any] | None = None
) -> jax.stages.Compiled:
    """Options come and go between XLA's versions. One that this version lacks is left out."""
    options = compiler_options(resources) | (more or {})
    while True:
        try:
            return lowered.compile(options or None)
        except jax.errors.JaxRuntimeError as error:
            if not (unknown := _UNKNOWN.search(str(error))) or options.pop(unknown[1], None) is None:
                raise
            print(f"This version of XLA has no option {unknown[1]}, so it is left out.", file=sys.stderr)
