"""From a job with open choices to its plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.hardware.links import MeasuredLink
from meshwright.planner.report import size_text
from meshwright.planner.steps import StepEstimate
from meshwright.spec import InputError, JobPlan, JobSpec, ResolvedJob
from meshwright.spec.mesh_axes import MODEL_AXES
from meshwright.spec.meshes import check_batch
from meshwright.spec.plan import Alternative
from meshwright.task.definition import Task
from meshwright.training.planning.advice import smallest_request
from meshwright.training.planning.candidates import ASSUMED_BYTES, Candidate, candidates
from meshwright.training.planning.links import planned_links
from meshwright.training.planning.tracing import TracedJob, limit_of, machine_of, state_bytes_in

DOUBT = 0.1
"""Within this share of the limit, on either side, only the compiler can tell whether a job fits."""

GPU_RANGE = (0.75, 1.3)
"""The published runs on H100s in docs/reference/benchmarks.md take these multiples of the estimate."""

_MOST_ALTERNATIVES = 4


@dataclass(frozen=True)
class Decision:
    spec: ResolvedJob
    plan: JobPlan
    refusal: str | None
    """Why the job should not run, if it is beyond doubt that it cannot fit."""


def plan_job(spec: JobSpec, task: Task, links: Sequence[MeasuredLink] = ()) -> Decision:
    """`spec` has its resources and its precision resolved. Only the `links` that apply to it are used."""
    traced, limit = TracedJob(spec, task, links), limit_of(machine_of(spec))
    if not (ranked := candidates(traced, spec)):
        check_batch(spec, spec.resources.devices)
        raise InputError(
            "Task.rules: they divide the arrays on no mesh of this hardware. Give parallelism.mesh."
        )
    best, *others = ranked
    estimate, resources, notes, refusal = best.estimate, spec.resources, [], None
    needs = f"needs about {size_text(estimate.peak_bytes)} a device, and each {resources.accelerator} has"
    state = state_bytes_in(estimate)
    # The compiler may split what the planner counts as whole, so only the rest can justify a refusal.
    unsplit = 0 if task.traits.places_arrays else estimate.unsplit_bytes
    at_least = state if traced.unknown else estimate.peak_bytes - unsplit
    if limit is None:
        notes.append(
            f"This GPU's memory is not known, so the choices assume {size_text(ASSUMED_BYTES)}. Name the "
            "chip in resources.accelerator to have the fit checked."
        )
    elif state > limit or at_least > (1 + DOUBT) * limit:
        notes.append(smallest_request(traced, spec))
        refusal = f"The job {needs} {size_text(limit)}. {notes[-1]} To run it anyway, use --force."
    elif estimate.peak_bytes > (1 - DOUBT) * limit:
        notes.append(
            f"The job {needs} {size_text(limit)}. The estimate is not sure enough to refuse it or to promise "
            "that it fits. `meshwright plan --compile` asks the compiler."
        )
        if estimate.peak_bytes > limit:
            notes.append(smallest_request(traced, spec))
    is_over = limit is not None and estimate.peak_bytes > limit
    if is_over and traced.changes_state and not spec.training.microbatch_size:
        notes.append(
            "The loss changes the model's state, and would do so once for each microbatch, so none were "
            "tried. If that suits the task, give training.microbatch_size."
        )
    kernel, reasons = traced.attention(best.mesh)
    notes += [*reasons, *task.traits.plan_notes]
    if wave := traced.wave(machine_of(spec), best.mesh, estimate):
        notes.append(
            f"Between steps, answering {min(wave.prompts, spec.training.batch_size)} prompts at once takes "
            f"{size_text(wave.bytes)} a device, for the KV cache and working memory."
        )
    if traced.unknown:
        notes.append(f"These operations are counted as whole on every device: {', '.join(traced.unknown)}.")
    rows = spec.training.batch_size // best.mesh.batch_shards
    if best.changes_loss:
        notes.append(
            f"To fit, the loss sees {best.microbatch_size} of a device's {rows} rows at a time. That changes "
            "what depends on the whole batch, such as batch norm or a contrastive loss."
        )
    counted_on = planned_links(machine_of(spec), spec, links)
    if any(link.over_tcp for link in counted_on):
        notes.append(
            "The last check found that the hosts talk over TCP, and the plan allows for that. Once they have "
            "RDMA, run `meshwright check --cluster` again."
        )

    shown = others[:_MOST_ALTERNATIVES]
    fastest = min(ranked, key=lambda way: way.estimate.seconds)
    if fastest is not best and fastest not in shown:
        shown.append(fastest)
    tokens = spec.training.batch_size * spec.row_length if spec.data else 0
    useful = traced.useful_flops
    peak, is_gpu = resources.chip.peak_flops, resources.chip.platform == "gpu"
    plan = JobPlan(
        **_setup(best, limit),
        accelerator=resources.chip.name,
        devices=resources.devices,
        limit_bytes=limit,
        memory=estimate.memory,
        compute_seconds=estimate.compute_seconds,
        waiting_seconds=estimate.waiting_seconds,
        flops=estimate.flops,
        mfu=useful / (estimate.seconds * peak * resources.devices) if peak and useful else None,
        tokens_per_second=tokens / estimate.seconds or None,
        total_seconds=estimate.seconds * spec.steps,
        collectives=estimate.traffic,
        alternatives=tuple(Alternative(**_setup(way, limit), why=_why(way, best, limit)) for way in shown),
        notes=tuple(notes),
        attention_kernel=kernel,
        precision=spec.training.precision,
        fastest_step_seconds=estimate.seconds * GPU_RANGE[0] if is_gpu else None,
        slowest_step_seconds=estimate.seconds * GPU_RANGE[1] if is_gpu else None,
        links=tuple(counted_on),
        sampling_bytes=wave and wave.bytes,
    )
    size = spec.training.microbatch_size
    # A microbatch size would also cut the last evaluation batch, which each device may hold whole.
    if not size and (best.microbatch_size < rows or task.traits.has_independent_rows):
        size = best.microbatch_size
    job = ResolvedJob.candidate(spec, best.mesh, remat=best.remat, microbatch_size=size)
    return Decision(job, plan, refusal)


def _setup(way: Candidate, limit: int | None) -> dict[str, Any]:
    estimate = way.estimate
    return {
        "mesh": way.mesh.sizes,
        "remat": way.remat,
        "microbatch_size": way.microbatch_size,
        "fits": limit is None or estimate.peak_bytes <= limit,
        "peak_bytes": estimate.peak_bytes,
        "step_seconds": estimate.seconds,
        "collective_bytes": sum(traffic.bytes for traffic in estimate.traffic),
    }


def _why(way: Candidate, best: Candidate, limit: int | None) -> str:
    its, ours = way.estimate, best.estimate
    if limit is not None and its.peak_bytes > limit:
        return f"it needs {size_text(its.peak_bytes - limit)} more than a device has"
    if its.seconds < ours.seconds:
        is_partial = way.changes_loss and not best.changes_loss
        flaw = "the loss would see only part of the batch" if is_partial else "too near the limit"
        return f"{1 - its.seconds / ours.seconds:.1%} quicker, but {flaw}"
    if way.remat == "offload" and best.remat != "offload":
        reason = "it waits for copies to the host and back"
    elif its.waiting_seconds - ours.waiting_seconds > its.compute_seconds - ours.compute_seconds:
        axis = max(way.mesh.sizes, key=lambda axis: _seconds_over(its, axis) - _seconds_over(ours, axis))
        reason = f"it waits longer on collectives over {axis}"
    elif way.remat != best.remat and its.flops > 1.001 * ours.flops:
        reason = "it computes more of the forward pass twice"
    elif its.flops > 1.001 * ours.flops:
        reason = "devices repeat each other's work"
    else:
        reason = "each device reads and writes more memory"
    return f"{its.seconds / ours.seconds - 1:.1%} slower: {reason}"


def _seconds_over(estimate: StepEstimate, axis: str) -> float:
    """Collectives over `tensor` hardly overlap with compute, so they weigh more."""
    seconds = sum(traffic.seconds for traffic in estimate.traffic if axis in traffic.axes)
    return seconds * (10 if axis in MODEL_AXES else 1)
