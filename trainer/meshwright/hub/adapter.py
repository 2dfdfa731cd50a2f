"""A PEFT adapter to start from: the `lora` section that it implies, and its weights in our shapes."""

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from meshwright.families import Family, Parameter
from meshwright.families.architecture import LORA
from meshwright.families.config import TABLES, LoraSpec, Whole
from meshwright.hub import fetching
from meshwright.hub.adapter_config import KEY, MERGE, read_config, refuse_option
from meshwright.hub.added_tokens import rows_for
from meshwright.hub.fetching import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from meshwright.hub.ranges import LocalFile
from meshwright.hub.safetensors_file import FLOATS, StoredTensor, tensors_in
from meshwright.hub.tensors import Tensor, tensors_of, usual_name
from meshwright.hub.weights import is_same_table
from meshwright.spec import InputError, JobSpec
from meshwright.spec.model import load_family

PREFIX = "base_model.model."
"""What PEFT puts before the name of a module in the base model."""

# Of a table that it has resized, PEFT also saves the insides of its wrapper.
_WRAPPED = re.compile(r"\.(original_module|modules_to_save)\.")
_ALL = slice(None)


def head_name(model: Family) -> str:
    """The output table's tensor, which a family whose tables are always tied may not name."""
    return model.hugging_face.tensors.get("unembedding", "lm_head.weight")


def with_adapter(spec: JobSpec, note: Callable[[str], None]) -> JobSpec:
    """The job with the keys that its adapter decides."""
    assert spec.model is not None
    adapter = Adapter(model := load_family(spec.model))
    if adapter.rows > model.vocab_size and not (
        spec.data and (spec.data.added_tokens or spec.data.tokenizer)
    ):
        raise InputError(
            f"model.lora.adapter: its tables have {adapter.rows:,} rows, and the model's "
            f"{model.vocab_size:,}. Give the tokenizer that it was trained with as data.tokenizer, or its "
            "new tokens as data.added_tokens."
        )
    lora = adapter.settings(needs=TABLES if spec.data and spec.data.added_tokens else ())
    for each in adapter.notes:
        note(each)
    return spec.replace("model", lora=lora, vocab_size=rows_for(adapter.rows, model))


class Adapter:
    """Checks that each tensor of `model.lora.adapter` has a place in the model."""

    def __init__(self, model: Family) -> None:
        assert model.lora is not None
        assert model.lora.adapter is not None
        self._model, self._asked, self._name = model, model.lora, model.lora.adapter
        self._folder = fetching.fetch(
            KEY, self._name, model.lora.adapter_revision, (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
        )
        if not (files := fetching.read_files(KEY, self._folder, [ADAPTER_CONFIG])):
            raise InputError(
                f"{KEY}: {self._name} has no {ADAPTER_CONFIG}. Use what PEFT's `save_pretrained` writes."
            )
        self._config = read_config(fetching.parse(KEY, files, ADAPTER_CONFIG))
        self._stored, tensors = self._read_header(), tensors_of(model)
        self._untie(tensors[0].name)
        self._whole = {x.parts[0].name: x for x in tensors if x.names[0] in self._stored and _may_be_whole(x)}
        tables = (self._stored[x.name] for x in self._whole.values() if x.parts[0].inputs)
        self.rows = next((table.shape[0] for table in tables if table.shape), 0)
        """Of its tables, or 0 if it has none."""
        adapted = [x for x in tensors if x.parts[0].is_projection and x.parts[0].is_adaptable]
        adapted = [x for x in adapted if _factor_names(x.names[0])[0] in self._stored and not x.stack_shape]
        self._check(adapted)
        # Our export has zeros for matrices that PEFT wants and LoRA left alone. Two zero factors never train.
        used = (x for x in adapted if any(self._factors(name)[0].any() for name in x.names))
        self._adapted = {part.name: (tensor, part) for tensor in used for part in tensor.parts}

    def settings(self, needs: Collection[Whole] = ()) -> LoraSpec:
        """The job's `lora`, with the keys that this decides. A default `train_also` has `needs` too."""
        asked, architecture = self._asked, self._model.architecture()
        found: dict[str, Any] = {
            "rank": self._config.rank,
            "alpha": self._config.alpha,
            "targets": self._targets(),
        }
        for key, value in found.items():
            if key in asked.model_fields_set and getattr(asked, key) != value:
                values = f"{_shown(value)}, not {_shown(getattr(asked, key))}"
                raise InputError(f"model.lora.{key}: {self._name} has {values}. Leave it out.")
        every: tuple[Whole, ...] = (*TABLES, "norms")
        groups = {group for group in every if architecture.names_in([group]) & self._whole.keys()}
        if asked.train_also is None:
            found["train_also"] = tuple(sorted({*groups, *needs})) or None
        elif not self._whole.keys() <= architecture.names_in(asked.train_also):
            has, wanted = (_shown(tuple(sorted(x))) for x in (groups, {*groups, *asked.train_also}))
            raise InputError(
                f"model.lora.train_also: {self._name} has {has} whole. Use {wanted}, or leave it out."
            )
        revision = None if os.path.isabs(self._name) else self._folder.name
        return LoraSpec.model_validate(
            asked.model_dump(exclude_unset=True) | found | {"adapter_revision": revision}
        )

    @property
    def notes(self) -> list[str]:
        notes, base, norms = [], self._config.base, self._model.architecture().names_in(["norms"])
        if self._config.dropout:
            notes.append(f"{KEY}: it was trained with lora_dropout, which is off here.")
        if base and base != self._model.pretrained:
            notes.append(
                f"{KEY}: it was trained on {str(base)[:200]!r}. model.pretrained must be that model."
            )
        if norms & self._whole.keys() and norms - self._whole.keys():
            notes.append(f"{KEY}: it has some of the norms, and all of them are trained here.")
        return notes

    def parameters(self) -> Iterator[Parameter]:
        """The weights that it has values for. The model's `lora` must be the one that `settings` gave."""
        architecture = self._model.architecture()
        yield from architecture.lora_parameters()
        yield from (each for each in architecture.parameters() if each.name in self._whole)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A slice in f32. That of a table ends at `rows`."""
        if tensor := self._whole.get(name):
            if (part := tensor.parts[0]).inputs:
                return self._stored[tensor.name].read(*index).astype(np.float32)
            layers = [self._stored[each].read(_ALL).reshape(part.shape) for each in tensor.names]
            return (np.stack(layers) if part.layers else layers[0])[index].astype(np.float32)
        which = next(number for number, suffix in enumerate(LORA) if name.endswith(suffix))
        tensor, part = self._adapted[name.removesuffix(LORA[which])]
        rank, leading = self._config.rank, 1 + len(part.stacks)
        shape = (rank, *part.outputs.values()) if which else (*part.inputs.values(), rank)
        spans = [part.layers or range(1), *map(range, part.stacks.values())]
        spans = [span[cut] for span, cut in zip(spans, index, strict=False)]
        matrices = [
            self._update(tensor, part, tensor.place_of(*numbers)[0])[which].reshape(shape)[index[leading:]]
            for numbers in itertools.product(*spans)
        ]
        return np.stack(matrices).reshape(*map(len, spans), *matrices[0].shape)

    def _update(self, tensor: Tensor, part: Parameter, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The `[inputs, rank]` and `[rank, outputs]` factors for one part of the matrix `name`.

        Each part of a joined matrix gets a copy of the first factor, and its own outputs of the second.
        """
        (down, up), rank = self._factors(name), self._config.rank
        sizes = [math.prod(each.outputs.values()) for each in tensor.parts]
        start = sum(sizes[: (place := tensor.parts.index(part))])
        ups = up[:, start : start + sizes[place]].reshape(-1, rank, sizes[place])
        if len(used := np.flatnonzero(ups.any(axis=(1, 2)))) > 1:
            refuse_option("rank_pattern", {key: count * rank for key, count in self._config.joined.items()})
        block = used[0] if len(used) else place % len(ups)
        return down[:, block * rank : (block + 1) * rank], ups[block]

    def _factors(self, name: str) -> list[np.ndarray]:
        return [self._stored[each].read(_ALL).astype(np.float32).T for each in _factor_names(name)]

    def _targets(self) -> tuple[str, ...]:
        targets = {name.rpartition(".")[2] for name in self._adapted}
        if not targets:
            raise InputError(f"{KEY}: {self._name} has no update for any matrix of this model.")
        for tensor in tensors_of(self._model):
            for part in (x for x in tensor.parts if x.is_projection and x.is_adaptable):
                if part.name not in self._adapted and (target := part.name.rpartition(".")[2]) in targets:
                    raise InputError(
                        f"{KEY}: {self._name} has no update for {tensor.names[0]}, and the target "
                        f"{target} stands for all matrices of its name. {MERGE}"
                    )
        return tuple(sorted(targets))

    def _read_header(self) -> dict[str, StoredTensor]:
        if not (path := self._folder / ADAPTER_WEIGHTS).is_file():
            raise InputError(
                f"{KEY}: {self._name} has no {ADAPTER_WEIGHTS}. A pickle such as adapter_model.bin is never "
                "loaded: have PEFT save the adapter again."
            )
        return {
            usual: stored
            for name, stored in tensors_in(LocalFile(KEY, path)).items()
            if (usual := usual_name(name.removeprefix(PREFIX), self._model.hugging_face))
            and not _WRAPPED.search(name)
        }

    def _untie(self, embedding: str) -> None:
        """Drops the copy of a tied table. Unless it is told otherwise, PEFT trains the two apart."""
        if not self._model.tie_embeddings:
            return
        table, head = self._stored.get(embedding), self._stored.pop(head_name(self._model), None)
        if table and head:
            is_tied = table.dtype in FLOATS and len(table.shape) == 2 and is_same_table(head, table)
        else:
            is_tied = not head and (not table or self._config.ties_tables)
        if not is_tied:
            raise InputError(
                f"{KEY}: by its modules_to_save, {self._name} has an output table that differs from the "
                f"embeddings, and in {self._model.pretrained} they are one. Merge it with PEFT, set "
                "tie_word_embeddings to false, and give the result as model.pretrained."
            )

    def _check(self, adapted: list[Tensor]) -> None:
        shapes: dict[str, list[int]] = {}
        for tensor in self._whole.values():
            shape = [self.rows, *tensor.shape[1:]] if tensor.parts[0].inputs else tensor.shape
            shapes |= dict.fromkeys(tensor.names, shape)
        for tensor in adapted:
            module, joined = tensor.name.removesuffix(".weight"), self._config.joined
            count = next((count for key, count in joined.items() if module.endswith(f".{key}")), 1)
            inputs, outputs = tensor.flat_shape[::-1] if tensor.is_transposed else tensor.flat_shape
            rank = count * self._config.rank
            for down, up in map(_factor_names, tensor.names):
                shapes |= {down: [rank, inputs], up: [outputs, rank]}
        for name in sorted(self._stored.keys() - shapes.keys()):
            raise InputError(
                f"{KEY}: {self._name} has the tensor {name[:200]!r}. Only updates to the blocks' matrices, "
                f"and whole tables and norms, are supported, each in all layers. {MERGE}"
            )
        for name, shape in shapes.items():
            if (stored := self._stored.get(name)) is None:
                raise InputError(f"{KEY}: {self._name} has no {name}, though other layers have one. {MERGE}")
            if stored.shape != shape or stored.dtype not in FLOATS or 0 in shape:
                raise InputError(
                    f"{KEY}: {name} is {stored.dtype}{stored.shape}, and {self._model.pretrained} calls for "
                    f"floats {shape}. Give the model that it was trained on as model.pretrained."
                )
        for tensor in adapted if self._config.joined else ():
            for part, name in itertools.product(tensor.parts, tensor.names):
                self._update(tensor, part, name)  # It refuses an update whose rank is really higher.


def _may_be_whole(tensor: Tensor) -> bool:
    return tensor.parts[0].is_norm or "vocab" in tensor.parts[0].inputs


def _factor_names(matrix: str) -> tuple[str, str]:
    module = matrix.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _shown(value: Any) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, tuple) else f"{value:g}"
