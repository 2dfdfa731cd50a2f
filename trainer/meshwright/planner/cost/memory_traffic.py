"""How much of each array passes between a device's memory and its cores."""

import collections
from collections.abc import Collection

import numpy as np

from meshwright.hardware import Chip
from meshwright.planner.graph.nodes import Graph, Kind

# Fused arithmetic is not quite free, which settles ties in favour of splitting it.
_FUSED_TRAFFIC = 0.02

# A core's vector memory in MiB, as `jax.experimental.pallas.tpu.get_tpu_info` has it.
_VECTOR_MEMORY = {"v4": 16, "v5e": 128, "v5p": 64, "v6e": 128, "tpu7x": 64}
# The share of vector memory that loops may keep values in. Kernels use the rest.
_FOR_LOOPS = 0.75


class MemoryTraffic:
    """The TPU compiler keeps a loop's carries and constants in vector memory, if together they fit there."""

    def __init__(self, graph: Graph, is_fused: np.ndarray, chip: Chip, deferred: Collection[int]) -> None:
        self._bytes = np.array(_shares(graph, is_fused)) * [graph.values[x.value].bytes for x in graph.uses]
        self._kept_bytes, self._least_ways = self._bytes.copy(), np.full(len(graph.uses), np.inf)
        if room := _VECTOR_MEMORY.get(chip.offered_as, 0) * 2**20 * _FOR_LOOPS:
            kept, totals = _kept_by_loops(graph, deferred)
            for number, use in enumerate(graph.uses):
                if use.value in kept and (scope := graph.ops[use.op].scope) == kept[use.value]:
                    self._kept_bytes[number] /= max(graph.scopes[scope].trips, 1)
                    self._least_ways[number] = totals[scope] / room

    def of_uses(self, ways: np.ndarray) -> np.ndarray:
        """The bytes that one run of each use moves. `ways` has how many shards each use's array has."""
        return np.where(ways >= self._least_ways, self._kept_bytes, self._bytes) / ways


def _kept_by_loops(graph: Graph, deferred: Collection[int]) -> tuple[dict[int, int], dict[int, int]]:
    """Returns the loop that keeps each value between iterations, and the bytes that each loop keeps."""
    kept: dict[int, int] = {}
    totals: dict[int, int] = collections.defaultdict(int)
    for op in graph.ops:
        if op.name == "enter" and op.serves is not None:
            (outer,), (inner,) = graph.operands_of(op), graph.results_of(op)
            if graph.values[outer].shape == graph.values[inner].shape:
                kept[inner] = op.serves
                totals[op.serves] += graph.values[inner].bytes
    readers = graph.readers() if deferred else []
    for op in (graph.ops[number] for number in deferred):
        # A term is added to its accumulator as it is made.
        while op.signature.kind is not Kind.STORE:
            (value,) = graph.results_of(op)
            kept[value], (op,) = op.scope, readers[value]
    return kept, totals


def _shares(graph: Graph, is_fused: np.ndarray) -> list[float]:
    """For each use, the part of the array that is read or written."""
    is_passed = {graph.results_of(op)[0] for op in graph.ops if op.signature.kind is Kind.PASS}
    shares = []
    for number, use in enumerate(graph.uses):
        op, value = graph.ops[use.op], graph.values[use.value]
        kind = op.signature.kind
        if kind is Kind.LOOKUP and (
            number == op.operands[0]
            or (use.is_result and value.shape == graph.values[graph.operands_of(op)[0]].shape)
        ):
            shares.append(0.0)
        elif kind in (Kind.PASS, Kind.STORE):
            is_stacked = (
                use.is_result and kind is Kind.STORE and len(use.labels) > len(op.signature.operands[0])
            )
            shares.append(1 / max(value.shape[0], 1) if is_stacked else 0.0)
        else:
            shares.append(_FUSED_TRAFFIC if is_fused[use.value] and use.value not in is_passed else 1.0)
    return shares
