"""From a plan to its protocol buffer."""

from typing import Any

from meshwright.spec import JobPlan
from meshwright_protos.v1 import jobs_pb2 as pb

_LARGEST_INT64 = 2**63 - 1


def plan_message(plan: JobPlan) -> pb.Plan:
    values = _saturated(plan.model_dump(exclude={"version"}))
    for setup in (values, *values["alternatives"]):
        setup["mesh"] = [pb.MeshAxis(name=name, size=size) for name, size in setup["mesh"].items()]
    values["memory"] = [pb.MemoryUse(kind=kind, bytes=size) for kind, size in values["memory"].items()]
    return pb.Plan(**values)


def _saturated(value: Any) -> Any:
    """Caps integers at int64's maximum, so that an absurdly large job still gets a plan."""
    if isinstance(value, dict):
        return {key: _saturated(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_saturated(item) for item in value]
    return min(value, _LARGEST_INT64) if isinstance(value, int) else value
