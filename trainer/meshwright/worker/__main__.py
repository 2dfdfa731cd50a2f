"""Reads an assignment, carries it out, and reports how it ended."""

import os
import sys
import traceback

from meshwright.data import open_splits
from meshwright.events import Failed, FailureCode, Notice, Prepared
from meshwright.spec import InputError, parse_job
from meshwright.storage import CheckpointError
from meshwright.worker.channel import Channel
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.prepare import prepare


def main() -> int:
    channel = Channel()
    try:
        assignment = channel.receive()
        spec = parse_job(assignment.spec)
        if assignment.action == "prepare":
            preparation = prepare(spec, open_splits(spec), assignment.from_step)
            for note in preparation.notes:
                channel.report(Notice(note))
            channel.report(Prepared(preparation.spec.document()))
        else:
            from meshwright.worker.train import train

            train(spec, assignment, channel)
    except InputError as error:
        failure = Failed(FailureCode.BAD_INPUT, str(error))
    except CheckpointError as error:
        failure = Failed(FailureCode.CHECKPOINT, str(error))
    except WorkerFailure as error:
        failure = Failed(error.code, str(error))
    except Exception as error:
        traceback.print_exc()
        failure = Failed(FailureCode.WORKER_ERROR, f"{type(error).__name__}: {error}".splitlines()[0][:500])
    else:
        return 0
    channel.report(failure)
    return 1


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # After a failure, JAX's exit handlers would wait minutes for ranks that never come.
    os._exit(status)
