"""Between values and table rows."""

import dataclasses
import json
import math
import sqlite3
from typing import Any

from pydantic import TypeAdapter

from meshwright.events import (
    Evaluated,
    ExpertLoads,
    Notice,
    Planned,
    Sampled,
    Saved,
    Scored,
    Started,
    Step,
    Tokenizing,
)
from meshwright.events.series import IMBALANCE, MEASURES
from meshwright.hardware.links import MeasuredLink
from meshwright.spec import Document, JobPlan
from meshwright_service.store.history import Entry, Happening, StateChange
from meshwright_service.store.records import Gang, Job, Recovery, Resume, Run, State

_GANG = TypeAdapter(Gang)
_RECOVERY = TypeAdapter(Recovery)
_RESUME = TypeAdapter(Resume)
_RUN = TypeAdapter(Run)
_EVENT_KINDS = {
    "state": StateChange,
    "started": Started,
    "saved": Saved,
    "notice": Notice,
    "planned": Planned,
    "tokenizing": Tokenizing,
    "expert_loads": ExpertLoads,
    "evaluated": Evaluated,
}
_EVENT_NAMES: dict[type, str] = {kind: name for name, kind in _EVENT_KINDS.items()}
_LISTED_SECTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("model", "task", "script"), ()),
    "objective": ("kind",),
    "training": ("steps", "epochs"),
    "parallelism": ("mesh", "mode"),
    "resources": ("hosts",),
    "checkpoint": ("directory",),
    "recovery": ("max_retries",),
}
_PLAIN_JOB_COLUMNS = (
    "id",
    "directory",
    "created_at",
    "queued_at",
    "reason",
    "reason_code",
    "traceback",
    "attempt",
    "gangs",
    "from_step",
    "step",
    "held_out_since",
    "owner",
)
LISTED_COLUMNS = ", ".join(("number", "state", "force", "gang", "run", "outline", *_PLAIN_JOB_COLUMNS))


def job_columns(job: Job) -> dict[str, Any]:
    return {
        **{name: getattr(job, name) for name in _PLAIN_JOB_COLUMNS},
        "state": job.state.value,
        "requested": json.dumps(job.requested),
        "spec": json.dumps(job.spec),
        "outline": json.dumps(_outline(job)),
        "force": job.force,
        "source": job.source,
        "resume": job.resume and _RESUME.dump_json(job.resume).decode(),
        "plan": job.plan and json.dumps(job.plan.model_dump()),
        "recovery": _RECOVERY.dump_json(job.recovery).decode(),
        "gang": job.gang and _GANG.dump_json(job.gang).decode(),
        "sweep": job.run.sweep if job.run else "",
        "run": job.run and _RUN.dump_json(job.run).decode(),
    }


def job_of(row: sqlite3.Row, logged: sqlite3.Row | None, evaluated: sqlite3.Row | None) -> Job:
    metrics: dict[str, float] = {}
    for step in filter(None, (evaluated, logged)):
        metrics |= _metrics_of(step)[0]
    return Job(
        **{name: row[name] for name in _PLAIN_JOB_COLUMNS},
        state=State(row["state"]),
        requested=json.loads(row["requested"]),
        spec=json.loads(row["spec"]),
        force=bool(row["force"]),
        source=row["source"],
        resume=row["resume"] and _RESUME.validate_json(row["resume"]),
        plan=row["plan"] and JobPlan.model_validate(json.loads(row["plan"])),
        recovery=_RECOVERY.validate_json(row["recovery"]),
        gang=row["gang"] and _GANG.validate_json(row["gang"]),
        run=row["run"] and _RUN.validate_json(row["run"]),
        step_seconds=None if logged is None else logged["step_seconds"],
        logged_step=0 if logged is None else logged["step"],
        loss=None if logged is None else _number(logged["loss"]),
        eval_loss=None if evaluated is None else _number(evaluated["eval_loss"]),
        metrics=metrics,
        **_first_and_best(row),
    )


def listed_job_of(row: sqlite3.Row) -> Job:
    """From `LISTED_COLUMNS`, and the newest `loss` and `eval_loss`, where NaN is text."""
    spec, full_spec, retries = json.loads(row["outline"])
    return Job(
        **{name: row[name] for name in _PLAIN_JOB_COLUMNS},
        state=State(row["state"]),
        requested={},
        spec=spec,
        force=bool(row["force"]),
        recovery=Recovery(full_spec=full_spec, retries=retries),
        gang=row["gang"] and _GANG.validate_json(row["gang"]),
        run=row["run"] and _RUN.validate_json(row["run"]),
        loss=_listed_number(row["loss"]),
        eval_loss=_listed_number(row["eval_loss"]),
        metrics=_metrics_of(row)[0] if row["task_metrics"] else {},
        **_first_and_best(row),
    )


def _first_and_best(row: sqlite3.Row) -> dict[str, Any]:
    """SQLite's own JSON has no NaN, so the first evaluation is parsed here."""
    initial = row["initial"] and json.loads(row["initial"])["eval_loss"]
    return {"initial_eval_loss": initial, **{name: row[name] for name in ("best_eval_loss", "best_step")}}


def _outline(job: Job) -> tuple[Document, Document | None, int]:
    """What a list of jobs shows of the columns that are slow to parse."""
    shown = job.resume.before if job.resume else job
    full_spec = shown.recovery.full_spec
    return _listed_keys(shown.spec), full_spec and _listed_keys(full_spec), job.recovery.retries


def _listed_keys(spec: Document) -> Document:
    sections = {
        name: {key: spec[name][key] for key in keys if key in spec[name]}
        for name, keys in _LISTED_SECTIONS.items()
        if name in spec
    }
    return sections | {key: spec[key] for key in ("name", "priority", "tags") if key in spec}


def _listed_number(value: float | str | None) -> float | None:
    return None if value is None else float(value)


def step_columns(step: Step) -> dict[str, Any]:
    return {
        **{name: getattr(step, name) for name in ("step", *MEASURES)},
        "evaluated": step.eval_loss is not None,
        "task_metrics": _metrics_text(step),
    }


def _metrics_text(step: Step) -> str:
    """The experts' imbalance is the one list among the metrics. Its index is the layer's number."""
    if not (by_layer := step.expert_imbalance):
        return json.dumps(step.metrics)
    # Compact, since SQLite gives a row of over 1,000 bytes a page of its own.
    ratios = [by_layer.get(layer) for layer in range(max(by_layer) + 1)]
    return json.dumps(step.metrics | {IMBALANCE: ratios}, separators=(",", ":"))


def _metrics_of(row: sqlite3.Row) -> tuple[dict[str, float], dict[int, float]]:
    """A task's own metrics, and the experts' imbalance."""
    metrics = json.loads(row["task_metrics"])
    ratios = metrics.pop(IMBALANCE) if isinstance(metrics.get(IMBALANCE), list) else []
    return metrics, {layer: ratio for layer, ratio in enumerate(ratios) if ratio is not None}


def step_of(row: sqlite3.Row) -> Step:
    metrics, imbalance = _metrics_of(row)
    return Step(
        step=row["step"],
        loss=_number(row["loss"]),
        learning_rate=_number(row["learning_rate"]),
        gradient_norm=_number(row["gradient_norm"]),
        tokens_per_second=_number(row["tokens_per_second"]),
        mfu=row["mfu"],
        eval_loss=_number(row["eval_loss"]) if row["evaluated"] else None,
        metrics=metrics,
        step_seconds=row["step_seconds"],
        memory_bytes=row["memory_bytes"],
        expert_imbalance=imbalance,
    )


def event_columns(event: Happening) -> dict[str, Any]:
    return {"kind": _EVENT_NAMES[type(event)], "body": json.dumps(vars(event))}


def event_of(row: sqlite3.Row) -> Happening:
    values = json.loads(row["body"])
    if row["kind"] == "state":
        values["state"] = State(values["state"])
    return _EVENT_KINDS[row["kind"]](**values)


def sampled_of(row: sqlite3.Row) -> Sampled:
    return Sampled(**json.loads(row["body"]))


def scored_of(row: sqlite3.Row) -> Scored:
    return Scored(**json.loads(row["body"]))


def link_columns(link: MeasuredLink) -> dict[str, str]:
    kind = [link.device_kind, link.devices_per_host, link.variables, link.scope]
    return {"kind": json.dumps(kind, sort_keys=True), "body": json.dumps(dataclasses.asdict(link))}


def link_of(row: sqlite3.Row) -> MeasuredLink:
    return MeasuredLink(**json.loads(row["body"]))


def entry_of(row: sqlite3.Row, event: Happening, rank: int = 0) -> Entry:
    return Entry(event, row["time"], row["attempt"], rank, row["cursor"])


def _number(value: float | None) -> float:
    return math.nan if value is None else value
