"""Which arrays the compiled program holds at each moment."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from meshwright.planner.cost.layout_space import Choice, Space
from meshwright.planner.graph.nodes import Graph, Kind

_FUSES_OPERANDS = ("dot_general", "conv_general_dilated")


class Lifetimes:
    """When each buffer is live. A moment is an operation's index, and a buffer lives in `[start, end)`.

    The buffers are the values, then each edge's copy, then each operation's scratch space.
    """

    def __init__(self, space: Space, overwritten: Collection[int] = (), fuses_shared: bool = False) -> None:
        """`overwritten` has the values that go into the buffer of a donated input.

        `fuses_shared` is for the GPU compiler, which also fuses elementwise values with several readers.
        """
        graph, self._space = space.graph, space
        self.is_fused, roots = _fusion(graph, fuses_shared)
        count, last = len(graph.values), len(graph.ops)
        start, end = np.zeros(count, np.int64), np.zeros(count, np.int64)
        is_made = np.zeros(count, bool)
        until = np.arange(last) + 1
        for moment, op in enumerate(graph.ops):
            kind = op.signature.kind
            scope = None if op.serves is None else graph.scopes[op.serves]
            if scope and kind is Kind.PASS:
                until[moment] = scope.end
            results = graph.results_of(op)
            # An operand's last reader may overwrite it, unless it needs all of the operand to the end.
            in_place = kind in (Kind.LIGHT, Kind.STORE) or (
                kind is Kind.LOOKUP
                and graph.values[results[0]].shape == graph.values[graph.operands_of(op)[0]].shape
            )
            for value in graph.operands_of(op):
                for root in roots[value]:
                    end[root] = max(end[root], until[moment] - 1 if in_place else until[moment])
            for value in results:
                if not is_made[value]:
                    is_stack = scope is not None and scope.kind == "scan" and op.name == "leave"
                    start[value], is_made[value] = scope.start if scope and is_stack else moment, True
                end[value] = max(end[value], scope.end if scope else moment + 1)
        kept = [*graph.inputs, *graph.constants, *(root for value in graph.outputs for root in roots[value])]
        start[[*graph.inputs, *graph.constants]], end[kept] = 0, last + 1
        self.is_held = ~self.is_fused
        self.is_held[[value for value in overwritten if value not in graph.inputs]] = False

        moments = np.arange(last)
        self.start = np.concatenate([start, space.edge_op, moments])
        self.end = np.concatenate([end, until[space.edge_op], moments + 1])
        self._scratch = {i: op.signature.scratch for i, op in enumerate(graph.ops) if op.signature.scratch}

    def value_bytes(self, choice: Choice) -> np.ndarray:
        return self.is_held * self._space.value_bytes / choice.ways(choice.of_values())

    def scratch_bytes(self, choice: Choice) -> np.ndarray:
        ops = self._space.graph.ops
        scratch, labels = np.zeros(len(ops)), choice.of_ops()
        for number, bytes_for in self._scratch.items():
            is_split = labels[:, number, None] == np.arange(len(ops[number].sizes))
            scratch[number] = bytes_for(np.where(is_split, choice.sizes, 1).prod(axis=0).tolist())
        return scratch

    def sizes(self, choice: Choice, copy_bytes: np.ndarray) -> np.ndarray:
        return np.concatenate([self.value_bytes(choice), copy_bytes, self.scratch_bytes(choice)])

    def profile(self, sizes: np.ndarray) -> np.ndarray:
        """The bytes that are held at each moment."""
        length, is_real = len(self._space.graph.ops) + 2, self.end > self.start
        made, freed = (np.bincount(edge, sizes * is_real, length) for edge in (self.start, self.end))
        return np.cumsum(made - freed)[:-1]

    def held_at(self, moment: int) -> np.ndarray:
        return (self.start <= moment) & (moment < self.end)


class EarlyCast(NamedTuple):
    stack: int
    share: float
    """The size of the cast copy, as a share of the stack's."""
    start: int
    end: int


def early_casts(graph: Graph) -> list[EarlyCast]:
    """The TPU compiler casts a stack of weights down once, before the first loop that casts its slices."""
    readers, found = graph.readers(), dict[int, EarlyCast]()
    for op in graph.ops:
        if op.signature.kind is not Kind.PASS or op.serves is None:
            continue
        (stack,), (part,), loop = graph.operands_of(op), graph.results_of(op), graph.scopes[op.serves]
        casts = [graph.results_of(x)[0] for x in readers[part] if x.name == "convert_element_type"]
        if casts and graph.values[stack].bytes > graph.values[part].bytes > graph.values[casts[0]].bytes:
            share = graph.values[casts[0]].bytes / graph.values[part].bytes
            found[stack] = found.get(stack, EarlyCast(stack, share, loop.start, 0))._replace(end=loop.end)
    return list(found.values())


def stacked_carries(graph: Graph) -> list[int]:
    """The stacks in which a `scan` saves each iteration's carry, or the input of one of its later blocks."""
    stores = [op for op in graph.ops if op.signature.kind is Kind.STORE and op.serves is not None]
    carries = {graph.results_of(op)[0] for op in stores if op.name == "enter"}
    carries.update(*(scope.block_inputs for scope in graph.scopes))
    ends = ((graph.operands_of(op)[0], graph.results_of(op)[0]) for op in stores if op.name == "leave")
    return [
        place
        for value, place in ends
        if value in carries and len(graph.values[place].shape) > len(graph.values[value].shape)
    ]


def _fusion(graph: Graph, fuses_shared: bool) -> tuple[np.ndarray, list[frozenset[int]]]:
    """Which values never get a buffer, and for each value the buffers that are read in its place."""
    readers, outputs = graph.readers(), set(graph.outputs)
    is_fused = np.zeros(len(graph.values), bool)
    roots = [frozenset([value]) for value in range(len(graph.values))]
    for op in graph.ops:
        kind = op.signature.kind
        if kind not in (Kind.LIGHT, Kind.PASS):
            continue
        sources = frozenset().union(*(roots[value] for value in graph.operands_of(op)))
        sources = frozenset(value for value in sources if graph.values[value].shape)
        source_bytes = sum(graph.values[value].bytes for value in sources)
        for value in graph.results_of(op):
            kinds = {reader.signature.kind for reader in readers[value]}
            is_cheap = source_bytes <= graph.values[value].bytes
            if kind is Kind.PASS:
                is_fused[value] = True
            elif value in outputs or Kind.PASS in kinds:
                continue
            elif kinds <= {Kind.LIGHT, Kind.REDUCTION, Kind.STORE}:
                is_fused[value] = is_cheap or (
                    (fuses_shared or len(readers[value]) == 1) and len(sources) <= 8
                )
            else:
                is_fused[value] = is_cheap and all(
                    r.name in _FUSES_OPERANDS or r.signature.kind is not Kind.HEAVY for r in readers[value]
                )
            if is_fused[value]:
                roots[value] = sources
    return is_fused, roots
