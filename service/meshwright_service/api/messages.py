"""From the service's values to protocol buffers."""

import dataclasses
import json

from google.protobuf.timestamp_pb2 import Timestamp

from meshwright.events import (
    Evaluated,
    ExpertLoads,
    Notice,
    Output,
    Planned,
    Sampled,
    Saved,
    Scored,
    Started,
    Step,
    Tokenizing,
)
from meshwright.hardware.links import MeasuredLink
from meshwright.spec import JobPlan
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_service.api.plans import plan_message
from meshwright_service.jobs import NodeUse
from meshwright_service.scheduler import Wait
from meshwright_service.store import (
    EVERY_RANK,
    WAITING,
    Entry,
    Job,
    Mark,
    State,
    StateChange,
    StoredCheckpoint,
)

_STEP_FIELDS = tuple(pb.Step.DESCRIPTOR.fields_by_name)
_CHECKPOINT_FIELDS = tuple(pb.Checkpoint.DESCRIPTOR.fields_by_name)
_STATES = {state: pb.JobState.Value(f"JOB_STATE_{state.name}") for state in State}


def job_message(
    job: Job, with_spec: bool = True, result: str | None = None, wait: Wait | None = None
) -> pb.Job:
    return pb.Job(
        id=job.id,
        name=job.name,
        state=_STATES[job.state],
        ended=job.state.ended,
        reason=job.reason,
        reason_code=job.reason_code,
        step=job.step,
        total_steps=job.total_steps,
        loss=job.loss,
        eval_loss=job.eval_loss,
        attempt=job.attempt,
        mesh=[pb.MeshAxis(name=name, size=size) for name, size in job.mesh.items()],
        workers=[
            pb.Worker(rank=index, host=rank.host, pid=rank.pid)
            for index, rank in enumerate(job.ranks)
            if rank.pid is not None and not rank.exited
        ],
        checkpoint_directory=job.checkpoint_directory,
        spec_json=json.dumps(job.spec_to_submit) if with_spec else "",
        create_time=timestamp(job.created_at),
        kind=job.kind,
        mode=job.mode,
        traceback=job.traceback,
        result_json=result or "",
        plan=plan_message(job.plan) if with_spec and job.plan else None,
        force=job.force,
        priority=job.priority,
        hosts=job.spec["resources"]["hosts"],
        requested_hosts=job.full_spec["resources"]["hosts"],
        retries=job.recovery.retries,
        max_retries=job.spec["recovery"]["max_retries"],
        initial_eval_loss=job.initial_eval_loss,
        best_eval_loss=job.best_eval_loss,
        best_step=job.best_step,
        objective=job.objective,
        reward=job.reward,
        owner=job.owner,
        tags=job.tags,
        sweep=job.run.sweep if job.run else "",
        wait=_wait_message(wait) if wait and job.state in WAITING else None,
    )


def _wait_message(wait: Wait) -> pb.Wait:
    start = None if wait.start is None else timestamp(wait.start)
    return pb.Wait(held_by=wait.held_by.value, why=wait.why, start_time=start)


def state_value(state: State) -> pb.JobState.ValueType:
    return _STATES[state]


def event_message(entry: Entry) -> pb.JobEvent:
    message = pb.JobEvent(cursor=entry.cursor, time=timestamp(entry.time), attempt=entry.attempt)
    match event := entry.event:
        case StateChange():
            change = pb.StateChange(
                state=_STATES[event.state], reason=event.reason, reason_code=event.reason_code
            )
            message.state_change.CopyFrom(change)
        case Planned():
            message.plan.CopyFrom(plan_message(JobPlan.model_validate(event.plan)))
        case Tokenizing():
            message.tokenizing.CopyFrom(pb.Tokenizing(**dataclasses.asdict(event)))
        case Started():
            message.started.CopyFrom(pb.Started(step=event.step, is_borrowed=event.is_borrowed))
        case Step():
            message.step.CopyFrom(step_message(event))
        case Evaluated():
            message.evaluated.CopyFrom(evaluated_message(event))
        case Sampled():
            message.sampled.CopyFrom(sampled_message(event))
        case Scored():
            message.scored.CopyFrom(scored_message(event))
        case ExpertLoads():
            message.expert_loads.CopyFrom(loads_message(event))
        case Saved():
            message.checkpoint.CopyFrom(
                pb.Checkpoint(
                    step=event.step, path=event.path, bytes=event.bytes, is_best=event.best == event.step
                )
            )
        case Notice():
            message.notice = event.text
        case Output():
            message.output.CopyFrom(log_message(entry))
    return message


def log_message(entry: Entry, asked_rank: int = 0) -> pb.LogLine:
    assert isinstance(entry.event, Output | Mark)
    return pb.LogLine(
        cursor=entry.cursor,
        time=timestamp(entry.time),
        attempt=entry.attempt,
        rank=asked_rank if entry.rank == EVERY_RANK else entry.rank,
        text=entry.event.text,
    )


def step_message(step: Step) -> pb.Step:
    return pb.Step(**{name: getattr(step, name) for name in _STEP_FIELDS})


def evaluated_message(evaluated: Evaluated) -> pb.Evaluated:
    return pb.Evaluated(eval_loss=evaluated.eval_loss, metrics=evaluated.metrics)


def sampled_message(sampled: Sampled) -> pb.Sampled:
    return pb.Sampled(step=sampled.step, prompts=sampled.prompts, answers=sampled.answers)


def scored_message(scored: Scored) -> pb.Scored:
    message = pb.Scored(step=scored.step)
    for sample in scored.samples:
        scores = [pb.Score(name=name, value=value) for name, value in sample.scores.items()]
        message.samples.add(**vars(sample) | {"scores": scores})
    return message


def loads_message(loads: ExpertLoads) -> pb.ExpertLoads:
    rows = zip(loads.layers, loads.tokens, strict=True)
    return pb.ExpertLoads(step=loads.step, layers=[pb.LayerLoads(layer=n, tokens=row) for n, row in rows])


def checkpoint_message(checkpoint: StoredCheckpoint) -> pb.Checkpoint:
    return pb.Checkpoint(**{name: getattr(checkpoint, name) for name in _CHECKPOINT_FIELDS})


def node_message(use: NodeUse) -> pb.Node:
    node = use.node
    return pb.Node(
        id=node.id,
        host=node.host,
        accelerator=node.accelerator,
        chips=node.chips,
        free_chips=node.free_chips,
        cpu_hosts=node.cpus,
        free_cpu_hosts=node.free_cpus,
        slice=node.slice,
        topology=node.topology,
        job_ids=use.job_ids,
        avoided=node.avoided,
        draining=node.draining,
    )


def link_message(link: MeasuredLink) -> pb.MeasuredLink:
    return pb.MeasuredLink(**vars(link))


def timestamp(seconds: float) -> Timestamp:
    return Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))
