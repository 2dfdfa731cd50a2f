"""The choices that depend on a job's hardware, as far as they can be made without the planner."""

from meshwright.hardware import cpu_has_bf16
from meshwright.spec.job import JobSpec
from meshwright.spec.meshes import plain_mesh

_SMALL_BYTES = 2**30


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
