"""One process of the benchmark. It takes a role and a folder, and a host also its rank and an address."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open

from benchmarks.pretrained_weights.hub import NAME
from meshwright.data.tokenizing import Share
from meshwright.spec import ResolvedJob, parse_job, resolve, resolve_resources
from meshwright.worker.prepare import open_inputs, prepare

_COMPARED = {
    "embedding": "model.embed_tokens.weight",
    "layers.attention.key": "model.layers.{}.self_attn.k_proj.weight",
    "layers.mlp.up": "model.layers.{}.mlp.up_proj.weight",
    "layers.mlp.down": "model.layers.{}.mlp.down_proj.weight",
}


def prepare_job(folder: Path) -> None:
    """As the service's head prepares a job. The optimizer has no state, to spare this machine's memory."""
    document = {
        "model": {"pretrained": NAME},
        "data": {"train": str(folder / "text.txt"), "sequence_length": 16, "cache": str(folder / "data")},
        "training": {"steps": 1, "batch_size": 2},
        "optimizer": {"name": "sgd", "beta1": 0},
        "resources": {"accelerator": "cpu", "hosts": 2},
        "parallelism": {"mesh": {"fsdp": 2}},
        "checkpoint": {"directory": str(folder / "run")},
    }
    spec, splits = open_inputs(resolve_resources(parse_job(document)), Share())
    (folder / "job.json").write_text(resolve(prepare(spec, splits, None).spec).model_dump_json())


def host(folder: Path, rank: int, coordinator: str) -> None:
    """Makes the job's first state, and compares its own part with what the safetensors library reads."""
    import jax

    from meshwright.launch.assignment import Group
    from meshwright.sharding import make_mesh
    from meshwright.training.program import Program
    from meshwright.worker.group import join

    jax.config.update("jax_num_cpu_devices", 1)
    join(Group(rank, 2, coordinator), "cpu", 1)
    spec = ResolvedJob.model_validate_json((folder / "job.json").read_text())
    state = Program(spec, make_mesh(fsdp=2)).init()
    files = json.loads((folder / "model" / "model.safetensors.index.json").read_text())["weight_map"]

    def stored(name: str) -> np.ndarray:
        return safe_open(folder / "model" / files[name], "numpy").get_tensor(name).astype(np.float32)

    for ours, theirs in _COMPARED.items():
        array = state[f"parameters.{ours}"]
        (shard,) = array.addressable_shards
        assert shard.data.size == array.size // 2, ours
        if "{}" not in theirs:
            assert np.array_equal(shard.data, stored(theirs)[shard.index]), ours
            continue
        for layer, values in enumerate(np.asarray(shard.data)):
            expected = stored(theirs.format(layer)).T.reshape(array.shape[1:])
            assert np.array_equal(values, expected[shard.index[1:]]), (ours, layer)


def whole_download() -> None:
    from huggingface_hub import snapshot_download, utils

    utils.disable_progress_bars()
    snapshot_download(NAME)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare", folder]:
            prepare_job(Path(folder))
        case ["host", folder, rank, coordinator]:
            host(Path(folder), int(rank), coordinator)
        case ["download", _]:
            whole_download()
        case other:
            sys.exit(f"There is no role {other}.")
