"""The choices that depend on a job's hardware, as far as they can be made without the planner."""

import math

from meshwright.hardware import cpu_has_bf16
from meshwright.spec.arithmetic import check_mesh
from meshwright.spec.divisors import divisors
from meshwright.spec.errors import InputError
from meshwright.spec.job import JobSpec, MeshSpec

_SMALL_BYTES = 2**30
_MOST_BF16_TERMS = 32


def resolve(spec: JobSpec, previous: JobSpec | None = None) -> JobSpec:
    """Makes each open choice in the plainest way, for a spec whose resources are resolved."""
    spec = carry_over(spec, previous)
    spec = spec.replace("parallelism", mesh=plain_mesh(spec))
    is_open = spec.training.remat == "auto" and not spec.script
    return spec.replace("training", remat="none") if is_open else spec


def carry_over(spec: JobSpec, previous: JobSpec | None = None) -> JobSpec:
    """Settles the precision, and leaves the rest open unless `previous` did the same work.

    `previous` is the resolved spec of the checkpoint that the job goes on from.
    """
    if spec.script:
        return spec
    precision = spec.training.precision
    if precision == "auto" and previous is not None:
        precision = previous.training.precision
    if precision == "auto" and spec.model:
        precision = "bf16" if spec.resources.chip.platform != "cpu" or cpu_has_bf16() else "f32"
    spec = spec.replace("training", precision=precision)
    if previous is None or not _same_work(spec, previous):
        return spec
    if spec.parallelism.mesh is not None and plain_mesh(spec) != previous.mesh:
        return spec
    before, training = previous.training, spec.training
    return spec.replace("parallelism", mesh=previous.mesh).replace(
        "training",
        remat=before.remat if training.remat == "auto" else training.remat,
        microbatch_size=training.microbatch_size or before.microbatch_size,
    )


def needs_plan(spec: JobSpec, previous: JobSpec | None = None) -> bool:
    """A plan takes seconds. A job goes without if it ran this way before, or is small and has its mesh."""
    spec = carry_over(spec, previous)
    if spec.script or (previous and _same_work(spec, previous) and _choices(spec) == _choices(previous)):
        return False
    is_laid_out = spec.parallelism.mesh is not None or spec.resources.devices == 1
    return not (is_laid_out and _is_small(resolve(spec)))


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


def _same_work(spec: JobSpec, previous: JobSpec) -> bool:
    def work(job: JobSpec) -> object:
        return (
            job.resources.model_dump(exclude={"min_hosts", "min_slices"}),
            job.task,
            job.data and job.data.sequence_length,
            job.parallelism.mode,
            job.training.batch_size,
            job.training.precision,
        )

    return work(spec) == work(previous)


def _choices(spec: JobSpec) -> object:
    return spec.parallelism.mesh, spec.training.remat, spec.training.microbatch_size


def _is_small(spec: JobSpec) -> bool:
    """By a count that errs high. Only the planner can tell a task's size."""
    if not (spec.model and spec.data):
        return False
    model, length = spec.model, spec.data.sequence_length
    rows = spec.training.batch_size // spec.mesh.batch_shards // spec.microbatches
    for_token = 8 * model.width + model.heads * (4 * model.head_width + 2 * length) + 5 * model.mlp_width
    return 24 * model.parameter_count + 4 * model.layers * rows * length * for_token < _SMALL_BYTES
