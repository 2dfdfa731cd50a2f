"""From protocol buffers to the client's values."""

import json
from datetime import UTC
from typing import Any

from meshwright.events import (
    Evaluated,
    ExpertLoads,
    Notice,
    Sampled,
    Scored,
    ScoredSample,
    Started,
    Step,
    Tokenizing,
)
from meshwright_client.plans import Plan
from meshwright_client.values import (
    Checkpoint,
    JobEvent,
    JobStatus,
    LogLine,
    MeasuredLink,
    Node,
    StateChange,
    Wait,
    Worker,
)
from meshwright_protos.v1 import jobs_pb2 as pb

_STATES: dict[int, str] = {
    number: name.removeprefix("JOB_STATE_").lower() for name, number in pb.JobState.items() if number
}


def status_of(job: pb.Job) -> JobStatus:
    return JobStatus(
        id=job.id,
        name=job.name,
        state=state_of(job.state),
        ended=job.ended,
        step=job.step,
        total_steps=job.total_steps,
        loss=job.loss if job.HasField("loss") else None,
        eval_loss=job.eval_loss if job.HasField("eval_loss") else None,
        attempt=job.attempt,
        mesh={axis.name: axis.size for axis in job.mesh} or None,
        reason=job.reason or None,
        reason_code=job.reason_code or None,
        workers=tuple(Worker(worker.rank, worker.host, worker.pid) for worker in job.workers),
        checkpoint_directory=job.checkpoint_directory or None,
        created_at=job.create_time.ToDatetime(UTC),
        kind=job.kind,
        mode=job.mode,
        traceback=job.traceback or None,
        result=json.loads(job.result_json or "null"),
        plan=plan_of(job.plan) if job.HasField("plan") else None,
        force=job.force,
        priority=job.priority,
        hosts=job.hosts,
        requested_hosts=job.requested_hosts,
        retries=job.retries,
        max_retries=job.max_retries,
        initial_eval_loss=job.initial_eval_loss if job.HasField("initial_eval_loss") else None,
        best_eval_loss=job.best_eval_loss if job.HasField("best_eval_loss") else None,
        best_step=job.best_step if job.HasField("best_step") else None,
        owner=job.owner,
        tags=tuple(job.tags),
        sweep=job.sweep or None,
        wait=_wait_of(job.wait) if job.HasField("wait") else None,
        objective=job.objective or None,
        reward=job.reward if job.HasField("reward") else None,
    )


def _wait_of(wait: pb.Wait) -> Wait:
    return Wait(
        wait.held_by, wait.why, wait.start_time.ToDatetime(UTC) if wait.HasField("start_time") else None
    )


def state_of(state: int) -> str:
    return _STATES.get(state, "unknown")


def event_of(event: pb.JobEvent) -> JobEvent | None:
    """None for a kind that is newer than this client."""
    match event.WhichOneof("kind"):
        case "state_change":
            change = event.state_change
            return StateChange(state_of(change.state), change.reason or None, change.reason_code or None)
        case "plan":
            return plan_of(event.plan)
        case "tokenizing":
            return Tokenizing(event.tokenizing.key, event.tokenizing.done_bytes, event.tokenizing.total_bytes)
        case "started":
            return Started(event.started.step, event.started.is_borrowed)
        case "step":
            return step_of(event.step)
        case "evaluated":
            return evaluated_of(event.evaluated)
        case "sampled":
            return sampled_of(event.sampled)
        case "scored":
            return scored_of(event.scored)
        case "expert_loads":
            return loads_of(event.expert_loads)
        case "checkpoint":
            return checkpoint_of(event.checkpoint)
        case "notice":
            return Notice(event.notice)
        case "output":
            return line_of(event.output)
    return None


def plan_of(plan: pb.Plan) -> Plan:
    def setup(message: pb.Plan | pb.Alternative) -> dict[str, Any]:
        return _fields(message) | {"mesh": {axis.name: axis.size for axis in message.mesh}}

    return Plan.of(
        setup(plan)
        | {
            "memory": {use.kind: use.bytes for use in plan.memory},
            "collectives": map(_fields, plan.collectives),
            "alternatives": map(setup, plan.alternatives),
            "links": map(_fields, plan.links),
        }
    )


def _fields(message: Any) -> dict[str, Any]:
    """A message's fields, without the optional ones that are not set."""
    names = (f.name for f in message.DESCRIPTOR.fields if not f.has_presence or message.HasField(f.name))
    return {name: getattr(message, name) for name in names}


def step_of(step: pb.Step) -> Step:
    return Step(
        step=step.step,
        loss=step.loss,
        learning_rate=step.learning_rate,
        gradient_norm=step.gradient_norm,
        tokens_per_second=step.tokens_per_second,
        mfu=step.mfu if step.HasField("mfu") else None,
        eval_loss=step.eval_loss if step.HasField("eval_loss") else None,
        metrics=dict(sorted(step.metrics.items())),
        step_seconds=step.step_seconds if step.HasField("step_seconds") else None,
        memory_bytes=step.memory_bytes if step.HasField("memory_bytes") else None,
        expert_imbalance=dict(sorted(step.expert_imbalance.items())),
    )


def evaluated_of(evaluated: pb.Evaluated) -> Evaluated:
    loss = evaluated.eval_loss if evaluated.HasField("eval_loss") else None
    return Evaluated(loss, dict(sorted(evaluated.metrics.items())))


def sampled_of(sampled: pb.Sampled) -> Sampled:
    return Sampled(sampled.step, list(sampled.prompts), list(sampled.answers))


def scored_of(scored: pb.Scored) -> Scored:
    def sample_of(x: pb.ScoredSample) -> ScoredSample:
        scores = {score.name: score.value if score.HasField("value") else None for score in x.scores}
        return ScoredSample(x.prompt, x.answer, scores, x.reward, x.advantage, x.is_cut_off)

    return Scored(scored.step, list(map(sample_of, scored.samples)))


def loads_of(loads: pb.ExpertLoads) -> ExpertLoads:
    rows = loads.layers
    return ExpertLoads(loads.step, [row.layer for row in rows], [list(row.tokens) for row in rows])


def checkpoint_of(checkpoint: pb.Checkpoint) -> Checkpoint:
    values: dict[str, Any] = _fields(checkpoint) | {"damage": checkpoint.damage or None}
    return Checkpoint(**values)


def line_of(line: pb.LogLine) -> LogLine:
    return LogLine(line.time.ToDatetime(UTC), line.attempt, line.rank, line.text)


def link_of(link: pb.MeasuredLink) -> MeasuredLink:
    values: dict[str, Any] = _fields(link) | {"variables": dict(link.variables)}
    return MeasuredLink(**values)


def node_of(node: pb.Node) -> Node:
    return Node(
        id=node.id,
        host=node.host,
        accelerator=node.accelerator,
        chips=node.chips,
        free_chips=node.free_chips,
        cpu_hosts=node.cpu_hosts,
        free_cpu_hosts=node.free_cpu_hosts,
        slice=node.slice or None,
        topology=node.topology or None,
        job_ids=tuple(node.job_ids),
        avoided=node.avoided,
        draining=node.draining,
    )
