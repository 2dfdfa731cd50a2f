"""What workers report."""

from meshwright.events.encoding import decode, encode
from meshwright.events.kinds import (
    Event,
    Exited,
    Failed,
    FailureCode,
    Finished,
    Notice,
    Output,
    Placed,
    Planned,
    Prepared,
    Progress,
    Report,
    Result,
    Saved,
    Started,
    Step,
    Tokenizing,
)

__all__ = [
    "Event",
    "Exited",
    "Failed",
    "FailureCode",
    "Finished",
    "Notice",
    "Output",
    "Placed",
    "Planned",
    "Prepared",
    "Progress",
    "Report",
    "Result",
    "Saved",
    "Started",
    "Step",
    "Tokenizing",
    "decode",
    "encode",
]
