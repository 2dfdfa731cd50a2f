"""The `meshwright` command. Each command imports what it needs, so that the quick ones stay quick."""

import os
import sys


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Each failure gets one line, and that is ours.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    from meshwright_service.cli.commands import app
    from meshwright_service.cli.terminal import tell

    try:
        app()
    except Exception as error:
        if (status := _exit_status(error)) is None:
            raise
        tell(f"error: {error}")
        sys.exit(status)


def _exit_status(error: Exception) -> int | None:
    """The exit status for an expected error. None for a bug, whose traceback should be shown."""
    from meshwright.launch.installation import BrokenInstallation
    from meshwright.spec import InputError
    from meshwright.storage import CheckpointError, StorageError
    from meshwright_client import ServiceError

    if isinstance(error, InputError):
        return 2
    if isinstance(error, BrokenInstallation | ServiceError | CheckpointError | StorageError | OSError):
        return 1
    from meshwright_service.cluster import ClusterError
    from meshwright_service.server import ServeError
    from meshwright_service.store import StoreError

    return 1 if isinstance(error, ClusterError | ServeError | StoreError) else None
