"""The time and memory of a training step, on any mesh and in any number of microbatches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from jax.sharding import PartitionSpec

from meshwright.hardware import Machine
from meshwright.ops.attention.passes import ATTENTION
from meshwright.ops.experts.passes import EXPERTS
from meshwright.ops.loss import LOSS
from meshwright.planner.cost.collectives import KINDS, Moves, Network
from meshwright.planner.cost.estimate import EFFICIENCY, Costs
from meshwright.planner.cost.layout_space import WHOLE, Choice, Space
from meshwright.planner.cost.memory import early_casts, stacked_carries
from meshwright.planner.cost.propagation import Propagation
from meshwright.planner.graph.nodes import Graph
from meshwright.sharding.layout import names_in
from meshwright.spec.mesh_axes import MODEL_AXES
from meshwright.spec.plan import Traffic

# The share of collectives that no compute overlaps: a pass's first weights, and its last gradients.
_NEVER_HIDDEN = 0.1
# In the GPU compiler's schedules, that share is larger with experts, and some of `tensor`'s traffic hides.
_NEVER_HIDDEN_WITH_EXPERTS, _HIDDEN_OVER_MODEL_AXES = 0.24, 0.27
# The share of memory that is lost to the gaps between the compiler's buffers.
_GAPS, _GPU_GAPS = 0.03, 0.07
# To hide collectives, the GPU compiler keeps this many layers' unsharded gradients in flight.
_GRADIENTS_UNDER_WAY = 1.5
# It also delays products to overlap them with collectives, and so holds this many more gathered streams.
_STREAMS_UNDER_WAY = 5
# Through a whole step, published runs on H100s reach this share of the rate of a lone large kernel.
_GPU_SUSTAINED = 0.73


@dataclass(frozen=True)
class Roles:
    """What a step's inputs and outputs are, as values of its graph."""

    parameters: Mapping[str, int]
    trained: Sequence[int]
    optimizer: Sequence[int]
    batch: Sequence[int]
    new_state: Sequence[int]
    batches: int = 1
    """How many of the job's batches the trace holds. A trace needs two rows to find the row dimension."""
    splits_rows: bool = False
    """Whether a mesh may split the batch's second dimension too."""
    frozen: Sequence[int] = ()
    """Those of the `parameters` that are a reference's or a teacher's."""


@dataclass(frozen=True)
class Variant:
    """What the step does on one mesh that its trace for one device does not show."""

    microbatches: int = 1
    sequence_shards: int = 1
    """The number of parts that each saved residual stream is split into along the sequence."""
    is_offloaded: bool = False
    """Whether the saved residual streams are in the host's memory."""
    splits_vocabulary: bool = False
    """Whether the axes that split `embed` split the loss by vocabulary."""
    sums_in_f32: bool = False
    """Whether the gradients that the trace has in bf16 are f32."""
    pieces: int = 1
    """How many pieces the MLP takes a device's tokens in."""
    counts_first: bool = False
    """Whether a forward pass over all microbatches comes first, to count the experts' loads."""
    slowdowns: Mapping[str, float] = field(default_factory=dict)
    """How many times as long a kernel takes as in the trace, by the first word of its passes' names."""


@dataclass(frozen=True)
class StepEstimate:
    """The cost of one step on one device."""

    memory: dict[str, int]
    unsplit_bytes: int
    """The bytes of activations in which no row dimension was found. The compiler may yet split them."""
    carried_bytes: int
    """The bytes of the loop carries that are saved for the backward pass, on the device or the host."""
    compute_seconds: float
    waiting_seconds: float
    flops: float
    traffic: tuple[Traffic, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.waiting_seconds


class StepCosts:
    """Estimates a step on any mesh, from its graph for the whole batch on one device."""

    def __init__(self, graph: Graph, roles: Roles, machine: Machine, deferred: Collection[int]) -> None:
        self.graph, self._space, self._roles = graph, Space(graph), roles
        self._costs = Costs(self._space, machine, roles.new_state, deferred)
        self._propagation = Propagation(self._space, roles.batch, roles.splits_rows)
        self._has_rows, self.splits_rows = self._propagation.has_rows, roles.splits_rows
        self._early_casts = early_casts(graph) if machine.chip.platform == "tpu" else []
        self._gaps = _GPU_GAPS if machine.chip.platform == "gpu" else _GAPS
        self._by_batch = _depends_on(graph, roles.batch)
        uses = self._space.use_op[self._has_rows[self._space.use_value]]
        self._update = 1 + int(uses.max(initial=-1))
        """The first operation that runs once a step, and not once a microbatch."""
        self._is_sum = is_sum = self._by_batch & ~self._has_rows
        shapes = {graph.values[value].shape for value in roles.trained}
        self._is_gradient = is_sum & np.array([value.shape in shapes for value in graph.values])
        self._is_narrow_sum = is_sum & np.array([str(value.dtype) == "bfloat16" for value in graph.values])
        self._vocabulary = {
            number: cast(int, graph.uses[op.operands[1]].labels[0])
            for number, op in enumerate(graph.ops)
            if op.name.partition(" ")[0] == LOSS
        }
        self._kernels = np.array([op.name.partition(" ")[0] for op in graph.ops])
        self._is_in_pieces = np.array([op.is_in_pieces for op in graph.ops])
        space = self._space
        leaves_pieces = np.bincount(space.use_value, ~self._is_in_pieces[space.use_op], len(graph.values)) > 0
        self._is_a_piece = self._has_rows & ~leaves_pieces
        self._carries = [stack for stack in stacked_carries(graph) if self._has_rows[stack]]
        shapes = {graph.values[stack].shape for stack in self._carries}
        self._like_carries = [number for number, value in enumerate(graph.values) if value.shape in shapes]

    @property
    def changes_state(self) -> bool:
        """Whether the step gives a new value to any of the model's arrays that it does not train."""
        # An array that is returned as it came is the same value, in the same place among the outputs.
        untrained = set(self._roles.parameters.values()) - set(self._roles.trained)
        pairs = zip(self.graph.inputs, self._roles.new_state, strict=False)
        return any(old in untrained and new != old for old, new in pairs)

    @property
    def model_flops(self) -> float:
        """Those of the loss and its gradient, without what is recomputed and without the optimizer's."""
        counts = [number < self._update and not op.is_recomputed for number, op in enumerate(self.graph.ops)]
        flops = self._costs.flops * self._costs.scope_runs[self._costs.op_scope]
        return float(flops[counts].sum()) / self._roles.batches

    def estimate(
        self, machine: Machine, mesh: Mapping[str, int], specs: Mapping[str, PartitionSpec], variant: Variant
    ) -> StepEstimate:
        """`mesh` has each axis's size, in the mesh's order. `specs` has the layout of each parameter."""
        microbatches, shares = variant.microbatches, variant.microbatches * self._roles.batches
        space, costs, parameters = self._space, self._costs, self._roles.parameters
        pins = {axis: {parameters[name]: _dimension(specs[name], axis) for name in specs} for axis in mesh}
        losses = self._vocabulary if variant.splits_vocabulary else {}
        in_turn = self._propagation.choice(mesh, shares, pins, losses)
        at_once = Choice(space, tuple(mesh.values()), in_turn.slots[: len(mesh)])
        moves = Network(machine, at_once.shape).moves(at_once)
        repeats = np.where(np.arange(len(costs.flops)) < self._update, microbatches, 1)
        if variant.counts_first:
            repeats[: min(self._vocabulary)] *= 2
        runs = costs.scope_runs[costs.op_scope] * repeats
        op_seconds = costs.op_seconds(in_turn)
        for kernel, slowdown in variant.slowdowns.items():
            op_seconds[self._kernels == kernel] *= slowdown
        compute = np.bincount(costs.op_scope, op_seconds * runs, len(costs.scope_runs))
        compute /= _GPU_SUSTAINED if machine.chip.platform == "gpu" else 1
        is_counted = costs.counted(compute)
        runs, compute = runs * is_counted[costs.op_scope], compute * is_counted

        # Each microbatch sends only its own rows of an activation, but all of a weight.
        has_rows, pieces = self._has_rows[space.edge_value], np.where(self._is_in_pieces, variant.pieces, 1)
        parts = np.where(has_rows, shares * pieces[space.edge_op], 1)
        widening = np.where(self._is_narrow_sum, 2 if variant.sums_in_f32 else 1, 1)
        share = widening[space.edge_value] / parts
        counts = (runs * pieces)[space.edge_op] * costs.sending_edges(moves) * costs.edge_rate.min(axis=0)
        seconds = moves.seconds * counts * share / EFFICIENCY
        model_bits = sum(1 << index for index, axis in enumerate(mesh) if axis in MODEL_AXES)
        can_hide = (moves.axes & model_bits == 0) & ~has_rows & (machine.chip.platform != "cpu")
        hiding = can_hide * (1 - _NEVER_HIDDEN)
        if machine.chip.platform == "gpu":
            hiding = can_hide * (1 - _NEVER_HIDDEN_WITH_EXPERTS) if EXPERTS in self._kernels else hiding
            hiding = np.where(moves.axes & model_bits, _HIDDEN_OVER_MODEL_AXES, hiding)
        hidden = np.minimum(
            np.bincount(costs.edge_scope, (seconds * hiding).sum(axis=0), len(compute)), compute
        ).sum()
        # Where attention trades an operand's sequence for its heads, the new array replaces the old one.
        is_traded = (self._kernels == ATTENTION)[space.edge_op] & (moves.axes[KINDS.index("all-to-all")] > 0)
        sizes = costs.lifetimes.sizes(
            in_turn, moves.copy_bytes * share * ~(is_traded & ~space.is_result[space.edges])
        )
        sizes[: len(widening)] *= widening / np.where(self._is_a_piece, variant.pieces, 1)
        stream = max((sizes[x] / self.graph.values[x].shape[0] for x in self._carries), default=0)
        # A stack that is smaller than the carries is split already, so the sequence does not split it.
        sizes[[x for x in self._like_carries if sizes[x] in sizes[self._carries]]] /= variant.sequence_shards
        carried_bytes = round(sizes[self._carries].sum())
        if variant.is_offloaded:
            sizes[self._carries] = 0
        is_under_way = self._is_sum[space.edge_value] & (machine.chip.platform == "gpu")
        under_way = np.bincount(costs.edge_scope, moves.copy_bytes * share * is_under_way, len(compute))
        under_way = under_way / [len(scope.block_inputs) or 1 for scope in self.graph.scopes]
        streams = _STREAMS_UNDER_WAY * stream / variant.pieces if variant.sequence_shards > 1 else 0
        in_loops = _GRADIENTS_UNDER_WAY * under_way + streams
        memory, unsplit_bytes = self._memory(sizes, at_once, microbatches, in_loops)
        return StepEstimate(
            memory=memory,
            unsplit_bytes=unsplit_bytes,
            carried_bytes=carried_bytes,
            compute_seconds=float(compute.sum()),
            waiting_seconds=float(seconds.sum() - hidden),
            flops=float(costs.flops / in_turn.ways(in_turn.of_ops()) @ runs),
            traffic=_traffic(list(mesh), moves, counts, moves.bytes * counts * share, seconds),
        )

    def _memory(
        self, sizes: np.ndarray, at_once: Choice, microbatches: int, in_loops: np.ndarray
    ) -> tuple[dict[str, int], int]:
        """`in_loops` has, for each scope, the bytes that it holds beside the graph's own."""
        lifetimes, roles = self._costs.lifetimes, self._roles
        stored = lifetimes.value_bytes(at_once)
        sizes[list(roles.batch)] = stored[list(roles.batch)]
        profile = lifetimes.profile(sizes)
        sums = stored[list(roles.trained)].sum() if microbatches > 1 else 0
        profile[: self._update] += sums
        for early in self._early_casts:
            profile[early.start : early.end] += early.share * stored[early.stack]
        for scope, size in zip(self.graph.scopes[1:], in_loops[1:], strict=True):
            profile[scope.start : scope.end] += size
        moment = int(profile.argmax())
        held = (sizes * lifetimes.held_at(moment))[: len(stored)]
        memory = {
            "parameters": held[list(roles.parameters.values())].sum(),
            "optimizer": held[list(roles.optimizer)].sum(),
            "gradients": held[self._is_gradient].sum() + (sums if moment < self._update else 0),
            "activations": held[self._by_batch & ~self._is_gradient].sum(),
        }
        gaps = self._gaps * (profile[moment] - memory["parameters"] - memory["optimizer"])
        memory["temporaries"] = profile[moment] + gaps - sum(memory.values())
        if roles.frozen:
            frozen = held[list(roles.frozen)].sum()
            memory = {"parameters": memory.pop("parameters") - frozen, "frozen": frozen} | memory
        unsplit = held[self._by_batch & ~self._is_gradient & ~self._has_rows].sum()
        return {kind: round(size) for kind, size in memory.items()}, round(unsplit)


def _dimension(spec: PartitionSpec, axis: str) -> int:
    return next((index for index, part in enumerate(spec) if axis in names_in(part)), WHOLE)


def _depends_on(graph: Graph, sources: Sequence[int]) -> np.ndarray:
    depends = np.zeros(len(graph.values), bool)
    depends[list(sources)] = True
    for op in graph.ops:
        if depends[graph.operands_of(op)].any():
            depends[graph.results_of(op)] = True
    return depends


def _traffic(
    names: list[str], moves: Moves, counts: np.ndarray, sent: np.ndarray, seconds: np.ndarray
) -> tuple[Traffic, ...]:
    found = []
    for kind, name in enumerate(KINDS):
        for bits in np.unique(moves.axes[kind]).tolist():
            if bits and (count := round(counts[edges := moves.axes[kind] == bits].sum())):
                axes = tuple(axis for index, axis in enumerate(names) if bits >> index & 1)
                size, time = round(sent[kind, edges].sum()), float(seconds[kind, edges].sum())
                found.append(Traffic(kind=name, axes=axes, count=count, bytes=size, seconds=time))
    return tuple(sorted(found, key=lambda traffic: -traffic.seconds))
