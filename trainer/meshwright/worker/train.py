"""A worker that runs a job, from joining its group to leaving it."""

import contextlib
import os
import traceback

import jax
from jax.experimental import multihost_utils

from meshwright.checkpoint.finite import NotFiniteError
from meshwright.compile_cache.by_hlo import dropping_failed_programs, is_xla_error
from meshwright.data import open_splits
from meshwright.data.tokenizing import Share
from meshwright.events import Event, FailureCode, Finished, Notice, Prepared, Report
from meshwright.events.progress import Stage, mark, note_process
from meshwright.hardware.rdma import tcp_notice
from meshwright.launch import Assignment
from meshwright.objectives import load_task
from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec
from meshwright.spec.accelerators import platform_here
from meshwright.spec.resolved import open_keys
from meshwright.storage import reaching
from meshwright.training.kernels import WrongKernelError, describe_kernels, kernel_uses, prove_kernels
from meshwright.training.placement_event import placement
from meshwright.training.program import Program
from meshwright.training.run import run_attempt
from meshwright.worker.channel import Channel
from meshwright.worker.claiming import agree_on_job, claim_directory
from meshwright.worker.data_lease import note_finished
from meshwright.worker.devices import open_devices
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.held_chips import wait_for_chips
from meshwright.worker.host_capacity import allow_pinned_memory, check_room
from meshwright.worker.planning import settle
from meshwright.worker.prepare import check_start, checkpoint_directory, newest_start, open_inputs, prepare
from meshwright.worker.script import run_script
from meshwright.worker.tensorboard import also_to_tensorboard

# A ValueError with another status, such as INVALID_ARGUMENT, may be the user's mistake.
_RUNTIME_STATUSES = "UNKNOWN|INTERNAL|UNAVAILABLE|ABORTED|CANCELLED|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"


def train(spec: JobSpec, assignment: Assignment, channel: Channel) -> None:
    platform = platform_here(spec.resources)
    if platform == "gpu":
        allow_pinned_memory()
    with reaching("checkpoint.directory"):
        last_claim = 0 if spec.script else checkpoint_directory(spec).highest()
    mark(Stage.JOINING)
    held = wait_for_chips(platform)
    try:
        _use_compile_cache(assignment.compile_cache)
        _in_group(open_devices(spec, assignment.group), assignment, last_claim, channel)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_xla_error(error, _RUNTIME_STATUSES):
            raise
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            remat = "" if spec.training.remat in ("full", "offload") else ", set training.remat to full,"
            remedy = "Use" if spec.script else f"Lower training.microbatch_size{remat} or use"
            message = f"The devices are out of memory. {remedy} more devices. XLA said: {error}"
            if held:  # The job may fit once that process has gone, so this is retried.
                raise WorkerFailure(FailureCode.WORKER_ERROR, f"{held}. {message}") from error
            raise WorkerFailure(FailureCode.OUT_OF_MEMORY, message) from error
        # This is also how another rank's death shows, so it is never blamed on the user's code.
        traceback.print_exc()
        raise WorkerFailure(FailureCode.WORKER_ERROR, f"JaxRuntimeError: {error}") from error


@dropping_failed_programs()
def _in_group(spec: JobSpec, assignment: Assignment, last_claim: int, channel: Channel) -> None:
    note_process(jax.process_index())
    mark(Stage.LOADING)

    def report(event: Event) -> None:
        if jax.process_index() == 0:
            channel.report(event)

    is_gpu = spec.resources.chip.platform == "gpu"
    if is_gpu and (notice := tcp_notice(jax.process_count(), jax.device_count(), os.environ)):
        report(Notice(notice))
    try:
        finished = (
            run_script(spec, report) if spec.script else _train(spec, assignment, last_claim, channel, report)
        )
    except NotFiniteError as error:
        _wait_for_lead()
        raise WorkerFailure(FailureCode.NOT_FINITE, str(error)) from None
    _wait_for_lead()
    if not finished.stopped:
        note_finished(spec)
    channel.beat()
    channel.report(finished)
    jax.distributed.shutdown()


def _train(
    spec: JobSpec, assignment: Assignment, last_claim: int, channel: Channel, report: Report
) -> Finished:
    share = Share(jax.process_index(), jax.process_count(), report=report)
    # A job that an earlier release prepared may leave open the keys that were added since.
    if assignment.is_prepared and not open_keys(spec):
        spec = spec.with_family()
        splits, task = open_splits(spec, share), load_task(spec)
        preparation = check_start(newest_start(spec, assignment.from_step), spec, splits)
        spec = preparation.spec
    else:
        spec, splits = open_inputs(spec, share, assignment.from_step)
        task, preparation = load_task(spec), prepare(spec, splits, assignment.from_step)
        # Only the lead's plan counts, but a host that waited for it might time out.
        spec = settle(preparation, task, assignment.force, report, assignment.links)
        for note in preparation.notes:
            report(Notice(note))
    job, start = agree_on_job(spec, splits, preparation.start)
    if job.objective.frozen_models != spec.objective.frozen_models:  # As where the hosts' CPUs differ.
        task = load_task(job)
    report(Prepared(job.document()))
    program = Program(job, make_mesh(**job.mesh.all_sizes), task)
    _prove_kernels(program, report)
    check_room(program, checkpoint_directory(job), start, assignment.force, report)
    # Every check comes first, since the claim shuts out an attempt that is still running.
    claim, start = claim_directory(job, splits, start, assignment, last_claim, channel.held, report)
    report(placement(program))
    is_lead = jax.process_index() == 0
    with also_to_tensorboard(report, claim) if is_lead else contextlib.nullcontext(report) as tell:
        steps = (assignment.logged_step, assignment.until_step)
        return run_attempt(program, splits, claim, start, tell, channel.wants_to_stop, *steps)


def _prove_kernels(program: Program, report: Report) -> None:
    is_accelerator = program.spec.resources.chip.platform != "cpu"
    uses = kernel_uses(program) if is_accelerator or not program.spec.runs_user_code else []
    if is_accelerator:
        mark(Stage.LOADING, part=1)
        try:
            prove_kernels(program, uses)
        except WrongKernelError as error:
            raise WorkerFailure(FailureCode.WRONG_KERNEL, str(error)) from None
    if line := describe_kernels(program, uses):
        report(Notice(line))


def _wait_for_lead() -> None:
    """The lead commits the last checkpoint, and a rank that reported its end sooner could get it killed."""
    multihost_utils.sync_global_devices("committed")


def _use_compile_cache(folder: str | None) -> None:
    if folder and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
