"""Why an operation was refused. Each message is one line for the user."""


class NotFound(Exception):
    """What a request names is not there."""


class UnknownJob(NotFound):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id[:80]!r}. `meshwright list` shows those that there are.")


class UnknownSweep(NotFound):
    def __init__(self, id: str) -> None:
        super().__init__(f"There is no sweep {id[:80]!r}. `meshwright sweeps` shows those that there are.")


class UnknownUser(NotFound):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"There is no user {name[:80]!r}. `meshwright user list` shows those that there are."
        )


class Denied(Exception):
    """The caller may not do this."""


class Conflict(Exception):
    """The state of a job or of its checkpoints forbids it."""


class PlanFailed(Exception):
    """The worker that was to plan a job failed. The end of a traceback may follow the first line."""


class DuplicateRequest(Exception):
    """A request id came again with another spec."""
