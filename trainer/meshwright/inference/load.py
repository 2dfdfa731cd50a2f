"""A model outside a job: in a checkpoint, or in a Hugging Face folder."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.checkpoint import restore_weights
from meshwright.checkpoint.names import array_name
from meshwright.families import Family
from meshwright.families.config import ModelSpec
from meshwright.hub import fetching
from meshwright.hub.pretrained import open_pretrained, tokenizer_files
from meshwright.hub.tokenizer import Tokenizer
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.checkpoint_weights import CheckpointWeights
from meshwright.inference.pretrained import pretrained_arrays
from meshwright.inference.prompts import end_tokens
from meshwright.layers import Decoder
from meshwright.sharding.init import ShardedInit
from meshwright.spec import InputError, JobSpec
from meshwright.spec.model import check_model, check_names, load_family
from meshwright.spec.urls import check_location, is_url
from meshwright.storage import Checkpoint, DamageError, locate, start_at

_Result = TypeVar("_Result")


class _Weights(Protocol):
    def each_layer(self, name: str, stacks: int = 0) -> Iterator[np.ndarray]:
        """A stacked weight's layers, or any other weight whole.

        `stacks` is the number of the parameter's `stacks`. Each matrix along those comes by itself.
        """


@dataclass(frozen=True)
class SavedModel:
    spec: Family
    files: dict[str, bytes]
    """The tokenizer, and a pretrained model's settings."""
    weights: _Weights
    place: Callable[[dict[str, jax.ShapeDtypeStruct]], dict[str, jax.Array]]
    job: JobSpec | None = None
    """The job that trained it."""
    step: int | None = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files)

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        return end_tokens(self.tokenizer)

    def on(self, mesh: Mesh) -> Decoder:
        init = ShardedInit(functools.partial(Decoder, self.spec.architecture()), (np.uint32(0),), mesh, None)
        like = {
            array_name("parameters", *leaf.path): jax.ShapeDtypeStruct(
                leaf.value.shape, leaf.value.dtype, sharding=jax.NamedSharding(mesh, spec)
            )
            for leaf, spec in zip(init.result.leaves, init.specs, strict=True)
        }
        arrays = self.place(like)
        return init.result.fill([arrays[name] for name in like])


def with_model(
    source: str,
    work: Callable[[SavedModel], _Result],
    warn: Callable[[str], None],
    family: str | None = None,
    step: int | Literal["best"] | None = None,
) -> _Result:
    """`source` is a checkpoint, a job's directory, or a Hugging Face folder or name.

    `step` chooses among a directory's checkpoints. Without it, `work` is tried again with the checkpoint
    before one that proves damaged. A job with `training.ema_decay` gives its averaged weights.
    A user's own family is imported only if `family` names it: reading a checkpoint runs no code by itself.
    """
    check_location("SOURCE", source)
    is_path = not is_url(source) and (os.path.exists(source) or source.startswith((".", "/", "~")))
    source = os.path.abspath(os.path.expanduser(source)) if is_path else source
    if not (start := (is_path or is_url(source)) and start_at(locate(source), step)):
        if is_url(source) or (is_path and not any(Path(source).glob("*config.json"))):
            raise InputError(f"SOURCE: {source} holds neither a checkpoint nor a Hugging Face model.")
        if step is not None:
            raise InputError(f"step: {source} is a Hugging Face model, which has no steps. Leave it out.")
        try:
            return work(_pretrained(source, family))
        except InputError as error:
            raise InputError(str(error).replace("model.pretrained:", "SOURCE:")) from None
    while True:
        for warning in start.warnings:
            warn(warning)
        try:
            return work(_trained(start.checkpoint, family))
        except DamageError as damage:
            start = start.before(damage)


def _pretrained(name: str, family: str | None) -> SavedModel:
    check_names(asked := ModelSpec.model_validate({"pretrained": name, "family": family}))
    check_model((found := open_pretrained(asked)).model)
    weights = PretrainedWeights(found.model)
    weights.download_if_small()
    folder = fetching.fetch("SOURCE", name, found.model.revision, fetching.TOKENIZER_FILES)
    tokenizer = Tokenizer(fetching.read_files("SOURCE", folder, fetching.TOKENIZER_FILES) | found.files)

    def place(like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return {name: make() for name, make in pretrained_arrays(weights, like).items()}

    return SavedModel(found.model, tokenizer_files(tokenizer) | found.files, weights, place)


def _trained(checkpoint: Checkpoint, family: str | None) -> SavedModel:
    manifest = checkpoint.manifest()
    if (job := JobSpec.model_validate(manifest.spec)).model is None:
        raise InputError(
            f"SOURCE: {checkpoint.path} is of a task, not a built-in model. Read it with mw.restore."
        )
    if job.model.is_users_own and family:  # The class may have moved since.
        check_names(model := job.model.model_copy(update={"family": family}))
    elif (model := job.model).is_users_own or family not in (None, model.family):
        raise InputError(f"--family: SOURCE has {model.family}. Give that, with its folder as --code.")
    files, place = checkpoint.model_files(), functools.partial(restore_weights, checkpoint)
    spec = load_family(model)
    weights = CheckpointWeights(checkpoint, spec.architecture())
    return SavedModel(spec, files, weights, place, job, checkpoint.step)
