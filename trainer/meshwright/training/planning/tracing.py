"""Traces a job's real step once, for the planner to cost on any mesh."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from meshwright.hardware import Machine
from meshwright.hardware.cpu import RUNTIME_BYTES
from meshwright.hardware.links import MeasuredLink
from meshwright.ops.attention import AttentionKernel
from meshwright.ops.attention.passes import ATTENTION
from meshwright.ops.experts import mosaic
from meshwright.ops.experts.declaration import MOSAIC
from meshwright.ops.experts.passes import EXPERTS
from meshwright.ops.experts.rounds import ROOM
from meshwright.ops.kernel import Kernel, choose, noting_uses
from meshwright.ops.pieces import count_pieces
from meshwright.ops.target import planning
from meshwright.planner.graph.accumulators import find_accumulators
from meshwright.planner.graph.conversion import read
from meshwright.planner.graph.jaxprs import pruned
from meshwright.planner.steps import Roles, StepCosts, StepEstimate, Variant
from meshwright.sharding import make_mesh
from meshwright.sharding.choose_layout import Chooser
from meshwright.spec import InputError, JobSpec, ResolvedJob
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.spec.meshes import sequence_shards, sums_gradients_in_f32, vocabulary_shards
from meshwright.task.definition import Task
from meshwright.training.kernels import attention_kernel
from meshwright.training.planning.links import with_measured_links
from meshwright.training.planning.sampling import Wave, largest_wave
from meshwright.training.program import Program

_HOST_BANDWIDTH = 16e9
"""Assumed: bytes a second between a chip and its host, with none of the time hidden."""


class TracedJob:
    """The step as a graph for each remat policy. It allocates nothing, and needs only one CPU device."""

    def __init__(self, spec: JobSpec, task: Task, links: Sequence[MeasuredLink] = ()) -> None:
        self._spec, self._task, self._links, self.traits = spec, task, links, task.traits
        self.can_offload = "offload" in task.traits.remat_policies and spec.resources.chip.platform != "cpu"
        # The planner needs two rows to tell which dimension is the batch.
        self._rows = max(spec.training.batch_size, 2 if task.traits.has_independent_rows else 1)
        self._first_remat = {"auto": "none", "offload": "full"}.get(spec.training.remat, spec.training.remat)
        self._uses: list[Kernel] = []
        self._programs = functools.cache(self._program)
        self._costs = functools.cache(self._trace)
        self.specs, self.allows = functools.cache(self._specs), functools.cache(self._allows)

    def of(self, spec: JobSpec) -> "TracedJob":
        """The same job on other hardware. It is traced again only if its batch size differs."""
        is_same = spec.training.batch_size == self._spec.training.batch_size
        return self if is_same else TracedJob(spec, self._task, self._links)

    def machine(self, spec: JobSpec) -> Machine:
        """The hardware of `spec`, with its links as they were measured."""
        return with_measured_links(machine_of(spec), spec, self._links)

    @property
    def unknown(self) -> list[str]:
        """The primitives that the planner has no rule for, unless they touch only single numbers."""
        graph = self._costs(self._first_remat).graph
        names = set()
        for op in graph.unknown:
            if any(graph.values[graph.uses[use].value].shape for use in op.operands + op.results):
                names.add(op.name)
        return sorted(names)

    def attention(self, mesh: MeshSpec) -> tuple[str | None, list[str]]:
        """The kernel's name, and the reasons that the step is slower than the chip allows."""
        return attention_kernel(self._programs(self._first_remat), self._uses_on(mesh))

    @property
    def useful_flops(self) -> float:
        """A step's FLOPs without remat: as the task declares them, or else as the planner counts them."""
        if self.traits.row_flops:
            return self._spec.training.batch_size * self.traits.row_flops(None)
        return self._costs("none").model_flops

    @property
    def changes_state(self) -> bool:
        """Whether the loss changes untrained state, which it would do once for each microbatch."""
        return not self.traits.has_independent_rows and self._costs(self._first_remat).changes_state

    def _allows(self, remat: str) -> bool:
        """Whether the task can be traced with this remat policy."""
        try:
            self._costs("full" if remat == "offload" else remat)
        except InputError:
            if remat == self._first_remat:
                raise
            return False
        return True

    @property
    def state_bytes(self) -> int:
        arrays = self._programs(self._first_remat).states.abstract.values()
        return sum(array.size * array.dtype.itemsize for array in arrays)

    def estimate(self, machine: Machine, mesh: MeshSpec, remat: str, microbatches: int) -> StepEstimate:
        """`offload` is `full` with the blocks' inputs in the host's memory."""
        is_offloaded = remat == "offload"
        variant = Variant(
            microbatches,
            sequence_shards(self._spec, mesh),
            is_offloaded,
            splits_vocabulary=vocabulary_shards(self._spec, mesh, microbatches) > 1,
            sums_in_f32=sums_gradients_in_f32(self._spec, mesh),
            pieces=self._pieces(mesh, remat, microbatches),
            counts_first=self.traits.needs_tallies_first and microbatches > 1,
            slowdowns=self._slowdowns(mesh, microbatches),
        )
        costs = self._costs("full" if is_offloaded else remat)
        estimate = costs.estimate(machine, mesh.sizes, self.specs(mesh), variant)
        copying = 2 * microbatches * estimate.carried_bytes / _HOST_BANDWIDTH if is_offloaded else 0
        memory = dict(estimate.memory)
        # Sampling comes between steps, so it adds only what it needs beyond the step's own memory.
        if wave := self.wave(machine, mesh, estimate):
            memory["sampling"] = max(0, state_bytes_in(estimate) + wave.bytes - estimate.peak_bytes)
        if machine.chip.platform == "cpu":  # The devices' memory is the process's.
            memory["runtime"] = RUNTIME_BYTES // machine.devices_per_host
        return dataclasses.replace(
            estimate, memory=memory, waiting_seconds=estimate.waiting_seconds + copying
        )

    def wave(self, machine: Machine, mesh: MeshSpec, estimate: StepEstimate) -> Wave | None:
        """None for a job that samples no answers."""
        if (sampling := self.traits.sampling) is None:
            return None
        program = self._programs(self._first_remat)
        free = (limit_of(machine) or math.inf) - state_bytes_in(estimate)
        return largest_wave(sampling, program.model_in(program.states.abstract), mesh, free)

    def _own_tokens(self, mesh: MeshSpec, microbatches: int) -> int:
        """A device's, in one microbatch of a job that has `data`."""
        assert self._spec.data is not None
        rows = self._spec.training.batch_size // mesh.batch_shards // microbatches
        return rows * self._spec.row_length // mesh.shards("sequence")

    def _pieces(self, mesh: MeshSpec, remat: str, microbatches: int) -> int:
        if not (self._spec.data and self.traits.mlp_width):
            return 1
        length = self._spec.row_length // mesh.shards("sequence")
        elements = self._own_tokens(mesh, microbatches) * self.traits.mlp_width / mesh.shards("mlp")
        return count_pieces(remat, elements, length // sequence_shards(self._spec, mesh))

    def _uses_on(self, mesh: MeshSpec) -> list[Kernel]:
        """The trace's kernels, with attention's as the mesh has it."""
        parts = mesh.shards("sequence") if self._costs(self._first_remat).splits_rows else 1
        return [
            x.on_split_rows(parts, mesh.shards("heads")) if isinstance(x, AttentionKernel) else x
            for x in self._uses
        ]

    def _slowdowns(self, mesh: MeshSpec, microbatches: int) -> dict[str, float]:
        """For `Variant.slowdowns`."""
        program, found = self._programs(self._first_remat), dict[str, float]()
        target = program.target(program.layout)
        for own, traced in zip(self._uses_on(mesh), self._uses, strict=True):
            chosen, _ = choose(target, own)
            if own != traced:
                found[ATTENTION] = choose(target, traced)[0].efficiency / chosen.efficiency
            if chosen is MOSAIC and (experts := self.traits.experts):
                rows, shards = self._own_tokens(mesh, microbatches) * experts.active, mesh.shards("experts")
                found[EXPERTS] = mosaic.work_ratio(rows, ROOM if shards > 1 else 1, experts.count // shards)
        return found

    def _specs(self, mesh: MeshSpec) -> dict[str, PartitionSpec]:
        """Raises `ValueError` if the task's rules cannot split its arrays on this mesh."""
        states = self._programs(self._first_remat).states
        chooser = Chooser(AbstractMesh(tuple(mesh.sizes.values()), tuple(mesh.sizes)), self._task.rules)
        return dict(zip(states.names, chooser.choose(states.model.leaves), strict=True))

    def _program(self, remat: str) -> Program:
        training = {"remat": remat, "microbatch_size": None, "batch_size": self._rows}
        spec = ResolvedJob.candidate(self._spec, MeshSpec(), **training)
        return Program(
            spec, make_mesh(**MeshSpec().all_sizes, devices=jax.local_devices(backend="cpu")[:1]), self._task
        )

    def _trace(self, remat: str) -> StepCosts:
        program = self._programs(remat)
        with planning(self._spec.resources.chip.platform, will_run=False), noting_uses() as uses:
            jaxpr = pruned(program.trace_step().jaxpr)
            graph = read(jaxpr, will_run=False)
        self._uses = self._uses or uses
        # The state is a dict, which JAX flattens in the order of its keys. The requests and the two
        # vectors of numbers come last.
        states, count = program.states, len(program.states.abstract)
        state = dict(zip(sorted(states.abstract), graph.inputs, strict=False))
        trained = [value for name, value in state.items() if name in states.trained]
        keys = [i for i, x in enumerate(graph.values) if x.shape == (self._rows,) and "key<" in str(x.dtype)]
        has_attention = any(isinstance(kernel, AttentionKernel) for kernel in uses)
        roles = Roles(
            frozen=[state[name] for name in states.frozen_models],
            parameters={name: state.pop(name) for name in states.names},
            trained=trained,
            optimizer=list(state.values()),
            batch=[*graph.inputs[count:-3], *keys[:1]],
            new_state=graph.outputs[:count],
            batches=self._rows // self._spec.training.batch_size,
            # A task's own code keeps whole rows, unless it is in auto mode and mixes them with `mw.attend`.
            splits_rows=self.traits.places_arrays
            or (self._spec.parallelism.mode == "auto" and has_attention),
        )
        return StepCosts(graph, roles, self.machine(self._spec), find_accumulators(jaxpr, graph))


def state_bytes_in(estimate: StepEstimate) -> int:
    return sum(estimate.memory.get(kind, 0) for kind in ("parameters", "optimizer", "frozen"))


def machine_of(spec: JobSpec) -> Machine:
    resources = spec.resources
    variables = {**os.environ, **spec.environment.variables}
    return Machine.of(
        resources.chip,
        resources.devices,
        resources.devices_per_host,
        resources.topology,
        resources.slices,
        environment=variables,
    )


def limit_of(machine: Machine) -> int | None:
    """A device's memory in bytes, if known. Each CPU host is assumed to have as much as this one."""
    limit, is_cpu = machine.memory_limit, machine.chip.platform == "cpu"
    return limit and limit * (machine.devices // machine.devices_per_host if is_cpu else 1)
