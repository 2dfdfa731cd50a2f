"""Showing a job as it goes, and how it ended."""

from meshwright.events import FailureCode, Started
from meshwright_client import (
    Checkpoint,
    Evaluated,
    Job,
    JobStatus,
    LogLine,
    Notice,
    Plan,
    Sampled,
    Scored,
    StateChange,
    Step,
    Tokenizing,
)
from meshwright_service.cli.display import JobDisplay
from meshwright_service.cli.terminal import say, say_result, tell, tell_traceback


def follow(job: Job, json_output: bool) -> JobStatus:
    status, shown = job.status(reconnect=True), None
    with JobDisplay(json_output, status.total_steps) as display:
        for event in job.watch(output=status.kind != "model"):
            match event:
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
                case Plan():
                    display.planned(event)
                case Checkpoint():
                    display.saved(event.step, event.path, event.bytes, event.is_best)
                case Notice() | LogLine():
                    display.note(event.text)
                case StateChange(state="queued" | "restarting", reason=str(reason)):
                    display.note(f"{event.state.capitalize()}: {reason}")
                    shown = reason
                case StateChange(state="running", reason=str(reason)) if reason != shown:
                    display.note(f"Running: {reason}")
                    shown = reason
                case StateChange(state="starting"):
                    display.note("Starting the workers.")
                case Started():
                    display.expect(job.status(reconnect=True).total_steps)
                case StateChange(state="stopping"):
                    display.note("Stopping.")
    return job.status(reconnect=True)


def report_end(status: JobStatus, json_output: bool) -> int:
    """Says how a job ended, and returns the exit status for that."""
    if status.state == "failed" or status.reason_code == "resume_refused":
        tell_traceback(status.traceback)
        tell(f"error: {status.reason}")
        return 2 if status.reason_code == FailureCode.BAD_INPUT else 1
    note = tell if json_output else say
    if status.kind == "script":
        summary = f"Job {status.id} {status.state}."
        if status.state == "stopped":
            summary += " A script saves nothing, so it would run again from the start."
        note(summary)
        return 0
    summary = f"Job {status.id} {status.state} at step {status.step}"
    summary += f" of {status.total_steps}" if status.total_steps else ""
    losses = {"reward": status.reward, "loss": status.loss, "eval loss": status.eval_loss}
    summary += "".join(f", {name} {value:z.4f}" for name, value in losses.items() if value is not None)
    if status.best_eval_loss is not None and status.best_eval_loss != status.eval_loss:
        summary += f", best {status.best_eval_loss:.4f} at step {status.best_step}"
    note(f"{summary}. {status.reason or ''}".strip())
    return 0


def report_outcome(status: JobStatus, json_output: bool) -> int:
    """As `report_end`, and then what a script returned."""
    exit_status = report_end(status, json_output)
    if status.kind == "script" and status.state == "succeeded":
        say_result(status.result, json_output)
    return exit_status
