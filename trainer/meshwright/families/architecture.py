"""A model as plain data, and what follows from that: its weights, their count, its FLOPs and its loops."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from meshwright.families.config import ModelSpec, Whole
from meshwright.families.parts import Experts, Norm, Parameter, Part, Seen
from meshwright.families.storage import CODE_TYPES, stored_arrays
from meshwright.schema.errors import InputError

STANDARD_DEVIATION = 0.02
LORA = ("_lora_a", "_lora_b")
"""What the names of an update's two factors add to the name of their matrix."""

_KEYS_OF_AXES = {"heads": "heads", "mlp": "mlp_width", "embed": "width", "experts": "experts.count"}


@dataclass(frozen=True)
class Sublayer:
    """`x += after(part(before(x)))`. The norms' weights are `NAME_norm` and `NAME_output_norm`."""

    name: str
    part: Part
    before: Norm | None = None
    after: Norm | None = None

    def parameters(self, width: int) -> Iterator[Parameter]:
        if self.before:
            yield from self.before.parameters(f"{self.name}_norm", norm=width)
        for parameter in self.part.parameters(width):
            yield replace(parameter, name=f"{self.name}.{parameter.name}")
        if self.after:
            yield from self.after.parameters(f"{self.name}_output_norm", norm=width)


Block = tuple[Sublayer, ...]


class Stack(NamedTuple):
    """Layers that have the same block, and whose weights are stacked under one name."""

    name: str
    block: Block
    layers: range


@dataclass(frozen=True)
class Architecture:
    """An embedding, `config.layers` blocks, a norm, and the output table."""

    config: ModelSpec
    pattern: Sequence[Block]
    """The blocks in order. If there are fewer than layers, they repeat."""
    final_norm: Norm
    learns_positions: bool = False
    """Whether a table with `max_length` rows is added to the embeddings. Dropout then applies to the sum."""
    embedding_scale: float = 1.0
    frozen_as: str | None = None
    """For a reference or a teacher, how it is stored. This takes the place of `model.lora.base`."""
    has_updates: bool = True
    """False for a LoRA model's base alone."""

    def __post_init__(self) -> None:
        if not self.pattern or any(isinstance(block, Sublayer) for block in self.pattern):
            raise InputError("model.family: a pattern is a list of blocks, each a tuple of Sublayer.")
        object.__setattr__(self, "pattern", tuple(map(tuple, self.pattern)))  # JAX hashes it.

    def check(self) -> None:
        """Raises `InputError` for a family's mistakes. Two weights of one name would give a wrong model."""
        for block in self._blocks():
            sublayers = [each.name for each in block]
            weights = [x.name for each in block for x in each.parameters(self.config.width)]
            for name, count in Counter(sublayers + weights).items():
                if count > 1 or (name in sublayers and not name.isidentifier()):
                    raise InputError(f"model.family: in a block, {name!r} must be a Python name, used once.")
            for part in (each.part for each in block if not isinstance(each.part, Hashable)):
                raise InputError(f"model.family: declare {type(part).__name__} with @dataclass(frozen=True).")

    def _blocks(self) -> Iterable[Block]:
        """Each one once. The scheduler checks many meshes, so this must be quick for a long pattern."""
        return {id(block): block for block in self.pattern[: self.config.layers]}.values()

    def whole_row_mixers(self) -> list[Part]:
        """The parts that keep a mesh from splitting rows."""
        parts = (each.part for block in self._blocks() for each in block)
        return [part for part in parts if part.is_mixer and not part.takes_split_rows]

    @property
    def most_positions(self) -> int | None:
        """The longest row that it can run, if there is a limit."""
        return self.config.max_length if self.learns_positions else None

    def loops(self) -> list[list[Stack]]:
        """The scans that run the blocks. Each trip of a scan runs one layer of each of its stacks.

        The shortest period that repeats makes the first scan. Each run of equal blocks after it makes one.
        The stacks' names are those of a checkpoint's arrays, so this rule must not change.
        """
        layers, pattern = self.config.layers, self.pattern
        # Two rounds of the pattern show every period that the whole has.
        kinds = [pattern.index(pattern[i % len(pattern)]) for i in range(min(layers, 2 * len(pattern)))]
        period = next(size for size in itertools.count(1) if kinds[size:] == kinds[:-size])
        if period == 1:
            return [[Stack("layers", pattern[0], range(layers))]]
        end = layers - layers % period if layers >= 2 * period else 0
        loops = [[range(first, end, period) for first in range(period)]] if end else []
        for _, run in itertools.groupby(range(end, layers), lambda i: kinds[i % period]):
            numbers = list(run)
            loops.append([range(numbers[0], numbers[-1] + 1)])
        return [[Stack(f"layers_{x[0]}", pattern[kinds[x[0] % period]], x) for x in loop] for loop in loops]

    def stacks(self) -> list[Stack]:
        return [stack for loop in self.loops() for stack in loop]

    def parts(self) -> list[Part]:
        """Each different one."""
        return list(dict.fromkeys(sublayer.part for stack in self.stacks() for sublayer in stack.block))

    def parameters(self) -> Iterator[Parameter]:
        """Every weight but LoRA's, with its whole name, such as `layers.attention.query`."""
        config = self.config
        vocab, embed = {"vocab": config.vocab_size}, {"embed": config.width}
        yield Parameter("embedding", vocab, embed)
        if self.learns_positions:
            yield Parameter("positions", {"positions": config.max_length or 0}, embed)
        for name, block, layers in self.stacks():
            for each in (each for sublayer in block for each in sublayer.parameters(config.width)):
                # This keeps the residual stream's variance the same at any depth.
                scale = (2 * config.layers) ** -0.5 if each.is_output else each.scale
                yield replace(each, name=f"{name}.{each.name}", scale=scale, layers=layers)
        yield from self.final_norm.parameters("final_norm", norm=config.width)
        if not config.tie_embeddings:
            yield Parameter("unembedding", vocab, embed)

    def projection_names(self) -> list[str]:
        """The names that `model.lora.targets` may have."""
        adaptable = (x for x in self.parameters() if x.is_projection and x.is_adaptable)
        return list(dict.fromkeys(x.name.rpartition(".")[2] for x in adaptable))

    def is_adapted(self, parameter: Parameter) -> bool:
        """Whether LoRA trains an update to it."""
        lora, name = self.config.lora, parameter.name.rpartition(".")[2]
        is_adaptable = parameter.is_projection and parameter.is_adaptable
        return lora is not None and self.has_updates and is_adaptable and name in (lora.targets or [name])

    def trained_names(self) -> set[str]:
        """The weights that the optimizer updates."""
        if (lora := self.config.lora) is None:
            return {each.name for each in self.parameters() if each.is_trained}
        updates = {each.name for each in self.lora_parameters() if each.is_trained}
        return updates | self.names_in(lora.train_also or ())

    def names_in(self, groups: Iterable[Whole]) -> set[str]:
        """The weights that these words of `model.lora.train_also` stand for. A tied table has two words."""
        names = {
            "embeddings": ["embedding"],
            "output": [self.output_name],
            "norms": [each.name for each in self.parameters() if each.is_norm],
        }
        return {name for group in groups for name in names[group]}

    @property
    def output_name(self) -> str:
        """The table that gives the logits."""
        return "embedding" if self.config.tie_embeddings else "unembedding"

    def storage_of(self, parameter: Parameter) -> str:
        """`f32`, or for a frozen matrix or table, what `frozen_as` or `model.lora.base` makes of it."""
        lora = self.config.lora
        base = self.frozen_as or (lora.base if lora else "auto")
        if base == "auto" or (lora and parameter.name in self._trained):
            return "f32"
        if parameter.is_projection and parameter.is_adaptable:
            return base
        if parameter.inputs and not parameter.layers:  # Quantizing a table costs the most accuracy.
            return "bf16" if base in CODE_TYPES else base
        return "f32"

    def stored(self, parameter: Parameter) -> tuple[Parameter, ...]:
        """The arrays that hold it in a job's state."""
        return stored_arrays(parameter, self.storage_of(parameter))

    @functools.cached_property
    def _trained(self) -> set[str]:
        return self.trained_names()

    def routers(self) -> list[tuple[int, str]]:
        """Each layer that has experts, in order, with the name of their sublayer: `(0, "layers.experts")`."""
        return sorted(
            (layer, f"{stack.name}.{each.name}")
            for stack in self.stacks()
            for each in stack.block
            if isinstance(each.part, Experts)
            for layer in stack.layers
        )

    def lora_parameters(self) -> Iterator[Parameter]:
        rank = {"rank": self.config.lora.rank if self.config.lora else 0}
        for each in filter(self.is_adapted, self.parameters()):
            scale = (3 * math.prod(each.inputs.values())) ** -0.5 / STANDARD_DEVIATION  # As in PEFT.
            yield replace(each, name=each.name + LORA[0], outputs=rank, scale=scale, is_output=False)
            yield replace(each, name=each.name + LORA[1], inputs=rank, fill=0)

    def sizes_of(self, logical_axes: Collection[str]) -> dict[str, int]:
        """The sizes that a mesh must divide to split these axes, by name: `{"model.heads": 6}`."""
        found, width = {}, self.config.width
        for each in (x for block in self._blocks() for sublayer in block for x in sublayer.parameters(width)):
            for axis, size in zip(each.axes, each.shape, strict=True):
                if axis in logical_axes and (key := _KEYS_OF_AXES.get(axis)):
                    is_key = self.config.value_of(key) == size
                    found[f"model.{key}" if is_key else f"the {axis} axis of {each.name}"] = size
        return found

    def flops_per_token(
        self, length: int, seen: Seen | None = None, scored: Any = 1.0, is_frozen: bool = False
    ) -> Any:
        """Forward and backward, without rematerialization. With no `seen`, each row is one document.

        `scored` is the share of the tokens that carry a loss, and so get logits. A model that `is_frozen`
        has only the forward pass.
        """

        def in_one_document(window: int | None) -> float:
            window = min(window or length, length)
            return window * (1 - window / length / 2)

        config, seen = self.config, seen or in_one_document
        matrices = sum(each.size * each.used_share for each in self.parameters() if each.is_projection)
        mixing = sum(len(x.layers) * each.part.flops(seen) for x in self.stacks() for each in x.block)
        lora = sum(each.size * each.used_share for each in self.lora_parameters())
        if is_frozen:
            return 2.0 * (matrices + lora + config.vocab_size * config.width * scored) + mixing
        # The backward pass takes twice the forward pass, or once for a frozen matrix.
        logits = (6.0 if self.output_name in self._trained else 4.0) * config.vocab_size * config.width
        return (4.0 if config.lora else 6.0) * matrices + logits * scored + 6.0 * lora + 3.0 * mixing
