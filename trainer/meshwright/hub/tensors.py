"""Where each of our weights is among the tensors that transformers saves."""

import math
from dataclasses import dataclass

from meshwright.families import Family, Parameter
from meshwright.schema.errors import InputError


@dataclass(frozen=True)
class Tensor:
    """A stored tensor, which joins `parts` along their outputs. `{}` in its name is the layer's number."""

    name: str
    parts: list[Parameter]
    is_transposed: bool

    @property
    def flat_shape(self) -> list[int]:
        """The shape with the inputs and the outputs each flattened, which gives a matrix or a vector."""
        inputs = self.parts[0].inputs.values()
        shape = [math.prod(inputs)] if inputs else []
        shape.append(sum(math.prod(part.outputs.values()) for part in self.parts))
        return shape[::-1] if self.is_transposed else shape

    @property
    def shape(self) -> list[int]:
        """The shape in the file. Projections and vectors are flat there, and other weights keep theirs."""
        first = self.parts[0]
        return list(first.shape) if first.inputs and not first.is_projection else self.flat_shape

    @property
    def names(self) -> list[str]:
        return [self.name.format(layer) for layer in self.parts[0].layers or [0]]


def tensors_of(model: Family) -> list[Tensor]:
    """The tensors that transformers saves for this model. The embedding comes first."""
    names, found = model.names(), dict[object, Tensor]()
    for parameter in model.architecture().parameters():
        ours = parameter.name.partition(".")[2] if parameter.layers else parameter.name
        if (theirs := names.tensors.get(ours)) is None:
            if (beside := names.tensors.get(ours.removesuffix("_bias"))) is None:
                raise InputError(f"model.family: the hugging_face.tensors of {model.family} lack {ours}.")
            theirs = beside.removesuffix("weight") + "bias"
        theirs = names.layer_prefix + theirs if parameter.layers else theirs
        empty = Tensor(theirs, [], names.transposed and parameter.is_projection)
        found.setdefault((theirs, parameter.layers), empty).parts.append(parameter)
    return list(found.values())
