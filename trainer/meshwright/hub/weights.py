"""Slices of a pretrained model's weights, read from its safetensors files in our names and shapes."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from meshwright.families import Family, Parameter
from meshwright.families.parts import Sizes
from meshwright.hub.block_scales import ScaledTensor, block_shape, with_scales
from meshwright.hub.config import model_of
from meshwright.hub.ranges import HubFile
from meshwright.hub.safetensors_file import FLOATS, StoredTensor, tensors_in
from meshwright.hub.tensors import Tensor, tensors_of, usual_name
from meshwright.hub.weight_files import WeightFiles
from meshwright.spec import InputError
from meshwright.storage.threads import in_parallel

_KEY = "model.pretrained"
# Old versions of transformers saved these constants too.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_SAMPLED_ROWS = 8

_Stored = StoredTensor | ScaledTensor


class PretrainedWeights:
    """Checks from the files' headers that they hold the tensors that the config describes and no other.

    Values are fetched only when they are read.
    """

    def __init__(self, model: Family, frozen_as: str | None = None) -> None:
        self._files = WeightFiles(model)
        self.architecture = dataclasses.replace(model.architecture(), frozen_as=frozen_as)
        self.rows = min(model.vocab_size, model_of(self._files.config(), model).vocab_size)
        """Of the tables in the files. Added tokens may have given the model more."""
        self._model = model = model.model_copy(update={"vocab_size": self.rows})
        self._tensors = tensors_of(model)
        self._stored = self._read_headers()
        fused = tensors_of(model, fused=True)
        if any(tensor.stack_shape and tensor.names[0] in self._stored for tensor in fused):
            self._tensors = fused
        self._check(self._stored)
        self._parts = {part.name: (tensor, part) for tensor in self._tensors for part in tensor.parts}

    @property
    def is_on_disk(self) -> bool:
        return not self._files.on_hub

    @property
    def matrix_type(self) -> str:
        """The narrowest of `f32`, `bf16` and `f16` that holds all the tables and the adaptable matrices."""
        matrices = (x for x in self._tensors if x.parts[0].inputs and x.parts[0].is_adaptable)
        types = {self._stored[name].dtype.lower() for tensor in matrices for name in tensor.names}
        return types.pop() if len(types) == 1 else "f32"

    def download_if_small(self, note_progress: Callable[[], None] = lambda: None) -> None:
        """Downloads the files to Hugging Face's cache if they fit. Call it if a host needs every weight."""
        if self.is_on_disk or not self._files.has_room():
            return
        for name in self._files.on_hub:
            note_progress()
            self._files.download(name)
        self._stored = self._read_headers()
        self._check(self._stored)

    def is_stacked(self, name: str) -> bool:
        return bool(self._parts[name][1].layers)

    def stacks(self, name: str) -> int:
        """How many dimensions after the layers' have a whole matrix at each index, as the experts' has."""
        return len(self._parts[name][1].stacks)

    def outer_dimension(self, name: str) -> int | None:
        """The dimension of a matrix whose slices are contiguous in the file. None for a vector."""
        tensor, part = self._parts[name]
        if not part.inputs:
            return None
        return bool(part.layers) + len(part.stacks) + (len(part.inputs) if tensor.is_transposed else 0)

    def read(self, name: str, index: tuple[slice, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        """Reads a slice. In a matrix, `index` may cut only the first input and the first output."""
        tensor, part = self._parts[name]
        cuts = index if part.layers else (slice(None), *index)
        spans = [span[cut] for span, cut in zip(_spans(part), cuts, strict=True)]
        values, leading = np.empty([len(span) for span in spans], dtype), 1 + len(part.stacks)

        def fill(place: tuple[int, ...]) -> None:
            numbers = [span[at] for span, at in zip(spans, place, strict=False)]
            values[place] = self._read(tensor, part, numbers, spans[leading:])

        in_parallel(fill, np.ndindex(values.shape[:leading]))
        return values if part.layers else values[0]

    def each_layer(self, name: str, stacks: int = 0) -> Iterator[np.ndarray]:
        """Yields each layer of a stacked weight, or else the whole weight, in the file's dtype.

        A layer of experts comes one expert at a time. Scaled FP8 comes as f32.
        """
        tensor, part = self._parts[name]
        assert stacks == len(part.stacks)
        spans = _spans(part)
        for numbers in itertools.product(*spans[: 1 + stacks]):
            yield self._read(tensor, part, numbers, spans[1 + stacks :])

    def _read(
        self, tensor: Tensor, part: Parameter, numbers: Sequence[int], spans: list[range]
    ) -> np.ndarray:
        """The `spans` of one matrix. `numbers` are those of its layer and, if it has one, its expert."""
        offset = sum(math.prod(other.outputs.values()) for other in tensor.parts[: tensor.parts.index(part)])
        cuts = [_flat(spans[len(part.inputs)], part.outputs, offset)]
        cuts = [_flat(spans[0], part.inputs, 0), *cuts] if part.inputs else cuts
        name, number = tensor.place_of(*numbers)
        stored = self._stored[name].part(number, tensor.flat_shape)
        values = stored.read(cuts[1], cuts[0]).T if tensor.is_transposed else stored.read(*cuts)
        return values.reshape([len(span) for span in spans])

    def _read_headers(self) -> dict[str, _Stored]:
        names, found = self._model.hugging_face, {}
        prediction_layer = names.layer_prefix.format(self._model.layers)
        for tensors in in_parallel(tensors_in, self._files.files.values()):
            for name, stored in tensors.items():
                if names.has_prediction_layer and name.startswith(prediction_layer):
                    continue
                if usual := usual_name(name, names):
                    found[usual] = stored
        return with_scales(
            found, block_shape(self._files.config(), names), f"{_KEY}: {self._model.pretrained}"
        )

    def _check(self, found: dict[str, _Stored]) -> None:
        where = f"{_KEY}: {self._model.pretrained}"
        shapes = {name: tensor.shape for tensor in self._tensors for name in tensor.names}
        for name, shape in shapes.items():
            if (stored := found.get(name)) is None:
                raise InputError(f"{where} has no tensor {name}, which its config.json calls for.")
            if stored.shape != shape or stored.dtype not in FLOATS:
                kind = f"{stored.dtype}{stored.shape}"
                raise InputError(f"{where}: {name} is {kind}, and its config.json calls for floats {shape}.")
        for name in sorted(found.keys() - shapes.keys()):
            is_copy = name == "lm_head.weight" and is_same_table(found[name], found[next(iter(shapes))])
            is_empty = 0 in found[name].shape  # Transformers saves shared experts even where there are none.
            if not (is_copy or is_empty or _BUFFER.fullmatch(name)):
                raise InputError(f"{where} has the tensor {name}, for which its config.json has no place.")


def is_same_table(head: _Stored, table: _Stored) -> bool:
    """Whether the head equals the embedding. On the Hub a few rows do: an untied head differs in all."""
    if head.shape != table.shape or head.dtype not in FLOATS:
        return False
    rows = table.shape[0]
    if isinstance(head.file, HubFile) or isinstance(table.file, HubFile):
        cuts = [slice(row, row + 1) for row in np.linspace(0, rows - 1, _SAMPLED_ROWS, dtype=int).tolist()]
    else:
        cuts = [slice(start, start + 4096) for start in range(0, rows, 4096)]
    return all(np.array_equal(head.read(cut), table.read(cut)) for cut in cuts)


def _spans(part: Parameter) -> list[range]:
    """The layers' numbers, then the indices of each dimension. A weight outside the blocks has layer 0."""
    return [part.layers or range(1), *map(range, part.shape)]


def _flat(span: range, sizes: Sizes, offset: int) -> slice:
    inner = math.prod([*sizes.values()][1:])
    return slice(offset + span.start * inner, offset + span.stop * inner)
