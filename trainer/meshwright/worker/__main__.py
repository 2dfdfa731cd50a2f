"""Reads an assignment, carries it out, and reports how it ended."""

import dataclasses
import os
import sys
import traceback

from meshwright.events import Failed, FailureCode
from meshwright.hardware import local_platform
from meshwright.hardware.allocator import keep_freed_memory
from meshwright.launch.installation import BrokenInstallation, own_imports
from meshwright.launch.user_code import enter_code, shadowing_failure, user_failure
from meshwright.schema.errors import RewardError
from meshwright.spec import InputError, parse_job
from meshwright.storage import CheckpointError, StorageError, home
from meshwright.worker.channel import Channel
from meshwright.worker.failures import WorkerFailure


def main() -> int:
    channel = Channel()
    runs_user_code, code = False, None
    try:
        assignment = channel.receive()
        if (cache := assignment.compile_cache) and not os.path.isabs(cache):
            assignment = dataclasses.replace(assignment, compile_cache=str(home() / cache))
        spec = parse_job(assignment.spec, may_be_prepared=True)
        runs_user_code, code = spec.runs_user_code, assignment.code
        if (spec.resources.accelerator or local_platform()) == "cpu":
            keep_freed_memory()
        channel.listen(min(spec.recovery.start_timeout_seconds, spec.recovery.step_timeout_seconds))
        with own_imports():
            from meshwright.worker.actions import carry_out
            from meshwright.worker.data_lease import leasing_data
        enter_code(code)
        with leasing_data(spec, assignment):
            carry_out(spec, assignment, channel)
    except BrokenInstallation as error:
        cause = error.__cause__ or error
        traceback.print_exception(cause)
        broken = Failed(FailureCode.BROKEN_INSTALLATION, str(error))
        failure = shadowing_failure(cause, code) or broken
    except RewardError as error:
        failure = Failed(FailureCode.USER_ERROR, str(error), error.details)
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
            failure = Failed(FailureCode.WORKER_ERROR, f"{type(error).__name__}: {error}")
    else:
        return 0
    channel.report(failure)
    return 1


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # After a failure, JAX's exit handlers would wait minutes for ranks that never come.
    os._exit(status)
