"""Groups the dimensions of a graph's values into classes that operations line up."""

from collections.abc import Hashable, Sequence
from typing import Any

from meshwright.planner.graph.nodes import Graph


class Sets:
    """Union-find. SciPy's takes five times as long, which shows on a model of many layers."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}

    def find(self, item: Hashable) -> Any:
        parents, root = self._parents, item
        while root in parents:
            root = parents[root]
        while item != root:
            parents[item], item = root, parents[item]
        return root

    def join(self, first: Hashable, second: Hashable) -> None:
        if (first := self.find(first)) != (second := self.find(second)):
            self._parents[second] = first


def dimension_classes(graph: Graph) -> list[tuple[Any, ...]]:
    """A class for each dimension of each value. Dimensions share one if a chain of operations aligns them.

    In a transformer the classes are the batch, the sequence, the width, the heads and so on.
    """
    sets = Sets()
    for op in graph.ops:
        first: dict[int, tuple[int, int]] = {}
        for use in (graph.uses[number] for number in op.operands + op.results):
            for dimension, label in enumerate(use.labels):
                if label is not None and op.sizes[label] > 1:
                    sets.join(first.setdefault(label, (use.value, dimension)), (use.value, dimension))
    return [
        tuple(
            sets.find((number, dimension)) if size > 1 else None for dimension, size in enumerate(value.sizes)
        )
        for number, value in enumerate(graph.values)
    ]


def successors(
    graph: Graph, inputs: Sequence[tuple[str, ...]], outputs: Sequence[tuple[str, ...]]
) -> dict[int, int]:
    """Maps each output that resembles an input, as updated weights and gradients do, to that input.

    `inputs` and `outputs` are pytree paths. Of several such inputs, the longest common path suffix wins.
    """
    classes = dimension_classes(graph)

    def likeness(value: int) -> Hashable:
        return graph.values[value].shape, graph.values[value].dtype, classes[value]

    free: dict[Hashable, list[int]] = {}
    for index, value in enumerate(graph.inputs):
        free.setdefault(likeness(value), []).append(index)
    found = {}
    for index, value in enumerate(graph.outputs):
        if any(classes[value]) and (alike := free.get(likeness(value))):
            found[index] = max(alike, key=lambda other: _shared_ending(inputs[other], outputs[index]))
            alike.remove(found[index])
    return found


def _shared_ending(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    # The first key is a position among the arguments or the results, and means nothing to the other side.
    pairs = list(zip(reversed(first[1:]), reversed(second[1:]), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
