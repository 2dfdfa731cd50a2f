"""The choices that depend on a job's hardware, as far as they can be made without the planner."""

from meshwright.families import Family
from meshwright.hardware import cpu_has_bf16
from meshwright.spec.changes import FREE_MODEL_KEYS, changed_model_keys
from meshwright.spec.frozen import FROZEN_KEYS
from meshwright.spec.job import JobSpec
from meshwright.spec.meshes import plain_mesh
from meshwright.spec.objective import ObjectiveSpec
from meshwright.spec.resolved import ResolvedJob
from meshwright.spec.validation import check_precision

_SMALL_BYTES = 2**30


def resolve(spec: JobSpec, previous: JobSpec | None = None) -> ResolvedJob:
    """Chooses the precision, mesh and remat policy without the planner. The resources must be resolved."""
    spec = carry_over(spec, previous)
    if spec.training.remat == "auto" and not spec.script:
        return ResolvedJob.candidate(spec, plain_mesh(spec), remat="none")
    return ResolvedJob.candidate(spec, plain_mesh(spec))


def carry_over(spec: JobSpec, previous: JobSpec | None = None) -> JobSpec:
    """Chooses the precision. If `previous` did the same work, it also takes over that job's layout.

    `previous` is the job of the checkpoint that this one goes on from.
    """
    if spec.script:
        return spec
    precision = spec.training.precision
    if precision == "auto" and previous is not None:
        precision = previous.training.precision
    if precision == "auto" and spec.model:
        precision = "bf16" if spec.resources.chip.platform != "cpu" or cpu_has_bf16() else "f32"
    spec = spec.replace("training", precision=precision)
    check_precision(spec)
    if previous is None or not same_work(previous, spec):
        return spec
    if spec.parallelism.mesh is not None and plain_mesh(spec) != previous.parallelism.mesh:
        return spec
    before, training = previous.training, spec.training
    return spec.replace("parallelism", mesh=previous.parallelism.mesh).replace(
        "training",
        remat=before.remat if training.remat == "auto" else training.remat,
        microbatch_size=training.microbatch_size or before.microbatch_size,
    )


def needs_plan(spec: JobSpec, previous: JobSpec | None = None) -> bool:
    """A plan takes seconds. A job goes without if it ran this way before, or is small and has its mesh."""
    spec = carry_over(spec, previous)
    if spec.script or (previous and same_work(previous, spec) and _choices(spec) == _choices(previous)):
        return False
    is_laid_out = spec.parallelism.mesh is not None or spec.resources.devices == 1
    return not (is_laid_out and _is_small(resolve(spec)))


def same_work(before: JobSpec, after: JobSpec) -> bool:
    """Whether `after` runs the same step on the same hardware, so that the layout of `before` suits it.

    A key that `after` leaves open counts as unchanged. So do the sizes that an elastic job may shrink to.
    """
    # Until a model's sizes are read, the place that they come from stands for them.
    if set(changed_model_keys(before, after)) - (FREE_MODEL_KEYS if after.known_model else {"dropout"}):
        return False

    def work(job: JobSpec) -> object:
        return (
            job.resources.model_dump(exclude={"min_hosts", "min_slices"}),
            job.task,
            _shaping_keys(job.objective),
            job.data and job.data.sequence_length if after.data and after.data.has_length else bool(job.data),
            job.parallelism.mode,
            job.training.batch_size,
            job.training.ema_decay is None,
        )

    return work(before) == work(after) and after.training.precision in ("auto", before.training.precision)


def _shaping_keys(objective: ObjectiveSpec) -> object:
    """A frozen model cannot change. A float such as `beta` changes no size, unless it drops the reference."""
    keys = {key: value for key, value in objective if key not in FROZEN_KEYS}
    return objective.needs_reference, {k: v for k, v in keys.items() if isinstance(v, int | str)}


def _choices(spec: JobSpec) -> object:
    return spec.parallelism.mesh, spec.training.remat, spec.training.microbatch_size


def _is_small(spec: ResolvedJob) -> bool:
    """Whether a generous estimate of its memory is small. Only the planner can tell that of a user's code."""
    if spec.runs_user_code or not (spec.known_model and spec.data):
        return False
    return sum(_generous_bytes(spec, model) for model in spec.known_models.values()) < _SMALL_BYTES


def _generous_bytes(spec: ResolvedJob, model: Family) -> int:
    length = spec.row_length
    rows = spec.training.batch_size // spec.mesh.batch_shards // spec.microbatches
    for_token = 8 * model.width + model.heads * (4 * model.head_width + 2 * length) + 5 * model.mlp_width
    if experts := model.experts:
        for_token += (experts.active + experts.shared) * (
            3 * model.width + 5 * (experts.width or model.mlp_width)
        )
    for_weight = 24 + 4 * bool(spec.training.ema_decay) + 4 * spec.objective.needs_reference
    return for_weight * model.parameter_count + 4 * model.layers * rows * length * for_token
