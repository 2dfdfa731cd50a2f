"""What monitoring asks for: whether the service works, and its metrics."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from meshwright_service.cluster import Node
from meshwright_service.dashboard.access import HEALTH, Caller
from meshwright_service.jobs import Jobs
from meshwright_service.jobs.vitals import Vitals, vitals_of
from meshwright_service.store import Job, Selection, Snapshot, State

_STUCK_SECONDS = 60
_FAILURE_SECONDS = 3600
_JOB = ("job_id", "job_name")

GAUGES: dict[str, tuple[tuple[str, ...], str]] = {
    "jobs": (("state",), "Jobs in the store."),
    "queue_longest_wait_seconds": ((), "Since the oldest queued job was submitted or resumed."),
    "nodes": (("state",), "Nodes that are ready, draining or avoided."),
    "chips": (("accelerator",), "Chips in the cluster. For `cpu`, hosts."),
    "free_chips": (("accelerator",), "Those that nothing holds."),
    "scheduler_idle_seconds": ((), "Since the scheduler last finished a pass. It makes one each second."),
    "certificate_expiry_timestamp_seconds": ((), "When the TLS certificate expires."),
    "job_state": ((*_JOB, "state"), "1 for the job's state."),
    "job_failed": ((*_JOB, "reason_code"), "1 for an hour after a job has failed, unless it is resumed."),
    "job_attempt": (_JOB, "How many times workers were started to train."),
    "job_devices": (_JOB, "Devices that the job holds."),
    "job_device_seconds": (_JOB, "Devices times the time that it has held them, over all attempts."),
    "job_step": (_JOB, "The last step."),
    "job_step_age_seconds": (_JOB, "Since it last took a step."),
    "job_total_steps": (_JOB, "The step at which it ends."),
    "job_loss": (_JOB, "Of the last logged step."),
    "job_reward": (_JOB, "Of the last logged step of a `grpo` job."),
    "job_eval_loss": (_JOB, "Of the last evaluation."),
    "job_gradient_norm": (_JOB, "Of the last logged step, before clipping."),
    "job_expert_imbalance_ratio": (
        _JOB,
        "Of the last logged step: the busiest expert's tokens over the mean, in the most uneven layer.",
    ),
    "job_tokens_per_second": (_JOB, "The median of the last ten logged steps."),
    "job_mfu_ratio": (_JOB, "The same, as a share of the chips' peak FLOP/s."),
    "job_step_seconds": (_JOB, "The same, for one step."),
    "job_memory_bytes": (_JOB, "What a device has held at most."),
    "job_remaining_seconds": (_JOB, "The estimated time to finish."),
    "job_goodput_ratio": (_JOB, "The share of its time that went to steps that were kept."),
    "job_time_seconds": ((*_JOB, "use"), "Its time by use. Kept time falls when a fault loses steps."),
    "job_idle_seconds": (_JOB, "Since a rank of a running job last moved on."),
    "job_unsaved_seconds": (_JOB, "Since a running job last saved, or its attempt began."),
    "job_straggler_ratio": (
        (*_JOB, "rank"),
        "The share of a step for which a straggler is busy on its host.",
    ),
}
"""Each metric's labels and help text, by its name without `meshwright_`."""

_Sample = tuple[str, tuple[object, ...], float | None]


@dataclass(frozen=True)
class Health:
    passed_at: Callable[[], float]
    """When the scheduler last finished a pass, by the monotonic clock."""
    certificate_expires_at: float | None = None

    def idle_seconds(self) -> float:
        return time.monotonic() - self.passed_at()


def add_routes(app: FastAPI, jobs: Jobs, health: Health) -> None:
    @app.get(HEALTH)
    async def is_healthy() -> Response:
        if health.idle_seconds() > _STUCK_SECONDS:
            return PlainTextResponse("The scheduler is failing. The service's output says why.\n", 503)
        return PlainTextResponse("ok\n")

    @app.get("/metrics")
    async def metrics(caller: Caller) -> Response:
        live, nodes = jobs.live(caller), [use.node for use in jobs.cluster(caller)[0]]

        def read(snapshot: Snapshot) -> bytes:
            return _text([*_of_service(health, nodes), *_of_jobs(snapshot, live, time.time())])

        return Response(await jobs.read(caller, read), media_type=CONTENT_TYPE_LATEST)


def _text(samples: Sequence[_Sample]) -> bytes:
    ProcessCollector(registry=(registry := CollectorRegistry()))
    gauges: dict[str, Gauge] = {}
    for name, labels, value in samples:
        if value is not None:
            if name not in gauges:
                gauges[name] = Gauge(
                    f"meshwright_{name}", GAUGES[name][1], GAUGES[name][0], registry=registry
                )
            (gauges[name].labels(*labels) if labels else gauges[name]).set(value)
    return generate_latest(registry)


def _of_service(health: Health, nodes: Sequence[Node]) -> Iterator[_Sample]:
    yield "scheduler_idle_seconds", (), health.idle_seconds()
    yield "certificate_expiry_timestamp_seconds", (), health.certificate_expires_at
    states = collections.Counter(
        "draining" if n.draining else "avoided" if n.avoided else "ready" for n in nodes
    )
    yield from (("nodes", (state,), states[state]) for state in ("ready", "draining", "avoided"))
    yield "chips", ("cpu",), sum(node.cpus for node in nodes)
    yield "free_chips", ("cpu",), sum(node.free_cpus for node in nodes)
    for kind in {node.accelerator for node in nodes if node.chips}:
        yield "chips", (kind,), sum(node.chips for node in nodes if node.accelerator == kind)
        yield "free_chips", (kind,), sum(node.free_chips for node in nodes if node.accelerator == kind)


def _of_jobs(snapshot: Snapshot, live: Sequence[Job], now: float) -> Iterator[_Sample]:
    """Jobs that have not begun have no series of their own, so a long queue costs Prometheus nothing."""
    yield from (("jobs", (state,), count) for state, count in snapshot.counts(Selection()).items())
    waits = (now - job.queued_at for job in live if job.state is State.QUEUED and not job.waits_for_sweep)
    yield "queue_longest_wait_seconds", (), max(waits, default=0)
    yield from (("job_failed", labels, 1) for labels in snapshot.failures(now - _FAILURE_SECONDS))
    for job in (job.shown for job in live if job.state not in (State.PREPARING, State.QUEUED)):
        for name, more, value in _of_job(job, vitals_of(snapshot, job, now), now):
            yield f"job_{name}", (job.id, job.name, *more), value


def _of_job(job: Job, vitals: Vitals, now: float) -> Iterator[_Sample]:
    yield "state", (job.state,), 1
    values: dict[str, float | None] = {
        "attempt": job.attempt,
        "devices": len(job.ranks) * job.spec["resources"]["devices_per_host"],
        "device_seconds": vitals.account.device_seconds,
    }
    if not job.is_script:
        values |= {
            "step": job.step,
            "step_age_seconds": vitals.step_age,
            "total_steps": job.total_steps,
            "loss": job.loss,
            "reward": job.reward,
            "eval_loss": job.eval_loss,
        }
        values |= {"remaining_seconds": vitals.seconds_left, "goodput_ratio": vitals.account.goodput}
        yield from (("time_seconds", (use,), seconds) for use, seconds in vitals.account.seconds.items())
    if job.state is State.RUNNING and job.gang and not job.is_script:
        values["idle_seconds"] = now - max(job.gang.launched_at, *(rank.moved_at for rank in job.ranks))
        values["unsaved_seconds"] = now - max(job.gang.launched_at, vitals.saved_at or 0)
    if last := vitals.last:
        values |= {"gradient_norm": last.gradient_norm, "memory_bytes": last.memory_bytes}
        values["expert_imbalance_ratio"] = max(last.expert_imbalance.values(), default=None)
    if speed := vitals.speed:
        values |= {"tokens_per_second": speed.tokens_per_second, "mfu_ratio": speed.mfu}
        values["step_seconds"] = speed.step_seconds
        if slowest := vitals.straggler:
            yield "straggler_ratio", (slowest.rank,), slowest.host_seconds / slowest.step_seconds
    yield from ((name, (), value) for name, value in values.items())
