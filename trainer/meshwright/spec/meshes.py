"""Which meshes a job can run on, and what a mesh splits beyond the weights and the batch."""

import math

from meshwright.schema.divisors import divisors, nearest
from meshwright.schema.errors import InputError, one_of
from meshwright.spec.job import JobSpec
from meshwright.spec.mesh_axes import MeshSpec

_MOST_BF16_TERMS = 32


def check_given_mesh(spec: JobSpec, mesh: MeshSpec) -> None:
    """Checks the job's own mesh, as far as that is possible before the number of devices is known."""
    if list(mesh.sizes.values()).count(-1) > 1:
        raise InputError("parallelism.mesh: only one axis may be -1. Give the others a size.")
    check_mesh(spec, MeshSpec(**{axis: abs(size) for axis, size in mesh.sizes.items()}))


def check_mesh(spec: JobSpec, mesh: MeshSpec) -> None:
    """Whether the model and the batch can be split over a mesh.

    The vocabulary and the KV heads are not checked: where `tensor` does not divide them, they are replicated.
    """
    model = spec.known_model
    for axis, keys in {"tensor": ("heads", "mlp_width"), "fsdp": ("width",)}.items() if model else ():
        size = mesh.sizes[axis]
        for key in keys:
            if getattr(model, key) % size:
                working = divisors(math.gcd(*(getattr(model, key) for key in keys)))
                raise InputError(
                    f"parallelism.mesh.{axis}: {size} does not divide model.{key} ({getattr(model, key)}). "
                    f"Use {one_of(nearest(working, size))}."
                )
    batch, shards = spec.training.batch_size, mesh.batch_shards
    if batch % shards and not spec.script:
        below = batch // shards * shards
        raise InputError(
            f"training.batch_size: {batch} rows cannot be split over {shards} devices (the mesh's data "
            f"times its fsdp). Use {one_of(size for size in (below, below + shards) if size)}."
        )


def possible_meshes(spec: JobSpec) -> list[MeshSpec]:
    """All that divide the model and the batch, with the least `tensor` and then the most `fsdp` first."""
    if spec.parallelism.mesh is not None:
        return [plain_mesh(spec)]
    devices, slices = spec.resources.devices, spec.resources.slices
    least, most = _tensor_bounds(spec, devices, slices)
    return [
        MeshSpec(data=devices // tensor // fsdp, fsdp=fsdp, tensor=tensor)
        for tensor in divisors(most)
        if tensor % least == 0
        for fsdp in reversed(divisors(_most_fsdp(spec, devices // slices // tensor)))
    ]


def _tensor_bounds(spec: JobSpec, devices: int, slices: int) -> tuple[int, int]:
    """`tensor` must be a multiple of the first, for the batch to divide, and a divisor of the second."""
    least = 1 if spec.script else devices // math.gcd(devices, spec.training.batch_size)
    if model := spec.known_model:
        return least, math.gcd(devices // slices, model.heads, model.mlp_width)
    return least, devices // slices if spec.model or spec.parallelism.mode == "auto" else 1


def _most_fsdp(spec: JobSpec, devices: int) -> int:
    return math.gcd(devices, spec.known_model.width if spec.known_model else 0)


def plain_mesh(spec: JobSpec) -> MeshSpec:
    """The job's own mesh, checked and with -1 filled in. Without one, FSDP as far as it goes."""
    resources = spec.resources
    devices, slices = resources.devices, resources.slices
    if spec.parallelism.mesh is None:
        least, most = _tensor_bounds(spec, devices, slices)
        tensor = 1 if most % least else least  # Where no mesh suits, the check below says why.
        fsdp = _most_fsdp(spec, devices // slices // tensor)
        sizes = MeshSpec(data=devices // tensor // fsdp, fsdp=fsdp, tensor=tensor).sizes
    else:
        sizes = spec.parallelism.mesh.sizes
        fixed = abs(math.prod(sizes.values()))
        sizes = {axis: max(devices // fixed, 1) if size == -1 else size for axis, size in sizes.items()}
    if (product := math.prod(sizes.values())) != devices:
        shape = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
        raise InputError(
            f"parallelism.mesh: {shape} is {product} devices, but the job has {devices} (hosts: "
            f"{resources.hosts}, devices_per_host: {resources.devices_per_host}). Use sizes that multiply "
            f"to {devices}, such as {{data: {devices}}}, or leave the mesh out."
        )
    if sizes["data"] % slices:
        raise InputError(
            f"parallelism.mesh.data: only this axis crosses slices, so it must be a multiple of "
            f"resources.slices. Use {slices}."
        )
    mesh = MeshSpec(**sizes)
    check_mesh(spec, mesh)
    return mesh


def sequence_shards(spec: JobSpec, mesh: MeshSpec) -> int:
    """The ways that `tensor` splits the residual stream along the sequence.

    XLA's CPU backend has no reduce-scatter, so there it would send more. It is not checked on TPUs.
    """
    if not (spec.model and spec.data) or spec.resources.chip.platform != "gpu":
        return 1
    return 1 if spec.data.sequence_length % mesh.tensor else mesh.tensor


def vocabulary_shards(spec: JobSpec, mesh: MeshSpec, microbatches: int) -> int:
    """The ways that `fsdp` splits the output table by vocabulary in the loss.

    The devices then gather each other's tokens in place of the table, which pays where the tokens are fewer.
    """
    if (
        not (spec.model and spec.data)
        or spec.resources.chip.platform != "gpu"
        or spec.model.width % mesh.fsdp
    ):
        return 1
    tokens = spec.training.batch_size // mesh.data // microbatches * spec.data.sequence_length
    return mesh.fsdp if tokens * mesh.tensor <= spec.model.vocab_size else 1


def sums_gradients_in_f32(spec: JobSpec, mesh: MeshSpec) -> bool:
    """A ring rounds its sum at every device. In bf16 the error is 0.7% over 32, and grows as their root."""
    is_narrow = spec.resources.chip.platform == "gpu" and spec.training.precision == "bf16"
    return is_narrow and mesh.batch_shards > _MOST_BF16_TERMS
