"""The Python client of a Meshwright service.

>>> job = Client().submit("job.yaml")
>>> job.wait().state
'succeeded'

A mistake in a job raises `meshwright.spec.InputError`, and any other failure of a call `ServiceError`.
`job.result()` raises `JobError` for a job that did not succeed.
"""

from meshwright.events import (
    Evaluated,
    ExpertLoads,
    Notice,
    Sampled,
    Scored,
    ScoredSample,
    Started,
    Step,
    Tokenizing,
)
from meshwright_client.channels import ServiceError
from meshwright_client.client import Client
from meshwright_client.job import Job, JobError
from meshwright_client.plans import Alternative, Plan, PlannedLink, Traffic
from meshwright_client.report import plan_report, plan_summary
from meshwright_client.search_space import Range
from meshwright_client.sweep import Run, Sweep, SweepStatus
from meshwright_client.users import Action, Share, Usage, User, Users
from meshwright_client.values import (
    Checkpoint,
    Cluster,
    Displaced,
    JobEvent,
    JobStatus,
    KeptLinks,
    LogLine,
    MeasuredLink,
    Node,
    Resumed,
    StateChange,
    Wait,
    Worker,
)

__all__ = [
    "Action",
    "Alternative",
    "Checkpoint",
    "Client",
    "Cluster",
    "Displaced",
    "Evaluated",
    "ExpertLoads",
    "Job",
    "JobError",
    "JobEvent",
    "JobStatus",
    "KeptLinks",
    "LogLine",
    "MeasuredLink",
    "Node",
    "Notice",
    "Plan",
    "PlannedLink",
    "Range",
    "Resumed",
    "Run",
    "Sampled",
    "Scored",
    "ScoredSample",
    "ServiceError",
    "Share",
    "Started",
    "StateChange",
    "Step",
    "Sweep",
    "SweepStatus",
    "Tokenizing",
    "Traffic",
    "Usage",
    "User",
    "Users",
    "Wait",
    "Worker",
    "plan_report",
    "plan_summary",
]
