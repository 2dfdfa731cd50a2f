"""MaxText's own compiled step, on its synthetic batch and without its loop's logging."""

import importlib.metadata
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import maxtext
from flax import nnx
from maxtext.trainers.pre_train import train

from benchmarks.step_speed.contestants.protocol import Entry


def settings(entry: Entry) -> dict[str, Any]:
    model, training = entry.job["model"], entry.job["training"]
    return {
        "run_name": "race",
        "hardware": entry.platform,
        "skip_jax_distributed_system": True,
        "dataset_type": "synthetic",
        "enable_checkpointing": False,
        "enable_dropout": False,
        "enable_goodput_recording": False,
        "monitor_goodput": False,
        "enable_tensorboard": False,
        "attention": "flash" if entry.platform == "tpu" else "dot_product",
        "base_emb_dim": model["width"],
        "base_num_query_heads": model["heads"],
        "base_num_kv_heads": model["kv_heads"],
        "head_dim": model["head_width"],
        "base_mlp_dim": model["mlp_width"],
        "base_num_decoder_layers": model["layers"],
        "vocab_size": model["vocab_size"],
        "logits_via_embedding": model["tie_embeddings"],
        "max_target_length": entry.job["data"]["sequence_length"],
        "per_device_batch_size": training["batch_size"],
        "dtype": "bfloat16" if training["precision"] == "bf16" else "float32",
        "remat_policy": "none",
        "scan_layers": entry.setting == "scanned",
        "fused_mlp": entry.setting == "fused",
        "fused_qkv": entry.setting == "fused" and model["heads"] == model["kv_heads"],
    }


def main(entry: Entry) -> None:
    def race(held: dict[str, Any], loop: dict[str, Any], fixed: dict[str, Any], **_: Any) -> None:
        batch = loop["data_loader"].load_next_batch(rampup_manager=loop["rampup_manager"])

        def run(steps: int) -> float:
            with jax.set_mesh(held["mesh"]), train.logical_axis_rules(fixed["logical_axis_rules_for_train"]):
                for _ in range(steps):
                    held["state"], metrics = held["p_train_step"](held["state"], batch)
            return float(metrics["scalar"]["learning/loss"])

        weights = nnx.filter_state(held["state"]["model"], nnx.Param)
        version = f"MaxText {importlib.metadata.version('maxtext')}, jax {jax.__version__}"
        entry.serve(version, sum(x.size for x in jax.tree.leaves(weights)), run)
        os._exit(0)  # MaxText has no way to leave its loop early.

    given = settings(entry) | {"base_output_directory": tempfile.mkdtemp(dir=Path(entry.rows).parent)}
    defaults = Path(maxtext.__file__).parent / "configs" / "base.yml"
    with mock.patch.object(train, "training_loop_iteration", race):
        train.main(["", str(defaults), *(f"{key}={value}" for key, value in given.items())])


if __name__ == "__main__":
    main(Entry.given())
