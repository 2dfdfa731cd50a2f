"""The ways in which MaxText is compiled for a job: the arguments of `peer` for each."""

import json
from typing import Any

from meshwright.hardware.gpu_targets import target_config, topology_of
from meshwright.ops.attention import cudnn, packed
from meshwright.spec import ResolvedJob

# Those with which NVIDIA's JAX-Toolbox runs MaxText on H100s.
_PUBLISHED_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "optimization_level": 19,  # O1, which also pipelines the collectives.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**30,
    "xla_gpu_all_gather_combine_threshold_bytes": 2**30,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**27,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_disable_hlo_passes": "rematerialization",
}
_TILES = "num_vocab_tiling=8"


def ways_to_compile(spec: ResolvedJob) -> dict[str, list[str]]:
    assert spec.model is not None
    assert spec.data is not None
    resources = spec.resources
    settings = [
        f"model_name={spec.model.preset}",
        f"compile_topology_num_slices={resources.slices}",
        f"per_device_batch_size={spec.training.batch_size / resources.devices}",
        f"max_target_length={spec.data.sequence_length}",
        "remat_policy=full",
    ]
    if resources.chip.platform == "tpu":
        plain = [
            "null",
            *settings,
            f"compile_topology={resources.accelerator}-{resources.devices // resources.slices}",
        ]
        return {"MaxText": plain, "MaxText, logits in 8 tiles": [*plain, _TILES]}

    def on_gpus(options: dict[str, Any], documents: int, *more: str) -> list[str]:
        gpus = {
            "config": target_config(resources.chip),
            "shape": topology_of(resources.chip, resources.hosts, resources.devices_per_host),
            "compute_capability": resources.chip.compute_capability,
            "stand_in": cudnn.__file__,
            "options": options,
        }
        # MaxText takes the path that asks for a description only for a TPU's name, which it then ignores.
        where = [f"compile_topology=v6e-{resources.devices}", "hardware=gpu", "attention=cudnn_flash_jax"]
        return [json.dumps(gpus), *settings, *where, f"max_segments_per_seq={documents}", *more]

    few, defaults = packed.MOST_SLOTS, {"xla_gpu_enable_triton_gemm": False}
    return {
        "MaxText, published flags, 32 documents a row": on_gpus(_PUBLISHED_OPTIONS, 32),
        f"MaxText, published flags, {few} documents": on_gpus(_PUBLISHED_OPTIONS, few),
        f"MaxText, published flags, {few} documents, logits in 8 tiles": on_gpus(
            _PUBLISHED_OPTIONS, few, _TILES
        ),
        f"MaxText, default flags, {few} documents": on_gpus(defaults, few),
        f"MaxText, default flags, {few} documents, logits in 8 tiles": on_gpus(defaults, few, _TILES),
        "MaxText, default flags, no packing, logits in 8 tiles": on_gpus(defaults, 1, _TILES),
    }
