"""Slices of a pretrained model's weights, read from its safetensors files in our names and shapes."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from meshwright.families import Family, Parameter
from meshwright.families.parts import Sizes
from meshwright.hub.ranges import HubFile
from meshwright.hub.safetensors_file import FLOATS, StoredTensor, tensors_in
from meshwright.hub.tensors import Tensor, tensors_of
from meshwright.hub.weight_files import WeightFiles
from meshwright.spec import InputError
from meshwright.storage.threads import in_parallel

_KEY = "model.pretrained"
# Old versions of transformers saved these constants too.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
# Transformers has saved a multimodal checkpoint's language model under two names.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_SAMPLED_ROWS = 8


class PretrainedWeights:
    """Checks from the files' headers that they hold the tensors that the config describes and no other.

    Values are fetched only when they are read.
    """

    def __init__(self, model: Family) -> None:
        self._model, self._tensors = model, tensors_of(model)
        self._parts = {part.name: (tensor, part) for tensor in self._tensors for part in tensor.parts}
        self.names = list(self._parts)
        self._files = WeightFiles(model)
        self._stored = self._read_headers()

    @property
    def is_on_disk(self) -> bool:
        return not self._files.on_hub

    def download_if_small(self, note_progress: Callable[[], None] = lambda: None) -> None:
        """Downloads the files to Hugging Face's cache if they fit. Call it if a host needs every weight."""
        if self.is_on_disk or not self._files.has_room():
            return
        for name in self._files.on_hub:
            note_progress()
            self._files.download(name)
        self._stored = self._read_headers()

    def is_stacked(self, name: str) -> bool:
        return bool(self._parts[name][1].layers)

    def outer_dimension(self, name: str) -> int | None:
        """The dimension of a matrix whose slices are contiguous in the file. None for a vector."""
        tensor, part = self._parts[name]
        if not part.inputs:
            return None
        return bool(part.layers) + (len(part.inputs) if tensor.is_transposed else 0)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Reads a slice in f32. `index` may cut only the weight's first input and its first output."""
        tensor, part = self._parts[name]
        if not part.layers:
            return self._read(tensor, part, 0, index).astype(np.float32, order="C")
        layers = part.layers[index[0]]
        values = in_parallel(lambda layer: self._read(tensor, part, layer, index[1:]), layers)
        return np.stack(values, dtype=np.float32)

    def each_layer(self, name: str) -> Iterator[np.ndarray]:
        """Yields each layer of a stacked weight, or else the whole weight, in the file's dtype."""
        tensor, part = self._parts[name]
        for layer in part.layers or [0]:
            yield self._read(tensor, part, layer, (slice(None),) * len(part.shape))

    def _read(self, tensor: Tensor, part: Parameter, layer: int, index: tuple[slice, ...]) -> np.ndarray:
        spans = [range(size)[cut] for size, cut in zip(part.shape, index, strict=True)]
        offset = sum(math.prod(other.outputs.values()) for other in tensor.parts[: tensor.parts.index(part)])
        cuts = [_flat(spans[len(part.inputs)], part.outputs, offset)]
        cuts = [_flat(spans[0], part.inputs, 0), *cuts] if part.inputs else cuts
        stored = dataclasses.replace(self._stored[tensor.name.format(layer)], shape=tensor.flat_shape)
        values = stored.read(cuts[1], cuts[0]).T if tensor.is_transposed else stored.read(*cuts)
        return values.reshape([len(span) for span in spans])

    def _read_headers(self) -> dict[str, StoredTensor]:
        base, found = self._tensors[0].name.partition(".")[0], {}
        for tensors in in_parallel(tensors_in, self._files.files.values()):
            for name, stored in tensors.items():
                if self._model.hugging_face.multimodal and _VISION.match(name):
                    continue
                name = _LANGUAGE_MODEL.sub("", name)
                found[name if name.startswith((f"{base}.", "lm_head.")) else f"{base}.{name}"] = stored
        self._check(found)
        return found

    def _check(self, found: dict[str, StoredTensor]) -> None:
        where = f"{_KEY}: {self._model.pretrained}"
        shapes = {name: tensor.shape for tensor in self._tensors for name in tensor.names}
        for name, shape in shapes.items():
            if (stored := found.get(name)) is None:
                raise InputError(f"{where} has no tensor {name}, which its config.json calls for.")
            if stored.shape != shape or stored.dtype not in FLOATS:
                kind = f"{stored.dtype}{stored.shape}"
                raise InputError(f"{where}: {name} is {kind}, and its config.json calls for floats {shape}.")
        for name in sorted(found.keys() - shapes.keys()):
            is_copy = name == "lm_head.weight" and _is_copy(found[name], found[next(iter(shapes))])
            if not (is_copy or _BUFFER.fullmatch(name)):
                raise InputError(f"{where} has the tensor {name}, for which its config.json has no place.")


def _is_copy(head: StoredTensor, table: StoredTensor) -> bool:
    """Whether the head equals the embedding. On the Hub a few rows do: an untied head differs in all."""
    if head.shape != table.shape or head.dtype not in FLOATS:
        return False
    rows = table.shape[0]
    if isinstance(head.file, HubFile) or isinstance(table.file, HubFile):
        cuts = [slice(row, row + 1) for row in np.linspace(0, rows - 1, _SAMPLED_ROWS, dtype=int).tolist()]
    else:
        cuts = [slice(start, start + 4096) for start in range(0, rows, 4096)]
    return all(np.array_equal(head.read(cut), table.read(cut)) for cut in cuts)


def _flat(span: range, sizes: Sizes, offset: int) -> slice:
    inner = math.prod([*sizes.values()][1:])
    return slice(offset + span.start * inner, offset + span.stop * inner)
