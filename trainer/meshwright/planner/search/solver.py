"""An integer program that chooses the layout along one mesh axis, while the other axes stay fixed."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from meshwright.planner.cost.estimate import EFFICIENCY, Costs
from meshwright.planner.cost.layout_space import Choice, Space

_MOST_NODES = 400
# Every host must find the same plan, so the solver is limited by work and never by time.
_OPTIONS = {"mip_rel_gap": 2e-3, "node_limit": 200}
_SCALE = 1e4
# Storing an argument costs this share of the time to read it, so ties go to the layout that stores least.
_STORAGE_COST = 0.01

Terms = dict[int, float]
"""A linear expression: the coefficient of each variable, by its index."""


def node_groups(space: Space) -> np.ndarray:
    """A group number for each node. In a large graph, nodes with like neighbours share a group and a layout.

    That makes a hundred unrolled layers as quick to solve as a few.
    """
    if (space.slot_sizes.max(axis=1) > 1).sum() <= _MOST_NODES:
        return np.arange(space.nodes)
    ops, edges = space.graph.ops, space.edges
    own: list[set[Hashable]] = [set() for _ in range(space.nodes)]
    for op, node in zip(ops, space.op_node.tolist(), strict=True):
        own[node].add((op.name, op.scope, op.signature.flops))
    groups = _numbered(
        (frozenset(names), sizes.tobytes()) for names, sizes in zip(own, space.slot_sizes, strict=True)
    )
    tables = np.hstack([space.use_dimension[edges], space.value_dimension[space.edge_value]])
    ways = _numbered(zip(map(np.ndarray.tobytes, tables), space.is_result[edges].tolist(), strict=True))
    ends = space.op_node[space.edge_op].tolist(), space.value_node[space.edge_value].tolist()
    for _ in range(2):
        near: list[set[Hashable]] = [{number} for number in groups]
        for way, op_node, value_node in zip(ways, *ends, strict=True):
            near[op_node].add((way, 0, groups[value_node]))
            near[value_node].add((way, 1, groups[op_node]))
        groups = _numbered(map(frozenset, near))
    return np.array(groups)


def _numbered(items: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


class AxisProblem:
    """The integer program. A slot is a dimension that a node can be split along, or 0 for no split.

    There is a variable for each slot of a group of nodes, and one for each pair of slots along an edge.
    """

    def __init__(self, costs: Costs, groups: np.ndarray, choice: Choice, axis: int) -> None:
        self._costs, self._groups, self._choice, self._axis = costs, groups, choice, axis
        space = costs.space
        self._count = 0
        self._rows: list[tuple[Terms, float, float]] = []
        self._spent: dict[int, Terms] = collections.defaultdict(lambda: collections.defaultdict(float))
        self._pairs: dict[tuple[int, int], dict[tuple[int, int], int]] = {}

        allowed = np.ones((groups.max() + 1, space.slots), bool)
        np.logical_and.at(allowed, groups, choice.allowed(axis))
        self._slots = [{slot: self._new() for slot in np.flatnonzero(row).tolist()} for row in allowed]
        self._integers = self._count
        self._rows += [(dict.fromkeys(slots.values(), 1.0), 1, 1) for slots in self._slots]

        self._trials = [choice.with_axis(axis, slot) for slot in range(space.slots)]
        network = costs.network(choice.shape)
        self._moves = {
            (s, t): network.moves(self._trials[s], self._trials[t])
            for s, t in itertools.product(np.flatnonzero(allowed.any(axis=0)).tolist(), repeat=2)
        }
        ends = groups[space.op_node[space.edge_op]], groups[space.value_node[space.edge_value]]
        self._ends = list(zip(ends[0].tolist(), ends[1].tolist(), strict=True))
        self._add_compute()
        self._add_storage()
        self._add_collectives()
        self._unit = max(costs.estimate(choice).seconds, 1e-12) / _SCALE
        self._add_branches()
        self._excess = self._new()

    def limit_memory(self, moment: int, limit: float) -> None:
        """Adds a soft memory limit at `moment`, so that a program that cannot fit comes as near as it can."""
        space, lifetimes = self._costs.space, self._costs.lifetimes
        values, edges, ops = np.split(
            lifetimes.held_at(moment), np.cumsum([len(space.value_node), len(space.edges)])
        )
        terms: Terms = collections.defaultdict(float, {self._excess: -1.0})
        for slot, trial in enumerate(self._trials):
            held = np.bincount(
                self._groups[space.value_node], values * lifetimes.value_bytes(trial), len(self._slots)
            )
            held += np.bincount(
                self._groups[space.op_node], ops * lifetimes.scratch_bytes(trial), len(self._slots)
            )
            for group in np.flatnonzero(held).tolist():
                if slot in self._slots[group]:
                    terms[self._slots[group][slot]] += held[group] / limit
        for edge in np.flatnonzero(edges).tolist():
            for slots, variable in self._pair(*self._ends[edge]).items():
                terms[variable] += self._moves[slots].copy_bytes[edge] / limit
        self._rows.append((terms, -np.inf, 0.999))

    def solve(self) -> Choice:
        from scipy import optimize, sparse  # Slow to import, and planning a job needs none of it.

        objective = np.zeros(self._count)
        objective[list(self._spent[0])] = np.array(list(self._spent[0].values())) / self._unit
        objective[self._excess] = 1e4 * _SCALE
        terms, lower, upper = zip(*self._rows, strict=True)
        matrix = sparse.csr_array(
            (
                [factor for row in terms for factor in row.values()],
                [variable for row in terms for variable in row],
                np.cumsum([0, *map(len, terms)]),
            ),
            shape=(len(terms), self._count),
        )
        constraint = optimize.LinearConstraint(matrix, lower, upper)
        # Without a memory limit, the linear relaxation's solution is nearly always integral already.
        found = optimize.milp(objective, constraints=constraint).x
        if found is None or np.abs(found - found.round())[: self._integers].max() > 1e-6:
            is_integer = np.arange(self._count) < self._integers
            found = optimize.milp(
                objective, integrality=is_integer, constraints=constraint, options=dict(_OPTIONS)
            ).x
        if found is None:
            return self._choice
        best = np.array([max(slots, key=lambda slot: found[slots[slot]]) for slots in self._slots])
        return self._choice.with_axis(self._axis, best[self._groups])

    def _new(self) -> int:
        self._count += 1
        return self._count - 1

    def _pair(self, first: int, second: int) -> dict[tuple[int, int], int]:
        """For each pair of slots, the variable that is 1 when the groups `first` and `second` take them."""
        if (pair := self._pairs.get((first, second))) is not None:
            return pair
        left, right = self._slots[first], self._slots[second]
        if first == second:
            pair = {(slot, slot): variable for slot, variable in left.items()}
        elif (second, first) in self._pairs:
            pair = {(s, t): variable for (t, s), variable in self._pairs[second, first].items()}
        elif len(left) == 1 or len(right) == 1:
            pair = {(s, t): left[s] if len(right) == 1 else right[t] for s in left for t in right}
        else:
            pair = {(s, t): self._new() for s in left for t in right}
            self._rows += [({x: -1.0} | {pair[s, t]: 1.0 for t in right}, 0, 0) for s, x in left.items()]
            self._rows += [({x: -1.0} | {pair[s, t]: 1.0 for s in left}, 0, 0) for t, x in right.items()]
        self._pairs[first, second] = pair
        return pair

    def _add_compute(self) -> None:
        costs, count = self._costs, len(self._slots)
        places = np.array(costs.accounts)[costs.op_scope] * count + self._groups[costs.space.op_node]
        for slot, trial in enumerate(self._trials):
            seconds = np.bincount(places, costs.op_seconds(trial) * costs.scope_runs[costs.op_scope])
            for place in np.flatnonzero(seconds).tolist():
                account, group = divmod(place, count)
                if slot in self._slots[group]:
                    self._spent[account][self._slots[group][slot]] += seconds[place]

    def _add_storage(self) -> None:
        space, price = self._costs.space, _STORAGE_COST / self._costs.machine.memory_bandwidth
        given = np.array([*space.graph.inputs, *space.graph.constants], np.int64)
        groups = self._groups[space.value_node[given]].tolist()
        for slot, trial in enumerate(self._trials):
            held = space.value_bytes[given] / trial.ways(trial.of_values(given))
            for group, size in zip(groups, held.tolist(), strict=True):
                if slot in self._slots[group]:
                    self._spent[0][self._slots[group][slot]] += size * price

    def _add_collectives(self) -> None:
        costs = self._costs
        runs = costs.edge_rate * costs.scope_runs[costs.edge_scope] / EFFICIENCY
        seconds = {key: (moves.seconds * runs).sum(axis=0).tolist() for key, moves in self._moves.items()}
        identity = {key: moves.identity.tolist() for key, moves in self._moves.items()}
        causes: dict[tuple[int, int], list[tuple[int, int, float]]] = collections.defaultdict(list)
        for edge, share in enumerate(costs.edge_share.tolist()):
            for slots, variable in self._pair(*self._ends[edge]).items():
                if cost := seconds[slots][edge]:
                    causes[share, identity[slots][edge]].append((edge, variable, cost))
        either: dict[frozenset[frozenset[int]], int] = {}
        for found in causes.values():
            by_edge = itertools.groupby(found, key=lambda cause: cause[0])
            triggers = frozenset(frozenset(variable for _, variable, _ in group) for _, group in by_edge)
            if len(triggers) == 1:
                variables: Sequence[int] = sorted(*triggers)
            else:  # The collective runs once, if any of these edges needs it.
                if triggers not in either:
                    shared = either[triggers] = self._new()
                    self._rows += [
                        ({shared: -1.0} | dict.fromkeys(t, 1.0), -np.inf, 0)
                        for t in sorted(map(sorted, triggers))
                    ]
                variables = [either[triggers]]
            for variable in variables:
                self._spent[costs.accounts[costs.edge_scope[found[0][0]]]][variable] += found[0][2]

    def _add_branches(self) -> None:
        costs = self._costs
        for first, branches in sorted(costs.rivals.items(), reverse=True):
            slowest = self._new()
            self._spent[costs.accounts[costs.space.graph.scopes[first].parent]][slowest] = self._unit
            for branch in branches:
                terms = {variable: seconds / self._unit for variable, seconds in self._spent[branch].items()}
                self._rows.append((terms | {slowest: -1.0}, -np.inf, 0))
