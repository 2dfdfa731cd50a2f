"""Where each of our weights is among the tensors that transformers saves."""

import itertools
import math
import re
from dataclasses import dataclass

from meshwright.families import Family, HuggingFace, Parameter
from meshwright.schema.errors import InputError

# Transformers has saved a multimodal checkpoint's language model under two names.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class Tensor:
    """A stored tensor, which joins `parts` along their outputs. `{}` in its name is the layer's number.

    With a second `{}`, each expert has a tensor of its own. Without, the experts are the first dimension.
    """

    name: str
    parts: list[Parameter]
    is_transposed: bool

    @property
    def is_one_of_a_stack(self) -> bool:
        """Whether each expert has its own."""
        return self.name.count("{}") > bool(self.parts[0].layers)

    @property
    def stack_shape(self) -> list[int]:
        """The first dimensions in the file, along which whole matrices lie."""
        return [] if self.is_one_of_a_stack else list(self.parts[0].stacks.values())

    @property
    def flat_shape(self) -> list[int]:
        """One matrix's shape with the inputs and the outputs each flattened. A vector has no inputs."""
        inputs = self.parts[0].inputs.values()
        shape = [math.prod(inputs)] if inputs else []
        shape.append(sum(math.prod(part.outputs.values()) for part in self.parts))
        return shape[::-1] if self.is_transposed else shape

    @property
    def shape(self) -> list[int]:
        """The shape in the file. Projections and vectors are flat there, and other weights keep theirs."""
        first = self.parts[0]
        is_flat = first.is_projection or not first.inputs
        return [*self.stack_shape, *(self.flat_shape if is_flat else first.shape[len(first.stacks) :])]

    @property
    def names(self) -> list[str]:
        """By layer, and within one by expert."""
        first = self.parts[0]
        stacks = map(range, first.stacks.values() if self.is_one_of_a_stack else ())
        return [self.place_of(*numbers)[0] for numbers in itertools.product(first.layers or [0], *stacks)]

    def place_of(self, layer: int, *numbers: int) -> tuple[str, int]:
        """For the matrix with these `numbers` in its stacks: its tensor's name, and its number in that."""
        within = 0
        for number, size in zip(numbers, self.stack_shape, strict=False):
            within = within * size + number
        return self.name.format(*([layer, *numbers] if self.parts[0].layers else numbers)), within


def tensors_of(model: Family, fused: bool = False) -> list[Tensor]:
    """The tensors that transformers saves for this model. The embedding comes first."""
    names, found = model.names(), dict[object, Tensor]()
    table = {**names.tensors, **(names.fused_tensors if fused else {})}
    for parameter in model.architecture().parameters():
        ours = parameter.name.partition(".")[2] if parameter.layers else parameter.name
        if (theirs := table.get(ours)) is None:
            if (beside := table.get(ours.removesuffix("_bias"))) is None:
                raise InputError(f"model.family: the hugging_face.tensors of {model.family} lack {ours}.")
            theirs = beside.removesuffix("weight") + "bias"
        theirs = names.layer_prefix + theirs if parameter.layers else theirs
        empty = Tensor(theirs, [], names.transposed and parameter.is_projection)
        found.setdefault((theirs, parameter.layers), empty).parts.append(parameter)
    return list(found.values())


def usual_name(name: str, names: HuggingFace) -> str | None:
    """A file's name for a tensor, as `tensors_of` would give it. None for one of a vision tower."""
    if names.multimodal and _VISION.match(name):
        return None
    name, base = _LANGUAGE_MODEL.sub("", name), names.tensors["embedding"].partition(".")[0]
    return name if name.startswith((f"{base}.", "lm_head.")) else f"{base}.{name}"
