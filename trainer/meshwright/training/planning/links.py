"""The links that a plan counts on: the user's own figures, else measured ones, else published ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshwright.hardware import Machine
from meshwright.hardware.links import MeasuredLink, Scope, links_for, scope_name
from meshwright.planner.cost.estimate import EFFICIENCY
from meshwright.spec import JobSpec
from meshwright.spec.plan import PlannedLink


def with_measured_links(machine: Machine, spec: JobSpec, measured: Sequence[MeasuredLink]) -> Machine:
    # The planner multiplies a chip's peak by EFFICIENCY, and the product must be the measured rate.
    peaks: dict[str, Any] = {
        f"{scope}_bandwidth": link.bytes_per_second / EFFICIENCY
        for scope, link in _applied(machine, spec, measured).items()
    }
    return dataclasses.replace(machine, chip=dataclasses.replace(machine.chip, **peaks))


def planned_links(machine: Machine, spec: JobSpec, measured: Sequence[MeasuredLink]) -> list[PlannedLink]:
    """The rate and its source, for each kind of link that the job's devices span."""
    applied, found = _applied(machine, spec, measured), []
    for scope in machine.scopes:
        where = scope_name(machine.chip.platform, scope)
        if link := applied.get(scope):
            planned = PlannedLink(
                where=where,
                bytes_per_second=link.bytes_per_second,
                source="measured",
                measured_at=link.measured_at,
                over_tcp=link.over_tcp,
            )
        else:
            source = "given" if _is_given(spec, scope) else "published"
            planned = PlannedLink(where=where, bytes_per_second=machine.peak_bandwidth(scope), source=source)
        found.append(planned)
    return found


def _applied(machine: Machine, spec: JobSpec, measured: Sequence[MeasuredLink]) -> dict[Scope, MeasuredLink]:
    variables = spec.environment.variables
    found = links_for(measured, machine.chip, machine.devices, machine.devices_per_host, variables)
    return {scope: link for scope, link in found.items() if not _is_given(spec, scope)}


def _is_given(spec: JobSpec, scope: Scope) -> bool:
    return f"{scope}_bandwidth" in (spec.resources.custom_chip or {})
