"""Which meshes a job can run on, and what a mesh splits beyond the weights and the batch."""

import math
from collections.abc import Iterator, Mapping

from meshwright.families import Family
from meshwright.schema.divisors import divisors, nearest
from meshwright.schema.errors import InputError, one_of
from meshwright.spec.job import JobSpec
from meshwright.spec.mesh_axes import (
    BATCH_AXES,
    CROSS_SLICE_AXIS,
    MESH_AXES,
    MODEL_AXES,
    TOKEN_AXES,
    MeshSpec,
    axes_splitting,
)

_MOST_BF16_TERMS = 32
# Where a mesh does not divide these logical axes, they are replicated.
_NEVER_CHECKED = ("vocab", "kv_heads")
_SEARCH_ORDER = (*MODEL_AXES[::-1], *TOKEN_AXES, *BATCH_AXES[::-1])


def check_given_mesh(spec: JobSpec, mesh: MeshSpec) -> None:
    """Checks the job's own mesh, as far as that is possible before the number of devices is known."""
    if list(mesh.sizes.values()).count(-1) > 1:
        raise InputError("parallelism.mesh: only one axis may be -1. Give the others a size.")
    check_mesh(spec, MeshSpec(**{axis: abs(size) for axis, size in mesh.sizes.items()}))


def check_mesh(spec: JobSpec, mesh: MeshSpec) -> None:
    """Raises `InputError` unless the model and the batch can be split over the mesh."""
    checked: dict[str, int] = {}
    for axis, size in reversed(mesh.sizes.items()):
        if size > 1 and (reason := _has_no_use(spec, axis)):
            raise InputError(f"parallelism.mesh.{axis}: {reason}. Use 1.")
        to_divide = _sizes_in_job(spec, axis, checked)
        for label, whole in to_divide.items():
            if whole % size:
                working = nearest(divisors(math.gcd(*to_divide.values())), size)
                raise InputError(
                    f"parallelism.mesh.{axis}: {size} does not divide {label} ({whole}). "
                    f"Use {one_of(working)}."
                )
        checked[axis] = size
    check_batch(spec, mesh.batch_shards, mesh)


def check_batch(spec: JobSpec, shards: int, mesh: MeshSpec = MeshSpec()) -> None:  # noqa: B008 (frozen)
    axes = [name for name in BATCH_AXES if name in mesh.sizes]
    if (batch := spec.training.batch_size) % shards and not spec.script:
        below = batch // shards * shards
        raise InputError(
            f"training.batch_size: {batch} rows cannot be split over {shards} devices (the mesh's "
            f"{' times its '.join(axes)}). Use {one_of(n for n in (below, below + shards) if n)}."
        )


def _has_no_use(spec: JobSpec, axis: str) -> str | None:
    """Why the job's model cannot be split over an optional axis, if it cannot."""
    if spec.known_model is None:
        return None
    if "experts" in MESH_AXES[axis].splits and not spec.known_model.sizes_of(["experts"]):
        return "the model has no experts"
    for key, model in spec.known_models.items():
        if axis in TOKEN_AXES and (parts := model.architecture().whole_row_mixers()):
            owner = "" if key == "model" else f" of {key}"
            return f"the mixer {type(parts[0]).__name__}{owner} needs whole rows"
    return None


def _sizes_in_job(spec: JobSpec, axis: str, others: Mapping[str, int]) -> dict[str, int]:
    sizes = {}
    for key, model in spec.known_models.items():
        for label, size in sizes_to_divide(model, axis, others).items():
            sizes[label if key == "model" else f"{label.removeprefix('model.')} of {key}"] = size
    if axis in TOKEN_AXES and spec.data and spec.data.has_length:
        sizes["data.sequence_length"] = spec.data.sequence_length
    return sizes


def _common_size(spec: JobSpec, logical: str) -> int:
    """The most parts that a logical axis can be split into, in the model and the frozen ones. 0 for any."""
    return math.gcd(*(size for x in spec.known_models.values() for size in x.sizes_of([logical]).values()))


def sizes_to_divide(model: Family | None, axis: str, others: Mapping[str, int] = {}) -> dict[str, int]:
    """The model's sizes that a mesh axis must divide, by label, once the axes in `others` have split them."""
    sizes = {}
    for logical in MESH_AXES[axis].splits:
        if model and logical not in _NEVER_CHECKED:
            sharing = {name: size for name, size in others.items() if logical in MESH_AXES[name].splits}
            sharing = {name: size for name, size in sharing.items() if size > 1}
            for label, size in model.sizes_of([logical]).items():
                sizes[" / ".join([label, *sharing])] = size // math.prod(sharing.values())
    return sizes


def possible_meshes(spec: JobSpec) -> list[MeshSpec]:
    """All that divide the model and the batch, with the least model parallelism and the most FSDP first."""
    return list(_meshes(spec)) if spec.parallelism.mesh is None else [plain_mesh(spec)]


def _meshes(spec: JobSpec) -> Iterator[MeshSpec]:
    # Each axis's sizes are looked up once, since a large job has a thousand meshes.
    wholes = {axis: _whole_sizes(spec, axis) for axis in MESH_AXES}

    def having(chosen: dict[str, int]) -> Iterator[MeshSpec]:
        axis = next(name for name in _SEARCH_ORDER if name not in chosen)
        left = spec.resources.devices // math.prod(chosen.values())
        if axis in BATCH_AXES and not spec.script and spec.training.batch_size % left:
            return
        if axis == CROSS_SLICE_AXIS:
            yield MeshSpec(**chosen, **{axis: left})
            return
        shares = (
            whole // math.gcd(whole, math.prod(chosen.get(name, 1) for name in axes_splitting(logical)))
            for logical, whole in wholes[axis].items()
        )
        is_largest_first = axis in BATCH_AXES and not MESH_AXES[axis].is_optional
        for size in sorted(
            divisors(math.gcd(left // spec.resources.slices, *shares)), reverse=is_largest_first
        ):
            yield from having(chosen | {axis: size})

    return having({})


def _whole_sizes(spec: JobSpec, axis: str) -> dict[str, int]:
    """For each logical axis, what a chosen size of a mesh axis must divide. 0 stands for anything."""
    row, model = MESH_AXES[axis], spec.known_model
    # Outside auto mode, a user's own code must be written for a split model. It gets no optional axis.
    is_closed = not spec.model and axis in MODEL_AXES and spec.parallelism.mode != "auto"
    if is_closed or (row.is_optional and (not model or _has_no_use(spec, axis))):
        return dict.fromkeys(row.splits, 1)
    checked = (logical for logical in row.splits if model and logical not in _NEVER_CHECKED)
    wholes = {logical: _common_size(spec, logical) for logical in checked}
    if axis in TOKEN_AXES and spec.data:
        wholes["sequence"] = spec.data.sequence_length if spec.data.has_length else 1
    return wholes


def plain_mesh(spec: JobSpec) -> MeshSpec:
    """The job's own mesh, checked and with -1 filled in. Without one, the first of `possible_meshes`."""
    resources = spec.resources
    devices, slices = resources.devices, resources.slices
    # Where no mesh divides the batch, the check below says so.
    mesh = spec.parallelism.mesh or next(_meshes(spec), MeshSpec(**{CROSS_SLICE_AXIS: devices}))
    fixed = abs(math.prod(mesh.sizes.values()))
    sizes = {axis: max(devices // fixed, 1) if size == -1 else size for axis, size in mesh.sizes.items()}
    if (product := math.prod(sizes.values())) != devices:
        shape = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
        raise InputError(
            f"parallelism.mesh: {shape} is {product} devices, but the job has {devices} (hosts: "
            f"{resources.hosts}, devices_per_host: {resources.devices_per_host}). Use sizes that multiply "
            f"to {devices}, such as {{{CROSS_SLICE_AXIS}: {devices}}}, or leave the mesh out."
        )
    if sizes[CROSS_SLICE_AXIS] % slices:
        raise InputError(
            f"parallelism.mesh.{CROSS_SLICE_AXIS}: only this axis crosses slices, so it must be a multiple "
            f"of resources.slices. Use {slices}."
        )
    mesh = MeshSpec(**sizes)
    check_mesh(spec, mesh)
    return mesh


def sequence_shards(spec: JobSpec, mesh: MeshSpec) -> int:
    """Into how many parts the axes that split heads also split the residual stream's sequence.

    XLA's CPU backend has no reduce-scatter, so there the split would send more. On TPUs it is untested.
    """
    if not (spec.model and spec.data) or spec.resources.chip.platform != "gpu":
        return 1
    shards = mesh.shards("heads")
    return 1 if spec.row_length % (mesh.shards("sequence") * shards) else shards


def vocabulary_shards(spec: JobSpec, mesh: MeshSpec, microbatches: int) -> int:
    """Into how many parts the axes that split `embed` split the output table by vocabulary, in the loss.

    The devices then gather each other's tokens in place of the table, which pays where the tokens are fewer.
    """
    if not ((model := spec.known_model) and spec.data) or spec.resources.chip.platform != "gpu":
        return 1
    shards = mesh.shards("embed")
    if _common_size(spec, "embed") % shards:
        return 1
    rows = spec.training.batch_size // (mesh.batch_shards * mesh.shards("sequence") // shards) // microbatches
    return shards if rows * spec.row_length * mesh.shards("vocab") <= model.vocab_size else 1


def sums_gradients_in_f32(spec: JobSpec, mesh: MeshSpec) -> bool:
    """A ring rounds its sum at every device. In bf16 that errs by 0.7% on 32, and grows as sqrt(devices)."""
    is_narrow = spec.resources.chip.platform == "gpu" and spec.training.computes_in_bf16
    return is_narrow and mesh.batch_shards * mesh.shards("sequence") > _MOST_BF16_TERMS
