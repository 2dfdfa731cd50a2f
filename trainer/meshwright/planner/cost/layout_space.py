"""The layouts that a graph can have, as NumPy arrays.

Operations and values that gain nothing from different layouts form one *node*: a weight with its gradient
and moments, or a residual stream. A node has *slots*, the dimensions that it can be split along, and slot 0
leaves it whole. A layout gives each node one slot for each mesh axis.
"""

from dataclasses import dataclass

import numpy as np

from meshwright.planner.graph.dimensions import Sets
from meshwright.planner.graph.nodes import Graph, Kind, Op, Use

WHOLE, PARTIAL = -1, -2
"""These stand in for a split dimension when each device has the whole array, or a partial sum of it."""


class Space:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        values, ops, uses = graph.values, graph.ops, graph.uses
        # A member of a node is a value or an operation. Values are numbered first.
        sizes = [value.sizes for value in values] + [op.sizes for op in ops]
        nodes, slots = Sets(), Sets()
        for use in uses:
            member = len(values) + use.op
            if _binds(graph, ops[use.op], use) and nodes.find(member) != nodes.find(use.value):
                nodes.join(use.value, member)
                for dimension, label in enumerate(use.labels):
                    if sizes[use.value][dimension] > 1:
                        slots.join((use.value, dimension), (member, label))

        numbers: dict[int, int] = {}
        self.slot_sizes = np.ones(
            (len(sizes), 1 + max((sum(n > 1 for n in s) for s in sizes), default=0)), np.int64
        )
        places: list[dict[object, int]] = []
        # `runs_along[member, slot]` is the value's dimension, or the operation's label, that the slot splits.
        runs_along = np.full(self.slot_sizes.shape, WHOLE)
        member_node = np.zeros(len(sizes), np.int64)
        for member, own in enumerate(sizes):
            node = member_node[member] = numbers.setdefault(nodes.find(member), len(numbers))
            if node == len(places):
                places.append({})
            for index, size in enumerate(own):
                if size > 1:
                    slot = places[node].setdefault(slots.find((member, index)), len(places[node]) + 1)
                    runs_along[member, slot], self.slot_sizes[node, slot] = index, size
        self.slot_sizes = self.slot_sizes[: len(numbers)]
        self.value_node, self.op_node = member_node[: len(values)], member_node[len(values) :]
        self.value_dimension, self.op_label = runs_along[: len(values)], runs_along[len(values) :]

        self.value_bytes = np.array([value.bytes for value in values], float)
        self.use_op = np.array([use.op for use in uses], np.int64)
        self.use_value = np.array([use.value for use in uses], np.int64)
        self.is_result = np.array([use.is_result for use in uses], bool)
        # For each use and each slot of its operation, the dimension of the array that the slot splits.
        self.use_dimension = np.full((len(uses), self.slots), WHOLE)
        self.use_size = np.zeros((len(uses), self.slots), np.int64)
        labels = self.op_label.tolist()
        for number, use in enumerate(uses):
            for slot, label in enumerate(labels[use.op]):
                if label != WHOLE and label in use.labels:
                    dimension = self.use_dimension[number, slot] = use.labels.index(label)
                    self.use_size[number, slot] = values[use.value].sizes[dimension]
                elif label != WHOLE and use.is_result and ops[use.op].signature.sums:
                    self.use_dimension[number, slot] = PARTIAL
        is_same = (self.use_dimension == self.value_dimension[self.use_value]).all(axis=1)
        self.edges = np.flatnonzero(~is_same | (self.op_node[self.use_op] != self.value_node[self.use_value]))
        """The uses at which an array may have to move."""
        self.edge_op, self.edge_value = self.use_op[self.edges], self.use_value[self.edges]

    @property
    def nodes(self) -> int:
        return len(self.slot_sizes)

    @property
    def slots(self) -> int:
        return self.slot_sizes.shape[1]

    def whole(self, shape: tuple[int, ...]) -> "Choice":
        return Choice(self, shape, np.zeros((len(shape), self.nodes), np.int64))


def _binds(graph: Graph, op: Op, use: Use) -> bool:
    """Whether the operation has exactly the value's dimensions, so that the two can share a layout."""
    kind = op.signature.kind
    if kind in (Kind.HEAVY, Kind.LOOKUP) or (kind in (Kind.PASS, Kind.STORE) and not use.is_result):
        return False
    own = {
        label: size for label, size in zip(use.labels, graph.values[use.value].sizes, strict=True) if size > 1
    }
    return bool(own) and own == {label: size for label, size in enumerate(op.sizes) if size > 1}


@dataclass(frozen=True)
class Choice:
    """A layout of the whole graph on a mesh of `shape`."""

    space: Space
    shape: tuple[int, ...]
    slots: np.ndarray
    """`[axes, nodes]`."""

    @property
    def sizes(self) -> np.ndarray:
        return np.array(self.shape, np.int64)[:, None]

    def with_axis(self, axis: int, slots: np.ndarray | int) -> "Choice":
        changed = self.slots.copy()
        changed[axis] = slots
        return Choice(self.space, self.shape, changed)

    def ways(self, dimensions: np.ndarray) -> np.ndarray:
        """The number of shards of each array. `dimensions[axis, array]` is what that mesh axis splits."""
        return np.where(dimensions >= 0, self.sizes, 1).prod(axis=0)

    def of_values(self, values: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`[axes, values]`: the dimension that each axis splits."""
        space = self.space
        numbers = np.arange(len(space.value_node))[values]
        return space.value_dimension[numbers, self.slots[:, space.value_node[numbers]]]

    def of_ops(self) -> np.ndarray:
        """`[axes, operations]`: the label that each axis splits."""
        space = self.space
        return space.op_label[np.arange(len(space.op_node)), self.slots[:, space.op_node]]

    def of_uses(self, uses: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`[axes, uses]`: the dimension that each axis splits while the operation has the array."""
        space = self.space
        numbers = np.arange(len(space.use_op))[uses]
        slots = self.slots[:, space.op_node[space.use_op[numbers]]]
        is_uneven = space.use_size[numbers, slots] % self.sizes > 0
        return np.where(
            is_uneven, np.where(space.is_result[numbers], PARTIAL, WHOLE), space.use_dimension[numbers, slots]
        )

    def allowed(self, axis: int) -> np.ndarray:
        """`[nodes, slots]`: whether the axis divides each slot, after the other axes have split it."""
        taken = self.with_axis(axis, 0).slots[:, :, None] == np.arange(self.space.slots)
        ways = np.where(taken, self.sizes[:, :, None], 1).prod(axis=0) * self.shape[axis]
        allowed = (self.space.slot_sizes % ways == 0) & (self.shape[axis] > 1)
        allowed[:, 0] = True
        return allowed
