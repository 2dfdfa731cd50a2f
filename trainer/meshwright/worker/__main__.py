"""Reads an assignment, carries it out, and reports how it ended."""

import dataclasses
import os
import sys
import traceback

from meshwright.data.splits import help_tokenize
from meshwright.data.tokenizing import Share
from meshwright.events import Failed, FailureCode, Notice, Prepared
from meshwright.events.progress import Stage, mark
from meshwright.hardware import local_platform
from meshwright.launch import Assignment
from meshwright.spec import InputError, JobSpec, parse_job
from meshwright.storage import CheckpointError, StorageError, home
from meshwright.worker.allocator import keep_freed_memory
from meshwright.worker.channel import Channel
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.prepare import open_inputs, prepare
from meshwright.worker.user_code import enter_code, user_failure


def main() -> int:
    channel = Channel()
    runs_user_code, code = False, None
    try:
        assignment = channel.receive()
        if (cache := assignment.compile_cache) and not os.path.isabs(cache):
            assignment = dataclasses.replace(assignment, compile_cache=str(home() / cache))
        spec = parse_job(assignment.spec)
        runs_user_code, code = spec.model is None, assignment.code
        if (spec.resources.accelerator or local_platform()) == "cpu":
            keep_freed_memory()
        channel.listen(min(spec.recovery.start_timeout_seconds, spec.recovery.step_timeout_seconds))
        enter_code(code)
        _carry_out(spec, assignment, channel)
    except InputError as error:
        failure = Failed(FailureCode.BAD_INPUT, str(error))
    except CheckpointError as error:
        failure = Failed(FailureCode.CHECKPOINT, str(error))
    except StorageError as error:
        failure = Failed(FailureCode.STORAGE, str(error))
    except WorkerFailure as error:
        failure = Failed(error.code, str(error))
    except (Exception, SystemExit) as error:
        if runs_user_code:
            failure = user_failure(error, code)
        else:
            traceback.print_exc()
            failure = Failed(
                FailureCode.WORKER_ERROR, f"{type(error).__name__}: {error}".splitlines()[0][:500]
            )
    else:
        return 0
    channel.report(failure)
    return 1


def _carry_out(spec: JobSpec, assignment: Assignment, channel: Channel) -> None:
    """Loads JAX only where it is needed."""
    if assignment.action == "train":
        if not spec.script:
            channel.stop_on_signals()
        from meshwright.worker.train import train

        train(spec, assignment, channel)
        return
    mark(Stage.PREPARING)
    if assignment.action == "plan":
        from meshwright.worker.planning import report_plan

        report_plan(spec, assignment.compile, channel.report)
        return
    rank, hosts = (assignment.group.rank, assignment.group.size) if assignment.group else (0, 1)
    if rank:
        help_tokenize(spec, Share(rank, hosts, only_helps=True))
        channel.report(Prepared(spec.document()))
        return
    preparation = prepare(*open_inputs(spec, Share(rank, hosts, report=channel.report)), assignment.from_step)
    spec = preparation.spec
    if spec.model is None or preparation.to_plan:
        from meshwright.worker.planning import try_out

        spec = try_out(preparation, assignment.force, channel.report)
    for note in preparation.notes:
        channel.report(Notice(note))
    channel.report(Prepared(spec.document()))


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # After a failure, JAX's exit handlers would wait minutes for ranks that never come.
    os._exit(status)
