"""Plans a job in a worker, and tells the user what came of it."""

from collections.abc import Sequence

from meshwright.data.lengths import usual_length
from meshwright.events import FailureCode, Notice, Planned, Report
from meshwright.hardware.links import MeasuredLink
from meshwright.hub.pretrained import declared_type, settle_model, with_base
from meshwright.launch.planning import check_plannable
from meshwright.objectives import load_task
from meshwright.objectives.frozen import with_frozen_settled
from meshwright.spec import InputError, JobSpec, ResolvedJob, resolve
from meshwright.spec.default_choices import carry_over, needs_plan
from meshwright.spec.objective_checks import within_positions
from meshwright.task.definition import Task
from meshwright.task.entry import find_entry
from meshwright.training.optimizers import settle_optimizer
from meshwright.training.planning.plan import plan_job
from meshwright.worker.compiling import open_compiler, with_compiled_figures
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.prepare import Preparation
from meshwright.worker.rehearsal import rehearse, use_virtual_devices

_OPEN_LENGTH = (
    "This plan is for rows of {} tokens. Chats, pairs or prompts may get others: `meshwright data` shows the "
    "length, to give as data.sequence_length."
)


def report_plan(spec: JobSpec, compile: bool, report: Report, links: Sequence[MeasuredLink] = ()) -> None:
    """It reads no data. From a checkpoint it reads only the keys that `start_from` inherits."""
    check_plannable(spec)
    use_virtual_devices(spec)
    devices = open_compiler(spec) if compile else None  # A user's family may use JAX as it is imported.
    if spec.model:
        spec = with_frozen_settled(with_base(settle_model(spec)[0], declared_type))
    if spec.data and not spec.data.has_length:
        length = within_positions(spec, usual_length(spec))
        if not all(path.startswith("builtin:") or path.endswith(".txt") for _, path in spec.data.paths):
            report(Notice(_OPEN_LENGTH.format(length)))
        spec = spec.replace("data", sequence_length=length)
    task = load_task(spec)
    spec = settle_optimizer(spec, task)
    decision = plan_job(carry_over(spec), task, links)
    plan = with_compiled_figures(decision, task, devices) if devices else decision.plan
    report(Planned(plan.model_dump(mode="json")))


def try_out(
    preparation: Preparation, force: bool, report: Report, links: Sequence[MeasuredLink] = ()
) -> ResolvedJob:
    """Plans the job and rehearses the user's code, on no accelerator."""
    use_virtual_devices(spec := preparation.spec)
    if spec.script:
        find_entry("script", spec.script)
        return resolve(spec)
    job = settle(preparation, task := load_task(spec), force, report, links)
    if job.runs_user_code:
        rehearse(job, task)
    return job


def take_over_plan(preparation: Preparation) -> ResolvedJob:
    """For a job whose layout was planned for another. Only the optimizer's keys are left to check."""
    use_virtual_devices(spec := preparation.spec)
    return resolve(settle_optimizer(spec, load_task(spec), preparation.previous), preparation.previous)


def settle(
    preparation: Preparation, task: Task, force: bool, report: Report, links: Sequence[MeasuredLink] = ()
) -> ResolvedJob:
    """Makes the choices that need the task: the optimizer's keys, and the layout if it needs a plan."""
    previous = preparation.previous
    spec = settle_optimizer(preparation.spec, task, previous)
    if not needs_plan(spec, previous):
        return resolve(spec, previous)
    try:
        decision = plan_job(carry_over(spec, previous), task, links)
    except InputError:
        raise
    except Exception as error:
        # A task may be written for one mesh only. If it has a mistake, tracing it there will show that.
        if spec.task is None:
            raise
        # The message is not cut, since only a whole secret is found and redacted.
        reason = f"{type(error).__name__}: {error}"
        report(Notice(f"The task cannot be traced on one device, so it has no plan. {reason}"))
        return resolve(spec, previous)
    report(Planned(decision.plan.model_dump(mode="json")))
    if decision.refusal and not force:
        raise WorkerFailure(FailureCode.DOES_NOT_FIT, decision.refusal)
    return decision.spec
