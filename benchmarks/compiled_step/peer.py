"""Compiles MaxText's step, by its own program for that, with the settings given."""

import contextlib
import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import maxtext
from jax.experimental import topologies
from maxtext.trainers.pre_train import train_compile

from benchmarks.compiled_step.protocol import write_result


def describe_gpus(patches: contextlib.ExitStack, gpus: dict[str, Any]) -> None:
    """Gives MaxText the absent GPUs and the stand-in for cuDNN that our own step gets."""
    cudnn = runpy.run_path(gpus["stand_in"])
    patches.enter_context(cudnn["described_gpu"](gpus["compute_capability"]))
    patches.enter_context(cudnn["stand_in"]())
    found = topologies.get_topology_desc(
        platform="cuda", target_config=gpus["config"], topology=gpus["shape"]
    )
    patches.enter_context(mock.patch.object(train_compile, "get_topology_desc", return_value=found))
    options = gpus["options"] | cudnn["STAND_IN_OPTIONS"]
    patches.enter_context(
        mock.patch.object(train_compile.max_utils, "parse_libtpu_flags_to_dict", return_value=options)
    )


if __name__ == "__main__":
    result, gpus, *settings = sys.argv[1:]
    began, defaults = time.perf_counter(), Path(maxtext.__file__).parent / "configs" / "base.yml"
    with contextlib.ExitStack() as patches:
        if described := json.loads(gpus):
            describe_gpus(patches, described)
        patches.enter_context(
            mock.patch.object(
                train_compile, "save_compiled", lambda step, path: write_result(path, step, began)
            )
        )
        train_compile.main(["", str(defaults), f"compiled_trainstep_file={result}", *settings])
