"""The models that an objective reads and never trains: a reference and a teacher.

Their arrays lie under `frozen` in the tree of the job's model, so they are sharded and counted as its own
weights are. A reference that LoRA's base can serve for holds only the arrays that training changes.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.checkpoint import restore_weights
from meshwright.checkpoint.names import FROZEN
from meshwright.families import Architecture, Parameter
from meshwright.hub.frozen import checkpoint_of, naming, settle_frozen
from meshwright.hub.inherited_settings import inheritance_of
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.conversion import Shapes, from_checkpoint
from meshwright.inference.pretrained import pretrained_arrays
from meshwright.layers import Decoder
from meshwright.layers.initializers import as_stored, initial_arrays
from meshwright.layers.layer import Weights, within
from meshwright.sharding import Weight
from meshwright.sharding.trees import Skeleton
from meshwright.spec import InputError, JobSpec
from meshwright.spec.frozen import BASE, REFERENCE, TEACHER, FrozenSpec
from meshwright.spec.model import load_family
from meshwright.spec.objective import load_objective

Arrays = dict[str, jax.Array]

_REMEDIES = {
    REFERENCE: "Set needs_reference = True in the objective's class",
    TEACHER: "Declare teacher: meshwright.FrozenModel in the objective's class",
}


def reference_of(model: Decoder) -> Decoder:
    """`objective.reference`, or else the model as the run began. `model` is the one that is trained."""
    return _frozen_in(model, REFERENCE)


def teacher_of(model: Decoder) -> Decoder:
    """`objective.teacher`. `model` is the one that is trained."""
    return _frozen_in(model, TEACHER)


def without_frozen(model: Decoder) -> Decoder:
    """The trained model alone, for code that goes through all of a model's arrays."""
    return _decoder(model.architecture, _weights_in(model)) if hasattr(model, FROZEN) else model


def teacher_architecture(spec: JobSpec) -> Architecture:
    return frozen_architectures(spec)[TEACHER]


def frozen_architectures(spec: JobSpec) -> dict[str, Architecture]:
    """By their keys in `objective`."""
    spec = with_frozen_settled(spec)
    return {key: _architecture(spec, frozen) for key, frozen in spec.objective.frozen_models.items()}


def with_frozen_settled(spec: JobSpec) -> JobSpec:
    """For a job that is only planned. Preparing has done this for one that trains."""
    assert spec.model is not None
    models, has_lora = spec.objective.frozen_models, bool(spec.model.lora)
    is_open = (not (x.model or (x.is_own and (has_lora or x.base != "auto"))) for x in models.values())
    if not any(is_open) and (REFERENCE in models) == load_objective(spec.objective).needs_reference:
        return spec
    if (source := spec.checkpoint.start_from) is None:
        return settle_frozen(spec)
    return settle_frozen(spec, inheritance_of(spec).spec, not source.weights_only)


def model_with_frozen(spec: JobSpec, architecture: Architecture, seed: jax.Array) -> Decoder:
    """The job's model. Its frozen arrays give only shapes and axes. `frozen_arrays` makes their values."""
    model = Decoder(architecture, seed)
    if models := spec.objective.frozen_models:
        held = {key: _Frozen(_architecture(spec, x), _held(spec, x), seed) for key, x in models.items()}
        setattr(model, FROZEN, nnx.Dict(held))
    return model


def frozen_arrays(spec: JobSpec, like: Shapes, state: Arrays) -> Arrays:
    """The frozen models' arrays among `like` that `state` lacks. Every host calls it."""
    spec, arrays = with_frozen_settled(spec), Arrays()
    for key, frozen in spec.objective.frozen_models.items():
        prefix, architecture = f"{FROZEN}.{key}.", _architecture(spec, frozen)
        names = {n.replace(prefix, "parameters.", 1): n for n in like if n.startswith(prefix)}
        if not (own := {usual: like[name] for usual, name in names.items() if name not in state}):
            continue
        if frozen.is_own:
            made = _copied(architecture, _held(spec, frozen), own, state)
        else:
            with naming(key):
                made = _read(architecture, frozen, own)
        arrays |= {names[usual]: array for usual, array in made.items()}
    return arrays


class _Tree(Weights):
    """Weights nested by their dotted names, as in a `Decoder`, so that their paths are the same."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        super().__init__(weights)
        for name in dict.fromkeys(name.partition(".")[0] for name in weights if "." in name):
            setattr(self, name, _Tree(within(weights, name)))


class _Frozen(_Tree):
    def __init__(self, architecture: Architecture, held: list[Parameter], seed: jax.Array) -> None:
        weights: dict[str, Weight] = {}
        for parameter in held:
            weights |= initial_arrays(parameter, architecture.stored(parameter), seed)
        super().__init__(weights)
        self.architecture = architecture


def _frozen_in(model: Decoder, key: str) -> Decoder:
    if key not in getattr(model, FROZEN, ()):
        raise InputError(f"objective.kind: its loss asks for a {key}, and has none. {_REMEDIES[key]}.")
    frozen = getattr(model, FROZEN)[key]
    return _decoder(frozen.architecture, _weights_in(model) | _weights_in(frozen))


def _decoder(architecture: Architecture, weights: Mapping[str, Weight]) -> Decoder:
    names = (x.name for each in _all_parameters(architecture) for x in architecture.stored(each))
    return Decoder(architecture, {name: weights[name] for name in names})


def _weights_in(module: nnx.Module) -> dict[str, Weight]:
    return {".".join(leaf.path): leaf.box for leaf in Skeleton(module).leaves}


def _architecture(spec: JobSpec, frozen: FrozenSpec) -> Architecture:
    assert spec.model is not None
    config = load_family(frozen.model or spec.model)
    if not (frozen.is_own and config.lora):
        return replace(config.architecture(), frozen_as=frozen.base)
    return replace(config.architecture(), has_updates=frozen.path != BASE)


def _all_parameters(architecture: Architecture) -> list[Parameter]:
    return [*architecture.parameters(), *architecture.lora_parameters()]


def _held(spec: JobSpec, frozen: FrozenSpec) -> list[Parameter]:
    """The weights that it does not share with the job's model."""
    architecture = _architecture(spec, frozen)
    if not (frozen.is_own and architecture.config.lora):
        return _all_parameters(architecture)
    trained = architecture.trained_names()
    return [each for each in _all_parameters(architecture) if each.name in trained]


def _copied(architecture: Architecture, held: list[Parameter], like: Shapes, state: Arrays) -> Arrays:
    @functools.partial(jax.jit, out_shardings={name: x.sharding for name, x in like.items()})
    def copy(weights: list[jax.Array]) -> Arrays:
        copies = {}
        for parameter, values in zip(held, weights, strict=True):
            stored = architecture.stored(parameter)
            for each, array in zip(stored, as_stored(parameter, stored, values), strict=True):
                copies[f"parameters.{each.name}"] = jnp.array(array, copy=True)  # The step donates both.
        return copies

    return copy([state[f"parameters.{each.name}"] for each in held])


def _read(architecture: Architecture, frozen: FrozenSpec, like: Shapes) -> Arrays:
    arrays = Arrays()
    if start := checkpoint_of(frozen):
        loaders, replaced = from_checkpoint(architecture, start.checkpoint, like)
        unchanged = {name: x for name, x in like.items() if name not in loaders}
        arrays = restore_weights(start.checkpoint, unchanged, left_out=replaced)
    else:
        loaders = pretrained_arrays(PretrainedWeights(load_family(architecture.config), frozen.base), like)
    return arrays | {name: load() for name, load in loaders.items()}
