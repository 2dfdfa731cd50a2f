"""Writes a model as a folder that transformers loads, or its LoRA as one that PEFT does."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from meshwright.families import Parameter
from meshwright.families.architecture import LORA
from meshwright.families.config import ModelSpec
from meshwright.hub import fetching
from meshwright.hub.adapter import PREFIX, head_name
from meshwright.hub.config import config_of, exported_as, model_of
from meshwright.hub.fetching import CONFIG, GENERATION, TOKENIZER, WEIGHTS, WEIGHTS_INDEX
from meshwright.hub.pretrained import open_pretrained
from meshwright.hub.served_tokenizer import differences, served_files
from meshwright.hub.tensors import Tensor, tensors_of
from meshwright.hub.tokenizer import Tokenizer, byte_tokenizer_files
from meshwright.inference.load import SavedModel
from meshwright.spec import InputError
from meshwright.storage.checkpoint import BASE

DTYPES = {"f32": np.dtype(np.float32), "bf16": np.dtype(ml_dtypes.bfloat16), "f16": np.dtype(np.float16)}
SHARD_BYTES = 2**31

Named = Iterator[tuple[str, np.ndarray]]


def export(saved: SavedModel, out: Path, adapter: bool = False, dtype: str | None = None) -> list[str]:
    """Returns warnings. With no `dtype`, nothing is rounded. `out` appears whole or not at all."""
    files = saved.files if TOKENIZER in saved.files or not saved.job else byte_tokenizer_files() | saved.files
    tokenizer, data = Tokenizer(files), saved.job and saved.job.data
    files = served_files(tokenizer, saved.spec.names(), data.chat_template_kwargs if data else None)
    files = {name: content for name, content in files.items() if name not in (CONFIG, GENERATION, BASE)}
    with _new_folder(out) as folder:
        if adapter:
            _write_adapter(saved, dtype, folder)
        else:
            saved = dataclasses.replace(saved, spec=exported_as(saved.spec))
            written = _write_shards(_merged(saved, dtype), folder)
            files |= _settings(saved, written)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    return differences(tokenizer)


def _merged(saved: SavedModel, dtype: str | None) -> Named:
    architecture = saved.spec.architecture()

    def layers_of(part: Parameter) -> Iterator[np.ndarray]:
        shape = (math.prod(part.inputs.values()), -1) if part.inputs else (-1,)
        layers = (layer.reshape(shape) for layer in saved.weights.each_layer(part.name, len(part.stacks)))
        if not (lora := saved.spec.lora) or not architecture.is_adapted(part):
            return layers
        pairs = zip(layers, _factors(saved, part), strict=True)
        return (matrix + lora.alpha / lora.rank * (down @ up) for matrix, (down, up) in pairs)

    def named(tensor: Tensor) -> Named:
        joined = (np.concatenate(parts, axis=-1) for parts in zip(*map(layers_of, tensor.parts), strict=True))
        matrices, count = (x.T if tensor.is_transposed else x for x in joined), math.prod(tensor.stack_shape)
        for name in tensor.names:
            whole = np.stack([*itertools.islice(matrices, count)]) if count > 1 else next(matrices)
            yield name, whole.reshape(tensor.shape)

    for tensor in tensors_of(saved.spec):
        # A router's bias moves in steps that 16 bits would lose, so transformers keeps it in f32 too.
        yield from _in_type(named(tensor), "f32" if dtype and not tensor.parts[0].is_trained else dtype)


def _updates(saved: SavedModel) -> Named:
    """Updates to the parts of one tensor become one update, with their ranks added up."""
    for tensor, parts in _adapted_tensors(saved):
        for name, *factors in zip(tensor.names, *(_factors(saved, part) for part in parts), strict=True):
            downs, ups = zip(*factors, strict=True)
            blanks = [
                np.zeros((len(ups[0]), math.prod(x.outputs.values())), np.float32) for x in tensor.parts
            ]
            blocks = [
                [up if other is part else blank for other, blank in zip(tensor.parts, blanks, strict=True)]
                for part, up in zip(parts, ups, strict=True)
            ]
            module = name.removesuffix(".weight")
            yield f"{module}.lora_A.weight", np.concatenate(downs, axis=1).T
            yield f"{module}.lora_B.weight", np.block(blocks).T


def _whole_tensors(saved: SavedModel) -> list[Tensor]:
    """Those of `model.lora.train_also`. To PEFT a tied table is two modules, each with a copy."""
    assert saved.spec.lora is not None
    trained = saved.spec.architecture().names_in(saved.spec.lora.train_also or ())
    tensors = [tensor for tensor in tensors_of(saved.spec) if tensor.parts[0].name in trained]
    if saved.spec.tie_embeddings and "embedding" in trained:
        tensors.append(dataclasses.replace(tensors[0], name=head_name(saved.spec)))
    return tensors


def _whole(saved: SavedModel, rows: int) -> Named:
    for tensor in _whole_tensors(saved):
        (part,) = tensor.parts
        for name, values in zip(tensor.names, saved.weights.each_layer(part.name), strict=True):
            yield name, values[:rows] if part.inputs else values.reshape(tensor.shape)


def _write_adapter(saved: SavedModel, dtype: str | None, folder: Path) -> None:
    names, lora = saved.spec.hugging_face, saved.spec.lora
    if lora is None:
        raise InputError("--adapter: this model has no LoRA. Leave the flag out.")
    if BASE not in saved.files:
        raise InputError(
            "--adapter: the frozen weights are not from model.pretrained. Export the model merged."
        )
    # One name stands for the same matrix of every expert: `experts.{}.up_proj.weight` gives `up_proj`.
    counts = {
        tensor.name.removeprefix(names.layer_prefix).rpartition("{}.")[2].removesuffix(".weight"): len(parts)
        for tensor, parts in _adapted_tensors(saved)
    }
    base, revision = json.loads(saved.files[BASE])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(counts),
        "rank_pattern": {name: count * lora.rank for name, count in counts.items() if count > 1},
        "alpha_pattern": {name: count * lora.alpha for name, count in counts.items() if count > 1},
        "fan_in_fan_out": not names.transposed,
        "inference_mode": True,
    }
    if whole := _whole_tensors(saved):
        # `model.norm.weight` gives `norm`, and a layer's `self_attn.q_norm.weight` gives `self_attn.q_norm`.
        modules = (x.name.rpartition("{}.")[2].rpartition(".")[0] for x in whole if x.parts[0].layers)
        others = (x.name.split(".")[-2] for x in whole if not x.parts[0].layers)
        config["modules_to_save"] = sorted({*modules, *others})
    has_tables = any(tensor.parts[0].inputs for tensor in whole)
    if has_tables and saved.spec.tie_embeddings:
        config["ensure_weight_tying"] = True
    # PEFT finds modules by their names in the base model, and passes over an update that it cannot place.
    files, rows = saved.files, saved.spec.vocab_size
    if (names.multimodal or has_tables) and CONFIG not in files:
        files = open_pretrained(ModelSpec(pretrained=base, revision=revision, family=saved.spec.family)).files
    if is_multimodal := "text_config" in fetching.parse("SOURCE", files, CONFIG):
        config["exclude_modules"] = ".*vision_tower.*"
    if has_tables:  # PEFT grows the base model's tables to the tokenizer's size, with no spare rows.
        rows = max(
            model_of(fetching.parse("SOURCE", files, CONFIG), saved.spec).vocab_size, saved.tokenizer.size
        )
    tensors = {
        PREFIX + (re.sub(r"^model\.", "model.language_model.", name) if is_multimodal else name): values
        for name, values in _in_type(itertools.chain(_updates(saved), _whole(saved, rows)), dtype)
    }
    (folder / fetching.ADAPTER_CONFIG).write_bytes(fetching.as_json(config))
    _save(tensors, folder / fetching.ADAPTER_WEIGHTS)


def _adapted_tensors(saved: SavedModel) -> Iterator[tuple[Tensor, list[Parameter]]]:
    """Each tensor that the adapter has an update for, with the parts that it covers.

    PEFT misplaces the experts' updates unless all three matrices have one, and it picks matrices by the end
    of their names. So if LoRA has any of the experts' matrices, all with such a name get an update.
    """
    architecture = saved.spec.architecture()
    of_experts = [each for each in architecture.parameters() if each.stacks and each.is_projection]
    has_experts = any(map(architecture.is_adapted, of_experts))
    endings = tuple(f".{each.name.rpartition('.')[2]}" for each in of_experts if has_experts)
    for tensor in tensors_of(saved.spec):
        if parts := [x for x in tensor.parts if architecture.is_adapted(x) or x.name.endswith(endings)]:
            if tensor.stack_shape:
                raise InputError("--adapter: this needs a tensor for each expert. Export the model merged.")
            yield tensor, parts


def _factors(saved: SavedModel, part: Parameter) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The two factors of each matrix's update. They are zeros for a weight that LoRA left alone."""
    if (lora := saved.spec.lora) and not saved.spec.architecture().is_adapted(part):
        inputs, outputs = math.prod(part.inputs.values()), math.prod(part.outputs.values())
        zeros = np.zeros((inputs, lora.rank), np.float32), np.zeros((lora.rank, outputs), np.float32)
        yield from itertools.repeat(zeros, part.size // (inputs * outputs))
        return
    factors = (saved.weights.each_layer(part.name + suffix, len(part.stacks)) for suffix in LORA)
    for down, up in zip(*factors, strict=True):
        yield down.reshape(-1, len(up)), up.reshape(len(up), -1)


def _settings(saved: SavedModel, dtype: str) -> dict[str, bytes]:
    tokenizer, data = saved.tokenizer, saved.job and saved.job.data
    own = {f"{name}_id": tokenizer.id_of(text) for name, text in tokenizer.special.items()}
    length = max(saved.spec.max_length or 0, data.sequence_length if data else 0) or 2048
    model = saved.spec.model_copy(update={"max_length": length})
    config = config_of(model, dtype, own | fetching.parse("SOURCE", saved.files, CONFIG))
    generation = {"bos_token_id": config["bos_token_id"]} | fetching.parse("SOURCE", saved.files, GENERATION)
    generation.pop("_from_model_config", None)
    generation["eos_token_id"] = saved.end_tokens or None
    return {CONFIG: fetching.as_json(config), GENERATION: fetching.as_json(generation)}


def _in_type(tensors: Named, dtype: str | None) -> Named:
    for name, values in tensors:
        with np.errstate(over="ignore"):
            cast = np.ascontiguousarray(values, DTYPES[dtype] if dtype else None)
        if dtype == "f16" and np.isinf(cast).any():
            raise InputError(f"--dtype: {name} has values that are too large for f16. Use bf16.")
        yield name, cast


def _write_shards(tensors: Iterable[tuple[str, np.ndarray]], folder: Path) -> str:
    """Holds one shard at a time. Returns the name of the first tensor's type."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    dtype, total = "", 0

    def flush() -> None:
        _save(held, folder / str(len(shards)))
        shards.append(list(held))
        held.clear()

    for name, values in tensors:
        if held and sum(each.nbytes for each in held.values()) + values.nbytes > SHARD_BYTES:
            flush()
        held[name], dtype, total = values, dtype or values.dtype.name, total + values.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / WEIGHTS_INDEX).write_bytes(fetching.as_json(index))
    return dtype


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except Exception as error:  # The library's own, for a full disk too.
        raise OSError(f"Cannot write in {path.parent.parent}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes files that only their owner can read.


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"OUT: {out} is there already. Use a new or empty folder.")
    # Inside a folder that exists, since it may be a mount, or the shell's own.
    draft = (out if out.exists() else out.parent) / f".export-{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        if draft.parent != out:
            draft.rename(out)
        for name in sorted(os.listdir(draft), key=lambda name: "config" in name) if draft.exists() else ():
            (draft / name).rename(out / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
