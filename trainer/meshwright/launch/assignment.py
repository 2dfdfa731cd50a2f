"""What a worker is told to do. It reads one assignment, as a line of JSON, from its standard input."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

from meshwright.hardware.links import MeasuredLink
from meshwright.spec import InputError

PROTOCOL = 2
"""Rises when an older worker would misread an assignment."""

EVENTS_DESCRIPTOR = "MESHWRIGHT_EVENTS_FD"
"""The variable that tells a worker which pipe takes its events."""

NODE_VARIABLE = "MESHWRIGHT_NODE"
"""The variable that tells a service's worker the id of its node."""


@dataclass(frozen=True)
class Group:
    """A worker's place in a `jax.distributed` group. Rank 0 listens on `coordinator`, a host and port."""

    rank: int
    size: int
    coordinator: str


@dataclass(frozen=True)
class Assignment:
    action: Literal["plan", "prepare", "train"]
    """`prepare` checks files and code, tokenizes and resolves, on no accelerator. `train` runs the job.
    `plan` only reports a plan, and reads neither data nor checkpoints."""
    spec: dict[str, Any]
    """The job, with the default paths filled in. For `prepare`, its resources are resolved too."""
    group: Group | None = None
    """None joins the group that Slurm, MPI or a TPU VM provides, if there is one. In `prepare` it has no
    coordinator, and the ranks after 0 only help to tokenize."""
    from_step: int | None = None
    """Go on from this checkpoint instead of the newest, and set later ones aside."""
    compile_cache: str | None = None
    """The folder for compiled programs. A relative one is in this host's MESHWRIGHT_HOME.
    JAX's own JAX_COMPILATION_CACHE_DIR wins over it."""
    code: str | None = None
    """Where the job's `code` folder is on this host. The spec has the path that it had for its author."""
    is_prepared: bool = True
    """Whether `spec` is the resolved job from a `prepare` action. Otherwise `train` prepares it first."""
    force: bool = False
    """Go ahead with a job that the planner says cannot fit."""
    compile: bool = False
    """Have `plan` compile the step too."""
    checks_data: bool = False
    """Have `plan` look for the data's files too."""
    job: str = ""
    """The job's id, under a service."""
    attempt: int = 0
    logged_step: int | None = None
    """The last of the earlier attempts' steps that the service has heard of."""
    links: tuple[MeasuredLink, ...] = ()
    """Measured links for the planner. In the spec, a new measurement would look like other hardware."""
    until_step: int | None = None
    """Evaluate, save and stop at this step. The schedule is still that of the whole run."""
    is_planned: bool = False
    """Have `prepare` neither plan nor rehearse. `spec` has the layout of a job with the same step."""

    def encode(self) -> str:
        return json.dumps({"protocol": PROTOCOL, **dataclasses.asdict(self)})

    @classmethod
    def decode(cls, line: str) -> "Assignment":
        values = json.loads(line)
        if (protocol := values.pop("protocol")) != PROTOCOL:
            raise InputError(
                f"The service speaks worker protocol {protocol}, and this host speaks {PROTOCOL}. "
                "Install the same version of Meshwright on both."
            )
        group = values.pop("group")
        links = tuple(MeasuredLink(**link) for link in values.pop("links", ()))
        return cls(group=group and Group(**group), links=links, **values)
