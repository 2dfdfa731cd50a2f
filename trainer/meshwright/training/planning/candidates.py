"""The ways to run a job on its hardware, best first."""

import bisect
import functools
import math
from dataclasses import dataclass

from meshwright.planner.steps import StepEstimate
from meshwright.schema.divisors import divisors
from meshwright.sharding.layout import names_in
from meshwright.spec import InputError, JobSpec
from meshwright.spec.mesh_axes import MODEL_AXES, MeshSpec
from meshwright.spec.meshes import possible_meshes
from meshwright.training.planning.mesh_search import search_meshes
from meshwright.training.planning.tracing import TracedJob, limit_of

HEADROOM = 0.95
"""Estimates err, so a candidate that needs more than this share of the limit is chosen only if all do."""

ASSUMED_BYTES = 14 * 2**30
"""The memory that the choices assume for a GPU whose memory is not known."""

_MESHES_TO_REFINE = 2
# A CPU multiplies this many tokens at its full rate, and adding up an adapter's gradients takes no time.
_CPU_ADAPTER_TOKENS = 1024
# Where a microbatch is cut to its longest row, or skipped, small ones waste less.
_UNEVEN_ROWS_TOKENS = 8192


@dataclass(frozen=True)
class Candidate:
    mesh: MeshSpec
    remat: str
    microbatch_size: int
    estimate: StepEstimate
    changes_loss: bool
    """Microbatches that a task did not ask for may change what it computes, so they are ranked last."""


def candidates(traced: TracedJob, spec: JobSpec) -> list[Candidate]:
    """Best first, with at most one candidate for each mesh and remat policy that the search has tried."""
    machine, training = traced.machine(spec), spec.training
    may_split = traced.traits.has_independent_rows or training.microbatch_size
    room = HEADROOM * (limit_of(machine) or ASSUMED_BYTES)

    def useful_sizes(mesh: MeshSpec) -> list[int]:
        """The microbatch sizes, up to the one above which more rows would only take more memory."""
        sizes = divisors(training.batch_size // mesh.batch_shards)
        is_cpu = machine.chip.platform == "cpu"
        if spec.data and (traced.traits.has_uneven_rows or (traced.traits.adapters and is_cpu)):
            enough = (
                (_CPU_ADAPTER_TOKENS if is_cpu else _UNEVEN_ROWS_TOKENS)
                * mesh.shards("sequence")
                / spec.row_length
            )
            return sizes[: bisect.bisect_left(sizes, enough) + 1]
        return sizes

    def largest_microbatch(mesh: MeshSpec, remat: str) -> Candidate:
        rows, (*sizes, most) = training.batch_size // mesh.batch_shards, useful_sizes(mesh)

        @functools.cache
        def at(size: int) -> Candidate:
            estimate = traced.estimate(machine, mesh, remat, rows // size)
            return Candidate(mesh, remat, size, estimate, changes_loss=size < rows and not may_split)

        def is_over(size: int) -> bool:
            return at(size).estimate.peak_bytes > room

        if training.microbatch_size or traced.changes_state:
            return at(rows // spec.microbatches_for(rows))
        if not is_over(most):
            return at(most)
        if is_over(1):  # The sum of the microbatches' gradients can take more than they save.
            return min(at(rows), at(1), key=lambda candidate: candidate.estimate.peak_bytes)
        return at(sizes[bisect.bisect_left(sizes, True, key=is_over) - 1])

    def is_roomy(way: Candidate) -> bool:
        return way.microbatch_size >= useful_sizes(way.mesh)[-1] and way.estimate.peak_bytes <= room

    def rank(way: Candidate) -> tuple[float, bool, float]:
        return max(way.estimate.peak_bytes, room), way.changes_loss, way.estimate.seconds

    found: list[Candidate] = []
    first_policies = ("none", "full") if training.remat == "auto" else (training.remat,)

    def rank_mesh(mesh: MeshSpec) -> tuple[float, bool, float]:
        before = len(found)
        for remat in filter(traced.allows, first_policies if _suits(traced, spec, mesh) else ()):
            found.append(largest_microbatch(mesh, remat))
            if is_roomy(found[-1]):
                break
        return min(map(rank, found[before:]), default=(math.inf, True, math.inf))

    search_meshes(possible_meshes(spec), rank_mesh)
    meshes = list(dict.fromkeys(way.mesh for way in found))
    found.sort(key=rank)
    if not found or training.remat != "auto" or (found[0].remat == "none" and is_roomy(found[0])):
        return found
    # Each policy takes a trace, so the finer ones are tried only where they can help.
    finer = [remat for remat in traced.traits.remat_policies if remat not in ("full", "offload")]
    fitting = [way.mesh for way in found if way.remat == "full" and way.estimate.peak_bytes <= room]
    for mesh in fitting[:_MESHES_TO_REFINE]:
        found += [largest_microbatch(mesh, remat) for remat in finer]
    if found[0].estimate.peak_bytes > room and traced.can_offload and limit_of(machine):
        # A host's memory is not known. It is taken to have as much for each chip as the chip has.
        ways = (largest_microbatch(mesh, "offload") for mesh in meshes)
        found += [way for way in ways if way.estimate.carried_bytes <= room]
    return sorted(found, key=rank)


def _suits(traced: TracedJob, spec: JobSpec, mesh: MeshSpec) -> bool:
    """A task's rules may not divide by a mesh, or may have no use for `tensor`."""
    is_given = spec.parallelism.mesh is not None
    try:
        specs = traced.specs(mesh)
    except ValueError as error:
        if is_given:
            raise InputError(f"parallelism.mesh: {error}") from None
        return False
    used = {axis for layout in specs.values() for part in layout for axis in names_in(part)}
    return is_given or all(mesh.sizes[axis] == 1 or axis in used for axis in MODEL_AXES)
