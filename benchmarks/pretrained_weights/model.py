"""A model of random weights, in the files that transformers would write."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from meshwright.families import Family
from meshwright.hub.config import config_of
from meshwright.hub.tensors import tensors_of
from meshwright.hub.tokenizer import byte_tokenizer_files


def write_model(folder: Path, model: Family, files: int) -> int:
    """In bf16. Returns the size of its safetensors files."""
    folder.mkdir(parents=True)
    shapes = {name: tensor.shape for tensor in tensors_of(model) for name in tensor.names}
    random = np.random.default_rng(0)
    places: dict[str, str] = {}
    for number in range(files):
        file = f"model-{number + 1:05d}-of-{files:05d}.safetensors" if files > 1 else "model.safetensors"
        tensors = {
            name: (random.random(shapes[name], np.float32) - 0.5).astype(ml_dtypes.bfloat16)
            for name in list(shapes)[number::files]
        }
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config_of(model, "bfloat16", {})))
    for name, content in byte_tokenizer_files().items():
        (folder / name).write_bytes(content)
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
