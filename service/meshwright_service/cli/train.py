"""`meshwright train`: the trainer alone, with no service and no Ray."""

import contextlib
import shlex
import signal
import threading
import uuid
from pathlib import Path
from typing import Any

from meshwright.events import (
    Evaluated,
    Failed,
    FailureCode,
    Finished,
    Notice,
    Output,
    Planned,
    Prepared,
    Result,
    Sampled,
    Saved,
    Scored,
    Step,
    Tokenizing,
)
from meshwright.launch.local import LocalRun
from meshwright.spec import InputError, ResolvedJob, load_job
from meshwright.storage import StorageRoot, check_sources, home
from meshwright_client import Plan
from meshwright_service.cli.display import JobDisplay
from meshwright_service.cli.terminal import say_result, tell, tell_traceback


def train(job: Path, overrides: dict[str, Any], force: bool, json_output: bool) -> int:
    spec = load_job(job, overrides)
    check_sources(spec)
    storage = StorageRoot(home())
    run = LocalRun(
        storage.with_default_paths(spec, f"train-{uuid.uuid4().hex[:8]}"), storage.compile_cache, force
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: run.interrupt())
    if spec.time_limit_hours:
        _stop_after(spec.time_limit_hours, run)
    directory, result, best, steps = None, None, None, 0
    with JobDisplay(json_output, spec.steps) as display, contextlib.closing(run.events()) as events:
        if spec.environment.pip:
            display.note("`meshwright train` installs nothing, so environment.pip must be installed already.")
        for key in (key for key in ("tracking", "notify") if getattr(spec, key)):
            tell(
                f"warning: {key}: `meshwright train` has no service, and sends nothing. Use `meshwright run`."
            )
        for event in events:
            match event:
                case Planned(plan):
                    display.planned(Plan.of(plan))
                case Prepared(document):
                    resolved = ResolvedJob.model_validate(document)
                    directory, steps = resolved.checkpoint.directory, resolved.steps
                    display.expect(resolved.steps)
                    display.note(_describe(resolved))
                case Step():
                    display.step(event)
                case Evaluated():
                    display.evaluated(event)
                case Sampled():
                    display.sampled(event)
                case Scored():
                    display.scored(event)
                case Tokenizing():
                    display.tokenizing(event)
                case Saved():
                    display.saved(event.step, event.path, event.bytes, event.best == event.step)
                    best = event.best
                case Notice(text):
                    display.note(text)
                case Output(text):
                    (display.note if spec.runs_user_code else tell)(text)
                case Result():
                    result = event
                case Finished(step, stopped=True) if directory:  # Only the lead hears where that is.
                    setting = shlex.quote(f"checkpoint.directory={directory}")
                    extra = "" if spec.checkpoint.directory else f" with --set {setting}"
                    display.note(f"Stopped at step {step}. To go on, run the same command{extra}")
                case Finished(step):
                    if step < steps:
                        display.note(f"Ended early at step {step} of {steps} (training.patience).")
                    if best not in (None, step):
                        display.note(f"The best checkpoint is that of step {best}.")
    if isinstance(event, Failed):
        if event.code == FailureCode.BAD_INPUT:
            raise InputError(event.message)
        tell_traceback(event.traceback)
        tell(event.message)
        return 1
    if result is not None:
        say_result(result.value, json_output)
    return 0


def _stop_after(hours: float, run: LocalRun) -> None:
    def stop() -> None:
        tell(f"The job has run for {hours:g} h (time_limit_hours).")
        run.interrupt()

    timer = threading.Timer(hours * 3600, stop)
    timer.daemon = True
    timer.start()


def _describe(spec: ResolvedJob) -> str:
    resources = spec.resources
    mesh = ", ".join(f"{axis} {size}" for axis, size in spec.mesh.sizes.items())
    if model := spec.known_model:
        lora = f"{model.lora_count:,} LoRA parameters beside " if model.lora else ""
        work = f"Training {lora}{model.parameter_count:,} parameters in {spec.training.precision}"
    elif spec.model:  # Only the workers import a user's own family.
        work = f"Training {spec.model.family} in {spec.training.precision}"
    elif spec.task:
        work = f"Training {spec.task.entry}"
    else:
        assert spec.script is not None
        work = f"Running {spec.script.entry}"
    if spec.objective.kind != "next_token":
        work += f" with {spec.objective.kind}"
    devices = f"{resources.hosts} x {resources.devices_per_host} {resources.accelerator} devices"
    return f"{work} on {devices} ({mesh}), in {spec.parallelism.mode} mode."
